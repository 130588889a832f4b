"""The words that kernels are written in: pointers, vectors of 16 floats, and atomics.

Each is defined by the LLVM IR that it emits, so its first parameter, the builder, is not passed by
callers. With `tiles.py`, this is all the IR in the engine.
"""

import ctypes
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from llvmlite.ir import IRBuilder as Builder
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer, infer_global
from numba.extending import lower_builtin, models, register_model

from gpt2kit.kernels.isa import HAS_HALF, IS_X86, LANES, REGISTER_BITS

Value = Any

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
HALVES, MASK = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(ir.IntType(1), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector, scalar, integer, void = _VectorType(), types.float32, types.int64, types.void
float_pointer, int_pointer, long_pointer, byte_pointer = map(
    types.CPointer, (types.float32, types.int32, types.int64, types.int8)
)


def primitive(*signatures: Any, name: Any = None) -> Callable[[Callable[..., Value]], Any]:
    """Make an emitter callable from kernels, under its own name or as the operator `name`."""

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


def shuffle(b: Builder, first: Value, lanes: Any, second: Value = None) -> Value:
    order = list(lanes)
    return b.shuffle_vector(first, second or first, ir.VectorType(I32, len(order))(order))


def read(b: Builder, pointer: Value, kind: ir.Type) -> Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def write(b: Builder, pointer: Value, value: Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


# Pointers: `floats(address)[i]` and `floats(address) + i` mean what they do in C.


def _pointer_to(pointer_type: Any, element: ir.Type) -> Any:
    primitive(pointer_type(pointer_type, integer), name=operator.add)(lambda b, at, step: b.gep(at, [step]))
    return primitive(pointer_type(integer))(lambda b, address: b.inttoptr(address, element.as_pointer()))


floats, ints = _pointer_to(float_pointer, ir.FloatType()), _pointer_to(int_pointer, I32)
longs, signed_bytes = _pointer_to(long_pointer, I64), _pointer_to(byte_pointer, I8)


def record_reader(dtype: np.dtype) -> Any:
    """A primitive that gives the NumPy record at an address."""
    layout = ir.ArrayType(I8, dtype.itemsize).as_pointer()
    return primitive(from_dtype(dtype)(integer))(lambda b, address: b.inttoptr(address, layout))


# Vectors. Where an operand may be a scalar, it stands for 16 copies of itself.


@primitive(vector(scalar))
def splat(b: Builder, value: Value) -> Value:
    if isinstance(value.type, ir.VectorType):
        return value
    lanes = ir.VectorType(value.type, LANES)
    return shuffle(b, b.insert_element(lanes(ir.Undefined), value, I32(0)), [0] * LANES)


def _lanewise(result: Any, emit: Callable[..., Value], name: Any = None) -> Any:
    signatures = result(vector, vector), result(vector, scalar), result(scalar, vector)
    return primitive(*signatures, name=name)(lambda b, x, y: emit(b, splat(b, x), splat(b, y)))


def _comparison(symbol: str) -> Callable[..., Value]:
    """Comparing vectors gives an integer with a bit per lane."""
    return lambda b, x, y: b.zext(b.bitcast(b.fcmp_ordered(symbol, x, y), I16), I64)


def _larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


for _operator in (operator.add, operator.iadd):
    _lanewise(vector, Builder.fadd, _operator)
_lanewise(vector, Builder.fsub, operator.sub)
_lanewise(vector, Builder.fmul, operator.mul)
_lanewise(vector, Builder.fdiv, operator.truediv)
_lanewise(integer, _comparison(">="), operator.ge)
_lanewise(integer, _comparison(">"), operator.gt)
maximum = _lanewise(vector, _larger)  # of a NaN and a number, both give the second operand
minimum = _lanewise(vector, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))


@primitive(vector(vector), name=abs)
def _absolute(b: Builder, x: Value) -> Value:
    return call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x)


@primitive(*(vector(vector, y, z) for y in (vector, scalar) for z in (vector, scalar)))
def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    """x * y + z"""
    return call(b, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, splat(b, y), splat(b, z))


@primitive(vector(integer, vector, vector), vector(integer, vector, scalar))
def where(b: Builder, bits: Value, chosen: Value, otherwise: Value) -> Value:
    return b.select(b.bitcast(b.trunc(bits, I16), MASK), chosen, splat(b, otherwise))


@primitive(integer(integer))
def first_lanes(b: Builder, count: Value) -> Value:
    """The bits of the first `count` lanes; `count` is positive."""
    whole = b.icmp_signed(">=", count, I64(LANES))
    return b.select(whole, I64(-1), b.sub(b.shl(I64(1), count), I64(1)))


@primitive(integer(integer))
def lowest_lane(b: Builder, bits: Value) -> Value:
    return b.cttz(bits, ir.IntType(1)(0))


@primitive(integer(integer))
def count_lanes(b: Builder, bits: Value) -> Value:
    return b.ctpop(bits)


def _reduction(combine: Callable[..., Value]) -> Any:
    def emit(b: Builder, x: Value) -> Value:
        for distance in (8, 4, 2, 1):
            x = combine(b, x, shuffle(b, x, (lane ^ distance for lane in range(LANES))))
        return b.extract_element(x, I32(0))

    return primitive(scalar(vector))(emit)


lane_sum, lane_max = _reduction(Builder.fadd), _reduction(_larger)
first_lane = primitive(scalar(vector))(lambda b, x: b.extract_element(x, I32(0)))


@primitive(vector(vector))
def pair_sums(b: Builder, x: Value) -> Value:
    """Lanes 0 and 1 both get their sum, and so on."""
    return b.fadd(x, shuffle(b, x, (lane ^ 1 for lane in range(LANES))))


