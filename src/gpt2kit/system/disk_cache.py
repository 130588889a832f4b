"""The folder of compiled kernels and prepared weights. All of it can be deleted and is rebuilt."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt2kit.errors import ArgumentError
from gpt2kit.system.atomic import commit, staging_folder
from gpt2kit.system.memory import ALIGNMENT, aligned_zeros, prefer_huge_pages

Arrays = dict[str, NDArray]
Builder = Callable[[], Iterable[tuple[str, NDArray]]]

DEFAULT_LIMIT_GB = 20
_INDEX_LENGTH_BYTES = 8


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


def cached_arrays(key: str | None, build: Builder) -> Arrays:
    """The bytes of what `build` yields: mapped from disk where possible, and otherwise held in memory."""
    if key is not None:
        path = cache_folder() / "weights" / f"{key}.bin"
        with suppress(OSError):
            if arrays := _map(path) or _store(path, build):
                return arrays
    return {name: _aligned_copy(array) for name, array in build()}


def _aligned_copy(array: NDArray) -> NDArray:
    copy = aligned_zeros(array.nbytes)
    copy.view(array.dtype).reshape(array.shape)[...] = array
    return copy


def _map(path: Path) -> Arrays | None:
    """A file is its arrays, a JSON index of them, and the index's offset. None if absent or damaged."""
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        prefer_huge_pages(content)
        index_start = int.from_bytes(content[-_INDEX_LENGTH_BYTES:], "little")
        index = json.loads(content[index_start:-_INDEX_LENGTH_BYTES])
        arrays = {name: np.frombuffer(content, np.uint8, size, at) for name, (at, size) in index.items()}
    except (FileNotFoundError, ValueError, OverflowError):
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as recently used
    return arrays


def _store(path: Path, build: Builder) -> Arrays | None:
    from filelock import FileLock

    if not (limit := _limit_bytes()):
        return None
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name("lock")):
        if arrays := _map(path):  # another process wrote it meanwhile
            return arrays
        with staging_folder(path.parent) as staging:
            staged = staging / path.name
            _write(staged, build)
            if staged.stat().st_size > limit:
                return None
            _evict(path.parent, limit - staged.stat().st_size)
            commit(staged, path)
            _forget_small_pages(path)
        return _map(path)


def _write(path: Path, build: Builder) -> None:
    index = {}
    with path.open("wb") as file:
        for name, array in build():
            index[name] = (file.tell(), array.nbytes)
            file.write(np.ascontiguousarray(array).data)
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.write(json.dumps(index).encode() + file.tell().to_bytes(_INDEX_LENGTH_BYTES, "little"))


def _forget_small_pages(path: Path) -> None:
    """Writing left the file in the page cache as small pages. Once they go, `_map` reads in huge ones."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _evict(folder: Path, room: float) -> None:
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
