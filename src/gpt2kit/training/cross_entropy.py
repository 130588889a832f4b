"""Fused linear cross-entropy: the head and its loss in one operation, a slice of the head at a time.

    loss = logsumexp(hidden @ head.T) - (hidden @ head.T)[target]
    d_logits = softmax(hidden @ head.T), less 1 at the target

Each slice keeps its own softmax. Scaled by the slice's share of the probability, that is the whole one.
"""

from typing import Any

import torch
from torch import Tensor

from gpt2kit.training.cpu_ops import matmul

_CPU_SLICE = 2048  # rows of the head at a time, so that their logits stay in the processor's cache


def linear_cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """`cross_entropy(hidden @ head.T, targets, reduction="none")`, with only the products in `dtype`."""
    return _LinearCrossEntropy.apply(hidden, head, targets, dtype)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = dtype
        ctx.slice = _CPU_SLICE if head.is_cpu else len(head)
        # GPT-2's logits lie near -100, where bfloat16 steps by 0.5. Taking the mean row from the head
        # brings them near 0, and since it moves all of a position's logits alike, no probability changes.
        mean_row = head.mean(0) if dtype == torch.bfloat16 else None
        target_logits = hidden.new_zeros(len(hidden), 1)
        softmaxes, logsumexps = [], []
        for number, rows in enumerate(head.split(ctx.slice)):
            logits = matmul(hidden, _centred(rows, mean_row).T, dtype)
            softmax = logits.softmax(1, torch.float32)
            logsumexps.append(logits.amax(1) - softmax.amax(1).log())
            softmaxes.append(softmax.to(logits.dtype))
            column, is_inside = _locate(targets, number * ctx.slice, len(rows))
            target_logits = torch.where(is_inside, logits.gather(1, column), target_logits)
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
            d_logits = softmax * (shares[number] * d_losses)[:, None]
            d_logits.scatter_(1, column, torch.where(is_inside, at_targets, d_logits.gather(1, column)))
            d_logits = d_logits.to(softmax.dtype)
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
