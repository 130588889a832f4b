"""Scoring many runs while computing what they have in common only once.

The runs are sorted, which puts those that start alike side by side. The first of a group runs whole and
leaves its KV cache in the prefix cache. The others fork that in the next batch, and run only their own ends.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpt2kit.engines.prefix_cache import (
    LIBRARY,
    MIN_SHARED,
    TOKEN_BYTES,
    Owner,
    PrefixCache,
    common_prefix_length,
    pack,
)
from gpt2kit.engines.protocol import Floats, Run, Scores

# A call with this few runs may be one of a loop over the same context, so its contexts are kept even if
# nothing shares them yet. To keep those of a whole data set would only cost time.
_FEW_RUNS = 4


@dataclass
class _SortedRun:
    tokens: Sequence[int]
    text: bytes  # the tokens, packed
    rows: list[int]  # for each output, the place in `targets` whose scores it gets
    outputs: int  # how many of the last it must compute itself
    wanted: int = 0  # how many of its first tokens another run may want

    @property
    def prefix_length(self) -> int:
        """How many of its first tokens could come from another run."""
        return len(self.tokens) - max(1, self.outputs)

    @property
    def prefix(self) -> bytes:
        return self.text[: self.prefix_length * TOKEN_BYTES]


def score_shared(
    prefix_cache: PrefixCache,
    runs: Sequence[Run],
    targets: Sequence[int],
    top: int = 0,
    groups: Floats | None = None,
) -> Scores:
    """What `Engine.score` gives for one or more runs that have no cache, in bounded memory."""
    items = []
    first = 0
    for run in runs:
        items.append(
            _SortedRun(run.tokens, pack(run.tokens), list(range(first, first + run.outputs)), run.outputs)
        )
        first += run.outputs
    pending = deque(sorted(items, key=lambda item: item.text))
    for earlier, item in pairwise(pending):
        _share_outputs(earlier, item, targets)
        earlier.wanted = common_prefix_length(earlier.text, item.prefix)
    if len(items) <= _FEW_RUNS:
        for item in items:
            item.wanted = max(item.wanted, item.prefix_length)

    scored_rows: list[int] = []
    parts = []
    while pending:
        batch = _take_batch(prefix_cache, pending)
        rows = [row for item, _, _ in batch for row in item.rows[len(item.rows) - item.outputs :]]
        batch_targets = [targets[row] for row in rows]
        parts.append(prefix_cache.engine.score([run for _, run, _ in batch], batch_targets, top, groups))
        scored_rows += rows
        for item, run, is_kept in batch:
            if is_kept and run.cache:
                prefix_cache.store(item.text, run.cache)
        batch.clear()  # so that the next batch can take its pages
    places = np.empty(len(targets), np.intp)
    places[scored_rows] = np.arange(len(scored_rows))
    order = places[[row for item in items for row in item.rows]]
    return Scores(*(np.concatenate(field)[order] for field in zip(*parts, strict=True)))


def _share_outputs(earlier: _SortedRun, item: _SortedRun, targets: Sequence[int]) -> None:
    """Where both score the same targets after the same tokens, `item` takes the scores of `earlier`."""
    context = len(item.tokens) - len(item.rows)
    if context != len(earlier.tokens) - len(earlier.rows):
        return
    most = min(common_prefix_length(earlier.text, item.text) - context, len(item.rows) - 1)
    count = next((i for i in range(most) if targets[item.rows[i]] != targets[earlier.rows[i]]), most)
    if count >= MIN_SHARED:
        item.rows[:count] = earlier.rows[:count]
        item.outputs -= count


def _take_batch(prefix_cache: PrefixCache, pending: deque[_SortedRun]) -> list[tuple[_SortedRun, Run, bool]]:
    """The items that can go now, each with its run and whether to keep its KV cache afterwards.

    A batch takes no more memory than the prefix cache, so what it keeps is still there for the next.
    """
    batch: list[tuple[_SortedRun, Run, bool]] = []
    kept_texts: list[tuple[bytes, Owner]] = []
    waiting = []
    size = 0
    while pending and size < prefix_cache.max_bytes:
        item = pending.popleft()
        match = prefix_cache.match(item.prefix)
        if prefix_cache.should_wait(item.prefix, match, kept_texts):
            waiting.append(item)
            continue
        is_kept = item.wanted >= match.length + MIN_SHARED
        cache = None
        if is_kept or match.length:
            # The prefix cache counts a whole text, and a fork that is not kept takes only its own pages.
            size += prefix_cache.engine.cache_bytes(len(item.tokens) - (0 if is_kept else match.length))
            if batch and size > prefix_cache.max_bytes:
                waiting.append(item)
                break
            cache = prefix_cache.fork(match, match.length, len(item.tokens))
        batch.append((item, Run(cache, item.tokens[match.length :], item.outputs), is_kept))
        if is_kept:
            kept_texts.append((item.text, LIBRARY))
    pending.extendleft(reversed(waiting))
    return batch
