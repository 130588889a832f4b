"""A linear layer, fused with the layer norm before it and the activation or sum after it.

    out[rows, outputs] = activation(norm(x[rows, inputs]) @ weight[outputs, inputs].T + bias) + residual

A program computes one tile of `out`. No partial sum goes through memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gpt2kit.backends.pytorch.paged_model import LayerCache
from gpt2kit.backends.pytorch.triton_kernels import float32_products, overlap_options
from gpt2kit.model import LayerNorm

MATVEC_ROWS = 2  # up to this many rows are each multiplied alone. Tensor cores take 16 at the least
MATVEC_WEIGHTS = 4096  # that one program reads


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int  # that are read at a time
    warps: int = 4
    stages: int = 3  # how many such reads are under way at once


def choose_tile(rows: int, weight: Tensor) -> Tile:
    """Small tiles give a small product to all of the card's processors. Large ones read the fewest bytes."""
    outputs, inputs = weight.shape
    if rows <= MATVEC_ROWS:
        whole_row = triton.next_power_of_2(inputs)
        return Tile(1, max(1, MATVEC_WEIGHTS // whole_row), whole_row)
    if rows * outputs < 2**20:
        return Tile(32, 32, 256 // weight.itemsize)
    return Tile(64, 128, 128 // weight.itemsize)


def linear(
    x: Tensor,
    layer: nn.Linear,
    norm: LayerNorm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    store: tuple[LayerCache, Tensor] | None = None,
) -> Tensor:
    """The result has the type of `residual`, or else of the weights. All tensors are contiguous.

    Args:
        activation: A config's name for it.
        store: For a layer that gives queries, keys and values side by side: a KV cache, and the slot in it
            for each row's key and value.
    """
    rows, (outputs, inputs) = len(x), layer.weight.shape
    tile, overlap = choose_tile(rows, layer.weight), overlap_options(x.device)
    norm_arguments = (norm.scale, norm.shift, norm.eps) if norm else (None, None, 0.0)
    if norm and tile.rows > 1:  # every tile would repeat the norm, so it gets a kernel of its own
        normed = torch.empty_like(x, dtype=layer.weight.dtype)
        _norm[(rows,)](x, normed, *norm_arguments, inputs, triton.next_power_of_2(inputs), **overlap)
        x, norm_arguments = normed, (None, None, 0.0)
    cache_arguments = (store[0].keys, store[0].values, store[1]) if store else (None, None, None)
    out = layer.weight.new_empty(rows, outputs) if residual is None else torch.empty_like(residual)
    # Rows come first in the grid, so that all of them use a weight while it is in the L2 cache.
    _linear[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)](
        x,
        layer.weight,
        layer.bias,
        residual,
        out,
        rows,
        *cache_arguments,
        *norm_arguments,
        ACTIVATION=activation,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK_ROWS=tile.rows,
        BLOCK_IN=tile.inputs,
        BLOCK_OUT=tile.outputs,
        PRODUCTS=float32_products(x.device),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap,
    )
    return out


# These two vary with the batch size, and each of their alignments would be compiled anew.
@triton.jit(do_not_specialize=["n_rows", "slots"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    n_rows: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    EPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    PRODUCTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    outputs = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    inputs = tl.arange(0, BLOCK_IN)[None, :]
    is_row = rows < n_rows
    is_output = outputs < OUTPUTS
    x += rows * INPUTS + inputs
    weight += outputs[:, None] * INPUTS + inputs

    if BLOCK_ROWS == 1:  # a matrix times a vector, all in one block
        weights = tl.load(weight, is_output[:, None] & (inputs < INPUTS), 0.0)
        wait_for_earlier_kernels(OVERLAPS)
        vector = tl.load(x, inputs < INPUTS, 0.0).to(tl.float32)
        if scale is not None:
            vector = _normalized(vector, inputs, scale, shift, EPS, INPUTS)
        y = tl.sum(weights.to(tl.float32) * vector, 1)[None, :]
    else:
        wait_for_earlier_kernels(OVERLAPS)
        y = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
        for first in range(0, INPUTS, BLOCK_IN):
            is_input = first + inputs < INPUTS
            block = tl.load(x + first, is_row & is_input, 0.0)
            weights = tl.load(weight + first, is_output[:, None] & is_input, 0.0)
            y = tl.dot(block, weights.T, y, input_precision=PRODUCTS)

    if bias is not None:
        y += tl.load(bias + outputs, is_output).to(tl.float32)[None, :]
    if ACTIVATION == "gelu_tanh":  # 0.5 * (1 + tanh(z)) is sigmoid(2 * z)
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "gelu":
        y *= 0.5 * (1 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    columns = outputs[None, :]
    inside = is_row & (columns < OUTPUTS)
    if residual is not None:
        y += tl.load(residual + rows * OUTPUTS + columns, inside)
    tl.store(out + rows * OUTPUTS + columns, y, inside)
    if slots is not None:
        width = OUTPUTS // 3
        places = tl.load(slots + rows, is_row) * width + columns
        tl.store(keys + places - width, y, inside & (columns >= width) & (columns < 2 * width))
        tl.store(values + places - 2 * width, y, inside & (columns >= 2 * width))


@triton.jit
def _norm(
    x: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * WIDTH + columns
    wait_for_earlier_kernels(OVERLAPS)
    vector = tl.load(x + places, columns < WIDTH, 0.0)
    tl.store(out + places, _normalized(vector, columns, scale, shift, EPS, WIDTH), columns < WIDTH)


@triton.jit
def _normalized(
    vector: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The layer norm of one row, which is padded with zeros."""
    inside = columns < WIDTH
    scales = tl.load(scale + columns, inside, 0.0)
    shifts = tl.load(shift + columns, inside, 0.0)
    centred = tl.where(inside, vector - tl.sum(vector) / WIDTH, 0.0)
    return centred / tl.sqrt(tl.sum(centred * centred) / WIDTH + EPS) * scales + shifts


@triton.jit
def wait_for_earlier_kernels(OVERLAPS: tl.constexpr) -> None:
    """See `overlap_options`. This also lets the next kernel start, and read its own weights."""
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()
