"""softmax(x) = exp(x - max(x)) / sum(exp(x - max(x))), and what scoring needs of its logarithm."""

from typing import NamedTuple

import numpy as np

from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.elementwise import exp
from gpt2kit.kernels.intrinsics import Address, Pointer, floats, ints, longs
from gpt2kit.kernels.isa import LANES
from gpt2kit.kernels.records import Rows, padded, row_at
from gpt2kit.kernels.top_k import argmax, largest, shortlist


@kernel
def exponentiate(values: Pointer, count: int, top: float, factor: float, out: Pointer) -> float:
    """out = exp((values - top) * factor), with zeros to the end of its last vector. Gives the sum."""
    whole = count - count % LANES
    total = simd.splat(0.0)
    for i in range(0, whole, LANES):
        weights = exp((simd.load(values + i) - top) * factor)
        simd.store(out + i, weights)
        total += weights
    if whole < count:
        weights = exp((simd.load(values + whole) - top) * factor)
        weights = simd.where(simd.first_lanes(count - whole), weights, 0.0)
        simd.store(out + whole, weights)
        total += weights
    return simd.lane_sum(total)


class LogSoftmax(NamedTuple):
    """Which log-probabilities to keep of each row of logits."""

    logits: Rows  # [rows, columns]; they are overwritten
    columns: int
    targets: Address  # int64 [rows]
    groups: Rows  # [n_groups, columns]: 1 for a member, else 0
    n_groups: int
    top: int
    out: Rows  # the entropy; the target's, groups' and top columns' log-probabilities; those columns


@kernel
def log_softmax(op: LogSoftmax, row: int, scratch: Address) -> None:
    """log p = logits - max(logits) - log(sum(exp(logits - max(logits)))), reduced where the logits lie."""
    logits = floats(row_at(op.logits, row))
    out = floats(row_at(op.out, row))
    weights = floats(scratch)
    best = largest(logits, op.columns)

    # The entropy is log(total) - sum(weights * shifted) / total.
    total = weighted = simd.splat(0.0)
    for i in range(0, op.columns, LANES):
        is_real = simd.first_lanes(op.columns - i)
        shifted = simd.load(logits + i) - best
        weight = simd.where(is_real, exp(shifted), 0.0)
        total += weight
        weighted = simd.fma(weight, simd.maximum(simd.minimum(shifted, 0.0), -64.0), weighted)
        if op.n_groups:
            simd.store(weights + i, weight)
    log_total = np.log(simd.lane_sum(total))
    out[0] = log_total - simd.lane_sum(weighted) / simd.lane_sum(total)
    out[1] = logits[longs(op.targets)[row]] - best - log_total

    for group in range(op.n_groups):
        members = floats(row_at(op.groups, group))
        mass = simd.splat(0.0)
        for i in range(0, op.columns, LANES):
            mass = simd.fma(simd.load(weights + i), simd.load(members + i), mass)
        out[2 + group] = np.log(simd.lane_sum(mass)) - log_total

    if op.top:
        top_ids = ints(row_at(op.out, row)) + 2 + op.n_groups + op.top
        ids = ints(scratch) + padded(op.columns)
        kept = shortlist(logits, op.columns, op.top, ids, weights)
        for rank in range(op.top):
            place = argmax(logits, kept)
            out[2 + op.n_groups + rank] = logits[place] - best - log_total
            top_ids[rank] = ids[place] if kept else 0
            logits[place] = -np.inf
