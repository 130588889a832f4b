"""How many cores this process may use, and how many of them are fast."""

import ctypes
import os
import struct
import sys
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from gpt2kit.system import cgroups

LINUX_DEVICES = Path("/sys/devices")


@cache
def usable_cores() -> int:
    """The number of physical cores, within the affinity mask and a container's quota."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or allowed
    return min(allowed, physical, *cgroups.core_limits())


@cache
def performance_cores() -> int:
    """The usable cores less the efficiency cores of Apple's and Intel's hybrid processors.

    It is the default number of threads, because every step waits for its slowest thread.
    """
    count_on = {"linux": _count_on_linux, "darwin": _count_on_macos, "win32": _count_on_windows}
    with suppress(OSError):  # the system does not tell two kinds apart
        if sys.platform in count_on and (cores := count_on[sys.platform]()):
            return min(cores, usable_cores())
    return usable_cores()


def _count_on_linux() -> int:
    """Only Intel's hybrids have `cpu_core`, which lists the performance cores' threads as "0-7,12"."""
    threads: set[int] = set()
    for span in (LINUX_DEVICES / "cpu_core/cpus").read_text("ascii").split(","):
        first, _, last = span.partition("-")
        threads.update(range(int(first), int(last or first) + 1))
    allowed = threads & os.sched_getaffinity(0)
    siblings = (LINUX_DEVICES / f"system/cpu/cpu{n}/topology/thread_siblings_list" for n in allowed)
    return len({path.read_text("ascii") for path in siblings})


def _count_on_macos() -> int:
    """Apple silicon has levels of cores, the fastest first. An Intel Mac has one level, or lists none."""
    cores = 0
    for level in count():
        in_level = int.from_bytes(_sysctl(f"hw.perflevel{level}.physicalcpu"), sys.byteorder)
        # The second level may be of performance cores too, below faster ones.
        is_fast = level == 0 or _sysctl(f"hw.perflevel{level}.name").startswith(b"Performance")
        if not in_level or not is_fast:
            break
        cores += in_level
    return cores


def _sysctl(name: str) -> bytes:
    """A setting of macOS's kernel, or no bytes if it has none of that name."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    system = ctypes.CDLL("libSystem.B.dylib")
    failed = system.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _count_on_windows() -> int:
    """Windows gives a record for each core. The fastest have the highest `EfficiencyClass`."""
    read_records = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx
    relation_processor_core = 0
    size = ctypes.c_uint32(0)
    read_records(relation_processor_core, None, ctypes.byref(size))  # asks how much room they need
    records = ctypes.create_string_buffer(size.value)
    if not read_records(relation_processor_core, records, ctypes.byref(size)):
        return 0
    classes = []
    offset = 0
    while offset < size.value:
        _relation, record_size, _flags, efficiency_class = struct.unpack_from("<IIBB", records, offset)
        classes.append(efficiency_class)
        offset += record_size
    return classes.count(max(classes))
