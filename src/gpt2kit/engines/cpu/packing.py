"""Weight packing: a checkpoint's tensors, laid out as the kernels read them.

The model is two tables and a list of linear layers. Each is `(x * gain + shift) @ weights + bias`, where
the gain and shift are those of the layer norm before it, if there is one.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engines.protocol import Floats
from gpt2kit.errors import CheckpointError
from gpt2kit.kernels.isa import PANEL
from gpt2kit.kernels.records import padded

NamedArrays = Iterator[tuple[str, NDArray]]
HEAD = "head"


def in_panels(words: NDArray) -> NDArray:
    """[columns, lines] of 32-bit words, as [panels, lines, 64]."""
    return words.reshape(-1, PANEL, words.shape[1]).transpose(0, 2, 1)


def pack_float32(checkpoint: Checkpoint) -> NamedArrays:
    for name, array in _unpadded(checkpoint):
        if not np.isfinite(array).all():
            raise CheckpointError(
                f"{checkpoint.name} has NaN or infinite weights (in {name}): use another copy"
            )
        extra = [(0, padded(size) - size) for size in array.shape]
        array = np.pad(array, extra) if any(after for _, after in extra) else array
        yield name, in_panels(array) if name.endswith(".weights") else array


def _unpadded(checkpoint: Checkpoint) -> Iterator[tuple[str, Floats]]:
    tensors, config = checkpoint.tensors, checkpoint.config

    def linear(name: str, norm: str | None, *parts: str) -> NamedArrays:
        weights = [tensors[f"{part}.weight"] for part in parts]
        outputs, inputs = weights[0].shape
        biases = [tensors.get(f"{part}.bias", np.zeros(outputs, np.float32)) for part in parts]
        yield f"{name}.gain", tensors[f"{norm}.scale"] if norm else np.ones(inputs, np.float32)
        yield f"{name}.shift", tensors[f"{norm}.shift"] if norm else np.zeros(inputs, np.float32)
        yield f"{name}.bias", np.concatenate(biases)
        yield f"{name}.weights", np.concatenate(weights) if len(parts) > 1 else weights[0]

    for table in ("tok_emb", "pos_emb"):
        yield table, tensors[f"{table}.weight"]
    for layer in range(config.n_layers):
        block = f"trf_blocks.{layer}"
        qkv = (f"{block}.att.W_{part}" for part in ("query", "key", "value"))
        yield from linear(f"{layer}.qkv", f"{block}.norm1", *qkv)
        yield from linear(f"{layer}.attn_out", None, f"{block}.att.out_proj")
        yield from linear(f"{layer}.mlp_up", f"{block}.norm2", f"{block}.ff.layers.0")
        yield from linear(f"{layer}.mlp_down", None, f"{block}.ff.layers.2")
    yield from linear(HEAD, "final_norm", "tok_emb" if config.tie_head else "out_head")
