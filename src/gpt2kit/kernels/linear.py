"""Rows times a weight matrix, with its bias, activation or residual sum. A task is one panel."""

from typing import Any

import numpy as np

from gpt2kit.kernels import simd as v
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import FLOAT32, INPUT_BYTES, LINE_BYTES, MAX_ROWS, multiply, whole_lines
from gpt2kit.kernels.isa import ACTIVATION_OFFSET, LANES, PANEL, STREAMS, WEIGHT_OFFSET
from gpt2kit.kernels.maths import gelu, gelu_tanh
from gpt2kit.kernels.records import ADD, GELU, GELU_TANH, RELU

BLOCK_ROWS = 96  # rows that stay in the L2 cache while the panels go by
SUMS_STRIDE = 4 * PANEL
_FEW_ROWS = 36  # up to here, memory is as much the limit as arithmetic
_SHORT_PIECE = 64 if STREAMS == 1 else 96  # lines that stay in the L1 cache from one tile to the next
_LONG_PIECE = 768
_PREFETCH_BYTES = 4096


@kernel
def projection_tasks(step: Any, rows: int) -> int:
    return (rows + BLOCK_ROWS - 1) // BLOCK_ROWS * (step.columns // PANEL)


@kernel
def project(step: Any, task: int, all_rows: int, sums: int) -> None:
    kind, panels = step.kind, step.columns // PANEL
    blocks, block, column = (all_rows + BLOCK_ROWS - 1) // BLOCK_ROWS, task // panels, task % panels * PANEL
    first_row = all_rows * block // blocks
    rows = all_rows * (block + 1) // blocks - first_row

    lines = step.width * (4 if kind == FLOAT32 else 1) // INPUT_BYTES[kind]
    in_one_sweep = STREAMS == 1 and rows <= MAX_ROWS[kind]  # else the next piece is fetched during this one
    piece = lines if in_one_sweep else _SHORT_PIECE if rows <= _FEW_ROWS else _LONG_PIECE
    x = step.source + first_row * step.source_stride
    target, target_stride = step.target + first_row * step.target_stride + 4 * column, step.target_stride
    for offset in range(4 * column, 4 * (column + PANEL), 4 * LANES):
        v.prefetch(step.bias + offset)
        if kind != FLOAT32:
            v.prefetch(step.scales + offset)
            v.prefetch(step.column_sums + offset)
    for line in range(0, lines, piece):
        count = min(piece, lines - line)
        weights = step.weights + (column // PANEL * lines + line) * LINE_BYTES[kind]
        ahead = weights + (_PREFETCH_BYTES if in_one_sweep else min(piece, lines) * LINE_BYTES[kind])
        inputs = x + line * INPUT_BYTES[kind], step.source_stride
        results = target if line + count == lines else 0, target_stride
        panel, totals = whole_lines(kind, weights), (sums, np.int64(SUMS_STRIDE))
        multiply(kind, rows, inputs, panel, count, totals, line, ahead, results)

    finish, bias, scales = step.finish, v.floats(step.bias) + column, v.floats(step.scales) + column
    column_sums, row_scales = v.ints(step.column_sums) + column, v.floats(step.row_scales) + first_row
    for row in range(rows):
        out, at = v.floats(target + row * target_stride), sums + row * SUMS_STRIDE
        excess = WEIGHT_OFFSET * v.ints(step.row_sums)[first_row + row]
        for j in range(0, PANEL, LANES):
            if kind == FLOAT32:
                y = v.load(v.floats(at) + j) + v.load(bias + j)
            else:
                y = v.load_difference(v.ints(at) + j, column_sums + j, ACTIVATION_OFFSET, excess)
                y = v.fma(y, v.load(scales + j) * row_scales[row], v.load(bias + j))
            if finish == ADD:
                y += v.load(out + j)
            elif finish == GELU_TANH:
                y = gelu_tanh(y)
            elif finish == GELU:
                y = gelu(y)
            elif finish == RELU:
                y = v.maximum(0.0, y)
            v.store(out + j, y)
