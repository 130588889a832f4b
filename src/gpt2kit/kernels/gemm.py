"""The one inner loop of every matrix product: a few rows times one panel, summed in registers.

A panel is a run of lines. A line has the weights of 64 columns for one input (float32, float16),
four inputs (int8) or eight (int4). Every column is summed line by line, so a row's result does not
depend on the rows beside it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpt2kit.kernels import isa as target
from gpt2kit.kernels import simd as v
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.isa import LANES, PANEL, REGISTER_BITS, STREAMS, TILE_VECTORS
from gpt2kit.kernels.simd import I8, I16, I32, I64, Builder, Value

FLOAT32, FLOAT16, INT8, INT4 = range(4)
LINE_BYTES = (4 * PANEL, 2 * PANEL, 4 * PANEL, 4 * PANEL)
INPUT_BYTES = (4, 4, 4, 8)  # of a row, for each line
MAX_ROWS = (target.TILE_ROWS, target.TILE_ROWS, target.BYTE_TILE_ROWS, target.BYTE_TILE_ROWS)
_CACHE_LINE = 64
# For each kind and height of tile, the prefetches in one line of one strip.
_PREFETCHES = tuple(
    tuple(max(1, size * width * LANES // PANEL // _CACHE_LINE) for width in TILE_VECTORS)
    for size in LINE_BYTES
)
_PAIR_INSTRUCTIONS = {
    128: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}

Strided = tuple[int, int]  # the address of a first row, and the bytes from one row to the next
# An address; the bytes from line to line, and from one vector of 16 columns to the next; the vectors in use.
Panel = tuple[int, int, int, int]


def _as_lanes(b: Builder, x: Value, element: ir.IntType) -> Value:
    return b.bitcast(x, ir.VectorType(element, REGISTER_BITS // element.width))


def _register_dot(b: Builder, sums: Value, x: Value, weights: Value) -> Value:
    """Adds to each 32-bit sum the products of its four bytes of `x` and of `weights`."""
    if target.BYTE_DOT == "vnni":
        return v.call(b, f"llvm.x86.avx512.vpdpbusd.{REGISTER_BITS}", sums.type, sums, x, weights)
    x, weights = _as_lanes(b, x, I8), _as_lanes(b, weights, I8)
    if target.BYTE_DOT == "sdot":
        return v.call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, x, weights)
    if target.BYTE_DOT == "pairs":
        shorts, (pair, widen) = ir.VectorType(I16, REGISTER_BITS // 16), _PAIR_INSTRUCTIONS[REGISTER_BITS]
        unsigned = b.xor(weights, weights.type([target.WEIGHT_OFFSET] * weights.type.count))
        pairs = v.call(b, f"llvm.x86.{pair}", shorts, unsigned, x)
        return b.add(sums, v.call(b, f"llvm.x86.{widen}", sums.type, pairs, shorts([1] * shorts.count)))
    widened = ir.VectorType(I32, x.type.count)
    products = b.mul(b.sext(x, widened), b.sext(weights, widened))
    for byte in range(4):
        sums = b.add(sums, v.shuffle(b, products, range(byte, widened.count, 4)))
    return sums


@v.primitive(v.integer(v.integer, v.integer, v.integer))
def byte_dot(b: Builder, x: Value, weights: Value, count: Value) -> Value:
    """What a tile sums for one row and column, from weights that lie in a row. `count` is padded."""
    register, size = ir.VectorType(I32, REGISTER_BITS // 32), I64(REGISTER_BITS // 8)
    sums = cgutils.alloca_once_value(b, register(None))
    with cgutils.for_range_slice(b, I64(0), count, size) as (offset, _):
        operands = (v.read(b, v.signed_bytes(b, b.add(start, offset)), register) for start in (x, weights))
        b.store(_register_dot(b, b.load(sums), *operands), sums)
    return b.sext(v.call(b, f"llvm.vector.reduce.add.v{register.count}i32", I32, b.load(sums)), I64)


def _decode(b: Builder, kind: int, at: Value, register: ir.Type, word: int) -> Value:
    """One register of a line's weights, for the first 32-bit word of input that it takes, or the second."""
    if kind == FLOAT16:
        return b.fpext(v.read(b, at, ir.VectorType(ir.HalfType(), register.count)), register)
    stored = v.read(b, at, register)
    # 4-bit weights need no masks: `quantise.py` allows for the neighbour in each byte's low half.
    return b.shl(stored, register([4] * register.count)) if word else stored


