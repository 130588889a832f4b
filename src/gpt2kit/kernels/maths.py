"""Functions of a vector, and searches over an array of floats.

An array may be used up to the end of its last vector; the lanes past `count` are ignored.
"""

import math
from typing import Any

import numpy as np

from gpt2kit.kernels import simd as v
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.isa import LANES

Vector = Any
Pointer = Any

ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number, left in the lowest bits
ROUGH_EXCESS = 1.063
_FEWEST_GROUPS = 1024
_GELU = -2 * math.sqrt(2 / math.pi)


@kernel
def exp(x: Vector) -> Vector:
    """Within 3e-7 of the true value. It bottoms out at e**-64, as subnormal numbers are slow."""
    x = v.minimum(64.0, v.maximum(-64.0, x))
    biased = v.fma(x, 1 / math.log(2), ROUNDER + 127)
    whole = biased - (ROUNDER + 127)
    rest = v.fma(whole, 2.12194440e-4, v.fma(whole, -0.693359375, x))  # log 2, in two parts
    series = v.fma(v.fma(v.fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    return v.fma(v.fma(v.fma(series, rest, 1 / 2), rest, 1.0), rest, 1.0) * v.power_of_two(biased)


@kernel
def rough_exp(x: Vector) -> Vector:
    """From `exp` to ROUGH_EXCESS times that, for x up to 0: straight lines between the powers of two."""
    return v.from_bits(v.fma(v.maximum(x, -64.0), 2**23 / math.log(2), 127.0005 * 2**23))


@kernel
def gelu_tanh(x: Vector) -> Vector:
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u))
    return x / (1.0 + exp(x * v.fma(x * x, 0.044715 * _GELU, _GELU)))


@kernel
def gelu(x: Vector) -> Vector:
    # erfc by Abramowitz and Stegun's formula 7.1.26, within 1.5e-7
    t = 1.0 / v.fma(abs(x), 0.3275911 / math.sqrt(2), 1.0)
    series = v.fma(v.fma(v.fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736)
    tail = v.fma(series, t, 0.254829592) * t * exp(x * x * -0.5) * 0.5
    return x * v.where(x > 0.0, 1.0 - tail, tail)


@kernel
def largest(values: Pointer, count: int) -> float:
    whole = count - count % (2 * LANES)
    even = odd = v.splat(-np.inf)  # two chains, to hide each one's latency
    for i in range(0, whole, 2 * LANES):
        even, odd = v.maximum(v.load(values + i), even), v.maximum(v.load(values + i + LANES), odd)
    for i in range(whole, count, LANES):
        even = v.maximum(v.where(v.first_lanes(count - i), v.load(values + i), -np.inf), even)
    return v.lane_max(v.maximum(even, odd))


@kernel
def exponentiate(values: Pointer, count: int, top: float, factor: float, out: Pointer) -> float:
    """out = exp((values - top) * factor), with zeros to the end of its last vector. Gives the sum."""
    whole = count - count % LANES
    total = v.splat(0.0)
    for i in range(0, whole, LANES):
        weights = exp((v.load(values + i) - top) * factor)
        v.store(out + i, weights)
        total += weights
    if whole < count:
        weights = v.where(v.first_lanes(count - whole), exp((v.load(values + whole) - top) * factor), 0.0)
        v.store(out + whole, weights)
        total += weights
    return v.lane_sum(total)


@kernel
def position_of(values: Pointer, count: int, value: float) -> int:
    """The first value that is at least `value`; 0 if there is none."""
    for i in range(0, count, LANES):
        found = (v.load(values + i) >= value) & v.first_lanes(count - i)
        if found:
            return i + v.lowest_lane(found)
    return 0


@kernel
def cutoff(values: Pointer, count: int, keep: int) -> np.float32:
    """The `keep` largest values, and those tied with them, are at least this. Found by halving."""
    negated = v.splat(-np.inf)
    for i in range(0, count, LANES):
        negated = v.maximum(v.where(v.first_lanes(count - i), 0.0 - v.load(values + i), -np.inf), negated)
    low = np.float32(max(-v.lane_max(negated), -1e30))
    high = np.float32(min(largest(values, count), 1e30))
    high += np.float32(abs(high) + 1)
    while True:
        middle, reached = (low + high) * np.float32(0.5), 0
        if not low < middle < high:
            return low
        for i in range(0, count, LANES):
            reached += v.count_lanes((v.load(values + i) >= middle) & v.first_lanes(count - i))
        if reached == keep:
            return middle
        low, high = (middle, high) if reached > keep else (low, middle)


@kernel
def keep_at_least(values: Pointer, count: int, floor: float, positions: Pointer) -> int:
    """Moves the values that reach `floor` to the front, in order, and notes where they were."""
    kept = 0
    for i in range(0, count, LANES):
        x = v.load(values + i)
        found = (x >= floor) & v.first_lanes(count - i)
        v.store_chosen(values + kept, found, x)
        v.store_chosen(positions + kept, found, v.ids_from(i))
        kept += v.count_lanes(found)
    return kept


@kernel
def shortlist(values: Pointer, count: int, keep: int, positions: Pointer, scratch: Pointer) -> int:
    """`keep_at_least` for the `keep` largest values and a few more, in two passes over them.

    `scratch` has room for `count` floats.
    """
    groups = _FEWEST_GROUPS
    while groups < 2 * keep:
        groups *= 2
    if count < 2 * groups:
        return keep_at_least(values, count, cutoff(values, count, keep), positions)
    # If `keep` groups have a value that reaches the floor, so do the `keep` largest values.
    for i in range(0, groups, LANES):
        v.store(scratch + i, v.load(values + i))
    for i in range(groups, count - count % LANES, LANES):
        group = scratch + (i & (groups - 1))
        v.store(group, v.maximum(v.load(values + i), v.load(group)))
    return keep_at_least(values, count, cutoff(scratch, groups, keep), positions)
