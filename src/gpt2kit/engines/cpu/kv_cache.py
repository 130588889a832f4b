"""A paged KV cache: one sequence's keys and values. `kernels/kv_pages.py` gives a page its layout.

Caches that begin alike share pages, with copy-on-write: a cache that would change what another reads
first takes a copy of that page.
"""

import mmap
import sys
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.kernels.isa import LANES, PANEL
from gpt2kit.kernels.kv_pages import PAGE
from gpt2kit.kernels.records import ceil_div
from gpt2kit.system.memory import aligned_zeros, prefer_huge_pages

# New memory must be faulted in and zeroed, which can cost a tenth of a prefill, so some is kept.
SPARE_BYTES = 512 * 2**20


def new_memory(size: int) -> NDArray:
    """Bytes that go back to the system when freed: glibc's heap would hold on to hundreds of megabytes."""
    if sys.platform != "linux":
        return aligned_zeros(size)
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    prefer_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)


class PageShape(NamedTuple):
    heads: int  # of all layers
    head_dim: int  # padded
    item_bytes: int

    @property
    def bytes(self) -> int:
        return self.heads * 2 * PAGE * self.head_dim * self.item_bytes


class PagePool:
    """Gives out pages of one shape, and keeps some of those that are freed."""

    def __init__(self, shape: PageShape) -> None:
        self.shape = shape
        self.spares: deque[NDArray] = deque(maxlen=min(1024, SPARE_BYTES // shape.bytes))


class Page:
    """The keys and values of 64 positions."""

    def __init__(self, pool: PagePool, writer: object) -> None:
        self.writer = writer  # stands for the one cache that may write here
        self.shared = 0  # how many of the first positions other caches read
        self._spares = pool.spares
        try:
            self.memory = pool.spares.pop()
        except IndexError:
            self.memory = new_memory(pool.shape.bytes)
        heads, _, item_bytes = pool.shape
        keys_and_values = self.memory.view(f"u{item_bytes}").reshape(heads, 2, -1)
        self.keys = keys_and_values[:, 0].reshape(heads, PAGE // LANES, -1, LANES)
        self.values = keys_and_values[:, 1].reshape(heads, -1, PAGE, PANEL)

    def copy_from(self, other: "Page", positions: int) -> None:
        vectors = ceil_div(positions, LANES)
        self.keys[:, :vectors] = other.keys[:, :vectors]
        self.values[:, :, :positions] = other.values[:, :, :positions]

    def __del__(self) -> None:
        if hasattr(self, "memory"):
            self._spares.append(self.memory)


class PagedCache:
    """The `KVCache` protocol. It takes pages only as they are needed."""

    def __init__(self, pool: PagePool, capacity: int) -> None:
        self.pool = pool
        self.capacity = capacity
        self.length = 0
        self.half_copy: PagedCache | None = None  # a draft model's; its length is how far it is up to date
        self._identity = object()  # its pages do not refer to the cache itself, or it would outlive its use
        self._pages: list[Page] = []
        self._table = np.zeros(ceil_div(capacity, PAGE), np.int64)
        self.table_address = self._table.ctypes.data

    def reserve(self, start: int, end: int) -> None:
        """Make sure that the positions before `start` can be read, and those from there to `end` written."""
        while len(self._pages) * PAGE < end:
            self._put(len(self._pages), Page(self.pool, self._identity))
        if start == end:
            return
        for index in range(start // PAGE, (end - 1) // PAGE + 1):
            page = self._pages[index]
            kept = max(0, start - index * PAGE)
            if page.writer is not self._identity or kept < page.shared:
                copy = Page(self.pool, self._identity)
                copy.copy_from(page, kept)
                self._put(index, copy)

    def fork(self, length: int, capacity: int) -> "PagedCache":
        """A cache that shares the first `length` positions."""
        fork = PagedCache(self.pool, capacity)
        fork.length = length
        fork._pages = self._pages[: ceil_div(length, PAGE)]
        fork._table[: len(fork._pages)] = self._table[: len(fork._pages)]
        for index, page in enumerate(fork._pages):
            page.shared = max(page.shared, min(PAGE, length - index * PAGE))
        if self.half_copy and length < capacity:  # a full cache is never drafted on
            fork.half_copy = self.half_copy.fork(min(length, self.half_copy.length), capacity)
        return fork

    def move(self, source: int, target: int) -> None:
        """Copy one position's keys and values to another position, which must have been reserved."""
        old, old_slot = self._pages[source // PAGE], source % PAGE
        new, new_slot = self._pages[target // PAGE], target % PAGE
        new.keys[:, new_slot // LANES, :, new_slot % LANES] = old.keys[
            :, old_slot // LANES, :, old_slot % LANES
        ]
        new.values[:, :, new_slot] = old.values[:, :, old_slot]

    def _put(self, index: int, page: Page) -> None:
        self._table[index] = page.memory.ctypes.data
        self._pages[index : index + 1] = [page]
