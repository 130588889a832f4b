"""The one inner loop of every matrix product: a few rows times one panel, summed in registers.

A panel is a run of lines. A line has the weights of 64 columns for one input (float32, float16),
four inputs (int8) or eight (int4). Every column is summed line by line, so a row's result does not
depend on the rows beside it.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from gpt2kit.engines.cpu import target
from gpt2kit.engines.cpu import vectors as v
from gpt2kit.engines.cpu.compiler import kernel
from gpt2kit.engines.cpu.target import LANES, PANEL, REGISTER_BITS, TILE_VECTORS
from gpt2kit.engines.cpu.vectors import FLOATS, HALVES, I8, I16, I32, I64, Builder, Value

FLOAT32, FLOAT16, INT8, INT4 = range(4)
LINE_BYTES = (4 * PANEL, 2 * PANEL, 4 * PANEL, 4 * PANEL)
INPUT_BYTES = (4, 4, 4, 8)  # of a row, for each line
MAX_ROWS = (target.TILE_ROWS, target.TILE_ROWS, target.BYTE_TILE_ROWS, target.BYTE_TILE_ROWS)
_CACHE_LINE = 64
_PREFETCHES = tuple(max(1, size * TILE_VECTORS * LANES // PANEL // _CACHE_LINE) for size in LINE_BYTES)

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
        # The unsigned operand is |x|, and its sign moves to the weights, so pairs cannot saturate.
        shorts = ir.VectorType(I16, REGISTER_BITS // 16)
        negative = b.icmp_signed("<", x, x.type(None))
        if REGISTER_BITS == 512:
            names = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
            signed = b.select(negative, b.sub(x.type(None), weights), weights)
        else:
            wide = REGISTER_BITS == 256
            names = (
                ("avx2.pmadd.ub.sw", "avx2.pmadd.wd") if wide else ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd")
            )
            signed = v.call(
                b, "llvm.x86.avx2.psign.b" if wide else "llvm.x86.ssse3.psign.b.128", x.type, weights, x
            )
        pairs = v.call(
            b, f"llvm.x86.{names[0]}", shorts, b.select(negative, b.sub(x.type(None), x), x), signed
        )
        return b.add(sums, v.call(b, f"llvm.x86.{names[1]}", sums.type, pairs, shorts([1] * shorts.count)))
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


def _decode(b: Builder, kind: int, at: Value, register: ir.Type) -> list[Value]:
    """One register of a line's weights for each 32-bit word of input that the line takes."""
    if kind == FLOAT16:
        return [b.fpext(v.read(b, at, HALVES), FLOATS)]
    stored = v.read(b, at, register)
    # 4-bit weights need no masks: `quantise.py` allows for the neighbour in each byte's low half.
    return [stored, b.shl(stored, register([4] * register.count))] if kind == INT4 else [stored]


def _forbid_unrolling(latch: ir.Block) -> None:
    """Unrolled, a full tile runs out of registers, and a spill that straddles a page is very slow."""
    module = latch.module
    rule = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, rule)  # a loop's node names itself first
    latch.terminator.set_metadata("llvm.loop", loop)


def _emit_tile(b: Builder, kind: int, rows: int, arguments: tuple[Value, ...]) -> None:
    x, x_stride, panel, line_stride, vector_stride, vectors, lines = arguments[:7]
    out, out_stride, resume, ahead, ahead_step = arguments[7:]
    is_float = kind in (FLOAT32, FLOAT16)
    register = FLOATS if is_float else ir.VectorType(I32, REGISTER_BITS // 32)
    n_registers = TILE_VECTORS * LANES // register.count
    register_bytes = LINE_BYTES[kind] * register.count // PANEL
    n_prefetches = _PREFETCHES[kind]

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
    # Where registers are too few for a panel's width, it is crossed in strips.
    with cgutils.for_range(b, vectors if TILE_VECTORS == 1 else I64(1)) as strip:
        first_column = strip.index, 4 * TILE_VECTORS * LANES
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
            vector, part = divmod(j, n_registers // TILE_VECTORS)
            # A vector that is not in use reads the first again, which costs no memory traffic.
            index = b.select(b.icmp_signed("<", I64(vector), vectors), I64(vector), I64(0))
            starts.append(address(panel, (b.add(strip.index, index), vector_stride), (part, register_bytes)))

        strip_ahead = address(ahead, (b.mul(strip.index, lines), b.mul(ahead_step, I64(n_prefetches))))
        with cgutils.for_range(b, lines) as line:
            for i in range(n_prefetches):
                v.prefetch(
                    b, address(strip_ahead, (b.add(b.mul(line.index, I64(n_prefetches)), I64(i)), ahead_step))
                )
            weights = [
                _decode(b, kind, pointer(start, (line.index, line_stride)), register) for start in starts
            ]
            for word in range(len(weights[0])):
                for r in range(rows):
                    at = pointer(x, (x_stride, r), (line.index, INPUT_BYTES[kind]), (word, 4))
                    spread = v.shuffle(b, v.splat(b, v.read(b, at, register.element)), [0] * register.count)
                    for j in range(n_registers):
                        total, w = b.load(sums[r, j]), weights[j][word]
                        total = v.fma(b, spread, w, total) if is_float else _register_dot(b, total, spread, w)
                        b.store(total, sums[r, j])
            latch = b.block
        _forbid_unrolling(latch)

        for cell in cells:
            v.write(b, places[cell], b.load(sums[cell]))


@v.primitive(v.void(*[v.integer] * 14))
def _any_tile(b: Builder, kind: Value, rows: Value, *arguments: Value) -> None:
    end = b.append_basic_block()
    choice = b.switch(b.add(b.mul(rows, I64(len(MAX_ROWS))), kind), end)
    for each_kind, max_rows in enumerate(MAX_ROWS):
        for each_rows in range(1, max_rows + 1) if each_kind != FLOAT16 or target.HAS_HALF else ():
            case = b.append_basic_block()
            choice.add_case(I64(each_rows * len(MAX_ROWS) + each_kind), case)
            b.position_at_end(case)
            _emit_tile(b, each_kind, each_rows, arguments)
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
    weights, line_stride, vector_stride, vectors = panel
    prefetches = _PREFETCHES[kind] * (vectors if TILE_VECTORS == 1 else 1)  # by a tile, for each line
    ahead_step = -(-LINE_BYTES[kind] * LANES // PANEL * vectors // (prefetches * tiles))
    ahead_share = lines * prefetches * ahead_step
    for left in range(tiles, 0, -1):
        count = (rows + left - 1) // left
        for _ in range(count if destination else 0):
            for offset in range(0, 4 * PANEL, _CACHE_LINE):
                v.prefetch(destination + offset)
            destination += destination_stride
        _any_tile(
            kind,
            count,
            x,
            x_stride,
            weights,
            line_stride,
            vector_stride,
            vectors,
            lines,
            out,
            out_stride,
            resume,
            ahead,
            ahead_step,
        )
        rows -= count
        x += count * x_stride
        out += count * out_stride
        ahead += ahead_share
