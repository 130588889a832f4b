"""Memory for one sequence's keys and values. `attention.py` gives it its layout."""

import mmap
import sys
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from gpt2kit.engines.cpu.packing import padded
from gpt2kit.kernels.isa import LANES
from gpt2kit.system.memory import aligned_zeros, prefer_huge_pages

# New pages must be faulted in and zeroed, which can cost a tenth of reading a prompt, so some are kept.
_SPARE_BYTES = 512 * 2**20


def _new_memory(size: int) -> NDArray:
    """Pages that go back to the system when freed: glibc's heap would hold on to hundreds of megabytes."""
    if sys.platform != "linux":
        return aligned_zeros(size)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    prefer_huge_pages(pages)
    return np.frombuffer(pages, np.uint8)


class CpuCache:
    _spares: deque[NDArray] = deque(maxlen=128)  # noqa: RUF012 - shared; its operations are atomic

    def __init__(self, capacity: int, position_bytes: int) -> None:
        self.capacity, self.length = capacity, 0
        self.positions, self.position_bytes = padded(capacity, LANES), position_bytes
        self.copy: CpuCache | None = None  # a draft's, in float16; its length is how far it is up to date
        self._memory = self._take(self.positions * position_bytes)
        self.address = self._memory.ctypes.data

    def __del__(self) -> None:
        with suppress(AttributeError):  # it never got its memory
            self._spares.append(self._memory)
        with suppress(IndexError):  # another thread took the last
            while sum(memory.size for memory in self._spares.copy()) > _SPARE_BYTES:
                self._spares.popleft()

    def _take(self, size: int) -> NDArray:
        with suppress(IndexError):
            for _ in range(len(self._spares)):
                memory = self._spares.pop()
                if size <= memory.size <= 2 * size:
                    return memory
                self._spares.appendleft(memory)
        return _new_memory(size)
