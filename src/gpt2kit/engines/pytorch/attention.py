"""Paged attention: a layer keeps its keys and values in pages, and each row reads the pages that it lists.

Nothing here reads a value back from the device, so a CUDA graph can replay it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt2kit.model import MultiHeadAttention


class AttentionMetadata(NamedTuple):
    """Where one forward pass writes and reads the KV cache. It is the same for every layer."""

    slots: Tensor  # [rows * time], each new token's place: page * page_size + offset
    # The pages of each row in turn. A slice is read in place. None: every row starts a sequence (prefill).
    pages: Tensor | slice | None = None
    span: int | None = None  # how many tokens each row reads; None: all that its pages hold
    mask: Tensor | None = None  # [rows, 1, time, span], 0 where a token may look and -inf elsewhere


class LayerCache:
    """One layer's KV cache. `keys` and `values` are [pages, page_size, heads, head_dim]."""

    def __init__(self, layer: MultiHeadAttention, pages: int, page_size: int) -> None:
        self.keys = layer.W_key.weight.new_zeros(pages, page_size, layer.num_heads, layer.head_dim)
        self.values = torch.zeros_like(self.keys)

    def attend(self, metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Stores the new keys and values, and then attends to all. Each is [rows, heads, time, head_dim]."""
        _write(self.keys, metadata, keys)
        _write(self.values, metadata, values)
        if metadata.pages is None:
            return F.scaled_dot_product_attention(queries, keys, values, is_causal=True)

        keys = _read(self.keys, metadata, len(queries))  # [rows, heads, span, head_dim]
        values = _read(self.values, metadata, len(queries))
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=metadata.mask)


def _write(stored: Tensor, metadata: AttentionMetadata, new: Tensor) -> None:
    stored.flatten(0, 1).index_put_((metadata.slots,), new.transpose(1, 2).flatten(0, 1))


def _read(stored: Tensor, metadata: AttentionMetadata, rows: int) -> Tensor:
    pages = metadata.pages
    listed = stored.index_select(0, pages) if isinstance(pages, Tensor) else stored[pages]
    return listed.view(rows, -1, *stored.shape[2:])[:, : metadata.span].transpose(1, 2)
