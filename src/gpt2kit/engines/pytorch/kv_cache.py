"""A paged KV cache: every sequence's keys and values lie in pages of one pool.

One pool lets a single kernel serve a whole batch, from addresses that a CUDA graph can keep.
Pages let a sequence take only the room that it needs.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpt2kit.engines.pytorch.attention import LayerCache
from gpt2kit.model import GPTModel

PAGE_SIZE = 32  # tokens
PADDING_PAGE = 0  # belongs to no sequence: padding is written to it, and masked when read from it
KEPT_BYTES = 2**30  # an idle pool up to this size is kept for the next call

# Held while an engine works. All engines share it, because the torch settings they need are global.
ENGINE_LOCK = Lock()


def pages_for(tokens: int) -> int:
    """How many pages hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


@dataclass(eq=False)
class PagedKVCache:
    """One sequence's share of the pool."""

    pool: "PagePool"
    page_table: NDArray[np.int64]  # its pages in order, filled up with PADDING_PAGE to a whole window
    capacity: int
    length: int = 0


class PagePool:
    """The pages of every layer of `model`, on its device. It grows as sequences need more."""

    def __init__(self, model: GPTModel) -> None:
        self.window_pages = pages_for(model.config.context_length)
        self.size = 1  # pages
        self.layers = [LayerCache(layer, self.size, PAGE_SIZE) for layer in model.attention_layers]
        self.page_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)
        self.version = 0  # changes whenever the tensors move
        self._free: list[int] = []

    @property
    def free_bytes(self) -> int:
        return len(self._free) * self.page_bytes

    def pages_in(self, capacity: int) -> int:
        """The pages of a full cache, which never holds more than the model's window."""
        return min(pages_for(capacity), self.window_pages)

    def new_cache(self, capacity: int, spare_bytes: Callable[[], int]) -> PagedKVCache:
        """Call it holding `ENGINE_LOCK`. `spare_bytes` says how much more memory the pool may take."""
        count = self.pages_in(capacity)
        if (missing := count - len(self._free)) > 0:
            # Doubling keeps copies, and the capturing of graphs anew, rare.
            wanted = min(max(self.size, 2 * self.window_pages), spare_bytes() // self.page_bytes // 2)
            self._resize(self.size + max(missing, wanted))
        taken = [self._free.pop() for _ in range(count)]
        page_table = np.array(taken + [PADDING_PAGE] * (self.window_pages - count), np.int64)
        cache = PagedKVCache(self, page_table, capacity)
        weakref.finalize(cache, self._release, taken).atexit = False
        return cache

    def _release(self, pages: list[int]) -> None:
        # The garbage collector may call this in the middle of anything, so it never waits for the lock.
        self._free.extend(pages)
        if self.free_bytes > KEPT_BYTES and ENGINE_LOCK.acquire(blocking=False):
            try:
                if len(self._free) == self.size - 1:
                    self._free.clear()
                    self.size = 1
                    self._resize(1)
            finally:
                ENGINE_LOCK.release()

    def _resize(self, size: int) -> None:
        """A layer at a time, so that growing takes little more memory than its result."""

        def resized(old: Tensor) -> Tensor:
            new = old.new_zeros(size, *old.shape[1:])
            new[: self.size] = old[: self.size]
            return new

        self.version += 1
        for layer in self.layers:
            layer.keys = resized(layer.keys)
            layer.values = resized(layer.values)
        self._free.extend(reversed(range(self.size, size)))
        self.size = size
