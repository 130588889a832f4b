"""Guessing the next tokens, so that one pass over the weights yields several.

A guess is kept only if it is the very token that the engine draws there, so guesses change the speed
and never the text. They come from the text so far, and from the engine's draft if it has one.
"""

import math
from collections.abc import Sequence as Many

from gpt2kit.engines.protocol import Engine
from gpt2kit.generation.sequence import Sequence

_GUESSES_BY_MATCH = {4: 7, 2: 3, 1: 1}  # the longer the text has repeated itself, the likelier it goes on
_LONGEST_DRAFT = 23
_DRAFT_COST = 0.22  # of a step, for its weights
_USUAL_ACCEPTANCE, _USUAL_WEIGHT = 0.97, 10  # what is assumed of a new model, and as how many tokens
# How much of what was seen still counts after a step. It fades without drafts too, so they get another try.
_MEMORY, _IDLE_MEMORY = 0.98, 0.999


def repeated_text(sequence: Sequence, limit: int) -> list[int]:
    """What followed the last few tokens when they last stood in the window."""
    if limit > 0:
        window = sequence.tokens[sequence.window_start :]
        size, spelled = window.itemsize, window.tobytes()
        for match, count in _GUESSES_BY_MATCH.items():
            at = spelled.rfind(spelled[-match * size :], 0, -size)
            if at >= 0 and at % size == 0:
                return window[at // size + match :][: min(count, limit)].tolist()
    return []


def advance(
    engine: Engine, sequences: Many[Sequence], guesses: Many[list[int]], vocabulary: int
) -> list[int]:
    """One pass, which adds a token or more to each sequence. Gives how many of its guesses were right."""
    runs = [sequence.checking(guess) for sequence, guess in zip(sequences, guesses, strict=True)]
    predictions, first, right = engine.logits(runs, vocabulary), 0, []
    for sequence, guess in zip(sequences, guesses, strict=True):
        right.append(sequence.draw(predictions[first : first + len(guess) + 1], guess))
        first += len(guess) + 1
    return right


def _free_guesses(engine: Engine, sequences: Many[Sequence]) -> list[list[int]]:
    spare = engine.free_rows // len(sequences) - 1
    return [repeated_text(sequence, min(spare, sequence.room)) if spare > 0 else [] for sequence in sequences]


class SpeculativeDecoder:
    """Advances sequences as fast as guessing allows. It learns how often the draft is right."""

    def __init__(self, engine: Engine, vocabulary: int, enabled: bool = True) -> None:
        self.engine, self.vocabulary, self._enabled = engine, vocabulary, enabled
        self._weight_bytes = 4 * engine.config.n_parameters
        self._right = self._wrong = 0.0

    def advance(self, sequences: Many[Sequence]) -> None:
        if not self._enabled:
            advance(self.engine, sequences, [[] for _ in sequences], self.vocabulary)
            return
        is_ready = all(sequence.unread == 1 for sequence in sequences) and any(s.room for s in sequences)
        draft = self.engine.draft() if is_ready else None
        if draft is None or not (length := self._best_length(draft, sequences)):
            advance(self.engine, sequences, _free_guesses(self.engine, sequences), self.vocabulary)
            self._fade(_IDLE_MEMORY)
            return
        self._fade(_MEMORY)
        guesses = self._draft(draft, sequences, length)
        for guess, right in zip(
            guesses, advance(self.engine, sequences, guesses, self.vocabulary), strict=True
        ):
            self._right += right
            self._wrong += right < len(guess)

    def _fade(self, memory: float) -> None:
        self._right, self._wrong = self._right * memory, self._wrong * memory

    def _draft(self, draft: Engine, sequences: Many[Sequence], length: int) -> list[list[int]]:
        """The draft reads the engine's own caches; what it adds to them is cut off again."""
        starts = [len(sequence.tokens) for sequence in sequences]
        ends = [start + min(length, sequence.room) for sequence, start in zip(sequences, starts, strict=True)]
        while behind := [s for s, end in zip(sequences, ends, strict=True) if len(s.tokens) < end]:
            advance(draft, behind, _free_guesses(draft, behind), self.vocabulary)
        drafts = [sequence.take_back(start) for sequence, start in zip(sequences, starts, strict=True)]
        return [tokens[: sequence.room] for sequence, tokens in zip(sequences, drafts, strict=True)]

    def _best_length(self, draft: Engine, sequences: Many[Sequence]) -> int:
        """The draft length that gives most tokens for the time; 0 where drafting does not pay."""
        acceptance = (self._right + _USUAL_ACCEPTANCE * _USUAL_WEIGHT) / (
            self._right + self._wrong + _USUAL_WEIGHT
        )
        # Time is counted in readings of the weights. Every pass also reads the caches, a draft at half size.
        count = len(sequences)
        attention = sum(self.engine.cache_bytes(s.cache.length + 1) for s in sequences) / self._weight_bytes
        per_guess = _DRAFT_COST * _pass_cost(count, draft.free_rows) + attention / 2
        best, best_rate, expected = 0, 0.0, 0.0
        for length in range(min(_LONGEST_DRAFT, max(sequence.room for sequence in sequences)) + 1):
            expected += acceptance**length
            rate = expected / (
                length * per_guess + _pass_cost(count * (length + 1), self.engine.free_rows) + attention
            )
            if rate < best_rate:
                break
            best, best_rate = length, rate
        return best


def _pass_cost(rows: int, free_rows: int) -> float:
    """Level while memory is the limit, then in proportion to the rows."""
    return math.cbrt(1 + (rows / (1.2 * free_rows)) ** 3)
