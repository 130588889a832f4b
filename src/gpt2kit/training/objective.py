"""The loss of a batch of examples under a `GPTModel`, computed without padding.

The examples are laid end to end in one row, which is called sequence packing. Only attention must keep
them apart, so it alone runs on a grid that has a line for each example.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.backends.pytorch.arithmetic import attention_without_cudnn
from gpt2kit.model import Attend, GPTModel
from gpt2kit.training.cpu_ops import CpuOperations, matmul, softmax_and_logsumexp
from gpt2kit.training.examples import NO_TARGET, Example

_CPU_SLICE = 2048  # rows of the head at a time, so that their logits stay in the processor's cache
_GPU_MULTIPLE = 64  # cuBLAS is five times as slow on all 50,257 rows, so the last few are a slice apart
HALF_PRECISIONS = (torch.bfloat16, torch.float16)


class PackedBatch(NamedTuple):
    """Examples laid end to end. A row is one token of one example."""

    tokens: Tensor  # [rows]
    frozen_output: Tensor | None  # [rows, emb_dim], if the frozen blocks have already run on these tokens
    positions: Tensor  # [rows]
    grid: tuple[int, int]  # lines, and cells in a line
    to_grid: Tensor | None  # the row in each cell of that grid; None if the rows already fill it
    from_grid: Tensor  # [rows], the cell of each row
    outputs: Tensor  # the rows that have a target
    targets: Tensor
    weights: Tensor  # of each output's loss; 0 for one that only rounds the number up


def padded_size(size: int, device: torch.device) -> int:
    """oneDNN and MPS compile and keep a kernel for each new shape, so sizes are rounded up.

    MPS never lets one go. There, only four sizes lie between one power of two and the next.
    """
    multiple = max(16, 2 ** size.bit_length() // 8) if device.type == "mps" else 16
    return size + -size % multiple


def pack_examples(
    examples: Sequence[Example],
    device: torch.device,
    prefix_share: float = 0.0,
    frozen_outputs: list[NDArray] | None = None,
) -> PackedBatch:
    """`prefix_share` of a label's weight is spread over every position of its text, more towards the end."""
    lengths = [len(example.tokens) for example in examples]
    width = padded_size(max(lengths), device) if device.type == "mps" else max(lengths)
    is_padded = min(lengths) < width or device.type == "mps"
    cells, outputs, targets, weights = [], [], [], []
    start = 0
    for length, (_, wanted) in zip(lengths, examples, strict=True):
        # Cells past an example's end repeat its last row. Attention is causal, so no real row sees them.
        cells.append(start + np.arange(width).clip(max=length - 1))
        wanted = wanted.repeat(length) if prefix_share else wanted
        places = np.flatnonzero(wanted != NO_TARGET)
        outputs.append(start + length - len(wanted) + places)
        targets.append(wanted[places])
        weights.append(_prefix_weights(length, prefix_share) if prefix_share else np.ones(len(places)))
        start += length

    def join(parts: list[NDArray], pad: bool = is_padded) -> Tensor:
        values = np.concatenate(parts)
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)
        if pad:
            extra = padded_size(len(values), device) - len(values)
            values = np.concatenate([values, np.zeros((extra, *values.shape[1:]), values.dtype)])
        return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")

    return PackedBatch(
        tokens=join([example.tokens for example in examples]),
        frozen_output=join(frozen_outputs) if frozen_outputs else None,
        positions=join([np.arange(length) for length in lengths]),
        grid=(len(examples), width),
        to_grid=join(cells, pad=False) if is_padded else None,
        from_grid=join([line * width + np.arange(length) for line, length in enumerate(lengths)]),
        outputs=join(outputs),
        targets=join(targets),
        weights=join(weights),
    )


def _prefix_weights(length: int, share: float) -> NDArray:
    ramp = np.arange(1, length + 1)
    weights = share * ramp / ramp.sum()
    weights[-1] += 1 - share
    return weights


