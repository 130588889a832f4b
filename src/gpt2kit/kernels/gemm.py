"""GEMM, the general matrix product, for any number of rows and one panel: a loop over the micro-kernel."""

from gpt2kit.kernels import simd
from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.intrinsics import Address, Pointer, prefetch, prefetch_to_write
from gpt2kit.kernels.isa import CACHE_LINE, LANES, PANEL, STREAMS, TILE_VECTORS
from gpt2kit.kernels.microkernel import LINE_BYTES, PREFETCHES, TILE_ROWS, Panel, Prefetch, tile
from gpt2kit.kernels.records import Rows, ceil_div, row_at, rows_from


@kernel
def dot(x: Pointer, y: Pointer, count: int) -> float:
    """x[count] @ y[count], for floats that are padded with zeros to whole panels."""
    even = odd = simd.splat(0.0)  # two chains, to hide each one's latency
    for i in range(0, count, 2 * LANES):
        even = simd.fma(simd.load(x + i), simd.load(y + i), even)
        odd = simd.fma(simd.load(x + i + LANES), simd.load(y + i + LANES), odd)
    return simd.lane_sum(even + odd)


@kernel
def prefetch_rows(count: int, rows: Rows, size: int, to_write: bool) -> None:
    """Prefetch the first `size` bytes of some rows. Fetched one by one from another core, they are slow."""
    for row in range(count):
        for address in range(row_at(rows, row), row_at(rows, row) + size, CACHE_LINE):
            if to_write:
                prefetch_to_write(address)
            else:
                prefetch(address)


@kernel
def dense_panel(format: int, address: Address, lines: int) -> Panel:
    """The usual panel, in which each line's 64 columns lie together."""
    return Panel(
        format, address, lines, LINE_BYTES[format], LINE_BYTES[format] * LANES // PANEL, PANEL // LANES
    )


@kernel
def gemm(
    rows: int, x: Rows, panel: Panel, sums: Rows, accumulate: bool, ahead: Address, results: Rows
) -> None:
    """sums[rows, 64] = x[rows, inputs] @ panel[inputs, 64]. With `accumulate`, it adds to `sums`.

    Meanwhile it prefetches as many bytes from `ahead` as the panel has, at an even pace, so that
    memory and arithmetic are both busy all the time. It also prefetches the rows where the caller
    will put its `results`, unless their address is 0.
    """
    tiles = ceil_div(rows, TILE_ROWS[panel.format])
    tallest = ceil_div(rows, tiles)
    line_bytes = LINE_BYTES[panel.format] * LANES // PANEL * panel.vectors
    span = panel.lines * line_bytes
    strips = ceil_div(panel.vectors, TILE_VECTORS[tallest - 1])
    step = ceil_div(line_bytes, PREFETCHES[panel.format][tallest - 1] * strips * tiles * STREAMS)
    if STREAMS > 1:
        step += span // STREAMS

    first = 0
    for tiles_left in range(tiles, 0, -1):
        height = ceil_div(rows - first, tiles_left)
        if results.address:
            prefetch_rows(height, rows_from(results, first, 0), 4 * PANEL, True)
        fetch = Prefetch(ahead, step, span)
        tile(height, rows_from(x, first, 0), panel, rows_from(sums, first, 0), accumulate, fetch)
        first += height
        ahead += span // STREAMS // tiles
