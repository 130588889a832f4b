"""Hides AVX-512 from libraries that ask the processor directly and have no setting for it.

Linux can make the CPUID instruction fault. The fault's handler lets that one instruction run, in
single-step mode, and the step's handler clears bits of its answer. Libraries ask only as they start.
"""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ARCH_PRCTL, _ARCH_SET_CPUID, _SA_SIGINFO = 158, 0x1012, 4
_CPUID, _SINGLE_STEP = b"\x0f\xa2", 0x100
_RBX, _RDX, _RAX, _RCX, _RIP, _FLAGS = 16, 17, 18, 19, 21, 22  # words of a ucontext_t
# By subleaf of leaf 7, the bits for AVX-512, AVX10, VNNI and AMX.
_HIDDEN = {
    0: {_RBX: 0xDC23_0000, _RCX: 0x5842, _RDX: 0x03C0_010C},
    1: {_RAX: 0x20_0030, _RDX: 0x8_0530},
}

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))
_libc = ctypes.CDLL(None)
_to_clear: dict[int, dict[int, int]] = {}  # for each thread, between the two handlers


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _allow_cpuid(allowed: bool) -> bool:
    return _libc.syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_SET_CPUID, allowed))) == 0


@_Handler
def _before(number, info, registers):
    if ctypes.string_at(registers[_RIP], 2) != _CPUID:
        _libc.signal(number, None)  # a real crash, which now happens again
        return
    leaf, subleaf = registers[_RAX] & 0xFFFF_FFFF, registers[_RCX] & 0xFFFF_FFFF
    _to_clear[threading.get_ident()] = _HIDDEN.get(subleaf, {}) if leaf == 7 else {}
    registers[_FLAGS] |= _SINGLE_STEP
    _allow_cpuid(True)


@_Handler
def _after(number, info, registers):
    for register, bits in _to_clear.pop(threading.get_ident()).items():
        registers[register] &= ~bits
    registers[_FLAGS] &= ~_SINGLE_STEP
    _allow_cpuid(False)


@contextmanager
def hidden_avx512() -> Iterator[None]:
    """Threads started inside keep it hidden. The handlers need the GIL, so none may wait on them with it."""
    for number, handler in ((signal.SIGSEGV, _before), (signal.SIGTRAP, _after)):
        _libc.sigaction(number, ctypes.byref(_Action(handler, flags=_SA_SIGINFO)), None)
    if not _allow_cpuid(False):
        raise OSError("this kernel or processor cannot hide AVX-512: run --isa avx2 without OpenVINO")
    try:
        yield
    finally:
        _allow_cpuid(True)