def attend_packed(attend: Attend, batch: PackedBatch, *queries_keys_values: Tensor) -> Tensor:
    """Runs `attend` on the grid. In and out: [1, heads, rows, head_dim]."""

    def spread(x: Tensor) -> Tensor:  # [examples, heads, width, head_dim]
        rows = x.squeeze(0).transpose(0, 1)
        if batch.to_grid is not None:
            rows = rows.index_select(0, batch.to_grid)
        return rows.unflatten(0, batch.grid).transpose(1, 2)

    rows = attend(*map(spread, queries_keys_values)).transpose(1, 2).flatten(0, 1)
    if batch.to_grid is not None:
        rows = rows.index_select(0, batch.from_grid)
    return rows.transpose(0, 1)[None]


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
            if (x := batch.frozen_output) is not None:
                return self.model.trf_blocks[self.n_frozen_blocks : n_blocks](x[None]).squeeze(0)
            x = self.model.embed(batch.tokens[None], batch.positions[None])
            return self.model.trf_blocks[:n_blocks](x).squeeze(0)

    def _outputs(self, batch: PackedBatch) -> Tensor:
        return self.model.final_norm(self.hidden_states(batch).index_select(0, batch.outputs))

    @contextmanager
    def _adapted(self, batch: PackedBatch) -> Iterator[None]:
        """Fits the model to this batch and device for one pass, and leaves it as it was."""
        model = self.model
        device = batch.tokens.device.type
        attends = [partial(attend_packed, layer.attend, batch) for layer in model.attention_layers]
        with model.override_attention(attends), attention_without_cudnn(), ExitStack() as stack:
            if self.dtype in HALF_PRECISIONS:
                stack.enter_context(torch.autocast(device, self.dtype, cache_enabled=False))
            if self.dtype in (torch.bfloat16, torch.int16) and device == "cpu":
                stack.enter_context(CpuOperations(self.dtype))
            if device == "cpu" and model.out_head.weight is model.tok_emb.weight:
                stack.callback(setattr, model.tok_emb, "sparse", model.tok_emb.sparse)
                model.tok_emb.sparse = True  # its few rows are added into the head's gradient
            yield


def linear_cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """`cross_entropy(hidden @ head.T, targets, reduction="none")`, with only the products in `dtype`.

        loss = logsumexp(hidden @ head.T) - (hidden @ head.T)[target]
        d_logits = softmax(hidden @ head.T), less 1 at the target

    The logits are computed for one slice of the vocabulary at a time, and each slice keeps a softmax of its
    own. Multiplied by the slice's share of the probability, that is its part of the whole softmax.
    """
    return _LinearCrossEntropy.apply(hidden, head, targets, dtype)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = dtype
        ctx.slice = _CPU_SLICE if head.is_cpu else max(_GPU_MULTIPLE, len(head) - len(head) % _GPU_MULTIPLE)
        # GPT-2's logits lie near -100, where bfloat16 steps by 0.5. Taking the mean row from the head
        # brings them near 0, and since it moves all of a position's logits alike, no probability changes.
        mean_row = head.mean(0) if dtype in HALF_PRECISIONS else None
        target_logits = hidden.new_zeros(len(hidden), 1)
        softmaxes, logsumexps = [], []
        for number, rows in enumerate(head.split(ctx.slice)):
            logits = matmul(hidden, _centred(rows, mean_row).T, dtype)
            column, is_inside = _locate(targets, number * ctx.slice, len(rows))
            target_logits = torch.where(is_inside, logits.gather(1, column), target_logits)
            softmax, logsumexp = softmax_and_logsumexp(logits, dtype)
            softmaxes.append(softmax)
            logsumexps.append(logsumexp)
        by_slice = torch.stack(logsumexps)  # [slices, rows]
        losses = by_slice.logsumexp(0) - target_logits[:, 0]
        ctx.save_for_backward(hidden, head, mean_row, targets, losses, by_slice.softmax(0), *softmaxes)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, head, mean_row, targets, losses, shares, *softmaxes = ctx.saved_tensors
        d_hidden = torch.zeros_like(hidden)
        # A gradient that is already there is added to in place: a second one would be as big as the head.
        new_d_head = torch.zeros_like(head) if head.requires_grad and head.grad is None else None
        d_head = head.grad if new_d_head is None else new_d_head
        at_targets = (torch.expm1(-losses) * d_losses)[:, None]  # from the loss, as p - 1 would cancel
        for number, softmax in enumerate(softmaxes):
            rows = slice(number * ctx.slice, (number + 1) * ctx.slice)
            column, is_inside = _locate(targets, rows.start, softmax.shape[1])
            d_logits = torch.mul(softmax, (shares[number] * d_losses)[:, None], out=torch.empty_like(softmax))
            at_columns = torch.where(is_inside, at_targets, d_logits.gather(1, column))
            d_logits.scatter_(1, column, at_columns.to(d_logits.dtype))
            # The head's rows share a large mean, which cancels only if each row of d_logits still sums to 0.
            matmul(d_logits, _centred(head[rows], mean_row), ctx.dtype, add_to=d_hidden, keep_sums=True)
            if head.requires_grad:
                matmul(d_logits.T, hidden, ctx.dtype, add_to=d_head[rows])
        return d_hidden, new_d_head, None, None


def _centred(rows: Tensor, mean_row: Tensor | None) -> Tensor:
    return rows if mean_row is None else rows - mean_row


def _locate(targets: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each target's column in a slice of the head, and whether it really lies there."""
    column = targets[:, None] - first
    clamped = column.clamp(0, count - 1)
    return clamped, clamped == column
