"""Kernels that work on each token's vector alone. Rows are padded with zeros to whole panels."""

from typing import Any

import numpy as np

from gpt2kit.kernels import simd as v
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import FLOAT32
from gpt2kit.kernels.isa import ACTIVATION_OFFSET, LANES, PANEL, WEIGHT_OFFSET
from gpt2kit.kernels.maths import ROUNDER, Pointer, Vector
from gpt2kit.kernels.records import RUN_BYTES, run_at

ROWS_PER_TASK = 4


@kernel
def embed(job: Any, step: Any, task: int) -> None:
    run = run_at(job.runs + task * RUN_BYTES)
    for i in range(run.rows):
        row = run.first_row + i
        token = v.floats(step.weights) + v.longs(job.tokens)[row] * step.columns
        position = v.floats(step.bias) + (run.start + i) * step.columns
        out = v.floats(step.target + row * step.target_stride)
        for j in range(0, step.columns, LANES):
            v.store(out + j, v.load(token + j) + v.load(position + j))


@kernel
def gather(job: Any, step: Any) -> None:
    """Moves the rows that need a prediction to the front."""
    for index in range(job.n_runs if job.outputs < job.rows else 0):
        run = run_at(job.runs + index * RUN_BYTES)
        for i in range(run.outputs):
            row = v.floats(step.target + (run.first_row + run.rows - run.outputs + i) * step.target_stride)
            out = v.floats(step.target + (run.first_output + i) * step.target_stride)
            for j in range(0, step.columns, LANES):
                v.store(out + j, v.load(row + j))


@kernel
def _moments(x: Pointer, width: int, epsilon: float) -> tuple[Any, Any]:
    """The mean, and one over the deviation."""
    total = v.splat(0.0)
    for j in range(0, width, LANES):
        total += v.load(x + j)
    mean = np.float32(v.lane_sum(total) / width)
    total = v.splat(0.0)
    for j in range(0, width, LANES):
        centred = v.where(v.first_lanes(width - j), v.load(x + j) - mean, 0.0)
        total = v.fma(centred, centred, total)
    return mean, np.float32(1 / np.sqrt(v.lane_sum(total) / width + epsilon))


@kernel
def _size(x: Vector) -> Vector:
    """What must fit a byte. Where the weights are unsigned, that includes each pair's sum."""
    return v.maximum(abs(x), abs(v.pair_sums(x))) if WEIGHT_OFFSET else abs(x)


@kernel
def _quantise(x: Pointer, columns: int, out: Pointer, next_row: int) -> tuple[float, float]:
    """Rotates each 64 values, which spreads their outliers, and rounds them. Gives the scale and the sum."""
    peak = v.splat(1e-30)
    for j in range(0, columns, PANEL):
        for lane in range(j, j + PANEL, LANES):
            v.prefetch(next_row + 4 * lane)
        a, b = v.hadamard(v.load(x + j)), v.hadamard(v.load(x + j + LANES))
        c, d = v.hadamard(v.load(x + j + 2 * LANES)), v.hadamard(v.load(x + j + 3 * LANES))
        a, b, c, d = a + b, a - b, c + d, c - d
        a, b, c, d = a + c, b + d, a - c, b - d
        v.store(x + j, a)
        v.store(x + j + LANES, b)
        v.store(x + j + 2 * LANES, c)
        v.store(x + j + 3 * LANES, d)
        peak = v.maximum(peak, v.maximum(v.maximum(_size(a), _size(b)), v.maximum(_size(c), _size(d))))
    scale = v.lane_max(peak) / np.float32(127)
    inverse, total = np.float32(1) / scale, v.splat(0.0)
    for j in range(0, columns, LANES):
        rounded = v.fma(v.load(x + j), inverse, ROUNDER + ACTIVATION_OFFSET)
        v.store_low_bytes(out + j, rounded)
        if WEIGHT_OFFSET:
            total += rounded - ROUNDER
    return scale, v.lane_sum(total)


@kernel
def prepare(step: Any, task: int, rows: int, scratch: int) -> None:
    """Makes rows ready for a projection: layer norm or not, a scale and shift, and quantising or not."""
    gains, shifts, columns = v.floats(step.scales), v.floats(step.bias), step.columns
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        x = v.floats(step.source + (v.longs(step.picks)[row] if step.picks else row) * step.source_stride)
        target = step.target + row * step.target_stride
        out = v.floats(target if step.kind == FLOAT32 else scratch)
        mean, factor = np.float32(0), np.float32(1)
        if step.epsilon >= 0:
            mean, factor = _moments(x, step.width, step.epsilon)
        for j in range(0, columns, LANES):
            v.store(out + j, v.fma((v.load(x + j) - mean) * factor, v.load(gains + j), v.load(shifts + j)))
        if step.kind != FLOAT32:
            next_row = step.source + min(row + 1, rows - 1) * step.source_stride
            scale, total = _quantise(out, columns, v.signed_bytes(target), next_row)
            v.floats(step.row_scales)[row], v.ints(step.row_sums)[row] = scale, total
