"""Prepared weights in the disk cache: files of named arrays, which are mapped into memory.

A file is its arrays, then a JSON index of their places and checksums, then the index's length.
"""

import errno
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from gpt2kit.errors import ArgumentError
from gpt2kit.system.atomic import commit, staging_folder
from gpt2kit.system.disk_cache.entries import cache_folder, with_checksum, without_checksum
from gpt2kit.system.memory import ALIGNMENT, aligned_zeros, prefer_huge_pages, release_pages

Arrays = Mapping[str, NDArray]
Builder = Callable[[], Iterable[tuple[str, NDArray]]]

DEFAULT_LIMIT_GB = 20
_LENGTH_BYTES = 8
_CHUNK_BYTES = 2**24  # the most that checking an array holds in memory


def cached_arrays(key: str | None, build: Builder) -> Arrays:
    """The arrays that `build` yields: mapped from the disk cache where possible, or else held in memory.

    Args:
        key: A digest of all that the arrays depend on. With None they are not stored.
        build: Yields each array with its name. It is called when the cache lacks a sound copy.

    Returns:
        Each array as flat bytes that start on a cache line. An array is checked when it is first looked
        up, so look up only those that will be read: join two results with a `ChainMap`.
    """
    if key is None:
        return _in_memory(build)
    return _RebuiltIfDamaged(cache_folder() / "weights" / f"{key}.bin", build)


class _DamagedError(Exception):
    """Part of a file does not match its checksum."""


class _RebuiltIfDamaged(Arrays):
    def __init__(self, path: Path, build: Builder) -> None:
        self._path = path
        self._build = build
        self._arrays = _open_or_build(path, build)

    def __getitem__(self, name: str) -> NDArray:
        with suppress(_DamagedError):
            return self._arrays[name]
        with suppress(_DamagedError, OSError):
            _invalidate(self._path)
            self._arrays = _open_or_build(self._path, self._build)
            return self._arrays[name]
        self._arrays = _in_memory(self._build)  # the folder is read-only, or the disk is failing
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in list(self._arrays)  # Mapping's own would read the array

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class _MappedFile(Arrays):
    """Raises `_DamagedError` for a damaged index on opening, and for a damaged array at its look-up."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if not path.stat().st_size:  # an empty file cannot be mapped
                raise _DamagedError
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        prefer_huge_pages(self._mapping)
        # Bounded, or a damaged length would have the whole file copied.
        index_bytes = min(int.from_bytes(self._mapping[-_LENGTH_BYTES:], "little"), _CHUNK_BYTES)
        index = without_checksum(path.name, self._mapping[-_LENGTH_BYTES - index_bytes : -_LENGTH_BYTES])
        if index is None:
            raise _DamagedError
        self._index: dict[str, tuple[int, int, int]] = json.loads(index)
        self._checked: set[str] = set()
        with suppress(OSError):
            os.utime(path)  # marks it as recently used

    def __getitem__(self, name: str) -> NDArray:
        start, size, checksum = self._index[name]
        if name not in self._checked and self._checksum(start, start + size) != checksum:
            raise _DamagedError
        self._checked.add(name)
        return np.frombuffer(self._mapping, np.uint8, size, start)

    def _checksum(self, start: int, end: int) -> int:
        hasher = xxh3_64()
        for chunk_start in range(start, end, _CHUNK_BYTES):
            chunk_end = min(chunk_start + _CHUNK_BYTES, end)
            hasher.update(memoryview(self._mapping)[chunk_start:chunk_end])
            # The model may read little of this, as of its embedding table.
            release_pages(self._mapping, chunk_start, chunk_end)
        return hasher.intdigest()

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)


def _open_or_build(path: Path, build: Builder) -> Arrays:
    with suppress(OSError, _DamagedError):
        return _MappedFile(path)
    if limit := _limit_bytes():
        with suppress(OSError, _DamagedError):
            return _store(path, build, limit)
    return _in_memory(build)


def _in_memory(build: Builder) -> Arrays:
    arrays = {}
    for name, array in build():
        arrays[name] = aligned_zeros(array.nbytes)
        arrays[name].view(array.dtype).reshape(array.shape)[...] = array
    return arrays


def _store(path: Path, build: Builder, limit: float) -> Arrays:
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    # A singleton is reentrant: `build` may look up arrays of another file, which must be rebuilt first.
    with FileLock(path.with_name("lock"), is_singleton=True):
        with suppress(OSError, _DamagedError):
            return _MappedFile(path)  # another process wrote it meanwhile
        with staging_folder(path.parent) as staging:
            staged = staging / path.name
            _write(staged, build, limit)
            _evict(path.parent, room=limit - staged.stat().st_size)
            commit(staged, path)
        _forget_small_pages(path)
        return _MappedFile(path)


def _write(path: Path, build: Builder, limit: float) -> None:
    index = {}
    with path.open("wb") as file:
        for name, array in build():
            if file.tell() + array.nbytes > limit:
                raise OSError(errno.EFBIG, "the arrays are larger than the cache")
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            index[name] = (file.tell(), len(content), xxh3_64(content).intdigest())
            file.write(content)
            file.write(bytes(-file.tell() % ALIGNMENT))
        index_bytes = file.write(with_checksum(path.name, json.dumps(index).encode()))
        file.write(index_bytes.to_bytes(_LENGTH_BYTES, "little"))


def _invalidate(path: Path) -> None:
    """Make a file fail to open. Windows would refuse to delete it, because we have it mapped."""
    with path.open("r+b") as file:
        file.seek(-_LENGTH_BYTES, os.SEEK_END)
        file.write(bytes(_LENGTH_BYTES))


def _forget_small_pages(path: Path) -> None:
    """Writing left the file in the page cache as small pages. Once they go, mapping reads in huge ones."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _evict(folder: Path, room: float) -> None:
    """Delete the least recently used files, until the rest fit in `room` bytes."""
    for path in sorted(folder.glob("*.bin"), key=lambda path: path.stat().st_mtime, reverse=True):
        room -= path.stat().st_size
        if room < 0:
            with suppress(PermissionError):  # Windows keeps a file that another process has mapped
                path.unlink()


def _limit_bytes() -> float:
    setting = os.environ.get("GPT2KIT_CACHE_GB", str(DEFAULT_LIMIT_GB))
    with suppress(ValueError):
        if float(setting) >= 0:
            return float(setting) * 1e9
    raise ArgumentError(f"GPT2KIT_CACHE_GB must be a number of gigabytes, not {setting!r}")
