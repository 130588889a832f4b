"""The softmax of rows of logits, in place, with what scoring and training need to know of each row.

    softmax = exp(logits - top) / total,    total = sum(exp(logits - top)),    top = max(logits)
    entropy = log(total) - sum(exp(logits - top) * (logits - top)) / total

The sums are taken online: when a later block has a higher top, what has been summed so far is scaled down.
A program is one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOGITS_PER_BLOCK = 8192
WARPS = 16


def softmax_in_place(logits: Tensor) -> Tensor:
    """Gives each row's top, log(total) and entropy, as float32 [rows, 3]."""
    rows, columns = logits.shape
    statistics = logits.new_empty(rows, 3, dtype=torch.float32)
    block = min(LOGITS_PER_BLOCK, triton.next_power_of_2(columns))
    _softmax[(rows,)](logits, statistics, logits.stride(0), columns, block, num_warps=WARPS)
    return statistics


@triton.jit
def _softmax(
    logits: tl.tensor, statistics: tl.tensor, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * STRIDE
    top = -1e30  # stands for -inf, which would give NaN when subtracted from itself
    totals = tl.zeros([BLOCK], tl.float32)
    moments = tl.zeros([BLOCK], tl.float32)  # the sums in the entropy
    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < COLUMNS, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        shrink = tl.exp(top - new_top)
        weights = tl.exp(x - new_top)
        moments = (moments + totals * (top - new_top)) * shrink
        moments += tl.where(weights > 0, weights * (x - new_top), 0.0)
        totals = totals * shrink + weights
        top = new_top
    total = tl.sum(totals)
    tl.store(statistics + 3 * row, top)
    tl.store(statistics + 3 * row + 1, tl.log(total))
    tl.store(statistics + 3 * row + 2, tl.log(total) - tl.sum(moments) / total)

    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < COLUMNS).to(tl.float32)
        tl.store(logits + columns, tl.exp(x - top) / total, columns < COLUMNS)
