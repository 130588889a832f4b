"""Symmetric quantization: x @ H = scale * integers, with a scale for each row.

H is a Hadamard rotation of each 64 values, which spreads an outlier over all of them (QuaRot, Ashkboos
et al., 2024). Both sides of a product are rotated, and H @ H.T = 64 I.

Sums of 16-bit products cannot overflow their 32 bits: each row's Euclidean length is held under the square
root of 2**31, so by Cauchy-Schwarz no dot product of two rows, or of parts of them, can pass that.
"""

import math
from typing import NamedTuple

import numpy as np

from gpt2kit.kernels import simd, winograd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.elementwise import ROUNDER
from gpt2kit.kernels.intrinsics import Address, Pointer, floats, ints, prefetch
from gpt2kit.kernels.isa import ACTIVATION_ZERO, LANES, PANEL, USES_WINOGRAD, WEIGHT_ZERO
from gpt2kit.kernels.microkernel import INT16
from gpt2kit.kernels.records import Rows, row_at
from gpt2kit.kernels.simd import load, maximum

_LONGEST_ROW = 46_300  # a little under sqrt(2**31), for float32's rounding


class Activations(NamedTuple):
    """The input of a linear layer, in float32 or quantized."""

    format: int
    rows: Rows
    scales: Address  # float32 [rows], if quantized
    sums: Address  # int32 [rows], if quantized: the sum of a row's bytes, or for int16 its Winograd term
    offsets: Address  # float32 [rows], if there is something to add to all of a row's outputs


@kernel
def rotate(x: Pointer, columns: int, ahead: Address) -> np.float32:
    """x = x @ H, by the fast Walsh-Hadamard transform. Gives max(abs(x)), and prefetches a row at `ahead`."""
    peak = simd.splat(1e-30)
    for j in range(0, columns, PANEL):
        for lane in range(j, j + PANEL, LANES):
            prefetch(ahead + 4 * lane)
        # Within each of four vectors, then across them.
        a, b = simd.hadamard(load(x + j)), simd.hadamard(load(x + j + LANES))
        c, d = simd.hadamard(load(x + j + 2 * LANES)), simd.hadamard(load(x + j + 3 * LANES))
        a, b, c, d = a + b, a - b, c + d, c - d
        a, b, c, d = a + c, b + d, a - c, b - d
        simd.store(x + j, a)
        simd.store(x + j + LANES, b)
        simd.store(x + j + 2 * LANES, c)
        simd.store(x + j + 3 * LANES, d)
        peak = maximum(peak, maximum(maximum(abs(a), abs(b)), maximum(abs(c), abs(d))))
    return simd.lane_max(peak)


@kernel
def length_of(x: Pointer, columns: int, peak: np.float32) -> np.float32:
    """sqrt(sum(x**2)), summed in units of the peak, so that no square overflows or vanishes."""
    inverse = np.float32(1) / peak
    even = odd = simd.splat(0.0)  # two chains, to hide each one's latency
    for j in range(0, columns, 2 * LANES):
        a, b = load(x + j) * inverse, load(x + j + LANES) * inverse
        even = simd.fma(a, a, even)
        odd = simd.fma(b, b, odd)
    return np.sqrt(simd.lane_sum(even + odd)) * peak


@kernel
def int16_scale(length: np.float32, peak: np.float32, columns: int) -> np.float32:
    """The smallest scale at which a row's values fit and no sum of products can overflow."""
    longest = np.float32(_LONGEST_ROW - math.sqrt(columns) / 2)  # rounding may lengthen a row by so much
    return max(length / longest, peak / np.float32(winograd.LARGEST))


@kernel
def to_int16(x: Pointer, columns: int, peak: np.float32, out: Address) -> np.float32:
    """out = round(x / scale). Gives the scale."""
    scale = int16_scale(length_of(x, columns, peak), peak, columns)
    inverse = np.float32(1) / scale
    for j in range(0, columns, LANES):
        simd.store_low_shorts(out + 2 * j, simd.fma(load(x + j), inverse, ROUNDER))
    return scale


@kernel
def to_int8(x: Pointer, columns: int, peak: np.float32, zero: int, out: Address) -> tuple[np.float32, int]:
    """out = round(x / scale) + zero, with scale = peak / 127. Gives the scale, and the sum less zeros."""
    scale = peak / np.float32(127)
    inverse = np.float32(1) / scale
    rounder = np.float32(ROUNDER + zero)
    total = simd.splat(0.0)
    for j in range(0, columns, LANES):
        rounded = simd.fma(load(x + j), inverse, rounder)
        simd.store_low_bytes(out + j, rounded)
        total += rounded - rounder
    return scale, int(simd.lane_sum(total))


@kernel
def quantize_row(x: Pointer, columns: int, out: Activations, row: int, ahead: Address) -> None:
    """Rotate x[columns] in place, and round it into a row of `out`. Meanwhile prefetch a row at `ahead`."""
    peak = rotate(x, columns, ahead)
    if out.format == INT16:
        floats(out.scales)[row] = to_int16(x, columns, peak, row_at(out.rows, row))
        if USES_WINOGRAD:
            ints(out.sums)[row] = winograd.own_term(ints(row_at(out.rows, row)), columns // 2, 1)
        return
    if WEIGHT_ZERO:  # without VNNI, two products must add up within 16 bits, so each pair's sum must fit too
        pairs = simd.splat(peak)
        for j in range(0, columns, LANES):
            pairs = maximum(pairs, abs(simd.pair_sums(load(x + j))))
        peak = simd.lane_max(pairs)
    scale, total = to_int8(x, columns, peak, ACTIVATION_ZERO, row_at(out.rows, row))
    floats(out.scales)[row] = scale
    ints(out.sums)[row] = total
