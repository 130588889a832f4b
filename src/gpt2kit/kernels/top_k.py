"""Finding the largest values of an array without sorting it.

An array may be used up to the end of its last vector; the lanes past `count` are ignored.
"""

import numpy as np

from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.intrinsics import Pointer
from gpt2kit.kernels.isa import LANES
from gpt2kit.kernels.simd import first_lanes, load, maximum

_FEWEST_GROUPS = 1024


@kernel
def largest(values: Pointer, count: int) -> float:
    """max(values[:count])"""
    whole = count - count % (2 * LANES)
    even = odd = simd.splat(-np.inf)  # two chains, to hide each one's latency
    for i in range(0, whole, 2 * LANES):
        even = maximum(load(values + i), even)
        odd = maximum(load(values + i + LANES), odd)
    for i in range(whole, count, LANES):
        even = maximum(simd.where(first_lanes(count - i), load(values + i), -np.inf), even)
    return simd.lane_max(maximum(even, odd))


@kernel
def argmax(values: Pointer, count: int) -> int:
    """The first place of the largest value."""
    top = largest(values, count)
    for i in range(0, count, LANES):
        found = (load(values + i) >= top) & first_lanes(count - i)
        if found:
            return i + simd.lowest_lane(found)
    return 0


@kernel
def threshold(values: Pointer, count: int, k: int) -> np.float32:
    """A number that only the `k` largest values reach, and those tied with them. Found by bisection."""
    negated = simd.splat(-np.inf)
    for i in range(0, count, LANES):
        negated = maximum(simd.where(first_lanes(count - i), 0.0 - load(values + i), -np.inf), negated)
    low = np.float32(max(-simd.lane_max(negated), -1e30))
    high = np.float32(min(largest(values, count), 1e30))
    high += np.float32(abs(high) + 1)
    while True:
        middle = (low + high) * np.float32(0.5)
        if not low < middle < high:
            return low
        reached = 0
        for i in range(0, count, LANES):
            reached += simd.count_lanes((load(values + i) >= middle) & first_lanes(count - i))
        if reached == k:
            return middle
        low, high = (middle, high) if reached > k else (low, middle)


@kernel
def keep_at_least(values: Pointer, count: int, floor: float, places: Pointer) -> int:
    """Move the values that reach `floor` to the front, in order, and note where they were. Gives how many."""
    kept = 0
    for i in range(0, count, LANES):
        x = load(values + i)
        found = (x >= floor) & first_lanes(count - i)
        simd.compress_store(values + kept, found, x)
        simd.compress_store(places + kept, found, simd.ids_from(i))
        kept += simd.count_lanes(found)
    return kept


@kernel
def shortlist(values: Pointer, count: int, k: int, places: Pointer, scratch: Pointer) -> int:
    """`keep_at_least` for the `k` largest values and a few more, in two passes over them.

    `scratch` has room for `count` floats.
    """
    groups = _FEWEST_GROUPS
    while groups < 2 * k:
        groups *= 2
    if count < 2 * groups:
        return keep_at_least(values, count, threshold(values, count, k), places)
    # If `k` groups have a value that reaches the floor, so do the `k` largest values.
    for i in range(0, groups, LANES):
        simd.store(scratch + i, load(values + i))
    for i in range(groups, count - count % LANES, LANES):
        group = scratch + (i & (groups - 1))
        simd.store(group, maximum(load(values + i), load(group)))
    return keep_at_least(values, count, threshold(scratch, groups, k), places)
