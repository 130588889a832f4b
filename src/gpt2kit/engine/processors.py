"""Logits processors: penalties, biases and bans, which change the logits before a token is chosen.

Each is a pure function of the tokens so far. So they compose in any order, speculative decoding has nothing
to roll back in them, and beams can share them. None touches a whole row of logits: each lists the few
tokens that it changes, and the sampling kernel applies the list.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate

import numpy as np

from gpt2kit.backends.protocol import Floats, Ids
from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engine.options import Options
from gpt2kit.errors import ArgumentError, CheckpointError, Error, check_integer
from gpt2kit.kernels.sampling import LogitEdits, edited, followers
from gpt2kit.tokenizer import Tokenizer

Bias = tuple[Ids, Floats]  # tokens, and what is added to the logit of each

_NO_IDS = np.empty(0, np.int32)
_SEPARATOR = b"\xff"  # is never part of UTF-8, so no string can match across it
_OPTIONS_THAT_ADD = ("logit_bias", "frequency_penalty", "presence_penalty")
_OPTIONS_THAT_BAN = ("no_repeat_ngram_size", "bad_words", "min_new_tokens")


def _ban(ids: Ids) -> Bias:
    return ids, np.full(len(ids), -np.inf, np.float32)


def _distinct(tokens: Ids) -> Ids:
    """As `np.unique`, which takes several times as long."""
    ordered = np.sort(tokens)
    return np.concatenate((ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]))


class LogitsProcessors:
    """All the processors that some options ask for. It is false if they ask for none."""

    def __init__(
        self, options: Options, checkpoint: Checkpoint, vocabulary: int, end_ids: frozenset[int]
    ) -> None:
        """`vocabulary` is the length of a row of logits, and `end_ids` are the tokens that end the text."""
        self._options = options
        bias = options.logit_bias or {}
        check_integer("a token id in logit_bias", max(bias, default=0), 0, vocabulary - 1)
        self._logit_bias = np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)
        self._eos_ids = np.array(checkpoint.eos_ids, np.int32)
        if options.bad_words:
            self._bad_words = _cached_bad_words(options.bad_words, checkpoint.tokenizer, vocabulary, end_ids)

    def __bool__(self) -> bool:
        has_biases = any(getattr(self._options, name) for name in _OPTIONS_THAT_ADD + _OPTIONS_THAT_BAN)
        return has_biases or self._options.repetition_penalty != 1

    def edits(self, tokens: Ids, n_generated: int) -> LogitEdits | None:
        """The changes to the logits that follow `tokens`, whose last `n_generated` are not the prompt's."""
        penalty = self._options.repetition_penalty
        ids, amounts = map(np.concatenate, zip(*self._biases(tokens, n_generated), strict=True))
        if not len(ids) and penalty == 1:
            return None
        repeated = _NO_IDS if penalty == 1 else _distinct(tokens)
        return LogitEdits(repeated, penalty, ids, amounts, len(self._logit_bias[0]))

    def _biases(self, tokens: Ids, n_generated: int) -> Iterator[Bias]:
        """What each processor adds to the logits, apart from the repetition penalty, which multiplies."""
        options = self._options
        yield self._logit_bias  # first, as it comes before the repetition penalty in transformers
        if options.frequency_penalty or options.presence_penalty:
            # OpenAI's penalties: `frequency` for each time that a token was generated, and `presence` once.
            ids, counts = np.unique(tokens[len(tokens) - n_generated :], return_counts=True)
            yield ids, (-options.frequency_penalty * counts - options.presence_penalty).astype(np.float32)
        if size := options.no_repeat_ngram_size:
            # Bans each token that has already followed the last `size - 1`, in the prompt too.
            yield _ban(tokens if size == 1 else followers(tokens, size - 1))
        if n_generated < options.min_new_tokens:
            yield _ban(self._eos_ids)
        if options.bad_words:
            yield _ban(self._bad_words.banned_after(tokens))

    def apply(self, scores: Floats, tokens: Ids, n_generated: int) -> Floats:
        """A whole row with the edits made. A search makes them to log-probabilities, as transformers does."""
        edits = self.edits(tokens, n_generated)
        if edits is None:
            return scores
        return edited(scores, edits)

    def failure(self, all_banned: bool) -> Error:
        """Why no token could be chosen."""
        if not all_banned:
            return CheckpointError("the model's logits are NaN or infinite: its weights are damaged")
        names = [name for name in (*_OPTIONS_THAT_BAN, "choices") if getattr(self._options, name)]
        return ArgumentError(f"every token that could come next is banned: change {' or '.join(names)}")


def _starting_with(start: bytes, ordered: list[bytes]) -> slice:
    """Where the strings with this start are, in a sorted list."""
    return slice(bisect_left(ordered, start), bisect_left(ordered, start + _SEPARATOR * 2))


class _TokenIndex:
    """Finds tokens by their bytes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.spellings = [tokenizer.token_bytes(token) for token in range(vocabulary)]
        self._ids = np.array(sorted(range(vocabulary), key=self.spellings.__getitem__), np.int32)
        self._sorted = sorted(self.spellings)
        self._joined = _SEPARATOR.join(self._sorted)
        self._ends = list(accumulate(len(spelling) + 1 for spelling in self._sorted))

    def starting_with(self, start: bytes) -> Ids:
        return self._ids[_starting_with(start, self._sorted)]

    def containing(self, part: bytes) -> Ids:
        found = []
        at = self._joined.find(part)
        while at >= 0:
            place = bisect_right(self._ends, at)
            found.append(place)
            at = self._joined.find(part, self._ends[place])
        return self._ids[found]


_token_index = lru_cache(maxsize=2)(_TokenIndex)


class BadWords:
    """Says which tokens would complete one of `words`, however the model might spell it.

    To ban a word's own tokens is not enough: " danger" is also in " dangerous", and in " dang" + "er". So
    this works on bytes. `end_ids` add no text, so they are never banned.
    """

    def __init__(
        self, words: Iterable[str], tokenizer: Tokenizer, vocabulary: int, end_ids: Collection[int]
    ) -> None:
        self._index = _token_index(tokenizer, vocabulary)
        self._end_ids = [token for token in end_ids if token < vocabulary]
        self._words = sorted(word.encode(errors="replace") for word in words)
        self._longest = max(map(len, self._words))
        self._always_banned = self._as_ids(map(self._index.containing, self._words))
        self._finishing: dict[bytes, Ids] = {}  # `_finishing_after` for each start of a word met so far

    def banned_after(self, tokens: Ids) -> Ids:
        """The tokens that may not follow these. An id may be listed twice."""
        return np.concatenate((self._always_banned, self._finishing_after(self._tail(tokens))))

    def _finishing_after(self, tail: bytes) -> Ids:
        """The tokens that end a word which begins anywhere in `tail`."""
        for cut in range(len(tail)):
            start = tail[cut:]
            if start not in self._finishing:
                words = self._words[_starting_with(start, self._words)]
                if not words:
                    continue
                groups = [self._index.starting_with(word[len(start) :]) for word in words if word != start]
                self._finishing[start] = self._as_ids([*groups, self._finishing_after(start[1:])])
            return self._finishing[start]
        return _NO_IDS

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

    def _as_ids(self, groups: Iterable[Ids]) -> Ids:
        is_banned = np.zeros(len(self._index.spellings), bool)
        for group in groups:
            is_banned[group] = True
        is_banned[self._end_ids] = False
        return np.flatnonzero(is_banned).astype(np.int32)


# A long list takes as long to look up as tens of tokens take to generate, and calls tend to repeat it.
_cached_bad_words = lru_cache(maxsize=4)(BadWords)
