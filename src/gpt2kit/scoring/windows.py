"""Scoring texts of any length: each is cut into windows, and the windows' scores are joined again."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.backends.protocol import Floats, Scores
from gpt2kit.engine.scheduler import Engine, Scoring, TokenGroups
from gpt2kit.engine.single_pass import Scored, windows
from gpt2kit.errors import check_integer

Progress = Callable[[int, int], object]  # told how much is done, and the total

_NO_SCORES = Scores._make(np.zeros(0, np.float32) for _ in Scores._fields)
_ANY_TOKEN = 0  # the target of the prediction that follows a text
# A call with this few passages may be one of a loop over the same context, so its contexts are kept even if
# nothing shares them yet. To keep those of a whole data set would only cost time.
_FEW_PASSAGES = 4


class Passage(NamedTuple):
    """A text, ready to score.

    Attributes:
        context: The ids that are given.
        tokens: The ids that are predicted.
        text: The text, unless it came as ids.
        given: Those of the context's ids that are the text's own: its first, if it had no context.
    """

    context: Sequence[int]
    tokens: NDArray[np.integer]
    text: str | None = None
    given: Sequence[int] = ()


def predict(
    engine: Engine,
    passages: Sequence[Passage],
    stride: int | None = None,
    progress: Progress | None = None,
    *,
    top: int = 0,
    groups: Floats | None = None,
    past_end: bool = False,
) -> Iterator[Scores]:
    """Score passages. The engine computes a prefix that several have in common only once.

    Args:
        engine: The model's.
        passages: Each that has any tokens has a context. The others get no rows.
        stride: Tokens between the starts of windows. Default: the whole window.
        progress: Counts scored tokens.
        top: As for `Backend.logprobs`, as is `groups`.
        past_end: Add a row for what would follow the text. Its `logprobs` entry means nothing.

    Yields:
        Each passage's scores, a row for each of its tokens, in order and as soon as they are finished.
    """
    config = engine.backend.config
    size = config.context_length
    stride = size if stride is None else stride
    check_integer("stride", stride, 1, size)
    # New for each call, so that no scores are kept from an earlier one: a model's hooks may have changed.
    token_groups = TokenGroups(np.zeros((0, config.n_outputs), np.float32) if groups is None else groups)
    may_repeat = len(passages) <= _FEW_PASSAGES
    scored = engine.complete(
        Scored(engine, tokens, Scoring(first, top, token_groups), may_repeat and number == 0)
        for passage in passages
        if len(passage.tokens)
        for number, (tokens, first) in enumerate(_windows_of(passage, size, int(stride), past_end))
    )
    total = sum(len(passage.tokens) for passage in passages)
    done = 0
    report = progress or (lambda done, total: None)
    report(0, total)
    for passage in passages:
        if not len(passage.tokens):
            yield _NO_SCORES
            continue
        parts: list[Scores] = []
        rows = 0
        while rows < len(passage.tokens) + past_end:
            scores = next(scored).scores
            assert scores
            parts.append(scores)
            rows += len(scores.logprobs)
            report(done + min(rows, len(passage.tokens)), total)
        done += len(passage.tokens)
        yield parts[0] if len(parts) == 1 else Scores._make(map(np.concatenate, zip(*parts, strict=True)))


def _windows_of(passage: Passage, size: int, stride: int, past_end: bool) -> Iterator[tuple[list[int], int]]:
    """Each window's tokens followed by its last target, and the first of its positions to score."""
    # A long context gives up its start, or the text could land at the front of a window and see none of it.
    context = passage.context[-max((size + 1) // 2, size + 1 - len(passage.tokens)) :]
    last = len(context) + len(passage.tokens) - 1  # the last token, which is run only to predict past the end
    for start, first, end in windows(last + past_end, len(context) - 1, size, stride, whole_from=last):
        # Only a slice is copied, as the text may be a file too large for the memory.
        own = passage.tokens[max(0, start - len(context)) : max(0, end + 1 - len(context))]
        yield [*context[start : end + 1], *own.tolist(), *[_ANY_TOKEN] * (end > last)], first - start
