"""A checkpoint's tensors, laid out as the kernels read them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engines.cpu.target import PANEL
from gpt2kit.engines.protocol import Floats

Pieces = Iterator[tuple[str, NDArray]]
HEAD = "head"


class Linear(NamedTuple):
    """`(x * gain + shift) @ weight.T + bias`, where gain and shift are those of the norm before it."""

    name: str
    gain: Floats
    shift: Floats
    weight: Floats
    bias: Floats


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def _pad(array: Floats) -> Floats:
    """With zeros, to whole panels in every direction."""
    extra = [(0, padded(size) - size) for size in array.shape]
    return np.pad(array, extra) if any(after for _, after in extra) else array


def linears(checkpoint: Checkpoint) -> Iterator[Linear]:
    """Every projection of the model, in order, padded. Queries, keys and values are one."""
    tensors, config = checkpoint.tensors, checkpoint.config

    def linear(name: str, norm: str | None, *parts: str) -> Linear:
        weights = [tensors[f"{part}.weight"] for part in parts]
        weight = np.concatenate(weights) if len(parts) > 1 else weights[0]
        outputs, inputs = weights[0].shape
        bias = np.concatenate([tensors.get(f"{part}.bias", np.zeros(outputs, np.float32)) for part in parts])
        gain = tensors[f"{norm}.scale"] if norm else np.ones(inputs, np.float32)
        shift = tensors[f"{norm}.shift"] if norm else np.zeros(inputs, np.float32)
        return Linear(name, *map(_pad, (gain, shift, weight, bias)))

    for layer in range(config.n_layers):
        block = f"trf_blocks.{layer}"
        qkv = (f"{block}.att.W_{part}" for part in ("query", "key", "value"))
        yield linear(f"{layer}.qkv", f"{block}.norm1", *qkv)
        yield linear(f"{layer}.mix", None, f"{block}.att.out_proj")
        yield linear(f"{layer}.widen", f"{block}.norm2", f"{block}.ff.layers.0")
        yield linear(f"{layer}.narrow", None, f"{block}.ff.layers.2")
    yield linear(HEAD, "final_norm", "tok_emb" if config.tie_head else "out_head")


def in_panels(words: NDArray) -> NDArray:
    """[columns, lines] of 32-bit words, as [panels, lines, 64]."""
    return words.reshape(-1, PANEL, words.shape[1]).transpose(0, 2, 1)


def exact_pieces(checkpoint: Checkpoint) -> Pieces:
    for table in ("tok_emb", "pos_emb"):
        yield table, _pad(checkpoint.tensors[f"{table}.weight"])
    for name, gain, shift, weight, bias in linears(checkpoint):
        pieces = {"gain": gain, "shift": shift, "bias": bias, "weights": in_panels(weight)}
        yield from ((f"{name}.{part}", array) for part, array in pieces.items())