@primitive(vector(vector))
def hadamard(b: Builder, x: Value) -> Value:
    """The lanes times the 16 x 16 Hadamard matrix."""
    for distance in (1, 2, 4, 8):
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = fma(b, x, signs, shuffle(b, x, (lane ^ distance for lane in range(LANES))))
    return x


@primitive(vector(vector))
def power_of_two(b: Builder, biased: Value) -> Value:
    """Moves each lane's lowest bits into the exponent field."""
    return b.bitcast(b.shl(b.bitcast(biased, WORDS), WORDS([23] * LANES)), FLOATS)


@primitive(vector(float_pointer))
def load(b: Builder, pointer: Value) -> Value:
    return read(b, pointer, FLOATS)


@primitive(void(float_pointer, vector))
def store(b: Builder, pointer: Value, x: Value) -> None:
    write(b, pointer, x)


@primitive(vector(int_pointer))
def load_ids(b: Builder, pointer: Value) -> Value:
    """Integers as they are. Such a vector can be moved and hashed, but takes part in no arithmetic."""
    return read(b, pointer, FLOATS)


@primitive(vector(integer))
def ids_from(b: Builder, first: Value) -> Value:
    return b.bitcast(b.add(splat(b, b.trunc(first, I32)), WORDS(list(range(LANES)))), FLOATS)


@primitive(vector(vector, integer))
def uniform(b: Builder, ids: Value, key: Value) -> Value:
    """Between 0 and 1: MurmurHash3's finaliser of a Weyl sequence, as in SplitMix."""
    x = b.add(b.mul(b.bitcast(ids, WORDS), splat(b, I32(0x9E3779B9))), splat(b, b.trunc(key, I32)))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = b.mul(b.xor(x, b.lshr(x, splat(b, I32(shift)))), splat(b, I32(factor)))
    middles = b.fadd(b.sitofp(b.lshr(x, splat(b, I32(1))), FLOATS), FLOATS([0.5] * LANES))
    return b.fmul(middles, FLOATS([0.99999994 / 2**31] * LANES))


@primitive(vector(vector))
def from_bits(b: Builder, x: Value) -> Value:
    """The floats whose bits spell these whole numbers."""
    return b.bitcast(b.fptosi(x, WORDS), FLOATS)


@primitive(void(float_pointer, integer, vector), void(int_pointer, integer, vector))
def store_chosen(b: Builder, pointer: Value, bits: Value, x: Value) -> None:
    """The lanes in `bits`, side by side. The rest of the vector at `pointer` may be overwritten."""
    if REGISTER_BITS == 512:
        mask = b.bitcast(b.trunc(bits, I16), MASK)
        write(b, pointer, call(b, f"llvm.x86.avx512.mask.compress.v{LANES}f32", FLOATS, x, x, mask))
        return
    with b.if_then(b.icmp_signed("!=", bits, I64(0)), likely=False):
        for index in range(LANES):
            write(b, pointer, b.extract_element(x, I32(index)))
            pointer = b.gep(pointer, [b.and_(b.lshr(bits, I64(index)), I64(1))])


@primitive(vector(int_pointer, int_pointer, integer, integer))
def load_difference(b: Builder, sums: Value, offsets: Value, factor: Value, rest: Value) -> Value:
    """sums - offsets * factor - rest, exactly, and then as floats."""
    excess = b.mul(read(b, offsets, WORDS), splat(b, b.trunc(factor, I32)))
    excess = b.add(excess, splat(b, b.trunc(rest, I32)))
    return b.sitofp(b.sub(read(b, sums, WORDS), excess), FLOATS)


@primitive(void(byte_pointer, vector))
def store_low_bytes(b: Builder, pointer: Value, x: Value) -> None:
    write(b, pointer, b.trunc(b.bitcast(x, WORDS), ir.VectorType(I8, LANES)))


@primitive(void(integer, integer, vector))
def store_halves(b: Builder, address: Value, stride: Value, x: Value) -> None:
    """As float16, `stride` bytes apart."""
    if not HAS_HALF:
        return
    halves = b.bitcast(b.fptrunc(x, HALVES), ir.VectorType(I16, LANES))
    with b.if_else(b.icmp_signed("==", stride, I64(2))) as (adjacent, apart):
        with adjacent:
            write(b, signed_bytes(b, address), halves)
        with apart:
            for lane in range(LANES):
                at = signed_bytes(b, b.add(address, b.mul(stride, I64(lane))))
                write(b, at, b.extract_element(halves, I32(lane)))


@primitive(void(integer))
def prefetch(b: Builder, address: Value) -> None:
    """A hint, which is harmless at any address."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), signed_bytes(b, address), I32(0), I32(3), I32(1))


# Threads.


@primitive(integer(long_pointer))
def atomic_load(b: Builder, pointer: Value) -> Value:
    return b.load_atomic(pointer, "acquire", 8)


@primitive(void(long_pointer, integer))
def atomic_store(b: Builder, pointer: Value, value: Value) -> None:
    b.store_atomic(value, pointer, "release", 8)


@primitive(void(long_pointer, integer))
def atomic_add(b: Builder, pointer: Value, value: Value) -> None:
    b.atomic_rmw("add", pointer, value, "acq_rel")


@primitive(types.boolean(long_pointer, integer, integer))
def compare_and_swap(b: Builder, pointer: Value, expected: Value, value: Value) -> Value:
    return b.extract_value(b.cmpxchg(pointer, expected, value, "acq_rel", "acquire"), 1)


@primitive(void())
def pause(b: Builder) -> None:
    if IS_X86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive(void())
def yield_core(b: Builder) -> None:
    call(b, "gpt2kit_yield", I32)


if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("gpt2kit_yield", ctypes.cast(_yield, ctypes.c_void_p).value)
