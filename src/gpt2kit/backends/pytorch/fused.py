"""The model in few kernels, for CUDA. Read `FusedModel._block` beside `model.py`.

Even replayed from a CUDA graph, a kernel takes some microseconds however little it does, and
`GPTModel`'s own operations make about twenty of them for each block. For a row or two, a block here is five.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpt2kit.backends.pytorch.cuda_graphs import CudaGraphs
from gpt2kit.backends.pytorch.paged_model import AttentionMetadata, PagedModel
from gpt2kit.backends.pytorch.passes import ForwardPass, PassShape, pages_for, power_of_two, to_device
from gpt2kit.backends.pytorch.triton_kernels.linear import linear
from gpt2kit.backends.pytorch.triton_kernels.paged_attention import paged_attention
from gpt2kit.backends.pytorch.triton_kernels.softmax import softmax_in_place
from gpt2kit.model import GPTModel, MultiHeadAttention


class FusedModel(PagedModel):
    """A `PagedModel` that runs Triton kernels on the model's own weights, and decodes from CUDA graphs."""

    def __init__(self, model: GPTModel, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(model, dtype, device)
        self._qkv = [_joined_qkv(layer) for layer in model.attention_layers]
        self._graphs = CudaGraphs(device)

    def resize(self, pages: int) -> None:
        self._graphs = CudaGraphs(self.device)  # the old ones hold the addresses of the old pages
        super().resize(pages)

    def run(self, one: ForwardPass, layers: Sequence[int]) -> list[Tensor]:
        if not one.shape.is_decode:
            return super().run(one, layers)
        shape = self.decode_shape(one.shape.rows)
        return [self.decode(to_device(one.packed(shape), self.device), shape)[: one.shape.rows]]

    def decode_shape(self, rows: int) -> PassShape:
        """Of the graph for so many rows. Attention stops at each row's position, so it serves any length."""
        return PassShape(power_of_two(rows), 1, pages_for(self.model.config.context_length))

    def decode(self, packed: Tensor, shape: PassShape) -> Tensor:
        """`forward` through every block, for a `decode_shape`. Use the result before the next call."""
        return self._graphs.run(lambda own: self.forward(own, shape, [len(self.layers)])[0], packed, shape)

    def logits(self, x: Tensor) -> Tensor:
        return linear(x, self.model.out_head, norm=self.model.final_norm)

    def softmax(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits, softmax_in_place(logits)

    def _block(self, number: int, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        block: Any = self.model.trf_blocks[number]  # torch cannot tell a type checker what it holds
        up, _, down = block.ff.layers
        cache, shape = self.layers[number], metadata.shape
        qkv = linear(x, self._qkv[number], norm=block.norm1, store=(cache, metadata.slots))
        if shape.is_decode:
            gathered = paged_attention(qkv, cache, metadata.positions, metadata.page_table)
        else:
            heads = map(block.att.split_heads, qkv.view(shape.rows, shape.time, -1).chunk(3, -1))
            gathered = cache.attend(metadata, *heads).transpose(1, 2).reshape(x.shape).contiguous()
        x = linear(gathered, block.att.out_proj, residual=x)
        inner = linear(x, up, norm=block.norm2, activation=self.model.config.activation)
        return linear(inner, down, residual=x)


def _joined_qkv(attention: MultiHeadAttention) -> nn.Linear:
    """One layer for queries, keys and values. The three then share its memory."""
    parts = attention.W_query, attention.W_key, attention.W_value
    has_bias = attention.W_query.bias is not None
    joined = nn.Linear(parts[0].in_features, 3 * parts[0].out_features, has_bias, device="meta")
    for name in ("weight", "bias") if has_bias else ("weight",):
        whole = torch.cat([getattr(part, name) for part in parts])
        for layer, tensor in zip((joined, *parts), (whole, *whole.chunk(3)), strict=True):
            setattr(layer, name, nn.Parameter(tensor, requires_grad=False))
    return joined
