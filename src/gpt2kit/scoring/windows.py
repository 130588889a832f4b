"""Sequences of any length, cut into windows and fed to an engine a few thousand tokens at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpt2kit.engines.protocol import Engine, Floats, Run, Scores, check_tokens
from gpt2kit.errors import check_integer

Progress = Callable[[int, int], object]  # told the tokens scored so far, and in all

# Enough to run at full speed, and few enough that results and Ctrl-C come within seconds.
_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 32768


class Passage(NamedTuple):
    """The context is given, and every token of the text is predicted. Neither is empty."""

    context: Sequence[int]
    text: Sequence[int]


class _Window(NamedTuple):
    passage: int
    tokens: list[int]
    targets: list[int]  # what follows each of the last tokens


def check_stride(stride: int | None, window: int) -> int:
    stride = window if stride is None else stride
    check_integer("stride", stride, 1, window)
    return int(stride)


def predict(
    engine: Engine,
    passages: Sequence[Passage],
    *,
    stride: int | None = None,
    top: int = 0,
    groups: Floats | None = None,
    past_end: bool = False,
    progress: Progress | None = None,
) -> Iterator[Scores]:
    """Each passage's `Engine.score`, a row per token of its text, as soon as it is finished.

    `past_end` adds a row for what would follow the text; its `logprobs` entry means nothing.
    """
    size = engine.config.context_length
    stride = check_stride(stride, size)
    for context, text in passages:
        check_tokens(context, engine.config.vocab_size)
        check_tokens(text, engine.config.vocab_size)
    total = sum(len(passage.text) for passage in passages)
    windows = (
        _Window(index, tokens, targets)
        for index, passage in enumerate(passages)
        for tokens, targets in _cut(passage, size, stride, past_end)
    )
    done, parts, rows = 0, [], 0
    if progress:
        progress(0, total)
    for batch in batches(windows, engine):
        runs = [Run(None, window.tokens, len(window.targets)) for window in batch]
        scores = engine.score(runs, [token for window in batch for token in window.targets], top, groups)
        start = 0
        for index, own in groupby(batch, key=lambda window: window.passage):
            count = sum(len(window.targets) for window in own)
            parts.append([field[start : start + count] for field in scores])
            start, rows, done = start + count, rows + count, done + count
            if rows == len(passages[index].text) + past_end:
                yield Scores(*map(np.concatenate, zip(*parts, strict=True)))
                done, parts, rows = done - past_end, [], 0
        if progress:
            progress(done, total)


def _cut(passage: Passage, size: int, stride: int, past_end: bool) -> Iterator[tuple[list[int], list[int]]]:
    """Windows are `tokens[s : s + size + 1]`. Each predicts the tokens that no earlier one did."""
    # A long context gives up its start, or the text could land at the front of a window and see none of it.
    context = passage.context[-max((size + 1) // 2, size + 1 - len(passage.text)) :]
    tokens = [*context, *passage.text]
    start, predicted = 0, len(context)
    while predicted < len(tokens):
        end = min(start + size + 1, len(tokens))
        if past_end and end == len(tokens) and end - start <= size:
            yield tokens[start:], [*tokens[predicted:], 0]
            return
        yield tokens[start : end - 1], tokens[predicted:end]
        start, predicted = start + stride, end
    if past_end:
        yield tokens[-size:], [0]


def batches(windows: Iterator[_Window], engine: Engine) -> Iterator[list[_Window]]:
    budget = _CPU_BATCH_TOKENS if engine.device == "cpu" else _GPU_BATCH_TOKENS
    batch: list[_Window] = []
    held = 0
    for window in windows:
        if batch and held + len(window.tokens) > budget:
            yield batch
            batch, held = [], 0
        batch.append(window)
        held += len(window.tokens)
    if batch:
        yield batch