def _forbid_unrolling(latch: ir.Block) -> None:
    """Unrolled, a full tile runs out of registers, and a spill that straddles a page is very slow."""
    module = latch.module
    rule = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, rule)  # a loop's node names itself first
    latch.terminator.set_metadata("llvm.loop", loop)


def _in_order(b: Builder, total: Value) -> Value:
    """Holds later loads back until `total` is summed. Hoisted, they push the sums out of their registers."""
    if not target.IS_X86:
        return total
    return b.asm(ir.FunctionType(total.type, [total.type]), "", "=v,0", [total], side_effect=True)


def _fetch_and_hop(b: Builder, fetching: Value, hop: Value, end: Value, span: Value) -> None:
    """A hop leads to the next stream, and a little way along it. After the last stream comes the first."""
    v.prefetch(b, b.load(fetching))
    later = b.add(b.load(fetching), hop)
    if STREAMS > 1:
        later = b.select(b.icmp_signed("<", later, end), later, b.sub(later, span))
    b.store(later, fetching)


def _emit_tile(b: Builder, kind: int, rows: int, lines: Value, resume: Value, *groups: Value) -> None:
    inputs, whole, results, fetch = (cgutils.unpack_tuple(b, group) for group in groups)
    (x, x_stride), (panel, line_stride, vector_stride, vectors) = inputs, whole
    (out, out_stride), (ahead, hop, span) = results, fetch
    is_float = kind in (FLOAT32, FLOAT16)
    register = ir.VectorType(ir.FloatType() if is_float else I32, REGISTER_BITS // 32)
    width = TILE_VECTORS[rows - 1]
    n_registers = width * LANES // register.count
    register_bytes = LINE_BYTES[kind] * register.count // PANEL
    n_prefetches = _PREFETCHES[kind][rows - 1]

    def address(base: Value, *terms: tuple[Any, Any]) -> Value:
        for pair in terms:
            base = b.add(
                base, b.mul(*(I64(factor) if isinstance(factor, int) else factor for factor in pair))
            )
        return base

    def pointer(base: Value, *terms: tuple[Any, Any]) -> Value:
        return b.gep(v.signed_bytes(b, base), [address(I64(0), *terms)])

    cells = [(r, j) for r in range(rows) for j in range(n_registers)]
    sums = {cell: cgutils.alloca_once(b, register) for cell in cells}
    fetching, end = cgutils.alloca_once_value(b, ahead), b.add(ahead, span)
    # Where registers are too few for a panel's width, it is crossed in strips.
    strips = I64(1) if width * LANES == PANEL else b.udiv(b.add(vectors, I64(width - 1)), I64(width))
    with cgutils.for_range(b, strips) as strip:
        first_column = strip.index, 4 * width * LANES
        places = {
            (r, j): pointer(out, first_column, (out_stride, r), (j, 4 * register.count)) for r, j in cells
        }
        for cell in cells:
            b.store(register(None), sums[cell])
        with b.if_then(b.icmp_signed("!=", resume, I64(0))):
            for cell in cells:
                b.store(v.read(b, places[cell], register), sums[cell])

        starts = []
        for j in range(n_registers):
            vector, part = divmod(j, n_registers // width)
            # A vector that is not in use reads the first again, which costs no memory traffic.
            index = address(I64(vector), (strip.index, width))
            index = b.select(b.icmp_signed("<", index, vectors), index, I64(0))
            starts.append(address(panel, (index, vector_stride), (part, register_bytes)))

        with cgutils.for_range(b, lines) as line:
            for _ in range(n_prefetches):
                _fetch_and_hop(b, fetching, hop, end, span)
            sources = [pointer(start, (line.index, line_stride)) for start in starts]
            for word in range(INPUT_BYTES[kind] // 4):
                weights = [_decode(b, kind, source, register, word) for source in sources]
                for r in range(rows):
                    at = pointer(x, (x_stride, r), (line.index, INPUT_BYTES[kind]), (word, 4))
                    spread = v.shuffle(b, v.splat(b, v.read(b, at, register.element)), [0] * register.count)
                    for j in range(n_registers):
                        total, w = b.load(sums[r, j]), weights[j]
                        total = v.fma(b, spread, w, total) if is_float else _register_dot(b, total, spread, w)
                        b.store(_in_order(b, total), sums[r, j])
            latch = b.block
        _forbid_unrolling(latch)

        for cell in cells:
            v.write(b, places[cell], b.load(sums[cell]))


@v.primitive(v.void(*[v.integer] * 4, *(types.UniTuple(v.integer, size) for size in (2, 4, 2, 3))))
def _any_tile(b: Builder, kind: Value, rows: Value, *arguments: Value) -> None:
    end = b.append_basic_block()
    choice = b.switch(b.add(b.mul(rows, I64(len(MAX_ROWS))), kind), end)
    for each_kind, max_rows in enumerate(MAX_ROWS):
        for each_rows in range(1, max_rows + 1) if each_kind != FLOAT16 or target.HAS_HALF else ():
            case = b.append_basic_block()
            choice.add_case(I64(each_rows * len(MAX_ROWS) + each_kind), case)
            b.position_at_end(case)
            _emit_tile(b, each_kind, each_rows, *arguments)
            b.branch(end)
    b.position_at_end(end)


@kernel
def whole_lines(kind: int, address: int) -> Panel:
    """The usual panel, in which each line's 64 columns lie together."""
    return address, LINE_BYTES[kind], LINE_BYTES[kind] * LANES // PANEL, PANEL // LANES


@kernel
def multiply(
    kind: int,
    rows: int,
    inputs: Strided,
    panel: Panel,
    lines: int,
    sums: Strided,
    resume: int,
    ahead: int,
    results: Strided,
) -> None:
    """sums[rows, 64] = inputs @ panel, or with `resume`, goes on summing.

    Meanwhile it fetches as many bytes from `ahead` as the panel has, at an even pace, so that
    memory and arithmetic are both busy all the time. It also fetches the rows where the caller
    will put its `results`, unless their address is 0.
    """
    (x, x_stride), (out, out_stride), (destination, destination_stride) = inputs, sums, results
    tiles = (rows + MAX_ROWS[kind] - 1) // MAX_ROWS[kind]
    vectors, tallest = panel[3], (rows + tiles - 1) // tiles
    line_bytes = LINE_BYTES[kind] * LANES // PANEL * vectors
    span, strips = lines * line_bytes, -(-vectors // TILE_VECTORS[tallest - 1])
    step = -(-line_bytes // (_PREFETCHES[kind][tallest - 1] * strips * tiles * STREAMS))
    hop, share = step + (span // STREAMS if STREAMS > 1 else 0), span // STREAMS // tiles
    for left in range(tiles, 0, -1):
        count = (rows + left - 1) // left
        for _ in range(count if destination else 0):
            for offset in range(0, 4 * PANEL, _CACHE_LINE):
                v.prefetch(destination + offset)
            destination += destination_stride
        _any_tile(kind, count, lines, resume, (x, x_stride), panel, (out, out_stride), (ahead, hop, span))
        rows -= count
        x += count * x_stride
        out += count * out_stride
        ahead += share
