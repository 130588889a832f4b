"""Runs `GPTModel` block by block, keeping what it computes on the way."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gpt2kit.model import Attend, GPTModel, MultiHeadAttention
from gpt2kit.system.memory import require_memory

_LENS_ROWS = 256  # at a time, so that a long text's logits are never all held


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients; afterwards every part is in the mode that it was in."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def record(model: GPTModel, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """Attention [layer, head, to, from] and hidden states [layer + 1, token, width], on the CPU."""
    layers = model.attention_layers
    shape = (len(layers), layers[0].num_heads, len(tokens), len(tokens))
    require_memory(4 * math.prod(shape), f"the attention of {len(tokens):,} tokens", "use a shorter text")
    attention = torch.empty(shape, dtype=torch.float32, device="cpu")
    states = [model.embed(torch.tensor([tokens], device=model.tok_emb.weight.device))]
    with model.override_attention(map(_recording, layers, attention)):
        for block in model.trf_blocks:
            states.append(block(states[-1]))
    return attention, torch.cat(states).float().cpu()


def _recording(layer: MultiHeadAttention, weights: Tensor) -> Attend:
    """Also fills `weights` with the attention weights, which fused attention never writes out."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = queries[0].float() @ keys[0].float().mT / math.sqrt(queries.shape[-1])
        future = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
        weights.copy_(scores.masked_fill_(future, -math.inf).softmax(-1))
        return layer.attend(queries, keys, values)

    return attend


def likeliest(model: GPTModel, states: Tensor, count: int, vocabulary: int | None) -> tuple[Tensor, Tensor]:
    """The best ids among the first `vocabulary`, and their probabilities, for states [..., width]."""
    probabilities, ids = [], []
    for rows in states.flatten(0, -2).split(_LENS_ROWS):
        logits = model.out_head(model.final_norm(rows.to(model.final_norm.scale)))
        shares = logits.float().softmax(-1)[:, :vocabulary]
        best = shares.topk(min(count, shares.shape[-1]))
        ids.append(best.indices.cpu())
        probabilities.append(best.values.cpu())
    shape = (*states.shape[:-1], -1)
    return torch.cat(ids).view(shape), torch.cat(probabilities).view(shape)
