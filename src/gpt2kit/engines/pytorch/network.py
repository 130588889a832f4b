"""`GPTModel` on a device, in a precision, with a paged KV cache behind its attention."""

from functools import partial

import torch
from torch import Tensor, nn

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
