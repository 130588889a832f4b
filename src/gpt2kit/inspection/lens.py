"""The logit lens: what the model would predict from a hidden state, if it stopped there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpt2kit.model import GPTModel

_ROWS_AT_ONCE = 256  # so that the logits of a long text's every layer are never all held


class Readings(NamedTuple):
    """All are [layer + 1, token], on the CPU. The last two have a further axis, of the followed tokens."""

    best_ids: Tensor
    best_probabilities: Tensor
    followed_probabilities: Tensor
    followed_ranks: Tensor  # 1 is the likeliest


def read_lens(
    model: GPTModel,
    hidden_states: Tensor,
    vocab_size: int | None = None,
    followed: Sequence[int] = (),
    to_probabilities: Callable[[Tensor], Tensor] = lambda logits: logits.softmax(-1),
) -> Readings:
    """Send hidden states [layer + 1, token, width] through the final norm and the head.

    Ids from `vocab_size` up, which only pad the model's table, are never predicted.
    """
    parts = []
    for states in hidden_states.split(max(1, _ROWS_AT_ONCE // hidden_states.shape[1])):
        logits = model.out_head(model.final_norm(states.to(model.tok_emb.weight))).float()
        probabilities = to_probabilities(logits)[..., :vocab_size]
        logits = logits[..., :vocab_size]  # unlike probabilities, these do not round to a tie at 0
        best = probabilities.max(-1)
        ranks = torch.empty((*best.indices.shape, len(followed)), dtype=torch.long)
        for column, token in enumerate(followed):
            ranks[..., column] = 1 + (logits > logits[..., token, None]).sum(-1)
        parts.append((best.indices, best.values, probabilities[..., list(followed)], ranks))
    return Readings(*(torch.cat(tensors).cpu() for tensors in zip(*parts, strict=True)))
