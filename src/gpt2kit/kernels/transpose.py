"""Moving 32-bit words about, to pack a matrix: partial loads, pairs of 16-bit halves, and transposition."""

from llvmlite import ir

from gpt2kit.kernels import intrinsics as llvm
from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.intrinsics import I32, I64, Address, Builder, Pointer, Value, integer, intrinsic, void
from gpt2kit.kernels.isa import LANES, REGISTER_BITS
from gpt2kit.kernels.simd import FLOATS, WORDS, Vector, vector

_BLOCK = REGISTER_BITS // 32


@intrinsic(vector(llvm.float_pointer, integer))
def _masked_load(b: Builder, pointer: Value, count: Value) -> Value:
    is_wanted = b.icmp_signed("<", WORDS(list(range(LANES))), simd.splat(b, b.trunc(count, I32)))
    pointer = b.bitcast(pointer, FLOATS.as_pointer())
    return llvm.call(b, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, pointer, I32(4), is_wanted, FLOATS(None))


@kernel
def load_first(pointer: Pointer, count: int) -> Vector:
    """Up to `count` floats, and zeros after them. It reads no further, so it is safe at an array's end."""
    return simd.load(pointer) if count >= LANES else _masked_load(pointer, count)


@intrinsic(vector(vector, vector))
def pair_low_halves(b: Builder, low: Value, high: Value) -> Value:
    """In each lane, the low 16 bits of `low` and above them those of `high`."""
    low = b.and_(b.bitcast(low, WORDS), WORDS([0xFFFF] * LANES))
    high = b.shl(b.bitcast(high, WORDS), WORDS([16] * LANES))
    return b.bitcast(b.or_(low, high), FLOATS)


@intrinsic(void(integer, integer, integer, integer))
def _transpose_block(b: Builder, source: Value, source_stride: Value, out: Value, out_stride: Value) -> None:
    """A square as wide as a register. Each round of perfect shuffles swaps one bit of row and column."""
    register = ir.VectorType(I32, _BLOCK)
    half = _BLOCK // 2
    interleavings = [
        register([start + i // 2 + i % 2 * _BLOCK for i in range(_BLOCK)]) for start in (0, half)
    ]

    def row_at(address: Value, stride: Value, row: int) -> Value:
        return llvm.byte_pointer(b, b.add(address, b.mul(stride, I64(row))))

    rows = [llvm.read(b, row_at(source, source_stride, row), register) for row in range(_BLOCK)]
    for _ in range(half.bit_length()):
        rows = [
            b.shuffle_vector(rows[i], rows[i + half], order) for i in range(half) for order in interleavings
        ]
    for row, words in enumerate(rows):
        llvm.write(b, row_at(out, out_stride, row), words)


@kernel
def transpose(source: Address, rows: int, columns: int, out: Address) -> None:
    """out[columns, rows] = source[rows, columns].T, for dense words. Both sizes are multiples of 16."""
    for column in range(0, columns, _BLOCK):
        for row in range(0, rows, _BLOCK):
            at = source + 4 * (row * columns + column)
            _transpose_block(at, 4 * columns, out + 4 * (column * rows + row), 4 * rows)
