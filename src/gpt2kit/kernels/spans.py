"""One sequence's share of a pass, and which tokens each of its rows may see."""

from typing import NamedTuple

import numpy as np

from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.intrinsics import Address, Pointer, longs
from gpt2kit.kernels.records import reader
from gpt2kit.kernels.softmax import exponentiate
from gpt2kit.kernels.top_k import largest


class Span(NamedTuple):
    """One sequence's rows in a pass."""

    first_row: int
    rows: int
    first_output: int
    outputs: int  # how many of the last rows need a prediction
    ancestors: Address  # int64 [outputs], if those rows are a tree: a bit for each that a row may see
    start: int  # the position of the first row
    pages: Address  # int64: the address of each page. Without it, keys and values are not kept
    originals: Address  # the float32 pages that `pages` are a float16 copy of, if they are
    copied: int  # how many positions of that copy are up to date


read_span = reader(Span)


@kernel
def position_of(span: Span, row: int) -> int:
    """A row of a tree lies in the cache at its place among the rows, but its position is its depth."""
    node = row - (span.rows - span.outputs)
    if span.ancestors and node > 0:
        return span.start + row - node + simd.count_lanes(longs(span.ancestors)[node]) - 1
    return span.start + row


@kernel
def masked_softmax(span: Span, row: int, scores: Pointer, factor: np.float32) -> np.float32:
    """Turn a row's scores into softmax's numerators, with 0 for what it may not see. Gives their sum.

    With tree attention, the ancestors' scores are first put side by side. So the sum is taken in the same
    order as if the branch had been run alone, and is the same bit for bit.
    """
    slot = span.start + row
    position = position_of(span, row)
    root = span.start + span.rows - span.outputs
    ancestors = longs(span.ancestors)[slot - root] if position < slot else 0
    if ancestors:
        packed = root
        for node in range(slot - root + 1):
            if ancestors & 1 << node:
                scores[packed] = scores[root + node]
                packed += 1
    total = exponentiate(scores, position + 1, largest(scores, position + 1), factor, scores)
    if ancestors:
        for node in range(slot - root, -1, -1):
            if ancestors & 1 << node:
                scores[root + node] = scores[position]
                position -= 1
            else:
                scores[root + node] = 0
    simd.store(scores + slot + 1, simd.splat(0.0))  # the later rows' tokens are this one's future
    return total
