"""Writing GGUF, in float32, for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.layouts import GGUF
from gpt2kit.checkpoints.weights import export
from gpt2kit.errors import CheckpointError, require_extra
from gpt2kit.tokenizer import NO_TOKEN


def write(checkpoint: Checkpoint, path: Path) -> None:
    """Write the model and its tokenizer to the file `path`, or refuse one that llama.cpp cannot run."""
    require_extra("gguf", "Writing GGUF")
    import gguf

    _check_llama_cpp_can_run(checkpoint)
    config = checkpoint.config
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_name(Path(checkpoint.name).name or "gpt2")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.n_layers)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.emb_dim)
    writer.add_feed_forward_length(config.inner_dim)
    writer.add_head_count(config.n_heads)
    writer.add_layer_norm_eps(config.norm_eps)
    n_tokens = _add_vocabulary(writer, checkpoint)

    tensors = export(config, checkpoint.tensors, GGUF, in_by_out=False)
    # llama.cpp would sample rows that only pad the vocabulary, so they are left out.
    per_token = {GGUF.name("tok_emb.weight"), GGUF.name("out_head.weight")}
    shapes = {
        name: (n_tokens, shape[1]) if name in per_token else shape for name, shape in tensors.shapes.items()
    }
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * int(np.prod(shape)))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, shape in shapes.items():
            writer.write_tensor_data(tensors[name][: shape[0]])
    finally:
        writer.close()


def _check_llama_cpp_can_run(checkpoint: Checkpoint) -> None:
    """Its GPT-2 is fixed in ways that a file cannot change, and it would answer wrongly without a word."""
    config = checkpoint.config
    tokenizer = checkpoint.tokenizer
    obstacle = None
    if config.n_labels:
        obstacle = "is a classifier"
    elif config.activation == "relu":
        obstacle = "uses ReLU"
    elif not (tokenizer.is_byte_level and tokenizer.splits_like_gpt2) or tokenizer.eos_id == NO_TOKEN:
        obstacle = "has a tokenizer that does not work as GPT-2's does"
    elif len(tokenizer.eos_ids) > 2 or len(tokenizer.prefix_ids) > 1:
        obstacle = "has over two end tokens, or several start tokens"
    if obstacle:
        raise CheckpointError(
            f"{checkpoint.name} {obstacle}, which llama.cpp's GPT-2 cannot run: convert it to hf instead"
        )


def _add_vocabulary(writer: Any, checkpoint: Checkpoint) -> int:
    """Returns the number of tokens."""
    from gguf import TokenType

    tokenizer = checkpoint.tokenizer
    ids = range(min(tokenizer.vocab_size, checkpoint.config.vocab_size))
    added = {
        number: TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        for number, token in tokenizer.backend.get_added_tokens_decoder().items()
    }
    merges = json.loads(tokenizer.backend.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokenizer.backend.id_to_token(i) or f"[unused {i}]" for i in ids])
    writer.add_token_types([added.get(i, TokenType.NORMAL) for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    if len(tokenizer.eos_ids) > 1:
        writer.add_eot_token_id(tokenizer.eos_ids[1])  # "end of turn", at which llama.cpp also stops
    writer.add_add_bos_token(bool(tokenizer.prefix_ids))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    return len(ids)
