"""The GEMM micro-kernel: sums[rows, 64] += x[rows, inputs] @ panel[inputs, 64], for a few rows.

It is the one inner loop of every matrix product, generated as LLVM IR for each number format and
height of tile. A tile's sums stay in registers while the panel streams past them.

A panel is a run of lines. A line has the weights of 64 columns for one input (float32, float16),
two inputs (int16), four (int8) or eight (int4). Every column is summed line by line, so a row's result
does not depend on the rows beside it.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpt2kit.kernels import intrinsics as llvm
from gpt2kit.kernels import isa, simd, winograd
from gpt2kit.kernels.intrinsics import I8, I16, I32, I64, Address, Builder, Value, integer, intrinsic, void
from gpt2kit.kernels.isa import CACHE_LINE, LANES, PANEL, REGISTER_BITS, STREAMS, TILE_VECTORS
from gpt2kit.kernels.records import Rows

# Number formats, and for each of them:
FLOAT32, FLOAT16, INT16, INT8, INT4 = range(5)
LINE_BYTES = (4 * PANEL, 2 * PANEL, 4 * PANEL, 4 * PANEL, 4 * PANEL)
LINE_INPUTS = (1, 1, 2, 4, 8)
INPUT_BYTES = (4, 4, 4, 4, 8)  # of a row of x, for each line
_ROWS_WITH_FMA = len(TILE_VECTORS)
_ROWS_WITH_SPARES = min(_ROWS_WITH_FMA, 4)  # a product of several instructions needs spare registers
_SHORT_ROWS = 5 if isa.USES_WINOGRAD else _ROWS_WITH_FMA if isa.BYTE_DOT == "vnni" else _ROWS_WITH_SPARES
_BYTE_ROWS = _ROWS_WITH_FMA if isa.BYTE_DOT in ("vnni", "sdot") else _ROWS_WITH_SPARES
TILE_ROWS = (_ROWS_WITH_FMA, _ROWS_WITH_FMA, _SHORT_ROWS, _BYTE_ROWS, _BYTE_ROWS)
# For each height of tile, the prefetches in one line of one strip.
PREFETCHES = tuple(
    tuple(max(1, size * width * LANES // PANEL // CACHE_LINE) for width in TILE_VECTORS)
    for size in LINE_BYTES
)

_PAIR_INSTRUCTIONS = {
    128: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


class Panel(NamedTuple):
    """Up to 64 columns of a matrix."""

    format: int
    address: Address
    lines: int
    line_stride: int  # bytes from one line to the next
    vector_stride: int  # bytes from one vector of 16 columns to the next
    vectors: int  # how many are in use


class Prefetch(NamedTuple):
    """Memory to read ahead while a tile is summed."""

    address: Address
    step: int  # bytes from one prefetch to the next
    span: int  # bytes in all


def _as_lanes(b: Builder, x: Value, element: ir.IntType) -> Value:
    return b.bitcast(x, ir.VectorType(element, REGISTER_BITS // element.width))


def _add_byte_products(b: Builder, sums: Value, x: Value, weights: Value) -> Value:
    """Add to each 32-bit sum the products of its four bytes of `x` and of `weights`."""
    if isa.BYTE_DOT == "vnni":
        return llvm.call(b, f"llvm.x86.avx512.vpdpbusd.{REGISTER_BITS}", sums.type, sums, x, weights)
    x, weights = _as_lanes(b, x, I8), _as_lanes(b, weights, I8)
    if isa.BYTE_DOT == "sdot":
        return llvm.call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, x, weights)
    if isa.BYTE_DOT == "pairs":
        multiply_pairs, add_pairs = _PAIR_INSTRUCTIONS[REGISTER_BITS]
        shorts = ir.VectorType(I16, REGISTER_BITS // 16)
        unsigned = b.xor(weights, weights.type([isa.WEIGHT_ZERO] * weights.type.count))
        pairs = llvm.call(b, f"llvm.x86.{multiply_pairs}", shorts, unsigned, x)
        fours = llvm.call(b, f"llvm.x86.{add_pairs}", sums.type, pairs, shorts([1] * shorts.count))
        return b.add(sums, fours)
    return _add_widened_products(b, sums, x, weights)


def _add_short_products(b: Builder, sums: Value, x: Value, weights: Value) -> Value:
    """Add to each 32-bit sum the products of its two 16-bit integers of `x` and of `weights`."""
    if isa.BYTE_DOT == "vnni":
        return llvm.call(b, f"llvm.x86.avx512.vpdpwssd.{REGISTER_BITS}", sums.type, sums, x, weights)
    x, weights = _as_lanes(b, x, I16), _as_lanes(b, weights, I16)
    if isa.IS_X86:
        _, add_pairs = _PAIR_INSTRUCTIONS[REGISTER_BITS]
        return b.add(sums, llvm.call(b, f"llvm.x86.{add_pairs}", sums.type, x, weights))
    return _add_widened_products(b, sums, x, weights)


def _add_widened_products(b: Builder, sums: Value, x: Value, weights: Value) -> Value:
    """The same sums, for a processor without an instruction for them."""
    widened = ir.VectorType(I32, x.type.count)
    products = b.mul(b.sext(x, widened), b.sext(weights, widened))
    per_sum = widened.count // sums.type.count
    for first in range(per_sum):
        sums = b.add(sums, llvm.shuffle(b, products, range(first, widened.count, per_sum)))
    return sums


def _add_products(b: Builder, format: int, sums: Value, x: Value, weights: Value) -> Value:
    if format in (FLOAT32, FLOAT16):
        return simd.fma(b, x, weights, sums)
    if format == INT16:
        return _add_short_products(b, sums, x, weights)
    return _add_byte_products(b, sums, x, weights)


@intrinsic(integer(integer, integer, integer))
def byte_dot(b: Builder, x: Value, weights: Value, count: Value) -> Value:
    """What a tile sums for one row and column, from weights that lie in a row. `count` is padded."""
    register = ir.VectorType(I32, REGISTER_BITS // 32)
    sums = cgutils.alloca_once_value(b, register(None))
    with cgutils.for_range_slice(b, I64(0), count, I64(REGISTER_BITS // 8)) as (offset, _):
        operands = (llvm.read(b, _pointer(b, start, (offset, 1)), register) for start in (x, weights))
        b.store(_add_byte_products(b, b.load(sums), *operands), sums)
    return b.sext(llvm.call(b, f"llvm.vector.reduce.add.v{register.count}i32", I32, b.load(sums)), I64)


def _sum_of_products(b: Builder, total: Value, *pairs: tuple[Value | int, Value | int]) -> Value:
    for pair in pairs:
        total = b.add(total, b.mul(*(I64(factor) if isinstance(factor, int) else factor for factor in pair)))
    return total


def _pointer(b: Builder, address: Value, *pairs: tuple[Value | int, Value | int]) -> Value:
    """address + index * stride + ..., for pairs of (index, stride)."""
    return b.gep(llvm.byte_pointer(b, address), [_sum_of_products(b, I64(0), *pairs)])


def _load_weights(b: Builder, format: int, at: Value, register: ir.Type, word: int) -> Value:
    """One register of a line's weights, for the first 32-bit word of input that it takes, or the second."""
    if format == FLOAT16:
        return b.fpext(llvm.read(b, at, ir.VectorType(ir.HalfType(), register.count)), register)
    stored = llvm.read(b, at, register)
    # 4-bit weights need no masks: they were rounded allowing for the neighbour in each byte's low half.
    return b.shl(stored, register([4] * register.count)) if word else stored


