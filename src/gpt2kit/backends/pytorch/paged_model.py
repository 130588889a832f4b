"""`GPTModel` on a device, in a precision, with a paged KV cache behind its attention.

Every sequence's keys and values lie in pages of one pool. So a single kernel serves a whole batch, from
addresses that a CUDA graph can keep. Nothing in a pass reads a value back from the device, so a graph can
replay it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.backends.pytorch.passes import PAGE_SIZE, ForwardPass, PassShape, pool_index, to_device
from gpt2kit.model import GPTModel, MultiHeadAttention


class AttentionMetadata(NamedTuple):
    """Where one forward pass writes and reads the KV cache. It is the same for every layer."""

    shape: PassShape
    positions: Tensor  # [rows * time]
    slots: Tensor  # [rows * time], each new token's place: page * page_size + offset
    page_table: Tensor  # [rows, pages]


class LayerCache:
    """One layer's KV cache. `keys` and `values` are [pages, page_size, heads, head_dim]."""

    def __init__(self, layer: MultiHeadAttention, pages: int, page_size: int) -> None:
        self.keys = layer.W_key.weight.new_zeros(pages, page_size, layer.num_heads, layer.head_dim)
        self.values = torch.zeros_like(self.keys)

    def store_and_attend(
        self, metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Each of the three is [rows, heads, time, head_dim]."""
        for stored, new in ((self.keys, keys), (self.values, values)):
            stored.flatten(0, 1).index_put_((metadata.slots,), new.transpose(1, 2).flatten(0, 1))
        return self.attend(metadata, queries, keys, values)

    def attend(self, metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attends to all of each row's tokens. The new keys and values must be in the cache already."""
        rows, time, pages = metadata.shape
        if not pages:
            return F.scaled_dot_product_attention(queries, keys, values, is_causal=True)

        def read(stored: Tensor) -> Tensor:  # [rows, heads, pages * page_size, head_dim]
            listed = stored.index_select(0, metadata.page_table.flatten())
            return listed.view(rows, -1, *stored.shape[2:]).transpose(1, 2)

        cached_positions = torch.arange(pages * PAGE_SIZE, device=queries.device)
        is_seen = cached_positions <= metadata.positions.view(rows, 1, time, 1)
        return F.scaled_dot_product_attention(queries, read(self.keys), read(self.values), is_seen)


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
        return self.forward(to_device(one.packed(one.shape), self.device), one.shape, layers)

    def forward(self, packed: Tensor, shape: PassShape, layers: Sequence[int]) -> list[Tensor]:
        """The same, for inputs from `ForwardPass.packed` that are on the device."""
        tokens, positions, slots, page_table = shape.unpack(packed)
        metadata = AttentionMetadata(shape, positions, slots, page_table.view(shape.rows, shape.pages))
        x = self.model.embed(tokens, positions)
        states = {0: x}
        for number in range(max(layers)):
            x = self._block(number, x, metadata)
            if number + 1 in layers:
                states[number + 1] = x
        return [states[number] for number in layers]

    def logits(self, x: Tensor) -> Tensor:
        """From the residual stream after the last block."""
        return self.model.out_head(self.model.final_norm(x))

    def softmax(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities, perhaps in the logits' own memory, and three figures for each row.

        Those are its highest logit, the log of `sum(exp(logits - highest))`, and its entropy.
        """
        logprobs = logits.log_softmax(1)
        log_totals = -logprobs.amax(1)
        probabilities = logprobs.exp_()
        entropies = torch.special.entr(probabilities).sum(1)
        return probabilities, torch.stack((logits.amax(1), log_totals, entropies), 1)

    def _block(self, number: int, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        block: Any = self.model.trf_blocks[number]  # torch cannot tell a type checker what it holds
        block.att.attend_override = partial(self.layers[number].store_and_attend, metadata)
        return block(x.view(metadata.shape.rows, metadata.shape.time, -1)).flatten(0, 1)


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
