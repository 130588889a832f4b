"""Causal attention over a cache. A task is one head of one sequence.

Each head has two planes in the cache, both made of panels, so that `multiply` serves for both
products: keys as [positions / 16][head_dim][16], then values as [head_dim / 64][positions][64].
"""

from typing import Any

import numpy as np

from gpt2kit.kernels import simd as v
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import FLOAT16, LINE_BYTES, multiply, whole_lines
from gpt2kit.kernels.isa import LANES, PANEL
from gpt2kit.kernels.maths import exponentiate, largest
from gpt2kit.kernels.records import RUN_BYTES, run_at

QUERY_ROWS = 12  # attended together
_ROWS_AHEAD = 6  # one head's share of the rows lies too far apart for the processor to fetch it unasked
_LARGEST_HALF = 65504.0
_SHORT_CACHE = 256  # positions: over too soon for a fetch just ahead to help, so the next task's is fetched


def scratch_bytes(positions: int, head_columns: int) -> int:
    """Scores, sums and totals for QUERY_ROWS, and one head's planes for a run that has no cache."""
    return 4 * (QUERY_ROWS * (positions + LANES + PANEL + LANES) + 2 * positions * head_columns)


@kernel
def _store(kind: int, address: int, stride: int, x: Any) -> None:
    """Puts 16 values in the cache, `stride` bytes apart."""
    if kind == FLOAT16:
        for_half = v.minimum(_LARGEST_HALF, v.maximum(-_LARGEST_HALF, v.load(x)))
        v.store_halves(address, stride, for_half)
    elif stride == 4:
        v.store(v.floats(address), v.load(x))
    else:
        for lane in range(LANES):
            v.floats(address + lane * stride)[0] = x[lane]


@kernel
def _halve(run: Any, start: int, size: int) -> None:
    for offset in range(start, start + size, 2 * LANES):
        _store(np.int64(FLOAT16), run.cache + offset, np.int64(2), v.floats(run.original + 2 * offset))


@kernel
def _catch_up(run: Any, keys: int, plane: int, head_columns: int) -> None:
    """Brings one head of a float16 copy up to date with its float32 original. Offsets are the copy's."""
    line, block, stale = LINE_BYTES[FLOAT16], 2 * LANES * head_columns, run.copied // LANES
    _halve(run, keys + stale * block, ((run.start + LANES - 1) // LANES - stale) * block)
    for panel in range(head_columns // PANEL):
        _halve(
            run, keys + plane + (panel * run.capacity + run.copied) * line, (run.start - run.copied) * line
        )


@kernel
def _planes(job: Any, step: Any, task: int, position_bytes: int) -> tuple[int, int]:
    """The addresses of a task's keys and values, if its run has a cache."""
    run = run_at(job.runs + task // step.heads * RUN_BYTES)
    plane = run.capacity * position_bytes
    keys = run.cache + (step.layer * step.heads + task % step.heads) * 2 * plane
    return keys, keys + plane


@kernel
def attend(job: Any, step: Any, task: int, scratch: int) -> None:
    run, head = run_at(job.runs + task // step.heads * RUN_BYTES), task % step.heads
    kind, stride, head_dim = step.kind, step.source_stride, step.width // step.heads
    head_columns = (head_dim + PANEL - 1) // PANEL * PANEL
    line = LINE_BYTES[kind]
    item, plane = line // PANEL, run.capacity * head_columns * line // PANEL

    scores_stride = 4 * ((run.capacity + PANEL - 1) // PANEL * PANEL + LANES)
    scores, sums = scratch, scratch + QUERY_ROWS * scores_stride
    totals = v.floats(sums) + QUERY_ROWS * PANEL
    keys = sums + 4 * QUERY_ROWS * (PANEL + LANES)
    if run.cache:
        keys, _ = _planes(job, step, task, head_columns * item)
    if run.original and run.copied < run.start:
        _catch_up(run, keys - run.cache, plane, head_columns)
    values, key_line = keys + plane, LANES * item
    next_keys, next_values = keys + head_columns * line, values + PANEL * line
    if run.cache and run.start < _SHORT_CACHE and task + 1 < job.n_runs * step.heads:
        next_keys, next_values = _planes(job, step, task + 1, head_columns * item)

    queries = step.source + run.first_row * stride + 4 * head * head_dim
    for i in range(run.rows):
        position, key = run.start + i, v.floats(queries + i * stride) + step.width
        key_at = keys + position // LANES * head_columns * key_line + position % LANES * item
        for j in range(0, head_dim, LANES):
            for part in range(3 if i + _ROWS_AHEAD < run.rows else 0):
                v.prefetch(queries + (i + _ROWS_AHEAD) * stride + 4 * (part * step.width + j))
            _store(kind, key_at + j * key_line, key_line, key + j)
            value_at = values + (j // PANEL * run.capacity + position) * line + j % PANEL * item
            _store(kind, value_at, item, key + step.width + j)

    # In the last block, only the rows that need a prediction go on.
    skipped = run.rows - run.outputs if step.outputs_only else 0
    first_out = run.first_output - skipped if step.outputs_only else run.first_row
    factor, none = np.float32(1 / np.sqrt(head_dim)), np.int64(0)
    for first in range(skipped, run.rows, QUERY_ROWS):
        rows = min(QUERY_ROWS, run.rows - first)
        seen = run.start + first + rows
        for position in range(0, seen, PANEL):
            offset = position * head_columns * item
            vectors = (min(PANEL, seen - position) + LANES - 1) // LANES
            panel = keys + offset, key_line, head_columns * key_line, vectors
            inputs, out = (queries + first * stride, stride), (scores + 4 * position, scores_stride)
            multiply(kind, rows, inputs, panel, head_dim, out, none, next_keys + offset, (none, none))

        for i in range(rows):
            row, visible = v.floats(scores + i * scores_stride), run.start + first + i + 1
            totals[i] = exponentiate(row, visible, largest(row, visible), factor, row)
            v.store(row + visible, v.splat(0.0))  # the later rows' tokens are this one's future

        for column in range(0, head_dim, PANEL):
            offset = column * run.capacity * item
            inputs, out = (scores, scores_stride), (sums, np.int64(4 * PANEL))
            panel = whole_lines(kind, values + offset)
            multiply(kind, rows, inputs, panel, seen, out, none, next_values + offset, (none, none))
            for i in range(rows):
                gathered, inverse = v.floats(sums) + i * PANEL, np.float32(1) / totals[i]
                target = v.floats(step.target + (first_out + first + i) * step.target_stride)
                for j in range(min(PANEL, head_dim - column)):
                    target[head * head_dim + column + j] = gathered[j] * inverse
