"""Records: named tuples that Python writes to memory and kernels read back, as C passes structs.

A field is an `int`, a `bool`, a `float` or another record.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from gpt2kit.kernels.intrinsics import I64, Address, integer, intrinsic
from gpt2kit.kernels.isa import PANEL


class Rows(NamedTuple):
    """A matrix in memory, a row at a time."""

    address: Address
    stride: int  # bytes from one row to the next


@register_jitable
def row_at(rows: Rows, index: int) -> Address:
    return rows.address + index * rows.stride


@register_jitable
def rows_from(rows: Rows, index: int, offset: int) -> Rows:
    """The part that starts at this row, `offset` bytes along it."""
    return Rows(rows.address + index * rows.stride + offset, rows.stride)


@register_jitable
def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


@register_jitable
def padded(size: int) -> int:
    """Rounded up to whole panels."""
    return ceil_div(size, PANEL) * PANEL


def _layout(record: Any) -> tuple[np.dtype, Any, ir.Type]:
    """The same type for NumPy, for Numba and for LLVM."""
    if record is float:
        return np.dtype(np.float64), types.float64, ir.DoubleType()
    if record in (int, bool):
        return np.dtype(np.int64), types.int64, I64
    dtypes, numba_types, llvm_types = zip(*map(_layout, record.__annotations__.values()), strict=True)
    dtype = np.dtype(list(zip(record._fields, dtypes, strict=True)))
    numba_type = types.BaseTuple.from_types(numba_types, record)
    if isinstance(numba_type, types.NamedUniTuple):
        return dtype, numba_type, ir.ArrayType(llvm_types[0], len(llvm_types))
    return dtype, numba_type, ir.LiteralStructType(llvm_types)


def dtype_of(record: type) -> np.dtype:
    """The element type of an array that holds such records."""
    return _layout(record)[0]


def reader(record: type) -> Any:
    """An intrinsic `read(address, index)`, which gives a record from an array of them."""
    _, numba_type, llvm_type = _layout(record)
    pointer = llvm_type.as_pointer()
    return intrinsic(numba_type(integer, integer))(
        lambda b, at, i: b.load(b.gep(b.inttoptr(at, pointer), [i]))
    )
