"""The book's greedy loop. Where the answer must be the same, a KV cache saves the earlier tokens' work."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpt2kit.engines.pytorch.attention import AttentionMetadata, LayerCache
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.model import FeedForward, GPTModel, LayerNorm, MultiHeadAttention, TransformerBlock

# Layers known to treat tokens independently, apart from attention. A subclass may not.
_PLAIN_LAYERS = {GPTModel, TransformerBlock, MultiHeadAttention, FeedForward, LayerNorm}
_PLAIN_LAYERS |= {nn.Embedding, nn.Linear, nn.Sequential, nn.Dropout, nn.GELU, nn.ReLU}


def generate_text_simple(
    model: Callable[[Tensor], Tensor], idx: Tensor, max_new_tokens: int, context_size: int
) -> Tensor:
    """Greedy decoding: each step appends the likeliest next token.

    Args:
        model: Any module that turns `[batch, time]` token ids into `[batch, time, vocab_size]` logits.
        idx: The prompts' token ids, `[batch, time]`.
        max_new_tokens: How many tokens to add.
        context_size: How many of the latest tokens the model sees.

    Returns:
        The prompts followed by the new tokens, `[batch, time + max_new_tokens]`.
    """
    check_integer("max_new_tokens", max_new_tokens, 0)
    check_integer("context_size", context_size, 1)
    if not isinstance(idx, Tensor) or idx.ndim != 2 or idx.shape[1] == 0 or idx.is_floating_point():
        raise ArgumentError(
            "idx must be a [batch, time] tensor of at least one token id: see text_to_token_ids"
        )
    cached = None
    if isinstance(model, GPTModel) and _is_plain(model):
        cached = _CachedModel(model, len(idx), min(idx.shape[1] + max_new_tokens, context_size))
    with torch.no_grad():
        for _ in range(max_new_tokens):
            window = idx[:, -context_size:]
            logits = cached.next_logits(window) if cached else model(window)[:, -1]
            idx = torch.cat((idx, logits.argmax(dim=-1, keepdim=True)), dim=1)
    return idx


def _is_plain(model: GPTModel) -> bool:
    """Whether nothing could tell a cached run from the model's own: no dropout, hook or altered layer."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return False
    layers = [layer for _, layer in model.named_modules(remove_duplicate=False)]
    return (
        len(set(layers)) == len(layers)
        and all(parameter.is_cpu for parameter in model.parameters())
        and not torch.is_autocast_enabled("cpu")
        and not any(
            type(layer) not in _PLAIN_LAYERS
            or layer.training
            or layer._forward_hooks
            or layer._forward_pre_hooks
            or any(callable(value) for value in vars(layer).values())  # a replaced forward or attend
            for layer in layers
        )
    )


class _CachedModel:
    """The model's own weights with the torch engine's KV cache, in which each row has one long page."""

    def __init__(self, model: GPTModel, rows: int, capacity: int) -> None:
        self.model: GPTModel = _copy_layers(model)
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
    if isinstance(layer, nn.Linear):
        twin.forward = partial(_linear, layer)
    return twin


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """For a few rows, torch can be twice as fast with the weights on the left and at least two rows."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > 64:
        return layer.forward(x)
    padded = rows.repeat(2, 1) if len(rows) == 1 else rows
    y = (layer.weight @ padded.T).T[: len(rows)].contiguous()
    return (y if layer.bias is None else y + layer.bias).reshape(*x.shape[:-1], -1)
