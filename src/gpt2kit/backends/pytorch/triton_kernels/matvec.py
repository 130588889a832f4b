"""A linear layer for one row at a time, fused with the norm before it and the activation or sum after it.

    out[outputs] (+)= activation(weight[outputs, inputs] @ norm(x[inputs]) + bias)

Each row reads each weight once, and no partial sum goes through memory.
"""

import triton
import triton.language as tl
from torch import Tensor, nn

from gpt2kit.model import LayerNorm

WEIGHTS_PER_PROGRAM = 4096
WARPS = 4


def matvec(
    x: Tensor, layer: nn.Linear, out: Tensor, norm: LayerNorm | None, activation: str | None, adds: bool
) -> None:
    """`x` is [rows, inputs] and `out` [rows, outputs], both contiguous. `activation` is a config's name."""
    outputs, inputs = layer.weight.shape
    block_in = triton.next_power_of_2(inputs)
    block_out = max(1, WEIGHTS_PER_PROGRAM // block_in)
    # Rows come first in the grid, so that all of them use a weight while it is in the L2 cache.
    _matvec[len(x), triton.cdiv(outputs, block_out)](
        x,
        layer.weight,
        layer.bias,
        norm.scale if norm else None,
        norm.shift if norm else None,
        out,
        EPS=norm.eps if norm else 0.0,
        ACTIVATION=activation,
        ADDS=adds,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK_IN=block_in,
        BLOCK_OUT=block_out,
        num_warps=WARPS,
    )


@triton.jit
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADDS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    outputs = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    inputs = tl.arange(0, BLOCK_IN)[None, :]
    is_output = outputs < OUTPUTS
    is_input = inputs < INPUTS
    weights = tl.load(weight + outputs[:, None] * INPUTS + inputs, is_output[:, None] & is_input, 0.0)

    vector = tl.load(x + row * INPUTS + inputs, is_input, 0.0).to(tl.float32)
    if scale is not None:
        centred = tl.where(is_input, vector - tl.sum(vector) / INPUTS, 0.0)
        normed = centred / tl.sqrt(tl.sum(centred * centred) / INPUTS + EPS)
        vector = normed * tl.load(scale + inputs, is_input, 0.0) + tl.load(shift + inputs, is_input, 0.0)

    y = tl.sum(weights.to(tl.float32) * vector, 1)
    if bias is not None:
        y += tl.load(bias + outputs, is_output).to(tl.float32)
    if ACTIVATION == "gelu_tanh":  # 0.5 * (1 + tanh(z)) is sigmoid(2 * z)
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "gelu":
        y *= 0.5 * (1 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    if ADDS:
        y += tl.load(out + row * OUTPUTS + outputs, is_output)
    tl.store(out + row * OUTPUTS + outputs, y, is_output)
