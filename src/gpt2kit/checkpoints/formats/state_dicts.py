"""Single files of named tensors: the book's and the course's .pth, and nanoGPT's ckpt.pt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpt2kit.checkpoints.checkpoint import Checkpoint, default_labels
from gpt2kit.checkpoints.files import fingerprint, first_bytes
from gpt2kit.checkpoints.formats.pickles import is_pickle, read_pickle
from gpt2kit.checkpoints.formats.safetensors import is_safetensors, read_safetensors
from gpt2kit.checkpoints.layouts import BOOK, COURSE, OPENAI
from gpt2kit.checkpoints.sources import LocalFolder
from gpt2kit.checkpoints.tensors import StoredTensor
from gpt2kit.checkpoints.tokenizer_files import tokenizer_loader
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.config import GPTConfig
from gpt2kit.errors import CheckpointError, require_extra
from gpt2kit.system.memory import require_memory


def read_tensors(path: Path) -> tuple[dict[str, StoredTensor], Mapping[str, Any]]:
    """A safetensors or PyTorch file, whatever it is called: its weights, and what was saved beside them."""
    if is_safetensors(path):
        return read_safetensors(path), {}
    if is_pickle(path):
        return read_pickle(path)
    if first_bytes(path).startswith(b"GGUF"):
        raise CheckpointError(f"{path} is GGUF, which gpt2kit only writes: give the model it was made from")
    raise CheckpointError(
        f"{path} is not a safetensors, PyTorch or TensorFlow checkpoint: check the path, or download it again"
    )


def read(name: str, path: Path, n_heads: int | None) -> Checkpoint:
    stored, beside = read_tensors(path)
    weights = Weights(stored, path)
    arguments = _saved_settings(beside)
    settings: dict[str, Any] = {}
    kind = "state dict"
    if weights.layout is BOOK or weights.layout is COURSE:
        kind = "textbook"
    elif not weights.is_in_by_out and ("model_args" in beside or not weights.has("final_norm.shift")):
        kind, settings = "nanoGPT", {"activation": "gelu"}
    for key in ("dropout", "drop_rate", "dropout_rate"):
        if key in arguments:
            settings["drop_rate"] = arguments[key]
    config = weights.infer_config(
        arguments.get("n_head", arguments.get("n_heads", n_heads)),
        tie_head=weights.layout is OPENAI,  # the others always store their head
        **settings,
    )
    no_biases = kind == "nanoGPT" and not arguments.get("bias", weights.has("final_norm.shift"))
    config, tensors = weights.assemble(config, optional_biases=no_biases)
    # A tokenizer beside a lone file may be another model's, so it is used only when GPT-2's cannot be.
    folder = None if config.vocab_size in (50257, 50304) else LocalFolder(path.parent)
    tokenizer = tokenizer_loader(name, config.vocab_size, folder)
    return Checkpoint(
        name, kind, config, tensors, tokenizer, fingerprint([path], config), default_labels(config)
    )


def _saved_settings(beside: Mapping[str, Any]) -> Mapping[str, Any]:
    found = (beside.get(key) for key in ("model_args", "config", "cfg"))
    return next((settings for settings in found if isinstance(settings, Mapping)), {})


def textbook_config(config: GPTConfig) -> dict[str, Any]:
    """The dict that builds the book's GPTModel for a file that `write` made."""
    keys = ("vocab_size", "context_length", "emb_dim", "n_heads", "n_layers", "drop_rate", "qkv_bias")
    return {key: getattr(config, key) for key in keys}


def write(checkpoint: Checkpoint, path: Path) -> None:
    """A state dict that the book's GPTModel loads strictly, stored masks and all."""
    config = checkpoint.config
    fixed = {"activation": "gelu_tanh", "inner_dim": 4 * config.emb_dim, "norm_eps": 1e-5}
    for setting, value in fixed.items():
        if getattr(config, setting) != value:
            raise CheckpointError(
                f"the book's GPTModel always has {setting} {value}, and {checkpoint.name} has "
                f"{getattr(config, setting)}: convert it to hf instead"
            )
    require_extra("torch", "Writing the book's format")
    require_memory(4 * config.n_parameters, checkpoint.name)
    import torch

    state = {name: torch.from_numpy(tensor.copy(order="C")) for name, tensor in checkpoint.tensors.items()}
    state.setdefault("out_head.weight", state["tok_emb.weight"])
    if config.n_labels:  # the book gives a classifier's head a bias
        state["out_head.bias"] = torch.zeros(config.n_labels)
    mask = torch.ones(config.context_length, config.context_length).triu(1)
    state |= {f"trf_blocks.{i}.att.mask": mask for i in range(config.n_layers)}
    try:
        torch.save(state, path)
    except RuntimeError as error:
        raise CheckpointError(f"cannot write the weights ({error}): check the space on the disk") from None
