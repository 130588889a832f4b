"""Keeps what a `GPTModel` computes on its way, while it runs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpt2kit.errors import ArgumentError
from gpt2kit.model import Attend, GPTModel, MultiHeadAttention
from gpt2kit.system.memory import require_memory


@dataclass
class Recording:
    """For the last tokens of one text, in float32 on the CPU. Each list has a tensor per block."""

    attention: Tensor  # [layer, head, kept, tokens]
    hidden_states: list[Tensor] = field(default_factory=list)  # [kept, width]; the embeddings come first
    head_outputs: list[Tensor] = field(default_factory=list)  # [kept, heads * head_dim]
    mlp_activations: list[Tensor] = field(default_factory=list)  # [kept, 4 * width]


@contextmanager
def recording(model: GPTModel, length: int, kept: int) -> Iterator[Recording]:
    """Run the model once inside this `with`, on one text of `length` tokens.

    These hooks run after the user's own, so they see what those have changed.
    """
    layers = model.attention_layers
    shape = (len(layers), layers[0].num_heads, kept, length)
    require_memory(4 * math.prod(shape), f"the attention of {length:,} tokens", "use a shorter text")
    record = Recording(torch.empty(shape, dtype=torch.float32, device="cpu"))
    attended: list[MultiHeadAttention] = []

    def attend(layer: MultiHeadAttention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        record.attention[layers.index(layer)] = _attention_weights(layer.attend, queries, keys, kept)
        attended.append(layer)
        return layer.attend(queries, keys, values)

    def keep(tensors: list[Tensor], _: nn.Module, inputs: Any, output: Tensor | None = None) -> None:
        """As a forward hook it keeps the layer's output, and as a pre-hook its input."""
        tensor = inputs[0] if output is None else output
        tensors.append(tensor[0, -kept:].to("cpu", torch.float32, copy=True))

    with ExitStack() as stack:
        stack.enter_context(model.override_attention(partial(attend, layer) for layer in layers))
        stack.enter_context(
            model.trf_blocks[0].register_forward_pre_hook(partial(keep, record.hidden_states))
        )
        for block, layer in zip(model.trf_blocks, layers, strict=True):
            mlp_down = block.get_submodule("ff.layers.2")
            stack.enter_context(layer.out_proj.register_forward_pre_hook(partial(keep, record.head_outputs)))
            stack.enter_context(mlp_down.register_forward_pre_hook(partial(keep, record.mlp_activations)))
            stack.enter_context(block.register_forward_hook(partial(keep, record.hidden_states)))
        yield record
    if attended != layers or not len(record.head_outputs) == len(record.mlp_activations) == len(layers):
        raise ArgumentError(
            f"{type(model).__name__} does not run each block's attend, out_proj and feed-forward once, "
            "so it cannot be traced: record it with hooks of your own"
        )


def _attention_weights(attend: Attend, queries: Tensor, keys: Tensor, kept: int) -> Tensor:
    """[head, kept, tokens]: the weights that fused attention uses but never writes out."""
    if getattr(attend, "__func__", None) is not MultiHeadAttention.attend:
        return _measured_weights(attend, queries, keys)[:, -kept:]
    _, _, length, head_dim = keys.shape
    scores = queries[0, :, -kept:].float() @ keys[0].float().mT / math.sqrt(head_dim)
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(length - kept + 1)
    return scores.masked_fill_(future, -math.inf).softmax(-1)


def _measured_weights(attend: Attend, queries: Tensor, keys: Tensor) -> Tensor:
    """The weights of a user's own `attend`. Given one-hot values, it gathers the weights themselves."""
    _, _, length, head_dim = keys.shape
    one_hot = torch.eye(length, head_dim * math.ceil(length / head_dim)).to(keys)
    constant = attend(queries, keys, torch.zeros_like(keys))  # what it gives whatever the values are
    parts = [
        attend(queries, keys, part.expand_as(keys).clone()) - constant for part in one_hot.split(head_dim, 1)
    ]
    return torch.cat(parts, -1)[0, :, :, :length]
