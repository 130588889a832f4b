"""How many cores this process may really use."""

import math
import os
from functools import cache
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


@cache
def usable_cores() -> int:
    """The number of physical cores, within the affinity mask and a container's quota."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed, _quota() or allowed)


def _quota() -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (_CGROUP / names[0]).exists():
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            if quota.isdigit():
                return math.ceil(int(quota) / int(period))
    return None
