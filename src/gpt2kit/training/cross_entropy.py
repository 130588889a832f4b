"""Fused linear cross-entropy: the head and its loss in one operation, a slice of the head at a time."""

from typing import Any

import torch
from torch import Tensor

_CPU_SLICE = 2048  # rows of the head at a time, so that their logits stay in the processor's cache


def linear_cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """`cross_entropy(hidden @ head.T, targets, reduction="none")`, with only the products in `dtype`."""
    return _LinearCrossEntropy.apply(hidden, head, targets, dtype)


def _centred(rows: Tensor, mean_row: Tensor, dtype: torch.dtype) -> Tensor:
    # GPT-2's logits lie near -100, where bfloat16 steps by 0.5. Taking the mean row from the head
    # brings them near 0, and since it moves all of a position's logits alike, no probability changes.
    return (rows - mean_row).to(dtype)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.slice = _CPU_SLICE if head.is_cpu else len(head)
        mean_row = head.mean(0)
        rounded = hidden.to(dtype)
        logits = [rounded @ _centred(rows, mean_row, dtype).T for rows in head.split(ctx.slice)]
        normaliser = torch.stack([part.float().logsumexp(1) for part in logits]).logsumexp(0)
        right = torch.zeros_like(normaliser)
        for number, part in enumerate(logits):
            column, inside = _locate(targets, number * ctx.slice, part.shape[1])
            right += (part.gather(1, column) * inside)[:, 0]
        ctx.save_for_backward(rounded, head, mean_row, targets, normaliser, *logits)
        return normaliser - right

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        rounded, head, mean_row, targets, normaliser, *logits = ctx.saved_tensors
        to_hidden = torch.zeros_like(rounded, dtype=torch.float32)
        # A gradient that is already there is added to in place: a second one would be as big as the head.
        to_head = torch.zeros_like(head) if head.requires_grad and head.grad is None else None
        weighted = (rounded * upstream[:, None]).to(rounded.dtype)
        for number, part in enumerate(logits):
            rows = slice(number * ctx.slice, (number + 1) * ctx.slice)
            column, inside = _locate(targets, rows.start, part.shape[1])
            # The gradient at the logits is the probabilities, less 1 at the target.
            errors = (part - normaliser[:, None]).exp_().scatter_add_(1, column, -inside).to(rounded.dtype)
            to_hidden += errors @ _centred(head[rows], mean_row, rounded.dtype)
            if head.requires_grad:
                (head.grad if to_head is None else to_head)[rows].add_(errors.T @ weighted)
        return to_hidden * upstream[:, None], to_head, None, None


def _locate(targets: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each target's column in a slice of the head, and 1 or 0 for whether it really lies there."""
    column = targets[:, None] - first
    clamped = column.clamp(0, count - 1)
    return clamped, (clamped == column).float()
