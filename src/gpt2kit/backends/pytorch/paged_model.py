"""`GPTModel` on a device, in a precision, with a paged KV cache behind its attention.

Every sequence's keys and values lie in pages of one pool. So a single kernel serves a whole batch, from
addresses that a CUDA graph can keep.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.backends.pytorch.passes import PAGE_SIZE, ForwardPass, pool_index, to_device
from gpt2kit.model import GPTModel, MultiHeadAttention


class AttentionMetadata(NamedTuple):
    """Where one forward pass writes and reads the KV cache. It is the same for every layer."""

    slots: Tensor  # [rows * time], each new token's place: page * page_size + offset
    pages: Tensor | None = None  # each row's in turn. None: every row starts a sequence (prefill)
    mask: Tensor | None = None  # [rows, 1, time, cached], 0 where a token may look and -inf elsewhere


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

        keys = _read(self.keys, metadata.pages, len(queries))  # [rows, heads, cached, head_dim]
        values = _read(self.values, metadata.pages, len(queries))
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=metadata.mask)


def _write(stored: Tensor, metadata: AttentionMetadata, new: Tensor) -> None:
    stored.flatten(0, 1).index_put_((metadata.slots,), new.transpose(1, 2).flatten(0, 1))


def _read(stored: Tensor, pages: Tensor, rows: int) -> Tensor:
    return stored.index_select(0, pages).view(rows, -1, *stored.shape[2:]).transpose(1, 2)


class PagedModel:
    """Takes `model` over. Only the blocks' matrices and the KV cache take `dtype`.

    Embeddings, norms, the residual stream and the head stay in float32: GPT-2's logits lie
    near -100, where bfloat16 steps by 0.5.
    """

    def __init__(self, model: GPTModel, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        if dtype != torch.float32:
            for name, layer in model.trf_blocks.named_modules():
                if name.endswith((".att", ".ff")):
                    layer.to(dtype).register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        self.model = model.requires_grad_(False).to(device)
        self.layers = [LayerCache(layer, pool_index(0), PAGE_SIZE) for layer in model.attention_layers]
        self.page_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)

    def resize(self, pages: int) -> None:
        """A layer at a time, so that growing takes little more memory than its result."""

        def resized(old: Tensor) -> Tensor:
            new = old.new_zeros(pool_index(pages), *old.shape[1:])
            new[: len(old)] = old[: len(new)]
            return new

        for layer in self.layers:
            layer.keys = resized(layer.keys)
            layer.values = resized(layer.values)

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        pages = torch.tensor([list(map(pool_index, sources)), list(map(pool_index, targets))]).to(self.device)
        for layer in self.layers:
            for stored in (layer.keys, layer.values):
                stored.index_put_((pages[1],), stored.index_select(0, pages[0]))

    def run(self, one: ForwardPass, layers: Sequence[int]) -> list[Tensor]:
        """The residual stream after each of these numbers of blocks, as [rows * time, emb_dim]."""
        rows, time, pages = shape = one.shape
        tokens, positions, slots, page_table = shape.unpack(to_device(one.packed(shape), self.device))
        metadata = AttentionMetadata(slots)
        if pages:
            future = torch.arange(pages * PAGE_SIZE, device=self.device) > positions.view(rows, 1, time, 1)
            mask = torch.zeros_like(future, dtype=self.dtype).masked_fill_(future, -torch.inf)
            metadata = AttentionMetadata(slots, page_table, mask=mask)

        x = self.model.embed(tokens.view(rows, time), positions.view(rows, time))
        states = {0: x}
        with self.model.override_attention(partial(layer.attend, metadata) for layer in self.layers):
            for number, block in enumerate(list(self.model.trf_blocks)[: max(layers)], 1):
                x = block(x)
                if number in layers:
                    states[number] = x
        return [states[number].flatten(0, 1) for number in layers]


def speed_up_cpu_decoding(model: nn.Module) -> None:
    """Gives the linear layers of a model on the CPU a product that is faster for a decode step's few rows."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = partial(_linear, layer.weight, layer.bias)  # type: ignore[method-assign]


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """For a few rows, torch can be twice as fast with the weights on the left and at least two rows."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > 64:
        return F.linear(x, weight, bias)
    padded = rows.repeat(2, 1) if len(rows) == 1 else rows
    y = (weight @ padded.T).T[: len(rows)].contiguous()
    return (y if bias is None else y + bias).reshape(*x.shape[:-1], -1)
