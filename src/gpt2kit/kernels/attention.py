"""Causal attention over a paged KV cache. A task is one head of one sequence.

    out[rows, head_dim] = softmax(queries[rows, head_dim] @ keys[seen, head_dim].T / sqrt(head_dim)) @ values

A page holds 64 positions of every layer and head. Each head's part is made of panels, so that GEMM serves
for both products: keys as [4][head_dim][16 positions], then values as [head_dim / 64][64 positions][64].
"""

from typing import NamedTuple

import numpy as np

from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import dense_panel, gemm, prefetch_rows
from gpt2kit.kernels.intrinsics import Address, Pointer, floats, longs, prefetch
from gpt2kit.kernels.isa import LANES, PANEL
from gpt2kit.kernels.microkernel import FLOAT16, LINE_BYTES, Panel
from gpt2kit.kernels.records import Rows, ceil_div, padded, reader, row_at, rows_from
from gpt2kit.kernels.softmax import exponentiate
from gpt2kit.kernels.top_k import largest

PAGE = PANEL  # positions
_QUERY_ROWS = 12  # attended together
_ROWS_AHEAD = 6  # one head's share of the rows lies too far apart for the processor to prefetch it unasked
_LARGEST_HALF = 65504.0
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


class _Head(NamedTuple):
    """Where one head's keys and values lie."""

    pages: Address
    offset: int  # within each page. Without `pages`, the address of them all, one page after another
    half: int  # the bytes of one page's keys, or of its values


def scratch_bytes(positions: int, head_dim: int) -> int:
    """Room for a few rows' scores and sums, and one head's keys and values for a span that has no pages."""
    return 4 * (
        _QUERY_ROWS * (padded(positions) + PANEL + 2 * LANES) + 2 * padded(positions) * padded(head_dim)
    )


@kernel
def _head_of(op: Attention, span: Span, head: int, scratch: Address) -> _Head:
    half = padded(op.head_dim) * LINE_BYTES[op.format]
    return _Head(span.pages, (op.layer * op.heads + head) * 2 * half if span.pages else scratch, half)


@kernel
def _keys(head: _Head, page: int) -> Address:
    return head.offset + (longs(head.pages)[page] if head.pages else page * 2 * head.half)


@kernel
def _store(format: int, address: Address, stride: int, x: Pointer) -> None:
    """Put 16 values in the cache, `stride` bytes apart."""
    if format == FLOAT16:
        simd.store_halves(
            address, stride, simd.minimum(_LARGEST_HALF, simd.maximum(-_LARGEST_HALF, simd.load(x)))
        )
    elif stride == 4:
        simd.store(floats(address), simd.load(x))
    else:
        for lane in range(LANES):
            floats(address + lane * stride)[0] = x[lane]


