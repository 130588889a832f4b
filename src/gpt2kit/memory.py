"""How much memory this process may still take."""

from pathlib import Path

from gpt2kit.errors import CheckpointError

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
    """Refuse a model before it is loaded, rather than have the system kill the process."""
    if needed > (available := available_memory()):
        raise CheckpointError(
            f"{name} needs {needed / 1e9:.1f} GB of memory, but {available / 1e9:.1f} GB is free: {remedy}"
        )
