"""Every sequence's keys and values, in pages of one pool.

One pool lets a single kernel serve a whole batch, from addresses that a CUDA graph can keep.
Pages let a sequence take only the room that it asked for.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray

from gpt2kit.config import GPTConfig

PAGE = 32  # tokens
SPARE_PAGE = 0  # belongs to no sequence: padding is written to it, and masked when read from it
KEPT_BYTES = 2**30  # an idle pool up to this size is kept for the next call

# Held while an engine works. All engines share it, because the torch settings they need are global.
WORKING = Lock()


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class PagedCache:
    pool: "PagePool"
    pages: NDArray[np.int64]  # in order, filled up with SPARE_PAGE to a whole window
    capacity: int
    length: int = 0


@dataclass(eq=False)
class LayerPages:
    keys: torch.Tensor  # [pages * PAGE, heads, head_dim]
    values: torch.Tensor


class PagePool:
    def __init__(self, config: GPTConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.window_pages = pages_for(config.context_length)
        self.page_bytes = 2 * config.n_layers * PAGE * config.emb_dim * dtype.itemsize
        nothing = torch.zeros(0, config.n_heads, config.head_dim, dtype=dtype, device=device)
        self.layers = [LayerPages(nothing, nothing) for _ in range(config.n_layers)]
        self.size = 0  # pages
        self.version = 0  # changes whenever the tensors move
        self._free: list[int] = []
        self._resize(SPARE_PAGE + 1)

    @property
    def free_bytes(self) -> int:
        return len(self._free) * self.page_bytes

    def pages_in(self, capacity: int) -> int:
        return min(pages_for(capacity), self.window_pages)

    def new_cache(self, capacity: int, spare_bytes: Callable[[], int]) -> PagedCache:
        """Call it holding `WORKING`. `spare_bytes` says how much more memory the pool may take."""
        count = self.pages_in(capacity)
        if (missing := count - len(self._free)) > 0:
            # Doubling keeps copies, and the capturing of graphs anew, rare.
            wanted = min(max(self.size, 2 * self.window_pages), spare_bytes() // self.page_bytes // 2)
            self._resize(self.size + max(missing, wanted))
        taken = [self._free.pop() for _ in range(count)]
        pages = np.array(taken + [SPARE_PAGE] * (self.window_pages - count), np.int64)
        cache = PagedCache(self, pages, capacity)
        weakref.finalize(cache, self._give_back, taken).atexit = False
        return cache

    def _give_back(self, pages: list[int]) -> None:
        # The garbage collector may call this in the middle of anything, so it never waits for the lock.
        self._free.extend(pages)
        if self.free_bytes > KEPT_BYTES and WORKING.acquire(blocking=False):
            try:
                if len(self._free) == self.size - 1:
                    self._free.clear()
                    self.size = SPARE_PAGE + 1
                    self._resize(self.size)
            finally:
                WORKING.release()

    def _resize(self, size: int) -> None:
        """A layer at a time, so that growing takes little more memory than its result."""

        def resized(old: torch.Tensor) -> torch.Tensor:
            new = old.new_zeros(size * PAGE, *old.shape[1:])
            new[: self.size * PAGE] = old[: self.size * PAGE]
            return new

        self.version += 1
        for layer in self.layers:
            layer.keys, layer.values = resized(layer.keys), resized(layer.values)
        added, self.size = range(max(self.size, SPARE_PAGE + 1), size), size
        self._free.extend(reversed(added))
