"""What scoring a text gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from gpt2kit.errors import ArgumentError
from gpt2kit.scoring.words import Word


def perplexity(logprob: float, count: int) -> float:
    """Per item, for items whose natural-log probabilities sum to `logprob`."""
    try:
        return math.exp(-logprob / count) if count else math.nan
    except OverflowError:  # a long text without spaces is one very unlikely word
        return math.inf


@dataclass(frozen=True, repr=False)
class Score:
    """Everything here covers the scored tokens alone: no context, and no first token that was given."""

    tokens: list[int]
    logprobs: list[float]  # natural logs
    n_words: int
    n_bytes: int  # in UTF-8
    _score_words: Callable[[], list[Word]] | None = field(compare=False)

    @property
    def n_tokens(self) -> int:
        return len(self.tokens)

    @cached_property
    def logprob(self) -> float:
        return math.fsum(self.logprobs)

    @property
    def perplexity(self) -> float:
        """Per token."""
        return perplexity(self.logprob, self.n_tokens)

    @property
    def word_perplexity(self) -> float:
        return perplexity(self.logprob, self.n_words)

    @property
    def bits_per_byte(self) -> float:
        return -self.logprob / math.log(2) / self.n_bytes if self.n_bytes else math.nan

    @cached_property
    def words(self) -> list[Word]:
        """Each whitespace-separated word of the text, with its surprisal."""
        if self._score_words is None:
            raise ArgumentError("this text was scored with words=False: score it again without that option")
        return self._score_words()

    def __repr__(self) -> str:
        return (
            f"<Score of {self.n_tokens:,} tokens: perplexity {self.perplexity:.6g} per token, "
            f"{self.word_perplexity:.6g} per word; {self.bits_per_byte:.4f} bits per byte>"
        )
