"""Runs ONNX Runtime's own GPT-2 exporter or quantiser: `export|quantise SOURCE DESTINATION`."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

MODEL = "model.onnx"


def export(source: Path, destination: Path) -> None:
    """A float32 graph with a KV cache, in which attention, norms and GELU are fused."""
    import torch
    from onnxruntime.transformers.models.gpt2.gpt2_helper import Gpt2Helper, MyGPT2LMHeadModel_NoPadding
    from onnxruntime.transformers.optimizer import optimize_model

    model = MyGPT2LMHeadModel_NoPadding.from_pretrained(source).eval()
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        traced = str(Path(scratch, MODEL))
        options = {"use_external_data_format": True, "has_position_ids": False, "has_attention_mask": False}
        Gpt2Helper.export_onnx(model, torch.device("cpu"), traced, **options)
        fused = optimize_model(traced, "gpt2", model.config.n_head, model.config.n_embd, opt_level=0)
    if len(fused.get_nodes_by_op_type("Attention")) != model.config.n_layer:
        sys.exit("the exporter did not fuse attention, so this would not be ONNX Runtime at its best")
    _slice_before_head(fused.model.graph)
    fused.save_model_to_file(str(destination / MODEL), use_external_data_format=True)


def _slice_before_head(graph: onnx.GraphProto) -> None:
    """Adds the input `logits_from`, so that a prompt need not take every position through the head."""
    head = next(node for node in graph.node if "logits" in node.output)
    graph.input.append(onnx.helper.make_tensor_value_info("logits_from", onnx.TensorProto.INT64, [1]))
    for name, value in (("logits_to", 2**31), ("time_axis", 1)):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([value], np.int64), name))
    inputs = [head.input[0], "logits_from", "logits_to", "time_axis"]
    graph.node.append(onnx.helper.make_node("Slice", inputs, ["predicting"], "slice_before_head"))
    head.input[0] = "predicting"
    graph.output[0].type.tensor_type.shape.dim[1].dim_param = "predictions"


def quantise(source: Path, destination: Path) -> None:
    """8-bit weights in blocks of 32, multiplied as 8-bit integers."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(
        str(source / MODEL), bits=8, block_size=32, is_symmetric=True, accuracy_level=4
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(destination / MODEL), use_external_data_format=True)


if __name__ == "__main__":
    action, source, destination = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    destination.mkdir()
    shutil.copyfile(source / "tokenizer.json", destination / "tokenizer.json")
    {"export": export, "quantise": quantise}[action](source, destination)
