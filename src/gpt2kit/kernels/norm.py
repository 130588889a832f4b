"""Layer norm, fused with quantization: it makes rows ready for a linear layer. A task is a few rows."""

from typing import NamedTuple

import numpy as np

from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import dot, prefetch_rows
from gpt2kit.kernels.intrinsics import Address, Pointer, floats, longs
from gpt2kit.kernels.isa import LANES
from gpt2kit.kernels.microkernel import FLOAT32, INPUT_BYTES, LINE_INPUTS
from gpt2kit.kernels.quantize import Activations, quantize_row
from gpt2kit.kernels.records import Rows, padded, row_at, rows_from

ROWS_PER_TASK = 2


class Norm(NamedTuple):
    x: Rows  # [rows, width], padded with zeros to whole panels
    width: int
    epsilon: float
    gain: Address  # [width]
    shift: Address  # [width]
    out: Activations  # [rows, width]
    normalises: bool = True  # if not, it only scales, shifts and quantizes
    row_indices: Address = 0  # int64: which rows of x to read, if not all in order
    mean_column: Address = 0  # [width], if it was taken out of the weights: out.offsets = out @ mean_column


@kernel
def _moments(x: Pointer, width: int, epsilon: float) -> tuple[np.float32, np.float32]:
    """The mean, and one over the standard deviation."""
    total = simd.splat(0.0)
    for j in range(0, width, LANES):
        total += simd.load(x + j)
    mean = np.float32(simd.lane_sum(total) / width)
    total = simd.splat(0.0)
    for j in range(0, width, LANES):
        centred = simd.where(simd.first_lanes(width - j), simd.load(x + j) - mean, 0.0)
        total = simd.fma(centred, centred, total)
    return mean, np.float32(1 / np.sqrt(simd.lane_sum(total) / width + epsilon))


@kernel
def norm(op: Norm, task: int, rows: int, scratch: Address) -> None:
    """out = (x - mean) / sqrt(variance + epsilon) * gain + shift, over each row."""
    columns = padded(op.width)
    out_bytes = columns // LINE_INPUTS[op.out.format] * INPUT_BYTES[op.out.format]
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        source = rows_from(op.x, longs(op.row_indices)[row] if op.row_indices else row, 0)
        prefetch_rows(1, source, 4 * columns, False)
        prefetch_rows(1, rows_from(op.out.rows, row, 0), out_bytes, True)
        x = floats(source.address)
        out = floats(row_at(op.out.rows, row) if op.out.format == FLOAT32 else scratch)
        mean, factor = _moments(x, op.width, op.epsilon) if op.normalises else (np.float32(0), np.float32(1))
        for j in range(0, columns, LANES):
            normed = (simd.load(x + j) - mean) * factor
            simd.store(
                out + j, simd.fma(normed, simd.load(floats(op.gain) + j), simd.load(floats(op.shift) + j))
            )
        if op.mean_column:
            floats(op.out.offsets)[row] = dot(out, floats(op.mean_column), columns)
        if op.out.format != FLOAT32:
            quantize_row(out, columns, op.out, row, row_at(op.x, min(row + 1, rows - 1)))
