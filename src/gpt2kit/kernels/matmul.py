"""a[m, k] @ b[k, n] for float32 matrices that change from call to call, multiplied as 16-bit integers.

    a @ b = scale_a[m, 1] * scale_b[1, n] * (round(a / scale_a) @ round(b / scale_b))

This is dynamic quantization of both operands, which training needs. The first loop quantizes and packs
them, 64 rows of `a` or columns of `b` to a task. The second is the linear layer's kernel. The result does
not depend on the number of threads.

The micro-kernel reads 32-bit words that hold two inputs. Any pairing serves if both operands share it: here
input i of every 32 goes with input i + 16, so that packing moves nothing across lanes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.kernels import linear, simd, winograd
from gpt2kit.kernels.compiler import kernel, task_function
from gpt2kit.kernels.elementwise import ROUNDER
from gpt2kit.kernels.intrinsics import Address, floats, ints, prefetch
from gpt2kit.kernels.isa import LANES, PANEL, USES_WINOGRAD
from gpt2kit.kernels.microkernel import INT16
from gpt2kit.kernels.quantize import Activations, int16_scale
from gpt2kit.kernels.records import Rows, ceil_div, dtype_of, padded, reader, row_at, rows_from
from gpt2kit.kernels.simd import Vector, fma, load, maximum, store
from gpt2kit.kernels.thread_pool import Pool
from gpt2kit.kernels.transpose import load_first, pair_low_halves, transpose
from gpt2kit.system.memory import aligned_empty

Floats = NDArray[np.float32]

_FLOOR = 1e-30  # on a sum of squares, for those that underflow
_ROWS_AHEAD = 12


class Operand(NamedTuple):
    """Vectors of `inputs` floats: the rows of `a`, or the columns of `b`."""

    source: Rows
    vectors: int
    inputs: int
    lies_in_rows: bool  # each vector is a row of `source`, not a column
    wants_rows: bool  # each vector becomes a row of `out`, not a column of one of its panels
    diffuses: bool  # rounding errors, along a vector that lies in a row
    out: Address  # int16, with both sizes padded
    scales: Address  # float32 [vectors], padded
    terms: Address  # int32 [vectors], padded: for Winograd's inner product


class Product(NamedTuple):
    a: Operand
    b: Operand
    layer: linear.Linear
    scratch: Rows  # a row for each thread


_PRODUCT = dtype_of(Product)
_read_product = reader(Product)


@kernel
def _scale(squares: np.float32, peak: np.float32, inputs: int) -> np.float32:
    if np.isnan(squares):
        return squares  # so that it reaches the result
    # Error diffusion may move a value by a whole step, which is twice what rounding does.
    return int16_scale(np.sqrt(squares), peak * np.float32(1.0001), 4 * padded(inputs))


@kernel
def _words(first: Vector, second: Vector, inverse: Vector) -> Vector:
    return pair_low_halves(fma(first, inverse, ROUNDER), fma(second, inverse, ROUNDER))


@kernel
def _round_and_carry(x: Vector, inverse: Vector, carry: Vector) -> tuple[Vector, Vector]:
    """Error diffusion: what one rounding loses goes into the next."""
    exact = fma(x, inverse, carry)
    rounded = exact + ROUNDER
    return rounded, exact - (rounded - ROUNDER)


@kernel
def _quantize_rows(source: Rows, count: int, inputs: int, out: Rows, scales: Address, diffuses: bool) -> None:
    """out[count, inputs / 2] = the words of source[count, inputs]."""
    for row in range(count):
        x = floats(row_at(source, row))
        ahead = row_at(source, row + 2)
        squares = simd.splat(_FLOOR)
        peak = simd.splat(0.0)
        for i in range(0, inputs, 2 * LANES):
            first = load_first(x + i, inputs - i)
            second = load_first(x + i + LANES, inputs - i - LANES)
            squares += fma(first, first, second * second)
            peak = maximum(peak, maximum(abs(first), abs(second)))
        floats(scales)[row] = _scale(simd.lane_sum(squares), simd.lane_max(peak), inputs)
        inverse = simd.splat(1 / floats(scales)[row])
        first_carry = second_carry = simd.splat(0.0)
        for i in range(0, padded(inputs), 2 * LANES):
            prefetch(ahead + 4 * i)
            prefetch(ahead + 4 * (i + LANES))
            first = load_first(x + i, inputs - i)
            second = load_first(x + i + LANES, inputs - i - LANES)
            if diffuses:
                first, first_carry = _round_and_carry(first, inverse, first_carry)
                second, second_carry = _round_and_carry(second, inverse, second_carry)
                words = pair_low_halves(first, second)
            else:
                words = _words(first, second, inverse)
            store(floats(row_at(out, row) + 2 * i), words)


@kernel
def _load_at(source: Rows, row: int, rows: int, column: int, columns: int) -> Vector:
    """16 values of source[rows, columns], with zeros outside it."""
    prefetch(row_at(source, row + _ROWS_AHEAD) + 4 * column)
    return load_first(floats(row_at(source, row)) + column, columns - column if row < rows else 0)


@kernel
def _quantize_columns(source: Rows, count: int, inputs: int, out: Rows, scales: Address) -> None:
    """out[inputs / 2, 64] = the words of source[inputs, count], for up to 64 columns."""
    squares = floats(scales)
    peaks = floats(out.address)  # free until the second pass
    for j in range(0, PANEL, LANES):
        store(squares + j, simd.splat(_FLOOR))
        store(peaks + j, simd.splat(0.0))
    for i in range(0, inputs, 2):
        for j in range(0, PANEL, LANES):
            first = _load_at(source, i, inputs, j, count)
            second = _load_at(source, i + 1, inputs, j, count)
            store(squares + j, load(squares + j) + fma(first, first, second * second))
            store(peaks + j, maximum(load(peaks + j), maximum(abs(first), abs(second))))
    for j in range(PANEL):
        floats(scales)[j] = _scale(squares[j], peaks[j], inputs)
    for line in range(padded(inputs) // 2):
        i = line + line // LANES * LANES  # the first input of the line's pair
        for j in range(0, PANEL, LANES):
            first = _load_at(source, i, inputs, j, count)
            second = _load_at(source, i + LANES, inputs, j, count)
            store(floats(row_at(out, line)) + j, _words(first, second, 1.0 / load(floats(scales) + j)))


@kernel
def _quantize(op: Operand, first: int, scratch: Address) -> None:
    """Quantizes 64 vectors in the order in which they lie, and transposes them if the other is wanted."""
    count = min(PANEL, op.vectors - first)
    lines = padded(op.inputs) // 2
    out = op.out + 4 * lines * first
    as_read = out if op.lies_in_rows == op.wants_rows else scratch
    scales = op.scales + 4 * first
    if op.lies_in_rows:
        source = rows_from(op.source, first, 0)
        _quantize_rows(source, count, op.inputs, Rows(as_read, 4 * lines), scales, op.diffuses)
        if not op.wants_rows:
            transpose(scratch, PANEL, lines, out)
    else:
        source = rows_from(op.source, 0, 4 * first)
        _quantize_columns(source, count, op.inputs, Rows(as_read, 4 * PANEL), scales)
        if op.wants_rows:
            transpose(scratch, lines, PANEL, out)
    if USES_WINOGRAD:
        vector_stride, line_stride = (lines, 1) if op.wants_rows else (1, PANEL)
        for i in range(count):
            ints(op.terms)[first + i] = winograd.own_term(ints(out) + i * vector_stride, lines, line_stride)


def _quantize_task(product: Address, task: int, thread: int) -> None:
    op = _read_product(product, 0)
    strips_of_a = ceil_div(op.a.vectors, PANEL)
    operand, strip = (op.a, task) if task < strips_of_a else (op.b, task - strips_of_a)
    _quantize(operand, strip * PANEL, row_at(op.scratch, thread))


def _multiply_task(product: Address, task: int, thread: int) -> None:
    op = _read_product(product, 0)
    linear.linear(op.layer, task, op.a.vectors, row_at(op.scratch, thread))


def matmul_int16(
    a: Floats,
    b: Floats,
    pool: Pool,
    bias: Floats | None = None,
    add_to: Floats | None = None,
    keep_sums: bool = False,
) -> Floats:
    """a[m, k] @ b[k, n] + bias[n], with an error of about 1e-5 of the lengths of a row and a column.

    Args:
        a, b: Of any sizes and strides. A transposed view costs nothing.
        pool: The threads to run on.
        bias: Added to every row.
        add_to: An array [m, n] that the result is added to, and that is then returned.
        keep_sums: Round the rows of `a` so that they keep their sums, at the price of a little more noise.
            Plain rounding makes zeros of a long tail of small values, such as a softmax has.
    """
    m, k = a.shape
    n = b.shape[1]
    is_whole_panels = n == padded(n)  # the kernel writes nothing narrower
    if add_to is not None and not (is_whole_panels and add_to.flags.c_contiguous):
        add_to += matmul_int16(a, b, pool, bias, keep_sums=keep_sums)
        return add_to
    out = aligned_empty(m * padded(n), np.float32).reshape(m, padded(n)) if add_to is None else add_to
    biases = np.zeros(padded(n), np.float32)
    biases[:n] = 0 if bias is None else bias

    rows = np.ascontiguousarray(a) if keep_sums else _in_one_order(a)
    columns = _in_one_order(b.T)
    vectors = padded(m) + padded(n)
    vector_bytes = 2 * padded(k)
    packed = aligned_empty(vectors * vector_bytes)
    scales = aligned_empty(2 * vectors, np.float32)  # each operand's scales, and then its terms
    scratch_bytes = max(PANEL * vector_bytes, linear.SCRATCH_BYTES)
    scratch = aligned_empty(pool.threads * scratch_bytes)
    left = _operand(rows, packed.ctypes.data, scales.ctypes.data, wants_rows=True, diffuses=keep_sums)
    right = _operand(columns, left.out + padded(m) * vector_bytes, left.scales + 8 * padded(m))
    weights = linear.PackedMatrix(
        INT16, right.out, padded(k), padded(n), biases.ctypes.data, right.scales, right.terms
    )
    layer = linear.Linear(
        x=Activations(INT16, Rows(left.out, vector_bytes), left.scales, left.terms, offsets=0),
        weights=weights,
        epilogue=linear.STORE if add_to is None else linear.ADD,
        out=Rows(out.ctypes.data, 4 * padded(n)),
    )
    product = np.array(Product(left, right, layer, Rows(scratch.ctypes.data, scratch_bytes)), _PRODUCT)
    pool.run_tasks(task_function(_quantize_task), product.ctypes.data, vectors // PANEL)
    pool.run_tasks(task_function(_multiply_task), product.ctypes.data, linear.count_tasks.py_func(layer, m))
    return out[:, :n]


def _in_one_order(vectors: Floats) -> Floats:
    """As it is if its rows or its columns are contiguous, and otherwise a copy."""
    return vectors if 4 in vectors.strides else np.ascontiguousarray(vectors)


def _operand(
    vectors: Floats, out: Address, scales: Address, wants_rows: bool = False, diffuses: bool = False
) -> Operand:
    lies_in_rows = vectors.strides[1] == 4
    source = Rows(vectors.ctypes.data, vectors.strides[0 if lies_in_rows else 1])
    terms = scales + 4 * padded(len(vectors))
    count, inputs = vectors.shape
    return Operand(source, count, inputs, lies_in_rows, wants_rows, diffuses, out, scales, terms)
