"""Prefix caching: the KV caches of recent texts, so that a text that starts alike is not computed again.

A token's keys and values depend only on the tokens before it. So a new sequence can fork the KV cache of
any text that it starts like, and run only the rest. Sequences that arrive together share in the same way:
one goes first, and the others wait a step to find its prefix here.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt2kit.engines.protocol import Engine, KVCache
from gpt2kit.system.locks import fork_safe_lock

MAX_BYTES = 256 * 2**20  # or one full window, if that is more
MIN_SHARED = 8  # tokens; fewer are computed as quickly as they are forked
BLOCK_TOKENS = 32  # far too many to guess at once, and quick to compute again
TOKEN_BYTES = array("i").itemsize
_START_BYTES = MIN_SHARED * TOKEN_BYTES


def pack(tokens: Sequence[int]) -> bytes:
    """Token ids as bytes, which hash and compare at the speed of C."""
    return array("i", tokens).tobytes()


def common_prefix_length(first: bytes, second: bytes) -> int:
    """How many tokens two packed texts have in common at their start."""
    count = min(len(first), len(second)) // TOKEN_BYTES
    differences = np.flatnonzero(np.frombuffer(first, "i", count) != np.frombuffer(second, "i", count))
    return int(differences[0]) if len(differences) else count


class Owner(NamedTuple):
    """Whose a text is, on a server. An answer's speed shows how much of its prompt was cached.

    So clients share nothing. One client may yet be several people, such as the users of one machine, so its
    requests share only whole blocks: none can read another's text by guessing a token at a time.
    """

    client: Hashable = None
    request: Hashable = None

    def reusable_length(self, text: bytes, other: "Owner", other_text: bytes) -> int:
        """How many tokens of its own `text` it may take from another's."""
        if self.client != other.client:
            return 0
        length = common_prefix_length(text, other_text)
        return length if self.request == other.request else length - length % BLOCK_TOKENS


LIBRARY = Owner()  # of every call from Python, so these share all that they can


class Match(NamedTuple):
    """The longest cached prefix of a text."""

    length: int = 0
    cache: KVCache | None = None  # holds at least `length` tokens; fork it, never run it
    logprobs: Sequence[Any] = ()  # as they were stored


class PrefixCache:
    """Keeps the most recently used KV caches of one engine. Safe to call from several threads.

    It holds one window's worth until a text turns out to share a prefix, and `max_bytes` from then on. New
    memory is slow to fault in, and work in which nothing is shared should not pay for it.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._window_bytes = engine.cache_bytes(engine.config.context_length)
        self.max_bytes = max(MAX_BYTES, self._window_bytes)
        self._has_seen_sharing = False
        self._recent_starts: deque[tuple[Hashable, bytes]] = deque(maxlen=256)  # of forgotten texts too
        self._entries: OrderedDict[tuple[bytes, int | None, Owner], Match] = OrderedDict()  # oldest first
        self._lock = fork_safe_lock()

    def clear(self) -> None:
        """Forgets every text."""
        with self._lock:
            self._entries.clear()
            self._recent_starts.clear()

    def match(self, text: bytes, top: int | None = None, owner: Owner = LIBRARY) -> Match:
        """The longest cached prefix of a packed text. With `top`, of those stored with such logprobs."""
        start = text[:_START_BYTES]
        best = Match()
        best_key = None
        with self._lock:
            self._has_seen_sharing = self._has_seen_sharing or (owner.client, start) in self._recent_starts
            for key, entry in self._entries.items():
                stored, stored_top, stored_owner = key
                if not stored.startswith(start) or top not in (None, stored_top):
                    continue
                length = owner.reusable_length(text, stored_owner, stored)
                if top is not None:
                    length = min(length, len(entry.logprobs) + 1)
                if length >= max(MIN_SHARED, best.length):
                    best = entry._replace(length=length)
                    best_key = key
            if best_key:
                self._entries.move_to_end(best_key)
        return best

    def should_wait(
        self, prefix: bytes, match: Match, running: Iterable[tuple[bytes, Owner]], owner: Owner = LIBRARY
    ) -> bool:
        """Whether one of the `running` texts is about to compute usefully more of `prefix` than its match."""
        useful = match.length + MIN_SHARED
        wanted = prefix[: useful * TOKEN_BYTES]
        alike = ((text, other) for text, other in running if text.startswith(wanted))
        if len(wanted) < useful * TOKEN_BYTES or not any(
            owner.reusable_length(prefix, other, text) >= useful for text, other in alike
        ):
            return False
        self._has_seen_sharing = True
        return True

    def fork(self, match: Match, length: int, capacity: int) -> KVCache:
        """A KV cache of the caller's own, which starts with the first `length` tokens of a match."""
        if match.cache is None:
            return self.engine.new_cache(capacity)
        return self.engine.fork(match.cache, length, capacity)

    def store(
        self,
        text: bytes,
        cache: KVCache,
        top: int | None = None,
        logprobs: Sequence[Any] = (),
        owner: Owner = LIBRARY,
    ) -> None:
        """Keeps a fork of `cache`, which holds the packed `text`, and forgets the oldest texts to make room.

        A caller that has scored the text can keep that with it: `logprobs` has an item for each token after
        the first, with `top` alternatives.
        """
        length = len(text) // TOKEN_BYTES
        if length < MIN_SHARED:
            return
        entry = Match(length, self.engine.fork(cache, length, length), logprobs)
        with self._lock:
            for key in list(self._entries):
                stored, stored_top, stored_owner = key
                if text.startswith(stored) and stored_top == top and stored_owner.client == owner.client:
                    del self._entries[key]  # the new text has all of this one
            self._entries[text, top, owner] = entry
            self._recent_starts.append((owner.client, text[:_START_BYTES]))
            limit = self.max_bytes if self._has_seen_sharing else self._window_bytes
            # Pages that two texts share are counted for both, so the true size is never more.
            size = sum(self.engine.cache_bytes(kept.length) for kept in self._entries.values())
            while size > limit:
                _, oldest = self._entries.popitem(last=False)
                size -= self.engine.cache_bytes(oldest.length)
