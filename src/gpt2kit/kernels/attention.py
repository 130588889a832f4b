"""Causal attention over a paged KV cache.

    out[rows, head_dim] = softmax(queries[rows, head_dim] @ keys[seen, head_dim].T / sqrt(head_dim)) @ values

A task is one head of one sequence. A long prompt's few heads would leave threads idle, so its queries are
split between several tasks, as in FlashAttention-2. They all read its keys and values, so those are added
to the cache in a step of their own.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from gpt2kit.kernels import kv_pages
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import gemm, prefetch_rows
from gpt2kit.kernels.intrinsics import Address, floats
from gpt2kit.kernels.isa import LANES, PANEL
from gpt2kit.kernels.kv_pages import PAGE, HeadCache
from gpt2kit.kernels.microkernel import FLOAT32
from gpt2kit.kernels.records import Rows, ceil_div, padded, row_at, rows_from
from gpt2kit.kernels.spans import Span, masked_softmax, read_span

_QUERY_ROWS = 12  # attended together
_LONG_SPAN = 2 * PAGE  # rows, from which a span's queries are split
_QUERY_SPLITS = 4  # with twelve heads, even shares for 2, 3, 4, 6, 8, 12, 16 or 24 threads
_ROWS_AHEAD = 6  # one head's share of the rows lies too far apart for the processor to prefetch it unasked
_SHORT_CACHE = 256  # positions: over too soon to prefetch just ahead, so the next task's is prefetched


class Attention(NamedTuple):
    qkv: Rows  # [rows, 3, heads, head_dim]
    heads: int
    head_dim: int
    layer: int
    format: int  # of the cache
    outputs_only: bool  # attend only from the rows that need a prediction, and write those side by side
    out: Rows  # [rows, heads, head_dim]
    uncached: Rows  # [heads, `uncached_bytes`]: the keys and values of long spans that have no pages


class AppendKV(NamedTuple):
    """The step before an `Attention`."""

    attention: Attention


class _Ahead(NamedTuple):
    """What to prefetch while reading a page: the page `lead` further on in `head`, up to its `last`."""

    head: HeadCache
    lead: int
    last: int


class _Scratch(NamedTuple):
    """A thread's working memory."""

    scores: Rows  # [_QUERY_ROWS, seen]
    sums: Rows  # [_QUERY_ROWS, 64]
    totals: Address  # [_QUERY_ROWS], softmax's denominators
    cache: Address  # one head's keys and values, for a short span without pages


def scratch_bytes(positions: int, head_dim: int) -> int:
    """Room for a `_Scratch`."""
    scores_and_sums = _QUERY_ROWS * (padded(positions) + PANEL + 2 * LANES)
    return 4 * (scores_and_sums + 2 * _LONG_SPAN * padded(head_dim))


def uncached_bytes(rows: int, head_dim: int) -> int:
    """Room for one head's keys and values of all the long spans in a pass of so many rows."""
    return _uncached_page(rows) * 4 * 2 * PAGE * padded(head_dim)


def query_splits(longest_span: int) -> int:
    """How many tasks of `attend` each head of a span has. Above one, `append_long` must run first."""
    return _QUERY_SPLITS if longest_span >= _LONG_SPAN else 1


@kernel
def append_long(op: Attention, spans: Address, n_spans: int, task: int) -> None:
    """Add some rows of one head to the cache, if their span is long."""
    head_task, split = divmod(task, _QUERY_SPLITS)
    span, number = _task(op, spans, n_spans, head_task)
    if span.rows >= _LONG_SPAN:
        first = span.rows * split // _QUERY_SPLITS
        end = span.rows * (split + 1) // _QUERY_SPLITS
        _append(op, span, number, _span_cache(op, span, number, 0), first, end)


