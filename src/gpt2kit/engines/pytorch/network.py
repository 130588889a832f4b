"""`GPTModel` on a device, in a precision, with a paged KV cache behind its attention."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.engines.pytorch.attention import AttentionMetadata
from gpt2kit.engines.pytorch.kv_cache import PAGE_SIZE, PagePool
from gpt2kit.engines.pytorch.passes import PassShape
from gpt2kit.model import GPTModel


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
        tokens, positions, slots, page_table = packed.split([rows * time] * 3 + [rows * pages])
        metadata = AttentionMetadata(slots)
        if pages:
            future = torch.arange(pages * PAGE_SIZE, device=self.device) > positions.view(rows, 1, time, 1)
            mask = torch.zeros_like(future, dtype=self.dtype).masked_fill_(future, -torch.inf)
            metadata = AttentionMetadata(slots, page_table, mask=mask)

        x = self.model.embed(tokens.view(rows, time), positions.view(rows, time))
        with self.model.override_attention(partial(layer.attend, metadata) for layer in self.pool.layers):
            return blocks(x).flatten(0, 1)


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
