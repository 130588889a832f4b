"""The cache's folder, its keys, and the small entries that are read whole."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from xxhash import xxh3_64_digest

from gpt2kit.system.atomic import commit, staging_folder

T = TypeVar("T")

_CHECKSUM_BYTES = 8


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
    package = Path(__file__).parents[2]
    paths = sorted(path for pattern in globs for path in package.glob(f"{pattern}.py"))
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in paths))


def read_entry(name: str) -> bytes | None:
    """What `write_entry` stored under `name`, or None if it is absent, unreadable or damaged."""
    with suppress(OSError):
        return without_checksum(name, (cache_folder() / name).read_bytes())
    return None


def write_entry(name: str, content: bytes) -> None:
    """Store `content`, unless the cache is read-only or full.

    Args:
        name: A path within the cache folder, such as `"kernels/"` and a digest.
        content: The bytes to keep.
    """
    path = cache_folder() / name
    with suppress(OSError), staging_folder(path.parent) as staging:
        staged = staging / path.name
        staged.write_bytes(with_checksum(name, content))
        commit(staged, path)


def cached_json(key: str, compute: Callable[[], T]) -> T:
    """The small value that `compute` gives, kept as JSON under `key`, which is a digest."""
    name = f"values/{key}"
    content = read_entry(name)
    if content is None:
        content = json.dumps(compute()).encode()
        write_entry(name, content)
    return json.loads(content)


def with_checksum(name: str, content: bytes) -> bytes:
    """`content` behind its checksum. That covers `name` too, so one entry cannot pass for another."""
    return xxh3_64_digest(name.encode() + content) + content


def without_checksum(name: str, stored: bytes) -> bytes | None:
    """The content that was given to `with_checksum`, or None if `stored` is damaged."""
    content = stored[_CHECKSUM_BYTES:]
    return content if with_checksum(name, content) == stored else None
