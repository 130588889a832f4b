"""The book's measures of how well a model predicts the next token."""

import math
from collections.abc import Callable, Iterable
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt2kit.errors import check_integer

Model = Callable[[Tensor], Tensor]


def calc_loss_batch(
    input_batch: Tensor, target_batch: Tensor, model: Model, device: str | torch.device
) -> Tensor:
    """The mean cross-entropy of a batch, in nats a token, ready for `backward()`.

    Args:
        input_batch: Token ids, `[batch, time]`.
        target_batch: The token that follows each of them. A target of -100 is left out.
        model: Any module that gives logits. It runs in the mode that it is in.
        device: Where the model is.
    """
    logits = model(input_batch.to(device))  # [batch, time, vocab_size]
    return F.cross_entropy(logits.flatten(end_dim=1), target_batch.to(device).flatten())


@torch.no_grad()
def calc_loss_loader(
    data_loader: Iterable[tuple[Tensor, Tensor]],
    model: Model,
    device: str | torch.device,
    num_batches: int | None = None,
) -> float:
    """The mean of `calc_loss_batch` over a loader's batches, without gradients. NaN if there are none.

    Args:
        data_loader: Yields `(input_batch, target_batch)`.
        model: Any module that gives logits. It runs in the mode that it is in.
        device: Where the model is.
        num_batches: Use only this many, from the start.
    """
    if num_batches is not None:
        check_integer("num_batches", num_batches, 1)
    batches = islice(data_loader, num_batches)
    losses = [calc_loss_batch(inputs, targets, model, device).item() for inputs, targets in batches]
    return fmean(losses) if losses else math.nan
