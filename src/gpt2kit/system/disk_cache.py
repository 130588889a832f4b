"""The folder of compiled kernels and prepared weights. All of it can be deleted, and is then rebuilt.

The cache never changes an answer. Callers key an entry by all that it was made from, their own code
included, and nothing is used until it has matched its checksum. Small entries are read whole
(`read_entry`, `cached_json`), and weights are mapped into memory (`cached_arrays`).
"""

import errno
import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_digest

from gpt2kit.errors import ArgumentError
from gpt2kit.system.atomic import atomic_path
from gpt2kit.system.resources import ALIGNMENT, aligned_zeros, prefer_huge_pages, release_pages

T = TypeVar("T")
Arrays = Mapping[str, NDArray]
Builder = Callable[[], Iterable[tuple[str, NDArray]]]

DEFAULT_LIMIT_GB = 20
_CHECKSUM_BYTES = 8
_LENGTH_BYTES = 8
_CHUNK_BYTES = 2**24  # the most that checking an array holds in memory


def cache_folder() -> Path:
    """`GPT2KIT_CACHE`, or else the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("GPT2KIT_CACHE"):
        return Path(chosen).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("gpt2kit", appauthor=False)


def digest(*parts: object) -> str:
    """A short name, fit for a file, that changes with the `repr` of any part."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@cache
def source_digest(*globs: str) -> str:
    """A digest that changes with any edit to the matching modules, so that a cache follows the code.

    Args:
        globs: Patterns relative to the package and without `.py`, such as `"kernels/*"`.
    """
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in globs for path in package.glob(f"{pattern}.py"))
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in paths))


def read_entry(name: str) -> bytes | None:
    """What `write_entry` stored under `name`, or None if it is absent, unreadable or damaged."""
    with suppress(OSError):
        return _without_checksum(name, (cache_folder() / name).read_bytes())
    return None


def write_entry(name: str, content: bytes) -> None:
    """Store `content`, unless the cache is read-only or full.

    Args:
        name: A path within the cache folder, such as `"kernels/"` and a digest.
        content: The bytes to keep.
    """
    with suppress(OSError), atomic_path(cache_folder() / name, overwrite=True) as path:
        path.write_bytes(_with_checksum(name, content))


def cached_json(key: str, compute: Callable[[], T]) -> T:
    """The small value that `compute` gives, kept as JSON under `key`, which is a digest."""
    name = f"values/{key}"
    content = read_entry(name)
    if content is None:
        content = json.dumps(compute()).encode()
        write_entry(name, content)
    return json.loads(content)


def _with_checksum(name: str, content: bytes) -> bytes:
    """`content` behind its checksum. That covers `name` too, so one entry cannot pass for another."""
    return xxh3_64_digest(name.encode() + content) + content


def _without_checksum(name: str, stored: bytes) -> bytes | None:
    """The content that was given to `_with_checksum`, or None if `stored` is damaged."""
    content = stored[_CHECKSUM_BYTES:]
    return content if _with_checksum(name, content) == stored else None


class LazyMapping(Mapping[str, T]):
    """Has a function for each name, and calls it whenever that name is looked up."""

    def __init__(self, readers: dict[str, Callable[[], T]]) -> None:
        self.readers = readers

    def __getitem__(self, name: str) -> T:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers  # Mapping's own would call the function

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def _arrays_path(key: str) -> Path:
    return cache_folder() / "weights" / f"{key}.bin"


def is_stored(key: str) -> bool:
    """Whether `cached_arrays` will find this key's arrays, and so need not build them."""
    return _arrays_path(key).is_file()


def cached_arrays(key: str | None, build: Builder) -> Arrays:
    """The arrays that `build` yields: mapped from the disk cache where possible, or else held in memory.

    Args:
        key: A digest of all that the arrays depend on. With None they are not stored.
        build: Yields each array with its name. It is called when the cache lacks a sound copy.

    Returns:
        Each array as flat bytes that start on a cache line. An array is checked when it is first looked
        up, so look up only those that will be read. To join two results, use a `ChainMap`, which reads none.
    """
    if key is None:
        return _in_memory(build)
    path = _arrays_path(key)
    arrays = _open_or_build(path, build)

    def rebuilt_if_damaged(name: str) -> NDArray:
        nonlocal arrays
        with suppress(_DamagedError):
            return arrays[name]
        with suppress(_DamagedError, OSError):
            _invalidate(path)
            arrays = _open_or_build(path, build)
            return arrays[name]
        arrays = _in_memory(build)  # the folder is read-only, or the disk is failing
        return arrays[name]

    return LazyMapping({name: partial(rebuilt_if_damaged, name) for name in arrays})


class _DamagedError(Exception):
    """Part of a file does not match its checksum."""


def _map_file(path: Path) -> Arrays:
    """A file of arrays, then a JSON index of their places and checksums, then the length of that index.

    Raises `_DamagedError` for a damaged index on opening, and for a damaged array when it is looked up.
    """
    with path.open("rb") as file:
        if not path.stat().st_size:  # an empty file cannot be mapped
            raise _DamagedError
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    prefer_huge_pages(mapping)
    # Bounded, or a damaged length would have the whole file copied.
    index_bytes = min(int.from_bytes(mapping[-_LENGTH_BYTES:], "little"), _CHUNK_BYTES)
    index = _without_checksum(path.name, mapping[-_LENGTH_BYTES - index_bytes : -_LENGTH_BYTES])
    if index is None:
        raise _DamagedError
    with suppress(OSError):
        os.utime(path)  # marks it as recently used

    @cache  # so that each array is checked once
    def checked(start: int, size: int, checksum: int) -> NDArray:
        hasher = xxh3_64()
        for chunk_start in range(start, start + size, _CHUNK_BYTES):
            chunk_end = min(chunk_start + _CHUNK_BYTES, start + size)
            hasher.update(memoryview(mapping)[chunk_start:chunk_end])
            # Checking should not keep it in memory: a model reads only a few rows of its embedding, say.
            release_pages(mapping, chunk_start, chunk_end)
        if hasher.intdigest() != checksum:
            raise _DamagedError
        return np.frombuffer(mapping, np.uint8, size, start)

    return LazyMapping({name: partial(checked, *place) for name, place in json.loads(index).items()})


def _open_or_build(path: Path, build: Builder) -> Arrays:
    with suppress(OSError, _DamagedError):
        return _map_file(path)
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
    # With is_singleton, we can take the lock twice: `build` may need another file, which is then built too.
    with FileLock(path.with_name("lock"), is_singleton=True):
        with suppress(OSError, _DamagedError):
            return _map_file(path)  # another process wrote it meanwhile
        with atomic_path(path, overwrite=True) as staged:
            _write(staged, build, limit)
            _evict(path.parent, room=limit - staged.stat().st_size)
        _forget_small_pages(path)
        return _map_file(path)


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
        index_bytes = file.write(_with_checksum(path.name, json.dumps(index).encode()))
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
