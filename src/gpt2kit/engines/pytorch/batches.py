"""Lays runs of any lengths out as rectangles of bounded size. All of it is NumPy, on the host."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpt2kit.engines.protocol import Run
from gpt2kit.engines.pytorch.pages import PAGE, SPARE_PAGE, PagedCache, pages_for

Indices = NDArray[np.int64]

STEP_TOKENS = 8  # a run this short, after a prompt, takes the next-token step: a row for each token
STEP_ROWS = 256
PASS_TOKENS = 4096  # new tokens in one pass, padding included
PASS_CACHED = 65536  # cached tokens that one pass reads
FREE_PADDING = 128  # tokens of padding that cost less than another pass


class Shape(NamedTuple):
    rows: int
    time: int
    pages: int  # 0: every row starts a sequence, so nothing is read from the cache


class Batch(NamedTuple):
    """One pass through the model."""

    tokens: Indices  # [rows, time]
    positions: Indices  # [rows, time]
    slots: Indices  # [rows, time], where in the pool each token's key and value go
    table: Indices  # [rows, pages], the pages that each row reads
    picks: Indices  # the tokens that need a prediction, counted along the rows
    outputs: Indices  # each pick's place among the predictions of the whole call

    @property
    def shape(self) -> Shape:
        return Shape(self.tokens.shape[0], self.tokens.shape[1], self.table.shape[1])

    def packed(self, shape: Shape | None = None) -> Indices:
        """The inputs as one array, for one copy to the device. A larger `shape` pads rows and pages."""
        rows, time, pages = shape or self.shape
        packed = np.zeros(rows * (3 * time + pages), np.int64)  # token 0, at position 0 of SPARE_PAGE
        inputs, table = packed[: 3 * rows * time].reshape(3, rows, time), packed[3 * rows * time :]
        inputs[:, : len(self.tokens)] = self.tokens, self.positions, self.slots
        table.reshape(rows, pages)[: len(self.table), : self.table.shape[1]] = self.table
        return packed


class _Row(NamedTuple):
    cache: PagedCache | None
    tokens: Sequence[int]
    start: int
    outputs: range  # places among the call's predictions, for the last tokens


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def plan(runs: Sequence[Run]) -> Iterator[Batch]:
    """Batches to run in order: next tokens together, then prompts grouped by length."""
    steps: list[_Row] = []
    fresh: list[_Row] = []
    continued: list[_Row] = []
    done = 0
    for run in runs:
        cache = cast(PagedCache | None, run.cache)
        start, count = cache.length if cache else 0, len(run.tokens)
        outputs = range(done, done + run.outputs)
        done += run.outputs
        if start and count <= STEP_TOKENS:
            # Each layer writes all its keys before it reads any, so a row sees the rows before it.
            silent = count - run.outputs
            for i, token in enumerate(run.tokens):
                wanted = outputs[i - silent : i - silent + 1] if i >= silent else range(0)
                steps.append(_Row(cache, (token,), start + i, wanted))
        elif cache or outputs:
            (continued if start else fresh).append(_Row(cache, run.tokens, start, outputs))

    if steps:
        span = PAGE * power_of_two(pages_for(max(row.start for row in steps) + 1))
        size = max(1, min(STEP_ROWS, PASS_CACHED // span))
        for first in range(0, len(steps), size):
            yield _lay_out(steps[first : first + size])
    for rows in (fresh, continued):
        yield from map(_lay_out, _similar_lengths(rows))


def _similar_lengths(rows: list[_Row]) -> Iterator[list[_Row]]:
    group: list[_Row] = []
    real = span = 0
    for row in sorted(rows, key=lambda row: -len(row.tokens)):
        count = len(row.tokens)
        if group:
            padded = (len(group) + 1) * len(group[0].tokens)
            cached = (len(group) + 1) * max(span, row.start + count)
            if padded > min(PASS_TOKENS, 1.25 * (real + count) + FREE_PADDING) or cached > PASS_CACHED:
                yield group
                group, real, span = [], 0, 0
        group.append(row)
        real, span = real + count, max(span, row.start + count)
    if group:
        yield group


def _lay_out(rows: list[_Row]) -> Batch:
    counts = np.array([len(row.tokens) for row in rows])
    starts = np.array([row.start for row in rows])
    time, pages = int(counts.max()), pages_for(int((starts + counts).max()))
    real = np.arange(time) < counts[:, None]  # padding comes last, so no real token looks at it
    tokens = np.zeros(real.shape, np.int64)
    tokens[real] = [token for row in rows for token in row.tokens]
    positions = np.where(real, starts[:, None] + np.arange(time), 0)

    uncached = np.full(pages, SPARE_PAGE)
    table = np.array([row.cache.pages[:pages] if row.cache else uncached for row in rows], np.int64)
    page_of_token = np.where(real, table[np.arange(len(rows))[:, None], positions // PAGE], SPARE_PAGE)
    slots = page_of_token * PAGE + positions % PAGE

    first_picked = counts - [len(row.outputs) for row in rows]
    picks = np.flatnonzero(real & (np.arange(time) >= first_picked[:, None]))
    outputs = np.array([place for row in rows for place in row.outputs], np.int64)
    return Batch(tokens, positions, slots, table if starts.any() else table[:, :0], picks, outputs)
