"""`GPTModel` with a cache behind each attention. Nothing here reads a value back from the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.engines.pytorch.batches import Shape
from gpt2kit.engines.pytorch.pages import PAGE, LayerPages, PagePool
from gpt2kit.model import GPTModel

BlockRunner = Callable[[nn.Module, Tensor], Tensor]


class Placement:
    """Where the pass under way stands in the pool. Every layer's attention reads it."""

    writes: Tensor  # [rows * time], slots of the pool
    reads: Tensor | None  # [rows, span], each row's slots by position; None if all rows start at 0
    mask: Tensor  # [rows, 1, time, span], 0 where a token may look and -inf elsewhere


class CachedAttention:
    """Stands in for `MultiHeadAttention.attend`."""

    def __init__(self, pages: LayerPages, placement: Placement) -> None:
        self.pages = pages
        self.placement = placement

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:  # [rows, heads, time, dim]
        pages, placement = self.pages, self.placement
        pages.keys.index_put_((placement.writes,), keys.transpose(1, 2).flatten(0, 1))
        pages.values.index_put_((placement.writes,), values.transpose(1, 2).flatten(0, 1))
        if placement.reads is None:
            return F.scaled_dot_product_attention(queries, keys, values, is_causal=True)

        keys, values = (  # [rows, heads, span, dim]
            pool.index_select(0, placement.reads.flatten())
            .unflatten(0, placement.reads.shape)
            .transpose(1, 2)
            for pool in (pages.keys, pages.values)
        )
        if torch.compiler.is_compiling() and queries.shape[2] == 1:
            # As sums, which the compiler joins with the look-ups above: the cache is read in place.
            scores = (queries.float() * keys).sum(-1) * queries.shape[-1] ** -0.5 + placement.mask[:, :, 0]
            return (scores.softmax(-1)[..., None] * values).sum(2, keepdim=True).to(queries.dtype)
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=placement.mask)


class Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


def run_block(block: nn.Module, x: Tensor) -> Tensor:
    return block(x)


class Network:
    """Takes `model` over. Only the blocks' matrices and the cache take `dtype`.

    Embeddings, norms, the sum that the blocks add to, and the head stay in float32: GPT-2's
    logits lie near -100, where bfloat16 steps by 0.5.
    """

    def __init__(self, model: GPTModel, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.pool = PagePool(model.config, dtype, device)
        self.placement = Placement()
        model.requires_grad_(False)
        block: Any  # its parts are replaced by others of other types
        for block, pages in zip(model.trf_blocks, self.pool.layers, strict=True):
            block.att.attend = CachedAttention(pages, self.placement)
            if dtype != torch.float32:
                block.att.to(dtype)
                block.ff.to(dtype)
                block.norm1 = nn.Sequential(block.norm1, Cast(dtype))
                block.norm2 = nn.Sequential(block.norm2, Cast(dtype))
        self.model = model.to(device)

    def hidden(self, packed: Tensor, shape: Shape, run: BlockRunner = run_block) -> Tensor:
        """`Batch.packed` in; what the head reads out, `[rows * time, emb_dim]`."""
        rows, time, pages = shape
        tokens, positions, slots, table = packed.split([rows * time] * 3 + [rows * pages])
        self.placement.writes, self.placement.reads = slots, None
        if pages:
            offsets = torch.arange(pages * PAGE, device=self.device)
            self.placement.reads = (table.view(rows, pages, 1) * PAGE + offsets[:PAGE]).flatten(1)
            future = offsets > positions.view(rows, 1, time, 1)
            self.placement.mask = torch.zeros_like(future, dtype=self.dtype).masked_fill_(future, -torch.inf)

        x = self.model.embed(tokens.view(rows, time), positions.view(rows, time))
        for block in self.model.trf_blocks:
            x = run(block, x)
        return self.model.final_norm(x).flatten(0, 1)
