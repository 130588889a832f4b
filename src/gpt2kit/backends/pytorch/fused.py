"""The decode step in few kernels. Read `FusedModel._step` beside `model.py`.

Even replayed from a CUDA graph, a kernel takes some microseconds however little it does, and
`GPTModel`'s own operations make about twenty of them for each block. For a row or two, a block here is six.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpt2kit.backends.pytorch.cuda_graphs import CudaGraphs
from gpt2kit.backends.pytorch.paged_model import PagedModel
from gpt2kit.backends.pytorch.passes import ForwardPass, PassShape, pages_for, to_device
from gpt2kit.backends.pytorch.triton_kernels.matvec import matvec
from gpt2kit.backends.pytorch.triton_kernels.paged_attention import paged_attention
from gpt2kit.model import ACTIVATIONS, GPTModel, LayerNorm, MultiHeadAttention

MATVEC_ROWS = 2  # more rows go to cuBLAS's matrix product


class FusedModel(PagedModel):
    """A `PagedModel` whose decode step runs Triton kernels on the model's own weights."""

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
        return [self.decode(to_device(one.packed(shape), self.device), shape)]

    def decode_shape(self, rows: int) -> PassShape:
        """Attention stops at each row's position, so one shape serves the whole window."""
        return PassShape(rows, 1, pages_for(self.model.config.context_length))

    def decode(self, packed: Tensor, shape: PassShape) -> Tensor:
        """The residual stream after the last block. Use it before the next call."""
        if shape.rows > MATVEC_ROWS:  # a graph must not call cuBLAS
            return self._step(shape, packed)
        return self._graphs.run(partial(self._step, shape), packed, shape)

    def _step(self, shape: PassShape, packed: Tensor) -> Tensor:
        model: Any = self.model  # torch cannot tell a type checker what a `Sequential` holds
        tokens, positions, slots, page_table = shape.unpack(packed)
        x = model.embed(tokens, positions)  # [rows, emb_dim], added to in place
        for block, qkv_layer, cache in zip(model.trf_blocks, self._qkv, self.layers, strict=True):
            up, _, down = block.ff.layers
            qkv = _linear(x, qkv_layer, norm=block.norm1)
            gathered = paged_attention(qkv, cache, positions, slots, page_table.view(shape.rows, -1))
            _linear(gathered, block.att.out_proj, add_to=x)
            inner = _linear(x, up, norm=block.norm2, activation=model.config.activation)
            _linear(inner, down, add_to=x)
        return x


def _linear(
    x: Tensor,
    layer: nn.Linear,
    norm: LayerNorm | None = None,
    activation: str | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """activation(layer(norm(x))), by itself or added to `add_to`."""
    if len(x) <= MATVEC_ROWS:
        out = layer.weight.new_empty(len(x), layer.out_features) if add_to is None else add_to
        matvec(x, layer, out, norm, activation, adds=add_to is not None)
        return out
    out = layer(norm(x).to(layer.weight.dtype) if norm else x)
    if activation:
        out = ACTIVATIONS[activation]()(out)
    return out if add_to is None else add_to.add_(out)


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
