"""Keeping strings out of a text, however the model might spell them in tokens.

To ban a word's own tokens is not enough: " danger" is also in " dangerous", and in " dang" + "er". So this
works on bytes, and bans every token that would complete one of the strings.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import accumulate

import numpy as np

from gpt2kit.engines.protocol import Ids
from gpt2kit.tokenizer import Tokenizer

_SEPARATOR = b"\xff"  # is never part of UTF-8, so no string can match across it


def _starting_with(start: bytes, ordered: list[bytes]) -> slice:
    """Where the strings with this start are, in a sorted list."""
    return slice(bisect_left(ordered, start), bisect_left(ordered, start + _SEPARATOR * 2))


class _TokenIndex:
    """Finds tokens by their bytes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.spellings = [tokenizer.token_bytes(token) for token in range(vocabulary)]
        self._ids = sorted(range(vocabulary), key=self.spellings.__getitem__)
        self._sorted = [self.spellings[token] for token in self._ids]
        self._joined = _SEPARATOR.join(self._sorted)
        self._ends = list(accumulate(len(spelling) + 1 for spelling in self._sorted))

    def starting_with(self, start: bytes) -> list[int]:
        return self._ids[_starting_with(start, self._sorted)]

    def containing(self, part: bytes) -> list[int]:
        found = []
        at = self._joined.find(part)
        while at >= 0:
            place = bisect_right(self._ends, at)
            found.append(self._ids[place])
            at = self._joined.find(part, self._ends[place])
        return found


_token_index = lru_cache(maxsize=2)(_TokenIndex)


class BadWords:
    """Says which tokens would complete one of `words`. `end_ids` add no text, so they are never banned."""

    def __init__(
        self, words: Iterable[str], tokenizer: Tokenizer, vocabulary: int, end_ids: Collection[int]
    ) -> None:
        self._index = _token_index(tokenizer, vocabulary)
        self._end_ids = set(end_ids)
        self._words = sorted(word.encode(errors="replace") for word in words)
        self._longest = max(map(len, self._words))
        self._always_banned = self._as_ids(map(self._index.containing, self._words))
        self._finishing: dict[bytes, Ids] = {}  # for each start of a word met so far, the tokens that end it

    def banned_after(self, tokens: Ids) -> Ids:
        """The tokens that may not follow these. An id may be listed twice."""
        banned = [self._always_banned]
        tail = self._tail(tokens)
        for cut in range(len(tail)):
            start = tail[cut:]
            if start not in self._finishing:
                words = self._words[_starting_with(start, self._words)]
                if not words:
                    continue
                endings = [word[len(start) :] for word in words if word != start]
                self._finishing[start] = self._as_ids(map(self._index.starting_with, endings))
            banned.append(self._finishing[start])
        return np.concatenate(banned)

    def _tail(self, tokens: Ids) -> bytes:
        """As many of the text's last bytes as could be the start of a word."""
        spellings = self._index.spellings
        tail = b""
        for token in reversed(tokens[-self._longest :].tolist()):
            if token < len(spellings):  # a prompt may hold padding ids
                tail = spellings[token] + tail
            if len(tail) >= self._longest:
                break
        return tail[-self._longest :]

    def _as_ids(self, groups: Iterable[list[int]]) -> Ids:
        return np.fromiter(set().union(*groups) - self._end_ids, np.int32)


# A long list takes as long to look up as tens of tokens take to generate, and calls tend to repeat it.
cached_bad_words = lru_cache(maxsize=4)(BadWords)
