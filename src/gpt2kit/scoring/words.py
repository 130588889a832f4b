"""From tokens' probabilities to words', after Pimentel and Meister (2024).

GPT-2 marks a word's start with a space in its first token, so a word is only known to have ended when
the next one starts. The plain sum of " can" counts "candle" too, and pays for ending the word before.
The correction charges each word for its own end instead:

    P(word) = P(its tokens) * P(a word ends | after them) / P(a word ends | before them)
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np

from gpt2kit.backends.protocol import Floats, Scores
from gpt2kit.errors import ArgumentError
from gpt2kit.tokenizer import Tokenizer

_SPACE, _BREAK, _END = range(3)  # tokens that start with a space; with other whitespace; that end a text
WORD = re.compile(r"\S+")
_SPACE_AND_WORD = re.compile(r"(\s*)(\S+)")


class NoWordsError(ArgumentError):
    """A text's words cannot be found among its tokens, as with WordPiece, which adds and drops spaces."""


@dataclass(frozen=True, slots=True)
class Word:
    """One word of a scored text. If its first token was given, not scored, its figures are None.

    Attributes:
        text: The word with its punctuation: `Score.text[start:end]`.
        bits: Its surprisal, corrected for where words end.
        plain_bits: The plain sum over its tokens.
        entropy_bits: The entropy of the prediction of its first token.
        token_start: With `token_end`, its slice of `Score.tokens`, which includes the whitespace before it.
    """

    text: str
    start: int
    end: int
    bits: float | None
    plain_bits: float | None
    entropy_bits: float | None
    token_start: int
    token_end: int


def to_bits(nats: float) -> float:
    """The same amount of information, in base 2."""
    return nats / math.log(2)


def opens_document(tokenizer: Tokenizer, context: Sequence[int]) -> bool:
    """Whether what follows this context is the start of a document."""
    return not context or context[-1] in (tokenizer.bos_id, *tokenizer.eos_ids)


def word_spans(tokenizer: Tokenizer, text: str, tokens: Sequence[int]) -> list[tuple[int, int]]:
    """For each whitespace-separated word of a text, the start and end of the `tokens` that hold its bytes."""
    pieces = [tokenizer.token_bytes(token) for token in tokens]
    spelled = b"".join(pieces).decode(errors="surrogateescape")
    spellings = _SPACE_AND_WORD.findall(spelled.rstrip())
    if len(WORD.findall(text)) != len(spellings):
        raise NoWordsError("this model's tokenizer does not keep the text's spaces, so it has no words")
    token_ends = list(accumulate(map(len, pieces)))  # in bytes, as is `offset`
    spans = []
    offset = 0
    for space, word in spellings:
        offset += len(space.encode())
        token_start = bisect_right(token_ends, offset)
        offset += len(word.encode(errors="surrogateescape"))
        token_end = bisect_left(token_ends, offset) + 1
        spans.append((token_start, token_end))
    return spans


@lru_cache(maxsize=4)
def boundary_groups(tokenizer: Tokenizer, vocab_size: int) -> Floats:
    """The three kinds of token that end a word, as `Engine.score` takes them."""
    groups = np.zeros((3, vocab_size), np.float32)
    for token in range(min(vocab_size, tokenizer.vocab_size)):
        first = tokenizer.token_bytes(token).decode(errors="replace")[:1]
        if token in tokenizer.eos_ids:
            groups[_END, token] = 1
        elif first.isspace():
            groups[_SPACE if first == " " else _BREAK, token] = 1
    return groups


def score_words(
    tokenizer: Tokenizer, text: str, tokens: Sequence[int], n_given: int, scores: Scores, is_first: bool
) -> list[Word]:
    """Each word's surprisal.

    Args:
        tokenizer: The one that made the tokens.
        text: The whole text.
        tokens: All of its ids.
        n_given: How many of those were not scored.
        scores: A row for each of the others, and one for what follows the text, with `boundary_groups`.
        is_first: Whether the text opens a document.
    """
    logprobs = scores.logprobs.tolist()
    entropies = scores.entropies.tolist()
    masses = np.exp(scores.group_logprobs, dtype=np.float64).tolist()

    def has_space(place: int) -> bool:
        return tokenizer.token_bytes(tokens[place]).startswith(b" ")

    def log_word_ends(place: int) -> float:
        """The log-probability that a word ends before the token at this place."""
        row = place - n_given
        probability = masses[row][_SPACE] + masses[row][_END]
        if place == len(tokens) or has_space(place):
            return _log(probability)
        # The paper has no line breaks. Where one follows it must count, or every line would end in surprise.
        return max(_log(probability + masses[row][_BREAK]), logprobs[row])

    def log_word_starts(place: int) -> float:
        """The log-probability of all that could stand where this word does."""
        if place > 0 or has_space(0) or text[0].isspace():
            return log_word_ends(place)
        if is_first:  # this tokenizer starts a document without a space
            return max(_log(1 - masses[0][_SPACE]), logprobs[0])
        return 0.0  # the text carries on its context's last word

    words = []
    first = 0  # a word pays for the whitespace before it, so its tokens start where the last word's end
    for word, (_, stop) in zip(WORD.finditer(text), word_spans(tokenizer, text, tokens), strict=True):
        rows = slice(max(0, first - n_given), stop - n_given)
        bits = plain_bits = entropy_bits = None
        if first >= n_given:
            plain = math.fsum(logprobs[rows])
            bits = to_bits(log_word_starts(first) - plain - log_word_ends(stop))
            plain_bits = to_bits(-plain)
            entropy_bits = to_bits(entropies[rows.start])
        words.append(Word(word[0], *word.span(), bits, plain_bits, entropy_bits, rows.start, rows.stop))
        first = stop
    return words


def _log(probability: float) -> float:
    return math.log(max(probability, 1e-300))
