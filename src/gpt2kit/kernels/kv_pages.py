"""The layout of a paged KV cache, and writing to it.

A page holds 64 positions of every layer and head. Each head's part is made of panels, so that GEMM serves
for both of attention's products: keys as [4][head_dim][16 positions], then values as
[head_dim / 64][64 positions][64].
"""

from typing import NamedTuple

from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.gemm import dense_panel
from gpt2kit.kernels.intrinsics import Address, Pointer, floats, longs
from gpt2kit.kernels.isa import LANES, PANEL
from gpt2kit.kernels.microkernel import FLOAT16, LINE_BYTES, Panel
from gpt2kit.kernels.records import ceil_div, padded

PAGE = PANEL  # positions
_LARGEST_HALF = 65504.0


class HeadCache(NamedTuple):
    """Where one head's keys and values lie."""

    format: int
    head_dim: int
    pages: Address  # int64: the address of each page
    offset: int  # within each page. Without `pages`, the address of them all, one page after another


@kernel
def key_bytes(format: int, head_dim: int) -> int:
    """The size of one head's keys in one page. Its values take as much again."""
    return padded(head_dim) * LINE_BYTES[format]


@kernel
def keys_at(head: HeadCache, page: int) -> Address:
    if head.pages:
        return longs(head.pages)[page] + head.offset
    return head.offset + page * 2 * key_bytes(head.format, head.head_dim)


@kernel
def values_at(head: HeadCache, page: int, column: int) -> Address:
    return keys_at(head, page) + key_bytes(head.format, head.head_dim) + column * LINE_BYTES[head.format]


@kernel
def key_panel(head: HeadCache, page: int, seen: int) -> Panel:
    """[head_dim, 64 positions], of which only those before `seen` are read."""
    line_stride = LINE_BYTES[head.format] * LANES // PANEL
    vector_stride = key_bytes(head.format, head.head_dim) * LANES // PAGE
    vectors = ceil_div(min(PAGE, seen - page * PAGE), LANES)
    return Panel(head.format, keys_at(head, page), head.head_dim, line_stride, vector_stride, vectors)


@kernel
def value_panel(head: HeadCache, page: int, seen: int, column: int) -> Panel:
    """[the page's positions before `seen`, 64 columns]."""
    return dense_panel(head.format, values_at(head, page, column), min(PAGE, seen - page * PAGE))


@kernel
def _store(format: int, address: Address, stride: int, x: Pointer) -> None:
    """Put 16 values in the cache, `stride` bytes apart."""
    if format == FLOAT16:
        clamped = simd.minimum(_LARGEST_HALF, simd.maximum(-_LARGEST_HALF, simd.load(x)))
        simd.store_halves(address, stride, clamped)
    elif stride == 4:
        simd.store(floats(address), simd.load(x))
    else:
        for lane in range(LANES):
            floats(address + lane * stride)[0] = x[lane]


@kernel
def append(head: HeadCache, position: int, key: Pointer, value: Pointer) -> None:
    """keys[position] = key[head_dim]; values[position] = value[head_dim]"""
    page, slot = divmod(position, PAGE)
    item = LINE_BYTES[head.format] // PANEL
    keys = key_panel(head, page, position + 1)
    key_at = keys.address + slot // LANES * keys.vector_stride + slot % LANES * item
    for j in range(0, head.head_dim, LANES):
        _store(head.format, key_at + j * keys.line_stride, keys.line_stride, key + j)
        value_at = values_at(head, page, j - j % PANEL) + (slot * PANEL + j % PANEL) * item
        _store(head.format, value_at, item, value + j)


@kernel
def _halve(target: Address, source: Address, start: int, size: int) -> None:
    """float32 to float16, for `size` bytes of the target from `start`."""
    for offset in range(start, start + size, 2 * LANES):
        _store(FLOAT16, target + offset, 2, floats(source + 2 * offset))


@kernel
def copy_as_float16(copy: HeadCache, original: HeadCache, start: int, end: int) -> None:
    """copy[start:end] = original[start:end], and a few more: it goes 16 positions at a time."""
    keys_size = key_bytes(FLOAT16, copy.head_dim) * LANES // PAGE
    values_size = LANES * LINE_BYTES[FLOAT16]
    for block in range(start // LANES, ceil_div(end, LANES)):
        page, part = divmod(block, PAGE // LANES)
        _halve(keys_at(copy, page), keys_at(original, page), part * keys_size, keys_size)
        for column in range(0, copy.head_dim, PANEL):
            target, source = values_at(copy, page, column), values_at(original, page, column)
            _halve(target, source, part * values_size, values_size)
