"""Groups chunks of any lengths into forward passes: rectangles of bounded size. All NumPy, on the host.

A prefill reads many tokens of each sequence. A decode step reads one token a row.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt2kit.backends.protocol import BlockTable, Chunk

Indices = NDArray[np.int64]

PAGE_SIZE = 32  # tokens
PADDING_PAGE = 0  # the pool's first page is no sequence's: padding is written to it, and masked when read
MAX_DECODE_TOKENS = 8  # a chunk this short, after a prompt, joins the decode step: a row for each token
MAX_DECODE_ROWS = 256
MAX_NEW_TOKENS = 4096  # in one pass, padding included
MAX_CACHED_TOKENS = 65536  # that one pass reads
FREE_PADDING = 128  # tokens of padding that cost less than another pass


class PassShape(NamedTuple):
    rows: int
    time: int
    pages: int  # 0: a prefill in which every row starts a sequence, so nothing is read from the cache

    @property
    def is_decode(self) -> bool:
        return self.time == 1 and self.pages > 0

    def unpack(self, packed: Tensor) -> tuple[Tensor, ...]:
        """The tokens, positions, slots and page table in `ForwardPass.packed`, each flat."""
        return packed.split([self.rows * self.time] * 3 + [self.rows * self.pages])


class ForwardPass(NamedTuple):
    """The inputs of one pass through the model, and which of its results are wanted."""

    tokens: Indices  # [rows, time]
    positions: Indices  # [rows, time]
    slots: Indices  # [rows, time], where in the pool each token's key and value go
    page_table: Indices  # [rows, pages], the pages that each row reads
    wanted: Indices  # the tokens that give an output, counted along the rows
    outputs: Indices  # each one's place among the outputs of the whole call

    @property
    def shape(self) -> PassShape:
        return PassShape(self.tokens.shape[0], self.tokens.shape[1], self.page_table.shape[1])

    def at(self, step: int) -> "ForwardPass":
        """The inputs of one column alone."""
        column = np.s_[:, step : step + 1]
        return self._replace(
            tokens=self.tokens[column], positions=self.positions[column], slots=self.slots[column]
        )

    def packed(self, shape: PassShape) -> Indices:
        """The inputs as one array, for one copy to the device. A larger `shape` pads rows and pages."""
        inputs = np.zeros((3, shape.rows, shape.time), np.int64)  # token 0, at position 0 of PADDING_PAGE
        inputs[:, : self.shape.rows] = self.tokens, self.positions, self.slots
        page_table = np.zeros((shape.rows, shape.pages), np.int64)
        page_table[: self.shape.rows, : self.shape.pages] = self.page_table
        return np.concatenate((inputs, page_table), axis=None)


class _Row(NamedTuple):
    cache: BlockTable | None
    tokens: Sequence[int]
    start: int
    outputs: range  # places among the call's outputs, for the last tokens


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """`array` as a tensor on `device`."""
    # CUDA takes its own copy of an unpinned array before it returns, and need not wait. MPS does not.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def pool_index(page: int) -> int:
    """Where in the pool's tensors the block manager's page lies."""
    return page + 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def power_of_two(at_least: int) -> int:
    """The smallest power of two that is `at_least` this."""
    return 1 << (at_least - 1).bit_length()


def plan_passes(chunks: Sequence[Chunk], decodes_prompts: bool = False) -> Iterator[ForwardPass]:
    """The passes that compute `chunks`, in order: decode steps, then prefills grouped by length.

    With `decodes_prompts`, prompts too join the decode step, if all the tokens fit in one.
    """
    all_fit = decodes_prompts and sum(len(chunk.tokens) for chunk in chunks) <= MAX_DECODE_ROWS
    decodes: list[_Row] = []
    prefills: list[_Row] = []
    done = 0
    for chunk in chunks:
        cache = chunk.cache
        row = _Row(cache, chunk.tokens, cache.length if cache else 0, range(done, done + chunk.outputs))
        done += chunk.outputs
        if (cache and all_fit) or (row.start and len(row.tokens) <= MAX_DECODE_TOKENS):
            decodes += _token_by_token(row)
        elif cache or chunk.outputs:
            prefills.append(row)

    if decodes:
        span = PAGE_SIZE * power_of_two(pages_for(max(row.start for row in decodes) + 1))
        size = max(1, min(MAX_DECODE_ROWS, MAX_CACHED_TOKENS // span))
        for first in range(0, len(decodes), size):
            yield _lay_out(decodes[first : first + size])
    # Prefills that start a sequence go apart, since they need not read the cache.
    for group in _similar_lengths([row for row in prefills if not row.start]):
        prefill = _lay_out(group)
        yield prefill._replace(page_table=prefill.page_table[:, :0])
    yield from map(_lay_out, _similar_lengths([row for row in prefills if row.start]))


def plan_steps(chunks: Sequence[Chunk]) -> ForwardPass:
    """A column for each of several decode steps. Only the first column's tokens are real."""
    return _lay_out(
        [
            _Row(chunk.cache, chunk.tokens, chunk.cache.length if chunk.cache else 0, range(0))
            for chunk in chunks
        ]
    )


def _token_by_token(row: _Row) -> Iterator[_Row]:
    """Each layer writes all its keys before it reads any, so one of these rows sees those before it."""
    for offset, token in enumerate(row.tokens):
        output = offset - len(row.tokens) + len(row.outputs)
        outputs = row.outputs[output : output + 1] if output >= 0 else range(0)
        yield _Row(row.cache, (token,), row.start + offset, outputs)


def _similar_lengths(rows: list[_Row]) -> Iterator[list[_Row]]:
    """Groups that fit one pass, and in which about a fifth at most is padding."""
    group: list[_Row] = []
    real = 0  # tokens that are not padding
    span = 0  # the most cached tokens that a row reads
    for row in sorted(rows, key=lambda row: -len(row.tokens)):
        count = len(row.tokens)
        if group:
            padded = (len(group) + 1) * len(group[0].tokens)
            allowed = min(MAX_NEW_TOKENS, 1.25 * (real + count) + FREE_PADDING)
            if padded > allowed or (len(group) + 1) * max(span, row.start + count) > MAX_CACHED_TOKENS:
                yield group
                group = []
                real = 0
                span = 0
        group.append(row)
        real += count
        span = max(span, row.start + count)
    if group:
        yield group


def _lay_out(rows: list[_Row]) -> ForwardPass:
    counts = np.array([len(row.tokens) for row in rows])
    starts = np.array([row.start for row in rows])
    offsets = np.arange(counts.max())
    is_real = offsets < counts[:, None]  # padding comes last, so no real token looks at it
    tokens = np.zeros(is_real.shape, np.int64)
    tokens[is_real] = [token for row in rows for token in row.tokens]
    positions = np.where(is_real, starts[:, None] + offsets, 0)

    pages = pages_for(int((starts + counts).max()))
    table = np.full((len(rows), pages), PADDING_PAGE, np.int64)
    for own, row in zip(table, rows, strict=True):
        listed = row.cache.pages[:pages] if row.cache else []
        own[: len(listed)] = list(map(pool_index, listed))
    page_of_token = np.where(is_real, np.take_along_axis(table, positions // PAGE_SIZE, 1), PADDING_PAGE)
    slots = page_of_token * PAGE_SIZE + positions % PAGE_SIZE

    first_wanted = counts - [len(row.outputs) for row in rows]
    wanted = np.flatnonzero(is_real & (offsets >= first_wanted[:, None]))
    outputs = np.array([place for row in rows for place in row.outputs], np.int64)
    return ForwardPass(tokens, positions, slots, table, wanted, outputs)
