"""A paged KV cache: one sequence's keys and values. `kernels/attention.py` gives a page its layout."""

import mmap
import sys
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.kernels.attention import PAGE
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
    def __init__(self, pool: PagePool) -> None:
        self._spares = pool.spares
        try:
            self.memory = pool.spares.pop()
        except IndexError:
            self.memory = new_memory(pool.shape.bytes)

    def __del__(self) -> None:
        with suppress(AttributeError):  # it never got its memory
            self._spares.append(self.memory)


class PagedCache:
    """The `KVCache` protocol. It takes pages only as they are needed."""

    def __init__(self, pool: PagePool, capacity: int) -> None:
        self.pool = pool
        self.capacity = capacity
        self.length = 0
        self.half_copy: PagedCache | None = None  # a draft model's; its length is how far it is up to date
        self._pages: list[Page] = []
        self._table = np.zeros(ceil_div(capacity, PAGE), np.int64)
        self.table_address = self._table.ctypes.data

    def reserve(self, end: int) -> None:
        """Make sure of pages for the positions before `end`."""
        while len(self._pages) * PAGE < end:
            page = Page(self.pool)
            self._table[len(self._pages)] = page.memory.ctypes.data
            self._pages.append(page)
