"""The loss of some examples under a `GPTModel`, computed without padding."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.model import Attend, GPTModel
from gpt2kit.training import cpu_bfloat16
from gpt2kit.training.cross_entropy import linear_cross_entropy
from gpt2kit.training.examples import Example

# oneDNN compiles and keeps a kernel for each new shape, so the number of rows is rounded up.
_ROW_MULTIPLE = 16


class PackedBatch(NamedTuple):
    """Sequence packing: examples end to end in one row. Only attention needs to know where each starts."""

    inputs: Tensor  # [rows] token ids, or [rows, emb_dim] where the frozen blocks have already run
    positions: Tensor  # [rows]
    grid: tuple[int, int]  # examples, and the longest one's length
    to_grid: Tensor | None  # the row in each cell of that grid; None if the rows already fill it
    from_grid: Tensor  # [rows], the cell of each row
    outputs: Tensor  # the rows that have a target
    targets: Tensor
    weights: Tensor  # of each output's loss; 0 for one that only rounds the number up


def pack(examples: Sequence[Example], device: torch.device, prefix_share: float = 0.0) -> PackedBatch:
    """`prefix_share` of a label's weight is spread over every position of its text, more towards the end."""
    weights = [np.ones(len(example.targets)) for example in examples]
    if prefix_share:
        examples = [Example(tokens, label.repeat(len(tokens))) for tokens, label in examples]
        ramps = (np.arange(1, len(example.tokens) + 1) for example in examples)
        weights = [
            prefix_share * ramp / ramp.sum() + (1 - prefix_share) * (ramp == len(ramp)) for ramp in ramps
        ]
    lengths = np.array([len(example.tokens) for example in examples])
    ends, longest = lengths.cumsum(), int(lengths.max())
    ragged = bool(lengths.min() < longest)

    def tensor(parts: Any, rounded: bool = ragged) -> Tensor:
        values = np.concatenate(parts)
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)
        if rounded:
            values = np.pad(values, [(0, -len(values) % _ROW_MULTIPLE)] + [(0, 0)] * (values.ndim - 1))
        return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")

    # Cells past an example's end repeat its last row. Attention is causal, so no real row sees them.
    cells = [
        np.minimum(np.arange(end - n, end - n + longest), end - 1)
        for n, end in zip(lengths, ends, strict=True)
    ]
    answers = [len(example.targets) for example in examples]
    return PackedBatch(
        inputs=tensor([example.tokens for example in examples]),
        positions=tensor([np.arange(n) for n in lengths]),
        grid=(len(examples), longest),
        to_grid=tensor(cells, rounded=False) if ragged else None,
        from_grid=tensor([number * longest + np.arange(n) for number, n in enumerate(lengths)]),
        outputs=tensor([np.arange(end - n, end) for n, end in zip(answers, ends, strict=True)]),
        targets=tensor([example.targets for example in examples]),
        weights=tensor(weights),
    )


def count_frozen_blocks(model: GPTModel) -> int:
    """How many blocks lie below everything that is trained."""
    if model.tok_emb.weight.requires_grad or model.pos_emb.weight.requires_grad:
        return 0
    trained = [any(p.requires_grad for p in block.parameters()) for block in model.trf_blocks]
    return [*trained, True].index(True)


class Objective(nn.Module):
    """Calling it gives a batch's summed loss. `dtype` is that of the matrix products alone."""

    def __init__(self, model: GPTModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype, self.n_frozen_blocks = model, dtype, count_frozen_blocks(model)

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
        model, device = self.model, batch.inputs.device.type
        attends: list[Attend] = [layer.attend for layer in model.attention_layers]
        with ExitStack() as stack:
            if self.dtype == torch.bfloat16:
                stack.enter_context(torch.autocast(device, self.dtype))
            if self.dtype == torch.bfloat16 and device == "cpu":
                stack.enter_context(cpu_bfloat16.LinearLayers())
                attends = [partial(cpu_bfloat16.attend, layer.dropout) for layer in model.attention_layers]
            if device == "cpu" and model.out_head.weight is model.tok_emb.weight:
                stack.callback(setattr, model.tok_emb, "sparse", model.tok_emb.sparse)
                model.tok_emb.sparse = True  # its few rows are added into the head's gradient
            with model.override_attention([partial(_attend_apart, attend, batch) for attend in attends]):
                yield


def _attend_apart(attend: Attend, batch: PackedBatch, *queries_keys_values: Tensor) -> Tensor:
    """Runs attention on a grid with a line for each example. In and out: [1, heads, rows, head_dim]."""

    def spread(x: Tensor) -> Tensor:  # [examples, heads, longest, head_dim]
        rows = x.squeeze(0).transpose(0, 1)
        if batch.to_grid is not None:
            rows = rows.index_select(0, batch.to_grid)
        return rows.unflatten(0, batch.grid).transpose(1, 2)

    rows = attend(*map(spread, queries_keys_values)).transpose(1, 2).flatten(0, 1)
    if batch.to_grid is not None:
        rows = rows.index_select(0, batch.from_grid)
    return rows.transpose(0, 1)[None]
