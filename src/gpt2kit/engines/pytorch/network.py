"""`GPTModel` on a device, in a precision, with a paged KV cache behind its attention."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.engines.pytorch.attention import AttentionMetadata
from gpt2kit.engines.pytorch.kv_cache import PAGE_SIZE, PagePool
from gpt2kit.engines.pytorch.passes import PassShape, power_of_two
from gpt2kit.model import GPTModel

FEWEST_ROWS = 8  # in a graph for more than one
FEWEST_PAGES = 4


class Network:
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
        self.pool = PagePool(self.model)

    def forward(self, packed: Tensor, shape: PassShape, blocks: nn.Module) -> Tensor:
        """The residual stream after `blocks`, as [rows * time, emb_dim], from `ForwardPass.packed`."""
        rows, time, pages = shape
        tokens, positions, slots, page_table = shape.unpack(packed)
        metadata = AttentionMetadata(slots)
        if pages:
            future = torch.arange(pages * PAGE_SIZE, device=self.device) > positions.view(rows, 1, time, 1)
            mask = torch.zeros_like(future, dtype=self.dtype).masked_fill_(future, -torch.inf)
            metadata = AttentionMetadata(slots, page_table, mask=mask)

        x = self.model.embed(tokens.view(rows, time), positions.view(rows, time))
        with self.model.override_attention(partial(layer.attend, metadata) for layer in self.pool.layers):
            return blocks(x).flatten(0, 1)

    def padded_shape(self, shape: PassShape) -> PassShape:
        """The shape of the CUDA graph that serves a decode step of this shape."""
        rows = 1 if shape.rows == 1 else max(FEWEST_ROWS, power_of_two(shape.rows))
        return PassShape(rows, 1, max(FEWEST_PAGES, power_of_two(shape.pages)))

    def decode(self, packed: Tensor, shape: PassShape) -> Tensor:
        """`forward` through every block, for a decode step of a padded shape."""
        return self.forward(packed, shape, self.model.trf_blocks)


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