@kernel
def attend(op: Attention, spans: Address, n_spans: int, splits: int, task: int, memory: Address) -> None:
    """Attend from a short span, once it has been added to the cache, or from one split of a long one."""
    head_task, split = divmod(task, splits)
    span, number = _task(op, spans, n_spans, head_task)
    scratch = _lay_out(memory, span.start + span.rows)
    head = _span_cache(op, span, number, scratch.cache)
    ahead = _Ahead(head, 1, (span.start + span.rows - 1) // PAGE)
    skipped = span.rows - span.outputs if op.outputs_only else 0

    if span.rows >= _LONG_SPAN:
        stride = splits * _QUERY_ROWS  # the splits take turns, since later rows have more to see
        for first in range(skipped + split * _QUERY_ROWS, span.rows, stride):
            next_queries = rows_from(_queries(op, span, number), first + stride, 0)
            prefetch_rows(_QUERY_ROWS, next_queries, 4 * op.head_dim, False)
            _attend_rows(op, span, number, first, head, ahead, scratch)
    elif split == 0:
        _append(op, span, number, head, 0, span.rows)
        next_span, next_number = _task(op, spans, n_spans, (head_task + 1) % (n_spans * op.heads))
        _prefetch_qkv(op, _queries(op, next_span, next_number), min(next_span.rows, _ROWS_AHEAD))
        if span.start < _SHORT_CACHE and next_span.pages:
            ahead = _Ahead(_span_cache(op, next_span, next_number, 0), 0, next_span.start // PAGE)
        for first in range(skipped, span.rows, _QUERY_ROWS):
            _attend_rows(op, span, number, first, head, ahead, scratch)


@kernel
def _attend_rows(
    op: Attention, span: Span, number: int, first: int, head: HeadCache, ahead: _Ahead, scratch: _Scratch
) -> None:
    """The formula, for one head and a few of the span's rows from `first` on."""
    rows = min(_QUERY_ROWS, span.rows - first)
    seen = span.start + first + rows
    first_out = span.first_output - (span.rows - span.outputs) if op.outputs_only else span.first_row
    out = rows_from(op.out, first_out + first, 4 * number * op.head_dim)
    prefetch_rows(rows, out, 4 * op.head_dim, True)
    totals = floats(scratch.totals)
    factor = np.float32(1 / np.sqrt(op.head_dim))

    _times_keys(rows, rows_from(_queries(op, span, number), first, 0), head, seen, ahead, scratch.scores)
    for i in range(rows):
        totals[i] = masked_softmax(span, first + i, floats(row_at(scratch.scores, i)), factor)
    for column in range(0, op.head_dim, PANEL):
        _times_values(rows, scratch.scores, head, seen, column, ahead, scratch.sums)
        for i in range(rows):
            inverse = np.float32(1) / totals[i]
            for j in range(min(PANEL, op.head_dim - column)):
                floats(row_at(out, i))[column + j] = floats(row_at(scratch.sums, i))[j] * inverse


@kernel
def _append(op: Attention, span: Span, number: int, head: HeadCache, first: int, end: int) -> None:
    """Add one head's keys and values to the cache, for the span's rows from `first` to `end`."""
    if first == 0 and span.originals and span.copied < span.start:
        original = _head_cache(op, FLOAT32, span.originals, number)
        kv_pages.copy_as_float16(head, original, span.copied, span.start)
    queries = _queries(op, span, number)
    width = op.heads * op.head_dim
    for row in range(first, end):
        if row + _ROWS_AHEAD < span.rows:
            _prefetch_qkv(op, rows_from(queries, row + _ROWS_AHEAD, 0), 1)
        query = floats(row_at(queries, row))
        kv_pages.append(head, span.start + row, query + width, query + 2 * width)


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
def _lay_out(memory: Address, positions: int) -> _Scratch:
    scores = Rows(memory, 4 * (padded(positions) + LANES))
    sums = Rows(row_at(scores, _QUERY_ROWS), 4 * PANEL)
    totals = row_at(sums, _QUERY_ROWS)
    return _Scratch(scores, sums, totals, totals + 4 * LANES)


@kernel
def _task(op: Attention, spans: Address, n_spans: int, task: int) -> tuple[Span, int]:
    """A task's sequence and head. They go in the order of memory, unless the sequences are long.

    Then they go head by head, so that a prefix that they share is read from memory only once.
    """
    if read_span(spans, n_spans // 2).start < 2 * PAGE:
        return read_span(spans, task // op.heads), task % op.heads
    return read_span(spans, task % n_spans), task // n_spans


@kernel
def _head_cache(op: Attention, format: int, pages: Address, number: int) -> HeadCache:
    offset = (op.layer * op.heads + number) * 2 * kv_pages.key_bytes(format, op.head_dim)
    return HeadCache(format, op.head_dim, pages, offset)


@kernel
def _span_cache(op: Attention, span: Span, number: int, scratch: Address) -> HeadCache:
    """Without pages, keys and values lie in the thread's `scratch`, unless several tasks read them."""
    if span.pages:
        return _head_cache(op, op.format, span.pages, number)
    if span.rows < _LONG_SPAN:
        return HeadCache(op.format, op.head_dim, 0, scratch)
    offset = _uncached_page(span.first_row) * 2 * kv_pages.key_bytes(op.format, op.head_dim)
    return HeadCache(op.format, op.head_dim, 0, row_at(op.uncached, number) + offset)


@register_jitable
def _uncached_page(row: int) -> int:
    """Where a long span that starts at this row of a pass goes. Its whole pages are under twice its rows."""
    return 2 * row // PAGE


@kernel
def _queries(op: Attention, span: Span, number: int) -> Rows:
    return rows_from(op.qkv, span.first_row, 4 * number * op.head_dim)


@kernel
def _prefetch_qkv(op: Attention, queries: Rows, rows: int) -> None:
    for part in range(3):
        prefetch_rows(rows, rows_from(queries, 0, 4 * part * op.heads * op.head_dim), 4 * op.head_dim, False)
