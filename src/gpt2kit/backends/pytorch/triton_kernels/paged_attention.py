"""Attention for one new token a row, over pages that are read where they lie.

    out[head_dim] = softmax(keys[seen, head_dim] @ query / sqrt(head_dim)) @ values[seen, head_dim]

The softmax is taken online, a block of tokens at a time, as in FlashAttention. A program is one head of
one row, and reads only as far as that row's position.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpt2kit.backends.pytorch.paged_model import LayerCache

TOKENS_PER_BLOCK = 64
WARPS = 4


def paged_attention(
    qkv: Tensor, cache: LayerCache, positions: Tensor, slots: Tensor, page_table: Tensor
) -> Tensor:
    """Stores the new keys and values, and then attends to all.

    Args:
        qkv: [rows, 3 * heads * head_dim].
        cache: The layer's pages.
        positions: [rows].
        slots: [rows], where each row's key and value go.
        page_table: [rows, pages].

    Returns:
        [rows, heads * head_dim].
    """
    rows = len(qkv)
    _, page_size, heads, head_dim = cache.keys.shape
    width = heads * head_dim
    # A kernel of its own, because a row may attend to the token that the row before it brings.
    _store[(rows,)](qkv, cache.keys, cache.values, slots, WIDTH=width, BLOCK=triton.next_power_of_2(width))
    out = qkv.new_empty(rows, width)
    _attend[rows, heads](
        qkv,
        cache.keys,
        cache.values,
        positions,
        page_table,
        out,
        PAGES=page_table.shape[1],
        PAGE_SIZE=page_size,
        WIDTH=width,
        HEAD_DIM=head_dim,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
        BLOCK_TOKENS=TOKENS_PER_BLOCK,
        num_warps=WARPS,
    )
    return out


# The indices' addresses vary with the batch size, and each alignment would be compiled anew.
@triton.jit(do_not_specialize=["slots"])
def _store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    query = qkv + row * 3 * WIDTH + columns
    key = tl.load(query + WIDTH, inside)
    value = tl.load(query + 2 * WIDTH, inside)
    place = tl.load(slots + row) * WIDTH + columns
    tl.store(keys + place, key, inside)
    tl.store(values + place, value, inside)


@triton.jit(do_not_specialize=["positions", "page_table"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * HEAD_DIM + tl.arange(0, BLOCK_DIM)
    in_head = tl.arange(0, BLOCK_DIM) < HEAD_DIM
    query = tl.load(qkv + row * 3 * WIDTH + columns, in_head, 0.0).to(tl.float32) * HEAD_DIM**-0.5
    seen = tl.load(positions + row).to(tl.int32) + 1

    top = -float("inf")  # of the scores so far
    total = 0.0  # of their exponentials, relative to `top`
    gathered = tl.zeros([BLOCK_DIM], tl.float32)
    first = 0
    while first < seen:
        tokens = first + tl.arange(0, BLOCK_TOKENS)
        is_seen = tokens < seen
        pages = tl.load(page_table + row * PAGES + tokens // PAGE_SIZE, is_seen, 0)
        places = (pages * PAGE_SIZE + tokens % PAGE_SIZE)[:, None] * WIDTH + columns[None, :]
        inside = is_seen[:, None] & in_head[None, :]
        block_keys = tl.load(keys + places, inside, 0.0).to(tl.float32)
        block_values = tl.load(values + places, inside, 0.0).to(tl.float32)

        scores = tl.where(is_seen, tl.sum(block_keys * query[None, :], 1), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        weights = tl.exp(scores - new_top)
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights)
        gathered = gathered * shrink + tl.sum(weights[:, None] * block_values, 0)
        top = new_top
        first += BLOCK_TOKENS
    tl.store(out + row * WIDTH + columns, gathered / total, in_head)
