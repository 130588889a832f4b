"""The book's generation loop. Where that cannot change the answer, it runs with a KV cache."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpt2kit.engines.pytorch.attention import AttentionMetadata, LayerCache
from gpt2kit.engines.pytorch.live_module import is_altered
from gpt2kit.engines.pytorch.network import speed_up_cpu_decoding
from gpt2kit.errors import ArgumentError, check_integer, check_number
from gpt2kit.model import GPTModel


def generate_text_simple(
    model: Callable[[Tensor], Tensor], idx: Tensor, max_new_tokens: int, context_size: int
) -> Tensor:
    """Greedy decoding: `generate` with the likeliest token at each step. See there for the arguments."""
    return generate(model, idx, max_new_tokens, context_size)


@torch.no_grad()
def generate(
    model: Callable[[Tensor], Tensor],
    idx: Tensor,
    max_new_tokens: int,
    context_size: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    eos_id: int | None = None,
) -> Tensor:
    """Append a token at each step. Under the same `torch.manual_seed` they are the book's tokens.

    Args:
        model: Any module that turns `[batch, time]` token ids into `[batch, time, vocab_size]` logits.
        idx: The prompts' token ids, `[batch, time]`.
        max_new_tokens: The most tokens to add.
        context_size: How many of the latest tokens the model sees.
        temperature: 0 takes the likeliest token. Above 0, tokens are sampled: the higher, the more evenly.
        top_k: Sample only from this many of the likeliest tokens. None or 0: from all.
        eos_id: Stop before this token. In a batch, a finished row is filled with it until all have finished.

    Returns:
        The prompts followed by the new tokens, `[batch, time + new tokens]`.
    """
    check_integer("max_new_tokens", max_new_tokens, 0)
    check_integer("context_size", context_size, 1)
    check_number("temperature", temperature, 0, math.inf)
    check_integer("top_k", top_k or 0, 0)
    check_integer("eos_id", eos_id or 0, 0)
    if not isinstance(idx, Tensor) or idx.ndim != 2 or 0 in idx.shape or idx.is_floating_point():
        raise ArgumentError(
            "idx must be a [batch, time] tensor of at least one token id: see text_to_token_ids"
        )
    cached = None
    if isinstance(model, GPTModel) and _can_cache(model):
        longest = min(idx.shape[1] + max_new_tokens, context_size, model.pos_emb.num_embeddings)
        cached = _CachedModel(model, len(idx), longest)

    finished = torch.zeros_like(idx[:, :1], dtype=torch.bool)
    for _ in range(max_new_tokens):
        window = idx[:, -context_size:]
        logits = cached.next_logits(window) if cached else model(window)[:, -1]  # [batch, vocab_size]
        next_ids = _sample(logits, temperature, top_k)  # [batch, 1]
        if eos_id is not None:
            finished |= next_ids == eos_id
            if finished.all():
                break
            next_ids = next_ids.masked_fill(finished, eos_id)
        idx = torch.cat((idx, next_ids), dim=1)
    return idx


def _sample(logits: Tensor, temperature: float, top_k: int | None) -> Tensor:
    if temperature == 0:
        return logits.argmax(dim=-1, keepdim=True)
    scaled = (logits - logits.amax(dim=-1, keepdim=True)) / temperature  # the highest is 0: no overflow
    if top_k and top_k < logits.shape[-1]:
        lowest_kept = logits.topk(top_k).values[:, -1:]
        scaled = scaled.masked_fill(logits < lowest_kept, -torch.inf)
    return torch.multinomial(scaled.softmax(dim=-1), num_samples=1)


def _can_cache(model: GPTModel) -> bool:
    """Whether nothing could tell a cached run from the model's own: no dropout, hook or replaced layer."""
    return (
        not is_altered(model)
        and not any(layer.training for layer in model.modules())
        and all(parameter.is_cpu for parameter in model.parameters())
        and not torch.is_autocast_enabled("cpu")
    )


class _CachedModel:
    """The model's own weights with the torch engine's KV cache, in which each row has one long page."""

    def __init__(self, model: GPTModel, rows: int, capacity: int) -> None:
        self.model: GPTModel = _copy_layers(model)
        speed_up_cpu_decoding(self.model)
        self.caches = [LayerCache(layer, rows, capacity) for layer in model.attention_layers]
        self.slots = torch.arange(rows * capacity).view(rows, capacity)
        self.length = 0  # tokens whose keys and values are held

    def next_logits(self, window: Tensor) -> Tensor:
        time = window.shape[1]
        if time == self.length + 1 and time <= self.model.pos_emb.num_embeddings:  # a decode step
            x = self.model.embed(window[:, -1:], torch.tensor([self.length]))
            metadata = AttentionMetadata(self.slots[:, self.length], pages=slice(None), span=time)
        else:  # a prefill: the first step, or the window slid and every token has a new position
            x = self.model.embed(window)
            metadata = AttentionMetadata(self.slots[:, :time].flatten())
        with self.model.override_attention(partial(cache.attend, metadata) for cache in self.caches):
            x = self.model.trf_blocks(x)
        self.length = time
        return self.model.out_head(self.model.final_norm(x[:, -1]))


def _copy_layers(layer: nn.Module) -> Any:
    """New layers around the same weights, so that the user's model is never changed, even for a moment."""
    twin: Any = copy.copy(layer)
    twin._modules = {name: _copy_layers(child) for name, child in layer.named_children()}
    return twin
