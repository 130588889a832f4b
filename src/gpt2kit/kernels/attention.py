"""Causal attention over a paged KV cache. A task is one head of one sequence.

out[rows, head_dim] = softmax(queries[rows, head_dim] @ keys[seen, head_dim].T / sqrt(head_dim)) @ values
"""

from typing import NamedTuple

import numpy as np

from gpt2kit.kernels import kv_pages, simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import gemm, prefetch_rows
from gpt2kit.kernels.intrinsics import Address, Pointer, floats, longs
from gpt2kit.kernels.isa import LANES, PANEL
from gpt2kit.kernels.kv_pages import PAGE, HeadCache
from gpt2kit.kernels.microkernel import FLOAT32
from gpt2kit.kernels.records import Rows, ceil_div, padded, reader, row_at, rows_from
from gpt2kit.kernels.softmax import exponentiate
from gpt2kit.kernels.top_k import largest

_QUERY_ROWS = 12  # attended together
_ROWS_AHEAD = 6  # one head's share of the rows lies too far apart for the processor to prefetch it unasked
_SHORT_CACHE = 256  # positions: over too soon to prefetch just ahead, so the next task's is prefetched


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


class Attention(NamedTuple):
    qkv: Rows  # [rows, 3, heads, head_dim]
    heads: int
    head_dim: int
    layer: int
    format: int  # of the cache
    outputs_only: bool  # attend only from the rows that need a prediction, and write those side by side
    out: Rows  # [rows, heads, head_dim]


class _Ahead(NamedTuple):
    """What to prefetch while reading a page: the page `lead` further on in `head`, up to its `last`."""

    head: HeadCache
    lead: int
    last: int


def scratch_bytes(positions: int, head_dim: int) -> int:
    """Room for a few rows' scores and sums, and one head's keys and values for a span that has no pages."""
    scores_and_sums = _QUERY_ROWS * (padded(positions) + PANEL + 2 * LANES)
    return 4 * (scores_and_sums + 2 * padded(positions) * padded(head_dim))


