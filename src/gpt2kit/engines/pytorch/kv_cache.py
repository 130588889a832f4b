"""A paged KV cache: every sequence's keys and values lie in pages of one pool.

One pool lets a single kernel serve a whole batch, from addresses that a CUDA graph can keep.
A sequence takes a page when it first writes there. Sequences that start alike share pages, and
one that writes to a shared page gets its own copy first (copy-on-write).

A page is free when no living cache lists it. Nothing else is recorded, so neither Ctrl-C nor the
garbage collector can leave a count wrong.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt2kit.engines.pytorch.attention import LayerCache
from gpt2kit.model import GPTModel
from gpt2kit.system.locks import fork_safe_lock

Indices = NDArray[np.int64]

PAGE_SIZE = 32  # tokens
PADDING_PAGE = 0  # belongs to no sequence: padding is written to it, and masked when read from it
KEPT_BYTES = 2**30  # a pool up to this size is kept for later calls, however empty

# Held while an engine works. All engines share it, because the torch settings they need are global.
ENGINE_LOCK = fork_safe_lock()


def pages_for(tokens: int) -> int:
    """How many pages hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


@dataclass(eq=False)
class PagedKVCache:
    """One sequence's share of the pool."""

    pool: "PagePool"
    page_table: Indices  # a page for each part of the window; PADDING_PAGE where none has been taken
    capacity: int
    length: int = 0


class PagePool:
    """The pages of every layer of `model`, on its device. Call its methods inside `with pool.locked()`."""

    def __init__(self, model: GPTModel) -> None:
        self.window_pages = pages_for(model.config.context_length)
        self.size = 1  # pages
        self.layers = [LayerCache(layer, self.size, PAGE_SIZE) for layer in model.attention_layers]
        self.page_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)
        self.version = 0  # changes whenever the tensors move
        self._caches: weakref.WeakSet[PagedKVCache] = weakref.WeakSet()
        self._is_busy = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other threads out, and pages where they are."""
        with ENGINE_LOCK:
            was_busy = self._is_busy
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = was_busy

    def free_bytes(self) -> int:
        """The size of the pages that no cache lists."""
        return int((self._reference_counts() == 0).sum()) * self.page_bytes

    def new_cache(self, capacity: int) -> PagedKVCache:
        """An empty cache, which has no pages yet."""
        cache = PagedKVCache(self, np.full(self.window_pages, PADDING_PAGE, np.int64), capacity)
        self._caches.add(cache)
        weakref.finalize(cache, self._shrink_if_idle).atexit = False
        return cache

    def fork(self, cache: PagedKVCache, length: int, capacity: int) -> PagedKVCache:
        """A cache that shares the pages of the first `length` tokens of `cache`."""
        forked = self.new_cache(capacity)
        shared = slice(pages_for(length))
        forked.page_table[shared] = cache.page_table[shared]
        forked.length = length
        return forked

    def reserve(self, writes: Iterable[tuple[PagedKVCache, int]], spare_bytes: Callable[[], int]) -> None:
        """Gives each cache pages of its own for so many more tokens.

        `spare_bytes` says how much more memory the pool may take, should it have to grow.
        """
        references = self._reference_counts()
        needs: list[tuple[PagedKVCache, int]] = []  # a cache, and a place in its page table
        for cache, count in writes:
            for index in range(cache.length // PAGE_SIZE, pages_for(cache.length + count)):
                page = cache.page_table[index]
                if page == PADDING_PAGE:
                    needs.append((cache, index))
                elif references[page] > 1:
                    needs.append((cache, index))
                    references[page] -= 1  # the last of its readers may keep it
        if not needs:
            return

        pages = self._free_pages(len(needs), spare_bytes)
        old_pages = np.array([cache.page_table[index] for cache, index in needs])
        was_shared = old_pages != PADDING_PAGE
        self._copy(old_pages[was_shared], pages[was_shared])
        for (cache, index), page in zip(needs, pages, strict=True):
            cache.page_table[index] = page

    def _reference_counts(self) -> Indices:
        """How many caches list each page. The padding page always counts as listed."""
        tables = [np.array([PADDING_PAGE]), *(cache.page_table for cache in self._caches)]
        return np.bincount(np.concatenate(tables), minlength=self.size)

    def _free_pages(self, count: int, spare_bytes: Callable[[], int]) -> Indices:
        missing = count - self.free_bytes() // self.page_bytes
        if missing > 0:
            # Doubling keeps copies, and the capturing of graphs anew, rare.
            wanted = min(max(self.size, 2 * self.window_pages), spare_bytes() // self.page_bytes // 2)
            self._resize(self.size + max(missing, wanted))
        return np.flatnonzero(self._reference_counts() == 0)[:count]

    def _copy(self, sources: Indices, destinations: Indices) -> None:
        if not len(sources):
            return
        pages = torch.from_numpy(np.stack((sources, destinations))).to(self.layers[0].keys.device)
        for layer in self.layers:
            for stored in (layer.keys, layer.values):
                stored.index_copy_(0, pages[1], stored.index_select(0, pages[0]))

    def _shrink_if_idle(self) -> None:
        # The garbage collector may call this in the middle of anything, so it never waits for the lock.
        if self.size * self.page_bytes > KEPT_BYTES and ENGINE_LOCK.acquire(blocking=False):
            try:
                if not self._is_busy:
                    with self.locked():
                        self._compact()
            finally:
                ENGINE_LOCK.release()

    def _compact(self) -> None:
        """If three quarters of the pool are free, moves the rest to its start and gives the end back."""
        is_used = self._reference_counts() > 0
        size = int(is_used.sum())
        if 4 * size > self.size:
            return
        sources = size + np.flatnonzero(is_used[size:])
        destinations = np.flatnonzero(~is_used[:size])
        self._copy(sources, destinations)
        renumbered = np.arange(self.size)
        renumbered[sources] = destinations
        for cache in self._caches:
            cache.page_table = renumbered[cache.page_table]
        self._resize(size)

    @torch.inference_mode(False)  # a tensor made in the caller's inference mode could not be written later
    def _resize(self, size: int) -> None:
        """A layer at a time, so that growing takes little more memory than its result."""

        def resized(old: Tensor) -> Tensor:
            new = old.new_zeros(size, *old.shape[1:])
            new[: self.size] = old[: self.size]
            return new

        self.version += 1
        self.size = min(self.size, size)  # should this stop midway, every layer has that many pages
        for layer in self.layers:
            layer.keys = resized(layer.keys)
            layer.values = resized(layer.values)
        self.size = size
