"""Dynamic quantization of activations: x = scale * integers, with a scale for each row.

First each 64 values are rotated by a Hadamard matrix, which spreads an outlier over all of them
(QuaRot, Ashkboos et al., 2024). The weights that they meet must be rotated to match.
"""

from typing import NamedTuple

import numpy as np

from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.elementwise import ROUNDER
from gpt2kit.kernels.intrinsics import Address, Pointer, floats, ints, prefetch
from gpt2kit.kernels.isa import ACTIVATION_ZERO, LANES, PANEL, WEIGHT_ZERO
from gpt2kit.kernels.records import Rows, row_at
from gpt2kit.kernels.simd import Vector, load, maximum


class Activations(NamedTuple):
    """The input of a linear layer, in float32 or quantized."""

    format: int
    rows: Rows
    scales: Address  # float32 [rows], if quantized
    sums: Address  # int32 [rows], of each row's integers, to take the weights' zero point off again


@kernel
def _magnitude(x: Vector) -> Vector:
    """What must fit a byte. Without VNNI, two products must add up within 16 bits, so each pair's sum too."""
    return maximum(abs(x), abs(simd.pair_sums(x))) if WEIGHT_ZERO else abs(x)


@kernel
def quantize_row(x: Pointer, columns: int, out: Activations, row: int, ahead: Address) -> None:
    """out[row] = round(x @ H / scale), where scale = max(abs(x @ H)) / 127. It overwrites x[columns].

    Meanwhile it prefetches a row from `ahead`.
    """
    peak = simd.splat(1e-30)
    for j in range(0, columns, PANEL):
        for lane in range(j, j + PANEL, LANES):
            prefetch(ahead + 4 * lane)
        # The fast Walsh-Hadamard transform: within each of four vectors, then across them.
        a, b = simd.hadamard(load(x + j)), simd.hadamard(load(x + j + LANES))
        c, d = simd.hadamard(load(x + j + 2 * LANES)), simd.hadamard(load(x + j + 3 * LANES))
        a, b, c, d = a + b, a - b, c + d, c - d
        a, b, c, d = a + c, b + d, a - c, b - d
        simd.store(x + j, a)
        simd.store(x + j + LANES, b)
        simd.store(x + j + 2 * LANES, c)
        simd.store(x + j + 3 * LANES, d)
        peak = maximum(
            peak, maximum(maximum(_magnitude(a), _magnitude(b)), maximum(_magnitude(c), _magnitude(d)))
        )

    scale = simd.lane_max(peak) / np.float32(127)
    inverse = np.float32(1) / scale
    total = simd.splat(0.0)
    for j in range(0, columns, LANES):
        rounded = simd.fma(load(x + j), inverse, ROUNDER + ACTIVATION_ZERO)
        simd.store_low_bytes(row_at(out.rows, row) + j, rounded)
        if WEIGHT_ZERO:
            total += rounded - ROUNDER
    floats(out.scales)[row] = scale
    ints(out.sums)[row] = simd.lane_sum(total)
