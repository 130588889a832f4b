"""How much memory this process may still take, and memory that is fast to read."""

import mmap
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from gpt2kit.errors import CheckpointError
from gpt2kit.system import cgroups

ALIGNMENT = 64  # a cache line, so that no vector load straddles two


def available_memory() -> int:
    """Bytes that can be had without swapping, and that a container's processes leave of its limit."""
    import psutil

    return min([int(psutil.virtual_memory().available), *cgroups.memory_left()])


def require_memory(needed: int, name: str, remedy: str = "choose a smaller model") -> None:
    """Refuse a model before it is loaded, rather than have the system kill the process.

    Args:
        needed: The bytes that it will take.
        name: The model's name, which starts the message.
        remedy: What the user can do, which ends it.

    Raises:
        CheckpointError: Less is available.
    """
    if needed > (available := available_memory()):
        raise CheckpointError(
            f"{name} needs {needed / 1e9:.1f} GB of memory, but {available / 1e9:.1f} GB is free: {remedy}"
        )


def aligned_zeros(count: int, dtype: type | np.dtype = np.uint8) -> NDArray:
    """A flat array of `count` zeros that starts on a cache line."""
    return _aligned(np.zeros, count, dtype)


def aligned_empty(count: int, dtype: type | np.dtype = np.uint8) -> NDArray:
    """As `aligned_zeros`, for an output that will be written in full: its values are not set."""
    return _aligned(np.empty, count, dtype)


def _aligned(allocate: Callable[..., NDArray], count: int, dtype: type | np.dtype) -> NDArray:
    size = count * np.dtype(dtype).itemsize
    raw = allocate(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype)


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    """Ask for huge pages where the system has them: they save page faults and TLB misses."""
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


def release_pages(mapping: mmap.mmap, start: int, end: int) -> None:
    """Stop holding part of a mapped file. It stays in the page cache, and comes back when it is read."""
    page_start = start - start % mmap.PAGESIZE
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_DONTNEED, page_start, end - page_start)
