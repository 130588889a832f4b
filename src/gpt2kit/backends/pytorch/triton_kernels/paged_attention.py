"""Attention for one new token a row, over pages that are read where they lie.

    out[head_dim] = softmax(keys[seen, head_dim] @ query / sqrt(head_dim)) @ values[seen, head_dim]

The softmax is taken online, a block of tokens at a time, as in FlashAttention. A program is one head of
one row, and reads only as far as that row's position.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpt2kit.backends.pytorch.paged_model import LayerCache
from gpt2kit.backends.pytorch.triton_kernels import overlap_options
from gpt2kit.backends.pytorch.triton_kernels.linear import wait_for_earlier_kernels

FEW_ROWS = 8  # leave most of a card idle, so each of their programs takes more threads and more tokens


def choose_block(rows: int) -> tuple[int, int]:
    return (256, 8) if rows <= FEW_ROWS else (64, 4)


def paged_attention(qkv: Tensor, cache: LayerCache, positions: Tensor, page_table: Tensor) -> Tensor:
    """Gives [rows, heads * head_dim].

    Args:
        qkv: [rows, 3 * heads * head_dim], of which only the queries are read.
        cache: The layer's pages, which have the new keys and values too.
        positions: [rows].
        page_table: [rows, pages].
    """
    rows = len(qkv)
    _, page_size, heads, head_dim = cache.keys.shape
    tokens, warps = choose_block(rows)
    out = qkv.new_empty(rows, heads * head_dim)
    _attend[rows, heads](
        qkv,
        cache.keys,
        cache.values,
        positions,
        page_table,
        out,
        PAGES=page_table.shape[1],
        PAGE_SIZE=page_size,
        WIDTH=heads * head_dim,
        HEAD_DIM=head_dim,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
        BLOCK_TOKENS=tokens,
        num_warps=warps,
        **overlap_options(qkv.device),
    )
    return out


# The indices' addresses vary with the batch size, and each alignment would be compiled anew.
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
    OVERLAPS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * HEAD_DIM + tl.arange(0, BLOCK_DIM)
    in_head = tl.arange(0, BLOCK_DIM) < HEAD_DIM
    wait_for_earlier_kernels(OVERLAPS)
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
