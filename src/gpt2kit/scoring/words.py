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
from typing import NamedTuple

import numpy as np

from gpt2kit.engines.protocol import Floats
from gpt2kit.errors import ArgumentError
from gpt2kit.tokenizer import Tokenizer

_SPACE, _BREAK, _END = range(3)  # tokens that start with a space; with other whitespace; end-of-text
WORD = re.compile(r"\S+")
_SPACE_AND_WORD = re.compile(r"(\s*)(\S+)")


@dataclass(frozen=True, slots=True)
class Word:
    """`text[start:end]`. It has no surprisal if its first token was given rather than scored."""

    text: str
    start: int
    end: int
    bits: float | None
    plain_bits: float | None  # the sum over its tokens and the whitespace before it, uncorrected


@lru_cache(maxsize=4)
def boundary_groups(tokenizer: Tokenizer, vocab_size: int) -> Floats:
    """The three kinds of token that end a word, as `Engine.score` takes them."""
    groups = np.zeros((3, vocab_size), np.float32)
    for token in range(min(vocab_size, tokenizer.vocab_size)):
        first = tokenizer.token_bytes(token).decode(errors="replace")[:1]
        if token == tokenizer.eos_id:
            groups[_END, token] = 1
        elif first.isspace():
            groups[_SPACE if first == " " else _BREAK, token] = 1
    return groups


def score_words(
    tokenizer: Tokenizer,
    text: str,
    tokens: Sequence[int],
    logprobs: Sequence[float],
    boundaries: Floats,
    opens_document: bool,
) -> list[Word]:
    """`tokens` spell all the text. `logprobs` are those of the last ones, and `boundaries` has the
    log-probabilities of `boundary_groups` before each of these and after the text.
    """
    given = len(tokens) - len(logprobs)
    pieces = [tokenizer.token_bytes(token) for token in tokens]
    matches, stops = list(WORD.finditer(text)), _word_stops(pieces)
    if len(matches) != len(stops):
        raise ArgumentError(
            "this model's tokenizer does not keep the text's spaces, so it has no word scores"
        )
    mass = np.exp(boundaries.astype(np.float64))

    def ending(place: int) -> float:
        """The log-probability that a word ends before the token at this place."""
        row = place - given
        probability = mass[row, _SPACE] + mass[row, _END]
        if place == len(tokens) or pieces[place].startswith(b" "):
            return _log(probability)
        # The paper has no line breaks. Where one follows it must count, or every line would end in surprise.
        return max(_log(probability + mass[row, _BREAK]), logprobs[row])

    before = 0.0  # a text with no leading space may carry on its context's last word
    if not given and text[0].isspace():
        before = ending(0)
    elif opens_document:
        # A first word is one of those without a space. The authors' package counts end-of-text twice here.
        before = max(_log(1 - mass[0, _SPACE] + mass[0, _END]), logprobs[0])

    words, start = [], 0
    for match, stop in zip(matches, stops, strict=True):
        after = ending(stop)
        bits = plain_bits = None
        if start >= given:
            plain = math.fsum(logprobs[start - given : stop - given])
            bits, plain_bits = -(plain + after - before) / math.log(2), -plain / math.log(2)
        words.append(Word(match[0], match.start(), match.end(), bits, plain_bits))
        start, before = stop, after
    return words


def _word_stops(pieces: list[bytes]) -> list[int]:
    """For each word, the number of tokens up to and including its last."""
    spelled = b"".join(pieces).decode(errors="surrogateescape")
    lengths = [len(part.encode(errors="surrogateescape")) for part in re.findall(r"\s*\S+", spelled.rstrip())]
    token_ends = np.cumsum([len(piece) for piece in pieces])
    return (np.searchsorted(token_ends, np.cumsum(lengths)) + 1).tolist()


def _log(probability: float) -> float:
    return math.log(max(probability, 1e-300))


class WordSpan(NamedTuple):
    """A word: `text[start:end]`, whose bytes are in `tokens[token_start:token_end]`."""

    text: str
    start: int
    end: int
    token_start: int
    token_end: int


def word_spans(tokenizer: Tokenizer, text: str, tokens: Sequence[int]) -> list[WordSpan]:
    """The whitespace-separated words of a text, and where they lie in the `tokens` that spell it."""
    pieces = [tokenizer.token_bytes(token) for token in tokens]
    spelled = b"".join(pieces).decode(errors="surrogateescape")
    spellings = _SPACE_AND_WORD.findall(spelled.rstrip())
    matches = list(WORD.finditer(text))
    if len(matches) != len(spellings):
        raise ArgumentError("this model's tokenizer does not keep the text's spaces, so it has no words")
    token_ends = list(accumulate(map(len, pieces)))  # in bytes, as is `offset`
    spans = []
    offset = 0
    for match, (space, word) in zip(matches, spellings, strict=True):
        offset += len(space.encode())
        token_start = bisect_right(token_ends, offset)
        offset += len(word.encode(errors="surrogateescape"))
        token_end = bisect_left(token_ends, offset) + 1
        spans.append(WordSpan(match[0], match.start(), match.end(), token_start, token_end))
    return spans
