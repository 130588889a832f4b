"""How much memory this process may still take, and memory that is fast to read."""

import mmap
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt2kit.errors import CheckpointError

ALIGNMENT = 64  # a cache line, so that no vector load straddles two
_CGROUP = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """Bytes that can be had without swapping, within a container's limit if there is one."""
    import psutil

    available = int(psutil.virtual_memory().available)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        if (_CGROUP / name).exists() and (limit := (_CGROUP / name).read_text().strip()).isdigit():
            available = min(available, max(0, int(limit) - psutil.Process().memory_info().rss))
    return available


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
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype)


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    """Ask for huge pages where the system has them: they save page faults and TLB misses."""
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