@kernel
def _update_copy(span: Span, head: _Head) -> None:
    """Bring a float16 copy up to date with its float32 original, 16 positions at a time."""
    original = _Head(span.originals, 2 * head.offset, 2 * head.half)
    for block in range(span.copied // LANES, ceil_div(span.start, LANES)):
        page, quarter = divmod(block, PAGE // LANES)
        keys = quarter * head.half // 4
        for offset in range(keys, keys + head.half // 4, 2 * LANES):
            _store(FLOAT16, _keys(head, page) + offset, 2, floats(_keys(original, page) + 2 * offset))
        size = LANES * LINE_BYTES[FLOAT16]
        for values in range(head.half + quarter * size, 2 * head.half, 4 * size):
            for offset in range(values, values + size, 2 * LANES):
                _store(FLOAT16, _keys(head, page) + offset, 2, floats(_keys(original, page) + 2 * offset))


@kernel
def _append(op: Attention, span: Span, queries: Rows, head: _Head) -> None:
    """Add the span's keys and values to the cache."""
    width = op.heads * op.head_dim
    item = LINE_BYTES[op.format] // PANEL
    for row in range(span.rows):
        page, slot = divmod(span.start + row, PAGE)
        key = floats(row_at(queries, row)) + width
        key_at = _keys(head, page) + slot // LANES * head.half // 4 + slot % LANES * item
        values = _keys(head, page) + head.half
        for j in range(0, op.head_dim, LANES):
            if row + _ROWS_AHEAD < span.rows:
                for part in range(3):
                    prefetch(row_at(queries, row + _ROWS_AHEAD) + 4 * (part * width + j))
            _store(op.format, key_at + j * LANES * item, LANES * item, key + j)
            value_at = values + ((j // PANEL * PAGE + slot) * PANEL + j % PANEL) * item
            _store(op.format, value_at, item, key + width + j)


@kernel
def position_of(span: Span, row: int) -> int:
    """A row of a tree lies in the cache at its place among the rows, but its position is its depth."""
    node = row - (span.rows - span.outputs)
    if span.ancestors and node > 0:
        return span.start + row - node + simd.count_lanes(longs(span.ancestors)[node]) - 1
    return span.start + row


@kernel
def _weigh(span: Span, row: int, scores: Pointer, factor: np.float32) -> np.float32:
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
            scores[packed] = scores[root + node]
            packed += ancestors >> node & 1
    total = exponentiate(scores, position + 1, largest(scores, position + 1), factor, scores)
    if ancestors:
        for node in range(slot - root, -1, -1):
            is_visible = ancestors >> node & 1
            scores[root + node] = scores[position] if is_visible else 0
            position -= is_visible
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
def attend(op: Attention, spans: Address, n_spans: int, task: int, scratch: Address) -> None:
    span, number = _task(op, spans, n_spans, task)
    positions = padded(span.start + span.rows)
    scores = Rows(scratch, 4 * (positions + LANES))
    sums = Rows(row_at(scores, _QUERY_ROWS), 4 * PANEL)
    totals = floats(row_at(sums, _QUERY_ROWS))
    head = _head_of(op, span, number, row_at(sums, _QUERY_ROWS) + 4 * LANES)
    queries = rows_from(op.qkv, span.first_row, 4 * number * op.head_dim)
    if span.originals and span.copied < span.start:
        _update_copy(span, head)
    _append(op, span, queries, head)

    # What to prefetch while reading page p: page p + lead of `later`.
    following, its_number = _task(op, spans, n_spans, (task + 1) % (n_spans * op.heads))
    for part in range(3):
        offset = 4 * (part * op.heads + its_number) * op.head_dim
        rows_ahead = rows_from(op.qkv, following.first_row, offset)
        prefetch_rows(min(following.rows, _ROWS_AHEAD), rows_ahead, 4 * op.head_dim, False)
    later, lead, last = head, 1, positions // PAGE - 1
    if span.start < _SHORT_CACHE and following.pages:
        later = _head_of(op, following, its_number, 0)
        lead, last = 0, following.start // PAGE

    skipped = span.rows - span.outputs if op.outputs_only else 0
    first_out = span.first_output - skipped if op.outputs_only else span.first_row
    key_line = LINE_BYTES[op.format] * LANES // PANEL
    factor = np.float32(1 / np.sqrt(op.head_dim))
    for first in range(skipped, span.rows, _QUERY_ROWS):
        rows = min(_QUERY_ROWS, span.rows - first)
        seen = span.start + first + rows
        results = rows_from(op.out, first_out + first, 4 * number * op.head_dim)
        prefetch_rows(rows, results, 4 * op.head_dim, True)
        for page in range(ceil_div(seen, PAGE)):
            vectors = ceil_div(min(PAGE, seen - page * PAGE), LANES)
            keys = Panel(op.format, _keys(head, page), op.head_dim, key_line, head.half // 4, vectors)
            ahead = _keys(later, page + lead) if page + lead <= last else _keys(head, 0) + head.half
            part = rows_from(scores, 0, 4 * page * PAGE)
            gemm(rows, rows_from(queries, first, 0), keys, part, False, ahead, Rows(0, 0))

        for i in range(rows):
            totals[i] = _weigh(span, first + i, floats(row_at(scores, i)), factor)

        for column in range(0, op.head_dim, PANEL):
            offset = head.half + column * LINE_BYTES[op.format]
            for page in range(ceil_div(seen, PAGE)):
                values = dense_panel(op.format, _keys(head, page) + offset, min(PAGE, seen - page * PAGE))
                ahead = (
                    _keys(later, page + lead) + offset
                    if page + lead <= last
                    else _keys(head, 0) + 2 * head.half
                )
                gemm(rows, rows_from(scores, 0, 4 * page * PAGE), values, sums, page > 0, ahead, Rows(0, 0))
            for i in range(rows):
                out = floats(row_at(results, i)) + column
                inverse = np.float32(1) / totals[i]
                for j in range(min(PANEL, op.head_dim - column)):
                    out[j] = floats(row_at(sums, i))[j] * inverse
