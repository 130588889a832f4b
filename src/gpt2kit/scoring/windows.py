"""Sequences of any length, cut into windows and fed to an engine a few thousand tokens at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpt2kit.engines.prefix_cache import MIN_SHARED, PrefixCache
from gpt2kit.engines.protocol import Engine, Floats, Run, Scores
from gpt2kit.engines.shared_scoring import score_shared
from gpt2kit.errors import check_integer

Progress = Callable[[int, int], object]  # told how much is done, and the total

# Enough to run at full speed, and few enough that results and Ctrl-C come within seconds.
_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 32768
_ANY_TOKEN = 0  # the target of the prediction that follows a text


class Passage(NamedTuple):
    """A text, ready to score.

    Attributes:
        context: The ids that are given.
        tokens: The ids that are predicted.
        text: The text, unless it came as ids.
        n_given: How many of the context's ids are the text's own: 1 if it had no context, else 0.
    """

    context: Sequence[int]
    tokens: NDArray[np.integer]
    text: str | None = None
    n_given: int = 0


class _Window(NamedTuple):
    passage: int  # its index
    is_first: bool
    tokens: list[int]
    targets: list[int]  # what follows each of the last tokens


def predict(
    prefix_cache: PrefixCache,
    passages: Sequence[Passage],
    *,
    stride: int | None = None,
    top: int = 0,
    groups: Floats | None = None,
    past_end: bool = False,
    progress: Progress | None = None,
) -> Iterator[Scores]:
    """Score passages, computing a prefix that several have in common only once.

    Args:
        prefix_cache: The model's, which has its engine.
        passages: Each has a context and at least one token.
        stride: Tokens between the starts of windows. Default: the whole window.
        top: As for `Engine.score`, as is `groups`.
        past_end: Add a row for what would follow the text. Its `logprobs` entry means nothing.
        progress: Counts scored tokens.

    Yields:
        Each passage's scores, a row for each of its tokens, in order and as soon as they are finished.
    """
    engine = prefix_cache.engine
    size = engine.config.context_length
    stride = size if stride is None else stride
    check_integer("stride", stride, 1, size)
    windows = (
        _Window(index, number == 0, tokens, targets)
        for index, passage in enumerate(passages)
        for number, (tokens, targets) in enumerate(_windows_of(passage, size, int(stride), past_end))
    )
    total = sum(len(passage.tokens) for passage in passages)
    finished = 0  # tokens, in the passages that have been yielded
    parts: list[list[NDArray]] = []  # of the passage in hand
    rows = 0  # in those parts
    if progress:
        progress(0, total)
    for batch in batches(windows, engine, shares_prefixes=True):
        scores = _score_batch(prefix_cache, batch, top, groups)
        start = 0
        for index, own in groupby(batch, key=lambda window: window.passage):
            count = sum(len(window.targets) for window in own)
            parts.append([field[start : start + count] for field in scores])
            start += count
            rows += count
            length = len(passages[index].tokens)
            if rows == (length + 1 if past_end else length):
                yield Scores(*map(np.concatenate, zip(*parts, strict=True)))
                finished += length
                parts, rows = [], 0
        if progress:
            progress(finished + rows, total)


def _score_batch(prefix_cache: PrefixCache, batch: list[_Window], top: int, groups: Floats | None) -> Scores:
    runs = [Run(None, window.tokens, len(window.targets)) for window in batch]
    targets = [token for window in batch for token in window.targets]
    if any(window.is_first for window in batch):
        return score_shared(prefix_cache, runs, targets, top, groups)
    # Nothing else starts as the middle of a long text does, so it is not worth a place in the cache.
    return prefix_cache.engine.score(runs, targets, top, groups)


def _windows_of(
    passage: Passage, size: int, stride: int, past_end: bool
) -> Iterator[tuple[list[int], list[int]]]:
    """Windows are `tokens[s : s + size + 1]`. Each predicts the tokens that no earlier one did."""
    # A long context gives up its start, or the text could land at the front of a window and see none of it.
    context = passage.context[-max((size + 1) // 2, size + 1 - len(passage.tokens)) :]
    length = len(context) + len(passage.tokens)

    def tokens(start: int, end: int) -> list[int]:
        """A slice of the context and text together. The text may be a file too large to copy."""
        own = passage.tokens[max(0, start - len(context)) : max(0, end - len(context))]
        return [*context[start:end], *own.tolist()]

    start = 0
    predicted = len(context)
    while predicted < length:
        end = min(start + size + 1, length)
        if past_end and end == length and end - start <= size:
            yield tokens(start, end), [*tokens(predicted, end), _ANY_TOKEN]
            return
        yield tokens(start, end - 1), tokens(predicted, end)
        start += stride
        predicted = end
    if past_end:
        yield tokens(length - size, length), [_ANY_TOKEN]


class _HasTokens(Protocol):
    @property
    def tokens(self) -> Sequence[int]: ...


_Item = TypeVar("_Item", bound=_HasTokens)


def batches(windows: Iterable[_Item], engine: Engine, shares_prefixes: bool = False) -> Iterator[list[_Item]]:
    """Gather windows, in order, into batches of a size that suits the engine.

    With `shares_prefixes`, a prefix that is already in the batch takes no room in it.
    """
    budget = _CPU_BATCH_TOKENS if engine.device == "cpu" else _GPU_BATCH_TOKENS
    batch: list[_Item] = []
    prefixes: set[int] = set()
    size = 0
    for window in windows:
        hashes = _prefix_hashes(window.tokens) if shares_prefixes else set()
        cost = len(window.tokens) - MIN_SHARED * len(hashes & prefixes)
        if batch and size + cost > budget:
            yield batch
            batch, prefixes, size = [], set(), 0
            cost = len(window.tokens)
        batch.append(window)
        prefixes |= hashes
        size += cost
    if batch:
        yield batch


def _prefix_hashes(tokens: Sequence[int]) -> set[int]:
    """A hash of each prefix whose length is a multiple of MIN_SHARED, short of the whole."""
    hashes = set()
    chained = 0
    for end in range(MIN_SHARED, len(tokens), MIN_SHARED):
        chained = hash((chained, *tokens[end - MIN_SHARED : end]))
        hashes.add(chained)
    return hashes
