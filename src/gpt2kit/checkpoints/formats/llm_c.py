"""llm.c's .bin checkpoints: a header of 256 numbers, then each kind of tensor for all the layers in turn."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.files import damaged, first_bytes
from gpt2kit.checkpoints.sources import LocalFolder
from gpt2kit.checkpoints.tensors import FLOAT_TYPES, InFile, Shape, WeightsFile
from gpt2kit.checkpoints.tokenizer_files import tokenizer_loader
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError

_MAGIC = (20240326).to_bytes(4, "little")
_HEADER_BYTES = 1024
_DTYPES = {1: "F32", 3: "F32", 5: "BF16"}  # by version. Version 1 does not pad the embedding.


def is_llm_c(path: Path) -> bool:
    """Whether the file starts as llm.c's models do."""
    return first_bytes(path).startswith(_MAGIC)


def read(name: str, path: Path) -> Checkpoint:
    """The model in the file `path`, without the rows that pad its embedding."""
    file = WeightsFile(path)
    size = path.stat().st_size
    if size < _HEADER_BYTES:
        raise damaged(path, "its header is incomplete")
    header = struct.unpack_from("<7i", first_bytes(path), len(_MAGIC))
    version, context_length, vocab_size, n_layers, n_heads, width, padded_vocab_size = header
    if version not in _DTYPES:
        raise CheckpointError(
            f"{path} is in version {version} of llm.c's format: export it as version 3 or 5"
        )
    try:
        config = GPTConfig(vocab_size, context_length, width, n_heads, n_layers)
    except ArgumentError as error:
        raise damaged(path, error) from None

    dtype = _DTYPES[version]
    item_size = np.dtype(FLOAT_TYPES[dtype]).itemsize
    offset = _HEADER_BYTES
    stored = {}
    for tensor, shape in _shapes(config):
        stored[tensor] = InFile(file, offset, dtype, shape)
        offset += item_size * math.prod(shape)
        if tensor == "wte.weight":
            offset += item_size * width * max(0, padded_vocab_size - vocab_size)
        if offset > size:
            break
    if offset != size:
        raise damaged(path, f"its {size:,} bytes are not what its header describes")
    config, tensors = Weights(stored, path).assemble(config)
    tensors.depend_on([file], [config])
    loader = tokenizer_loader(name, vocab_size, nearby=LocalFolder(path.parent))
    return Checkpoint(name, "llm.c", config, tensors, loader)


def _shapes(config: GPTConfig) -> Iterator[tuple[str, Shape]]:
    """OpenAI's name and the shape of each tensor, in the file's order."""
    width = config.emb_dim
    weight_shapes = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (4 * width, width),
        "mlp.c_proj": (width, 4 * width),
    }
    yield "wte.weight", (config.vocab_size, width)
    yield "wpe.weight", (config.context_length, width)
    for layer, shape in weight_shapes.items():
        yield from ((f"h.{i}.{layer}.weight", shape) for i in range(config.n_layers))
        yield from ((f"h.{i}.{layer}.bias", shape[:1]) for i in range(config.n_layers))
    yield "ln_f.weight", (width,)
    yield "ln_f.bias", (width,)