@kernel
def attend(op: Attention, spans: Address, n_spans: int, task: int, scratch: Address) -> None:
    """Add the span's keys and values to the cache, and then attend, a few rows at a time."""
    span, number = _task(op, spans, n_spans, task)
    scores = Rows(scratch, 4 * (padded(span.start + span.rows) + LANES))
    sums = Rows(row_at(scores, _QUERY_ROWS), 4 * PANEL)
    totals = floats(row_at(sums, _QUERY_ROWS))
    head = _head_cache(op, op.format, span.pages, number, row_at(sums, _QUERY_ROWS) + 4 * LANES)
    if span.originals and span.copied < span.start:
        original = _head_cache(op, FLOAT32, span.originals, number, 0)
        kv_pages.copy_as_float16(head, original, span.copied, span.start)
    queries = _queries(op, span, number)
    width = op.heads * op.head_dim
    for row in range(span.rows):
        if row + _ROWS_AHEAD < span.rows:
            _prefetch_qkv(op, rows_from(queries, row + _ROWS_AHEAD, 0), 1)
        query = floats(row_at(queries, row))
        kv_pages.append(head, span.start + row, query + width, query + 2 * width)

    next_span, next_number = _task(op, spans, n_spans, (task + 1) % (n_spans * op.heads))
    _prefetch_qkv(op, _queries(op, next_span, next_number), min(next_span.rows, _ROWS_AHEAD))
    ahead = _Ahead(head, 1, (span.start + span.rows - 1) // PAGE)
    if span.start < _SHORT_CACHE and next_span.pages:
        ahead = _Ahead(
            _head_cache(op, op.format, next_span.pages, next_number, 0), 0, next_span.start // PAGE
        )

    skipped = span.rows - span.outputs if op.outputs_only else 0
    first_out = span.first_output - skipped if op.outputs_only else span.first_row
    factor = np.float32(1 / np.sqrt(op.head_dim))
    for first in range(skipped, span.rows, _QUERY_ROWS):
        rows = min(_QUERY_ROWS, span.rows - first)
        seen = span.start + first + rows
        out = rows_from(op.out, first_out + first, 4 * number * op.head_dim)
        prefetch_rows(rows, out, 4 * op.head_dim, True)
        _times_keys(rows, rows_from(queries, first, 0), head, seen, ahead, scores)
        for i in range(rows):
            totals[i] = _masked_softmax(span, first + i, floats(row_at(scores, i)), factor)
        for column in range(0, op.head_dim, PANEL):
            _times_values(rows, scores, head, seen, column, ahead, sums)
            for i in range(rows):
                inverse = np.float32(1) / totals[i]
                for j in range(min(PANEL, op.head_dim - column)):
                    floats(row_at(out, i))[column + j] = floats(row_at(sums, i))[j] * inverse


@kernel
def _times_keys(rows: int, queries: Rows, head: HeadCache, seen: int, ahead: _Ahead, scores: Rows) -> None:
    """scores[rows, seen] = queries @ keys.T"""
    for page in range(ceil_div(seen, PAGE)):
        later = kv_pages.values_at(head, 0, 0)
        if page + ahead.lead <= ahead.last:
            later = kv_pages.keys_at(ahead.head, page + ahead.lead)
        keys = kv_pages.key_panel(head, page, seen)
        gemm(rows, queries, keys, rows_from(scores, 0, 4 * page * PAGE), False, later, Rows(0, 0))


@kernel
def _times_values(
    rows: int, weights: Rows, head: HeadCache, seen: int, column: int, ahead: _Ahead, sums: Rows
) -> None:
    """sums[rows, 64] = weights[rows, seen] @ values[seen, column : column + 64]"""
    for page in range(ceil_div(seen, PAGE)):
        later = kv_pages.values_at(head, 0, padded(head.head_dim))  # where the next head's keys start
        if page + ahead.lead <= ahead.last:
            later = kv_pages.values_at(ahead.head, page + ahead.lead, column)
        values = kv_pages.value_panel(head, page, seen, column)
        gemm(rows, rows_from(weights, 0, 4 * page * PAGE), values, sums, page > 0, later, Rows(0, 0))


@kernel
def position_of(span: Span, row: int) -> int:
    """A row of a tree lies in the cache at its place among the rows, but its position is its depth."""
    node = row - (span.rows - span.outputs)
    if span.ancestors and node > 0:
        return span.start + row - node + simd.count_lanes(longs(span.ancestors)[node]) - 1
    return span.start + row


@kernel
def _masked_softmax(span: Span, row: int, scores: Pointer, factor: np.float32) -> np.float32:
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


@kernel
def _task(op: Attention, spans: Address, n_spans: int, task: int) -> tuple[Span, int]:
    """A task's sequence and head. They go in the order of memory, unless the sequences are long.

    Then they go head by head, so that a prefix that they share is read from memory only once.
    """
    if read_span(spans, n_spans // 2).start < 2 * PAGE:
        return read_span(spans, task // op.heads), task % op.heads
    return read_span(spans, task % n_spans), task // n_spans


@kernel
def _head_cache(op: Attention, format: int, pages: Address, number: int, scratch: Address) -> HeadCache:
    offset = (op.layer * op.heads + number) * 2 * kv_pages.key_bytes(format, op.head_dim)
    return HeadCache(format, op.head_dim, pages, offset if pages else scratch)


@kernel
def _queries(op: Attention, span: Span, number: int) -> Rows:
    return rows_from(op.qkv, span.first_row, 4 * number * op.head_dim)


@kernel
def _prefetch_qkv(op: Attention, queries: Rows, rows: int) -> None:
    for part in range(3):
        prefetch_rows(rows, rows_from(queries, 0, 4 * part * op.heads * op.head_dim), 4 * op.head_dim, False)
