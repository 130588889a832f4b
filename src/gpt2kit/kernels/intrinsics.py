"""Intrinsics: functions that kernels can call, each defined by the LLVM IR that it emits.

An intrinsic's first parameter is the IR builder, which its callers do not pass. This file has the means
to define one, and pointers: `floats(address)[i]` and `floats(address) + i` mean what they do in C.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer, infer_global
from numba.extending import lower_builtin

Value = Any  # of LLVM IR
Pointer = Any
Address = int  # 0 means none

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
scalar = types.float32
integer = types.int64
void = types.void
float_pointer, int_pointer, long_pointer = map(types.CPointer, (types.float32, types.int32, types.int64))


def intrinsic(*signatures: Any, name: Any = None) -> Callable[[Callable[..., Value]], Any]:
    """A decorator that lets kernels call an emitter of IR, by its own name or as the operator `name`."""

    def register(emit: Callable[..., Value]) -> Any:
        def lower(context: Any, builder: Builder, signature: Any, arguments: list[Value]) -> Value:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == void else result

        key = name or emit
        template = infer(type("Typing", (ConcreteTemplate,), {"key": key, "cases": signatures}))
        infer_global(key, types.Function(template))
        for signature in signatures:
            lower_builtin(key, *signature.args)(lower)
        return emit

    return register


def call(b: Builder, name: str, result: ir.Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def shuffle(b: Builder, x: Value, lanes: Iterable[int]) -> Value:
    order = list(lanes)
    return b.shuffle_vector(x, x, ir.VectorType(I32, len(order))(order))


def read(b: Builder, pointer: Value, kind: ir.Type) -> Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def write(b: Builder, pointer: Value, value: Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def _pointer_to(pointer_type: Any, element: ir.Type) -> Any:
    intrinsic(pointer_type(pointer_type, integer), name=operator.add)(lambda b, at, step: b.gep(at, [step]))
    return intrinsic(pointer_type(integer))(lambda b, address: b.inttoptr(address, element.as_pointer()))


floats = _pointer_to(float_pointer, ir.FloatType())
ints = _pointer_to(int_pointer, I32)
longs = _pointer_to(long_pointer, I64)


def byte_pointer(b: Builder, address: Value) -> Value:
    return b.inttoptr(address, I8.as_pointer())


@intrinsic(void(integer))
def prefetch(b: Builder, address: Value) -> None:
    """Start reading a cache line from memory. It is only a hint, and harmless at any address."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), byte_pointer(b, address), I32(0), I32(3), I32(1))


@intrinsic(void(integer))
def prefetch_to_write(b: Builder, address: Value) -> None:
    """The same, and also take the line from any other core that holds it, as a write will have to."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), byte_pointer(b, address), I32(1), I32(3), I32(1))
