"""Knowing a file of weights by its content, without reading all of it on every run."""

import time
from pathlib import Path
from typing import NamedTuple

import xxhash

from gpt2kit.system.disk_cache import cached_json, digest

_SAMPLES = 32
_SAMPLE_BYTES = 512
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file system's timestamps


class FileVersion(NamedTuple):
    """What the file system knows of a file. Copying tools restore `modified`, but cannot set `changed`."""

    inode: int
    size: int
    modified: int
    changed: int


def file_version(path: Path) -> FileVersion | None:
    """None for a file that is not there."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def content_hash(path: Path, version: FileVersion) -> str:
    """A hash of all the file's bytes. As in git's index, it is remembered for as long as `version` holds."""
    if abs(time.time_ns() - version.changed) < _CLOCK_TICK_NS:
        return _hash_file(path)  # another write within the same tick would leave the same version
    # Windows gives the time of creation as `changed`, so there the samples must show a replacement.
    key = digest("content", str(path.resolve()), version, _hash_samples(path, version.size))
    return cached_json(key, lambda: _hash_file(path))


def _hash_file(path: Path) -> str:
    content = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            content.update(block)
    return content.hexdigest()


def _hash_samples(path: Path, size: int) -> str:
    samples = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        for sample in range(_SAMPLES):
            file.seek(size * sample // _SAMPLES)
            samples.update(file.read(_SAMPLE_BYTES))
    return samples.hexdigest()
