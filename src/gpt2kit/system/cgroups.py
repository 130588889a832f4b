"""The limits that Linux's control groups put on this process: a container's, a Slurm job's, a service's.

A limit on any group above the process's own binds it too. Versions 1 and 2 name their files differently.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
# The file with the limit, the file with the usage, and what precedes the whole group's counts in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_UNLIMITED_BYTES = 2**62  # version 1 writes "no limit" as a number above this


def core_limits() -> Iterator[int]:
    """For each group with a quota of processor time, the cores that it amounts to."""
    for folder in _folders("cpu"):
        for names in _QUOTA_FILES:
            words = [word for name in names for word in _read(folder / name)]
            if words and words[0].isdigit():
                quota, period = map(int, words)
                yield math.ceil(quota / period)


def memory_left() -> Iterator[int]:
    """For each group with a memory limit, the bytes that all of its processes leave free."""
    for folder in _folders("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _read_number(folder / limit_file)
            if limit is not None and limit < _UNLIMITED_BYTES:
                usage = _read_number(folder / usage_file) or 0
                yield max(0, limit - usage + _page_cache(folder, prefix))


def _page_cache(folder: Path, prefix: str) -> int:
    """The bytes of files that count as a group's usage, but are dropped when memory is wanted."""
    words = _read(folder / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=True))
    return sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _folders(controller: str) -> Iterator[Path]:
    """The process's group and those above it. A container may see only the top one, which is its own."""
    for line in _read(MEMBERSHIP, separator="\n"):
        _, controllers, path = line.split(":", 2)
        is_version_2 = not controllers
        if is_version_2 or controller in controllers.split(","):
            top = MOUNT if is_version_2 else MOUNT / controller
            group = Path(path.lstrip("/"))
            yield from (top / ancestor for ancestor in (group, *group.parents))


def _read_number(path: Path) -> int | None:
    words = _read(path)
    return int(words[0]) if words and words[0].isdigit() else None


def _read(path: Path, separator: str | None = None) -> list[str]:
    """A file's words, or none if there is no such file."""
    with suppress(OSError):
        return [word for word in path.read_text("utf-8", "replace").split(separator) if word]
    return []
