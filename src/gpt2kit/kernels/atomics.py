"""What threads need to share work without a lock: atomic operations, and ways to wait."""

import ctypes
import sys

from llvmlite import binding, ir
from numba import types

from gpt2kit.kernels.intrinsics import I32, Builder, Value, call, integer, intrinsic, long_pointer, void
from gpt2kit.kernels.isa import IS_ARM, IS_X86


@intrinsic(integer(long_pointer))
def load(b: Builder, pointer: Value) -> Value:
    return b.load_atomic(pointer, "acquire", 8)


@intrinsic(void(long_pointer, integer))
def store(b: Builder, pointer: Value, value: Value) -> None:
    b.store_atomic(value, pointer, "release", 8)


@intrinsic(void(long_pointer, integer))
def add(b: Builder, pointer: Value, value: Value) -> None:
    b.atomic_rmw("add", pointer, value, "acq_rel")


@intrinsic(types.boolean(long_pointer, integer, integer))
def compare_and_swap(b: Builder, pointer: Value, expected: Value, value: Value) -> Value:
    return b.extract_value(b.cmpxchg(pointer, expected, value, "acq_rel", "acquire"), 1)


@intrinsic(void())
def pause(b: Builder) -> None:
    """Tell the processor that this is a spin loop."""
    if IS_X86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@intrinsic(void())
def yield_core(b: Builder) -> None:
    """Let the operating system run another thread here."""
    call(b, "gpt2kit_yield", I32)


if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("gpt2kit_yield", ctypes.cast(_yield, ctypes.c_void_p).value)