def _forbid_unrolling(latch: ir.Block) -> None:
    """Unrolled, a full tile runs out of registers, and a spill that straddles a page is very slow."""
    module = latch.module
    rule = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, rule)  # a loop's node names itself first
    latch.terminator.set_metadata("llvm.loop", loop)


def _in_order(b: Builder, total: Value) -> Value:
    """Hold later loads back until `total` is summed. Hoisted, they push the sums out of their registers."""
    if not isa.IS_X86:
        return total
    return b.asm(ir.FunctionType(total.type, [total.type]), "", "=v,0", [total], side_effect=True)


def _prefetch_next(b: Builder, cursor: Value, ahead: Prefetch) -> None:
    """A step leads to the next stream, and a little way along it. After the last stream comes the first."""
    llvm.prefetch(b, b.load(cursor))
    later = b.add(b.load(cursor), ahead.step)
    if STREAMS > 1:
        is_inside = b.icmp_signed("<", later, b.add(ahead.address, ahead.span))
        later = b.select(is_inside, later, b.sub(later, ahead.span))
    b.store(later, cursor)


class _Strip:
    """Emits the arithmetic for a tile's rows, and for as many columns as the registers hold."""

    def __init__(self, b: Builder, format: int, rows: int, x: Rows, panel: Panel, index: Value) -> None:
        self._b = b
        self._format = format
        self._x = x
        self._panel = panel
        element = ir.FloatType() if format in (FLOAT32, FLOAT16) else I32
        self.register = ir.VectorType(element, REGISTER_BITS // 32)
        width = TILE_VECTORS[rows - 1]
        register_bytes = LINE_BYTES[format] * self.register.count // PANEL  # of weights
        self._starts = []
        for vector in range(width):
            # A vector that is not in use reads the first again, which costs no memory traffic.
            number = _sum_of_products(b, I64(vector), (index, width))
            number = b.select(b.icmp_signed("<", number, panel.vectors), number, I64(0))
            for part in range(LANES // self.register.count):
                offsets = (number, panel.vector_stride), (part, register_bytes)
                self._starts.append(_sum_of_products(b, panel.address, *offsets))
        self.sums = [[cgutils.alloca_once(b, self.register) for _ in self._starts] for _ in range(rows)]

    def add_line(self, line: Value) -> None:
        """sums += x[:, line] * panel[line]"""
        for word in range(INPUT_BYTES[self._format] // 4):
            weights = self._weights(line, word)
            for row, sums in enumerate(self.sums):
                x = self._broadcast(row, line, word)
                for total, w in zip(sums, weights, strict=True):
                    self._add(total, x, w)

    def add_winograd_pair(self, first: Value, second: Value) -> None:
        """sums += (x[:, first] + panel[second]) * (x[:, second] + panel[first])"""
        b = self._b
        weights = self._weights(first, 0), self._weights(second, 0)
        for row, sums in enumerate(self.sums):
            x0, x1 = (_as_lanes(b, self._broadcast(row, line, 0), I16) for line in (first, second))
            for total, w0, w1 in zip(sums, *weights, strict=True):
                factors = b.add(x0, _as_lanes(b, w1, I16)), b.add(x1, _as_lanes(b, w0, I16))
                self._add(total, *(b.bitcast(factor, self.register) for factor in factors))

    def _weights(self, line: Value, word: int) -> list[Value]:
        sources = [_pointer(self._b, start, (line, self._panel.line_stride)) for start in self._starts]
        return [_load_weights(self._b, self._format, source, self.register, word) for source in sources]

    def _broadcast(self, row: int, line: Value, word: int) -> Value:
        offsets = (row, self._x.stride), (line, INPUT_BYTES[self._format]), (word, 4)
        value = llvm.read(self._b, _pointer(self._b, self._x.address, *offsets), self.register.element)
        return simd.splat(self._b, value, self.register.count)

    def _add(self, total: Value, x: Value, w: Value) -> None:
        b = self._b
        b.store(_in_order(b, _add_products(b, self._format, b.load(total), x, w)), total)


def _emit_tile(
    b: Builder, format: int, rows: int, x: Rows, panel: Panel, out: Rows, accumulate: Value, ahead: Prefetch
) -> None:
    width = TILE_VECTORS[rows - 1]
    group = winograd.GROUP if format == INT16 and isa.USES_WINOGRAD else 1
    cursor = cgutils.alloca_once_value(b, ahead.address)
    # Where registers are too few for a panel's width, it is crossed in strips.
    strips = I64(1) if width * LANES == PANEL else b.udiv(b.add(panel.vectors, I64(width - 1)), I64(width))
    with cgutils.for_range(b, strips) as each:
        strip = _Strip(b, format, rows, x, panel, each.index)
        first = _sum_of_products(b, out.address, (each.index, 4 * width * LANES))
        places = [
            (total, _pointer(b, first, (row, out.stride), (column, REGISTER_BITS // 8)))
            for row, sums in enumerate(strip.sums)
            for column, total in enumerate(sums)
        ]
        for total, _ in places:
            b.store(strip.register(None), total)
        with b.if_then(accumulate):
            for total, place in places:
                b.store(llvm.read(b, place, strip.register), total)

        with cgutils.for_range_slice(b, I64(0), panel.lines, I64(group)) as (start, _):
            lines = [b.add(start, I64(i)) for i in range(group)]
            for i, line in enumerate(lines):
                for _ in range(PREFETCHES[format][rows - 1]):
                    _prefetch_next(b, cursor, ahead)
                if group == 1 or i >= 2:
                    strip.add_line(line)
                elif i == 0:
                    strip.add_winograd_pair(line, lines[1])
            latch = b.block
        _forbid_unrolling(latch)

        for total, place in places:
            llvm.write(b, place, b.load(total))


_ROWS, _PANEL, _PREFETCH = (types.NamedUniTuple(integer, len(t._fields), t) for t in (Rows, Panel, Prefetch))


@intrinsic(void(integer, _ROWS, _PANEL, _ROWS, types.boolean, _PREFETCH))
def tile(
    b: Builder, rows: Value, x: Value, panel: Value, out: Value, accumulate: Value, ahead: Value
) -> None:
    """out = x @ panel, or with `accumulate`, out += x @ panel. Each format and height has its own loop."""
    x, out = Rows(*cgutils.unpack_tuple(b, x)), Rows(*cgutils.unpack_tuple(b, out))
    panel = Panel(*cgutils.unpack_tuple(b, panel))
    ahead = Prefetch(*cgutils.unpack_tuple(b, ahead))
    end = b.append_basic_block()
    switch = b.switch(_sum_of_products(b, panel.format, (rows, len(TILE_ROWS))), end)
    for format, most_rows in enumerate(TILE_ROWS):
        if format == FLOAT16 and not isa.HAS_HALF:
            continue
        for height in range(1, most_rows + 1):
            case = b.append_basic_block()
            switch.add_case(I64(format + height * len(TILE_ROWS)), case)
            b.position_at_end(case)
            _emit_tile(b, format, height, x, panel, out, accumulate, ahead)
            b.branch(end)
    b.position_at_end(end)
