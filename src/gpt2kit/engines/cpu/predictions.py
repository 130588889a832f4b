"""Kernels that reduce a row of logits where it lies. A task is one row."""

from typing import Any

import numpy as np

from gpt2kit.engines.cpu import vectors as v
from gpt2kit.engines.cpu.compiler import kernel
from gpt2kit.engines.cpu.drawing import draw
from gpt2kit.engines.cpu.maths import Pointer, exponentiate, largest, position_of, shortlist
from gpt2kit.engines.cpu.records import DRAW_BYTES, draw_at
from gpt2kit.engines.cpu.target import ACTIVATION_OFFSET, LANES

_CACHE_LINE = 64
_FETCH_AHEAD = 4  # tokens


@kernel
def _rescore(step: Any, row: int, logits: Pointer, ids: Pointer, count: int) -> None:
    """Gives the tokens that the 4-bit head chose the very logits that the 8-bit head would."""
    width, row_scale = step.width, v.floats(step.row_scales)[row]
    x = v.signed_bytes(step.source + row * step.source_stride)
    for i in range(count):
        later = ids[min(i + _FETCH_AHEAD, count - 1)]
        for offset in range(0, width, _CACHE_LINE):
            v.prefetch(step.weights + later * width + offset)
        v.prefetch(step.scales + 4 * later)
        v.prefetch(step.bias + 4 * later)
        weights, total = v.signed_bytes(step.weights + ids[i] * width), np.int32(0)
        for j in range(width):
            total = np.int32(total + np.int8(x[j] ^ ACTIVATION_OFFSET) * weights[j])
        scale, bias = v.floats(step.scales)[ids[i]] * row_scale, v.floats(step.bias)[ids[i]]
        logits[i] = v.first_lane(v.fma(v.splat(total), scale, bias))  # rounded as `project` rounds


@kernel
def narrow(job: Any, step: Any, row: int, scratch: int) -> None:
    """Leaves the best logits at the front of the row and their tokens in `job.ids`, or the one drawn."""
    logits = v.floats(step.target + row * step.target_stride)
    ids = v.ints(job.ids + row * step.target_stride)
    keep, count, rule = v.longs(job.requests)[row], job.vocabulary, draw_at(job.draws + row * DRAW_BYTES)
    if keep:
        count = shortlist(logits, count, keep, ids, v.floats(scratch))
        if step.weights:
            _rescore(step, row, logits, ids, count)
    if rule.temperature >= 0:
        token = draw(rule, logits, ids, keep > 0, count, scratch)
        logits[0], ids[0], count = np.nan if token < 0 else 0.0, token, 1
    v.longs(job.counts)[row] = count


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
