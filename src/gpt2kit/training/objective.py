"""The loss of some examples under a `GPTModel`, computed without padding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.engines.pytorch.arithmetic import attention_without_cudnn
from gpt2kit.model import GPTModel
from gpt2kit.training.cpu_ops import CpuOperations
from gpt2kit.training.cross_entropy import linear_cross_entropy
from gpt2kit.training.sequence_packing import PackedBatch, attend_packed


def count_frozen_blocks(model: GPTModel) -> int:
    """How many blocks lie below everything that is trained."""
    if model.tok_emb.weight.requires_grad or model.pos_emb.weight.requires_grad:
        return 0
    trained = [any(p.requires_grad for p in block.parameters()) for block in model.trf_blocks]
    return trained.index(True) if any(trained) else len(trained)


class Objective(nn.Module):
    """Calling it gives a batch's summed loss. `dtype` is that of the matrix products alone."""

    def __init__(self, model: GPTModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.n_frozen_blocks = count_frozen_blocks(model)

    def forward(self, batch: PackedBatch) -> Tensor:
        if self.model.config.n_labels:
            losses = F.cross_entropy(self.label_logits(batch), batch.targets, reduction="none")
        else:
            head = self.model.out_head.weight
            losses = linear_cross_entropy(self._outputs(batch), head, batch.targets, self.dtype)
        return (losses * batch.weights).sum()

    def label_logits(self, batch: PackedBatch) -> Tensor:
        return self.model.out_head(self._outputs(batch))

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        if frozen := self.n_frozen_blocks:  # no dropout there, so that their output can be kept
            self.model.drop_emb.eval()
            self.model.trf_blocks[:frozen].eval()
        return self

    def hidden_states(self, batch: PackedBatch, n_blocks: int | None = None) -> Tensor:
        """[rows, emb_dim], after the first `n_blocks` (default: all)."""
        with self._adapted(batch):
            if batch.inputs.is_floating_point():
                return self.model.trf_blocks[self.n_frozen_blocks : n_blocks](batch.inputs[None]).squeeze(0)
            x = self.model.embed(batch.inputs[None], batch.positions[None])
            return self.model.trf_blocks[:n_blocks](x).squeeze(0)

    def _outputs(self, batch: PackedBatch) -> Tensor:
        return self.model.final_norm(self.hidden_states(batch).index_select(0, batch.outputs))

    @contextmanager
    def _adapted(self, batch: PackedBatch) -> Iterator[None]:
        """Fits the model to this batch and device for one pass, and leaves it as it was."""
        model = self.model
        device = batch.inputs.device.type
        attends = [partial(attend_packed, layer.attend, batch) for layer in model.attention_layers]
        with model.override_attention(attends), attention_without_cudnn(), ExitStack() as stack:
            if self.dtype == torch.bfloat16:
                stack.enter_context(torch.autocast(device, self.dtype, cache_enabled=False))
            if self.dtype != torch.float32 and device == "cpu":
                stack.enter_context(CpuOperations(self.dtype))
            if device == "cpu" and model.out_head.weight is model.tok_emb.weight:
                stack.callback(setattr, model.tok_emb, "sparse", model.tok_emb.sparse)
                model.tok_emb.sparse = True  # its few rows are added into the head's gradient
            yield
