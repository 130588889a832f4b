"""Kernels that reduce a row of logits where it lies. A task is one row."""

from typing import Any

import numpy as np

from gpt2kit.kernels import simd as v
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import byte_dot
from gpt2kit.kernels.isa import ACTIVATION_OFFSET, LANES, WEIGHT_OFFSET
from gpt2kit.kernels.maths import Pointer, exponentiate, largest, position_of, shortlist
from gpt2kit.kernels.records import DRAW_BYTES, draw_at
from gpt2kit.kernels.sampling import draw

_CACHE_LINE = 64
_FETCH_AHEAD = 12  # tokens


@kernel
def _listing(job: Any, step: Any, row: int) -> tuple[Pointer, Pointer, Pointer]:
    """A row's logits, their tokens once it has been narrowed, and how many there are."""
    offset = row * step.target_stride
    return v.floats(step.target + offset), v.ints(job.ids + offset), v.longs(job.counts) + row


@kernel
def narrow(job: Any, step: Any, row: int, scratch: int) -> None:
    """Moves the best logits to the front of the row."""
    (logits, ids, count), keep = _listing(job, step, row), v.longs(job.requests)[row]
    count[0] = shortlist(logits, job.vocabulary, keep, ids, v.floats(scratch)) if keep else job.vocabulary


@kernel
def rescore(job: Any, step: Any, row: int) -> None:
    """Gives the tokens that the 4-bit head chose the very logits that the 8-bit head would."""
    logits, ids, count = _listing(job, step, row)
    x, width, row_scale = step.source + row * step.source_stride, step.width, v.floats(step.row_scales)[row]
    row_excess = WEIGHT_OFFSET * v.ints(step.row_sums)[row]
    for i in range(-_FETCH_AHEAD, count[0]):
        if i + _FETCH_AHEAD < count[0]:
            later = ids[i + _FETCH_AHEAD]
            for offset in range(0, width, _CACHE_LINE):
                v.prefetch(step.weights + later * width + offset)
            for table in (step.scales, step.bias, step.column_sums):
                v.prefetch(table + 4 * later)
        if i >= 0:
            excess = ACTIVATION_OFFSET * v.ints(step.column_sums)[ids[i]] + row_excess
            total = byte_dot(x, step.weights + ids[i] * width, width) - excess
            scale, bias = v.floats(step.scales)[ids[i]] * row_scale, v.floats(step.bias)[ids[i]]
            logits[i] = v.first_lane(v.fma(v.splat(total), scale, bias))  # rounded as `project` rounds


@kernel
def choose(job: Any, step: Any, row: int, scratch: int) -> None:
    """If the row has a rule, draws its token."""
    (logits, ids, count), rule = _listing(job, step, row), draw_at(job.draws + row * DRAW_BYTES)
    if rule.temperature >= 0:
        v.ints(job.drawn)[row] = draw(rule, logits, ids, v.longs(job.requests)[row] > 0, count[0], scratch)


@kernel
def summarise(job: Any, step: Any, row: int, scratch: int) -> None:
    """Writes the log-probabilities of the target, the groups and the top tokens, then those tokens."""
    logits, weights = v.floats(step.target + row * step.target_stride), v.floats(scratch)
    at = job.results + 4 * row * (1 + job.n_groups + 2 * job.top)
    logprobs, top_ids = v.floats(at), v.ints(at) + 1 + job.n_groups + job.top

    count = job.vocabulary
    best = largest(logits, count)
    log_total = np.log(exponentiate(logits, count, best, np.float32(1), weights))
    logprobs[0] = logits[v.longs(job.requests)[row]] - best - log_total
    for group in range(job.n_groups):
        members, mass = v.floats(job.groups) + group * step.columns, v.splat(0.0)
        for i in range(0, count, LANES):
            mass = v.fma(v.load(weights + i), v.load(members + i), mass)
        logprobs[1 + group] = np.log(v.lane_sum(mass)) - log_total

    if job.top:
        ids = v.ints(scratch) + step.columns
        kept = shortlist(logits, count, job.top, ids, weights)
        for rank in range(job.top):
            place = position_of(logits, kept, largest(logits, kept))
            logprobs[1 + job.n_groups + rank] = logits[place] - best - log_total
            top_ids[rank] = ids[place] if kept else 0
            logits[place] = -np.inf
