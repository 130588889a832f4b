"""Says in words why a layer differs: it makes each usual mistake, and sees which gives the same numbers."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from enum import StrEnum
from functools import partial
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt2kit.model import LayerNorm, MultiHeadAttention
from gpt2kit.modules.comparison import Comparison, Side, Step, relative_difference

Guesses = Iterator[tuple[str, Tensor]]  # a mistake in words, and the tensor that it would give
_MOST_AT_ONCE = 3  # mistakes in one layer
# Where no usual mistake fits: what to look at, by how the layer's name ends.
_ADVICE = {
    ("norm1", "norm2", "final_norm"): "it is not GPT-2's layer norm: check eps, and that it works on dim=-1",
    ("att",): "it is not GPT-2's attention: check the order of q, k and v, the scaling and the softmax",
    ("ff.layers.1",): "the activation is not GPT-2's GELU: check its formula and its constants",
    ("pos_emb",): "it is given the wrong positions: they run from 0 to the number of tokens less 1",
}


class NormMistake(StrEnum):
    UNBIASED = "the variance is unbiased, divided by n - 1: pass unbiased=False"
    NO_ROOT = "it divides by the variance, not by its square root"
    NO_EPS = "eps is left out of the variance, or is too small"
    EPS_OUTSIDE = "eps is added after the square root, not inside it"
    NO_MEAN = "the mean is not subtracted"
    NO_SCALE = "the learned scale is not applied"
    NO_SHIFT = "the learned shift is not added"


class AttentionMistake(StrEnum):
    NO_SCALING = "no scaling of the attention scores: divide them by sqrt(head_dim)"
    SCALED_BY_WIDTH = "the attention scores are scaled by the whole width: divide them by sqrt(head_dim)"
    SCALED_WITHOUT_ROOT = "the attention scores are scaled by head_dim: divide them by its square root"
    NO_MASK = "no causal mask: tokens can see the future"
    MASK_OF_ZEROS = "the causal mask sets scores to 0, not to -inf"
    MASK_HIDES_SELF = "the causal mask hides each token from itself: use diagonal=1"
    MASK_REVERSED = "the causal mask is reversed: it hides the past"
    MASK_AFTER_SOFTMAX = "the causal mask is applied after the softmax"
    SWAPPED = "queries and keys are swapped"
    SOFTMAX_OVER_QUERIES = "the softmax runs over the queries: use dim=-1"
    SPLIT_WITHOUT_TRANSPOSE = "the heads are split by a reshape alone: view, then transpose(1, 2)"
    JOINED_WITHOUT_TRANSPOSE = "the heads are joined by a reshape alone: transpose(1, 2) first"


def diagnose(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Each layer that differs, by GPTModel's name for it, and why. They come in the order of running."""
    wrong_steps: dict[str, list[Step]] = {}
    for step in filter(comparison.differs, comparison.steps):
        wrong_steps.setdefault(step.computed_by, []).append(step)
    for layer, steps in wrong_steps.items():
        mistakes = filter(None, (_usual_mistake(comparison, step) for step in steps))
        yield layer, "; ".join(mistakes) or _other_cause(comparison, layer)


def _usual_mistake(comparison: Comparison, step: Step) -> str | None:
    """The first guess that gives the module's tensor, if any does."""
    theirs = comparison.tensors[step.layer, step.side]
    with torch.no_grad():
        for words, guess in _guesses(comparison, step):
            if guess.shape == theirs.shape and relative_difference(theirs, guess) < comparison.tolerance:
                return words
    return None


def _other_cause(comparison: Comparison, layer: str) -> str:
    live = comparison.live
    path = live.paths[layer]
    hooked = live.hooked_layers()
    unmatched = [name for name in hooked if name not in live.paths.values()]
    if path in hooked or any(name.startswith(f"{path}.".lstrip(".")) for name in unmatched):
        return "a hook changes its result"
    children = [name for name in live.paths if name != "trf_blocks" and _caller(name) == layer]
    if skipped := [live.paths[name] for name in children if name not in comparison.called]:
        return f"it never calls {skipped[0]}"
    if comparison.is_random:
        return "dropout is left on, even in eval mode: use nn.Dropout, or pass training=self.training"
    advice = (words for endings, words in _ADVICE.items() if layer.endswith(endings))
    return next(advice, "it computes something other than GPT-2 does")


def _caller(layer: str) -> str:
    """The layer that should call this one. A list of layers may be looped over, and so never be called."""
    return layer.rpartition(".")[0].removesuffix(".layers").removesuffix("trf_blocks")


def _guesses(comparison: Comparison, step: Step) -> Guesses:
    found = re.fullmatch(r"(trf_blocks\.\d+)?\.?(.*)", step.layer)
    assert found
    block = found[1] or ""
    part = found[2]

    def tensor(part: str, side: Side = "output") -> Tensor:
        return comparison.tensors[f"{block}.{part}".strip("."), side]

    layer: Callable[[str], Any] = comparison.reference.get_submodule
    match part, step.side:
        case "norm1" | "norm2" | "final_norm", "output":
            yield from _combined(NormMistake, partial(_norm, layer(step.layer), tensor(part, "input")))
        case "att.out_proj", "input":
            projections = (tensor(f"att.W_{name}") for name in ("query", "key", "value"))
            yield from _combined(AttentionMistake, partial(_attention, layer(f"{block}.att"), *projections))
        case ("ff.layers.1", "output") | ("ff.layers.2", "input"):
            yield from _activations(tensor("ff.layers.0"))
        case ("trf_blocks", "input") | ("", "input"):
            yield "the positions' embeddings are not added", comparison.tensors["tok_emb", "output"]
        case "norm1", "input":
            yield "the norms come after the layers: GPT-2's come before", tensor("", "input") + tensor("att")
        case "norm2", "input":
            yield "the shortcut (residual connection) around attention is missing", tensor("att")
            yield "the shortcut around attention adds the normalised input", tensor("norm1") + tensor("att")
            yield "the feed-forward reads the block's input, without attention's result", tensor("", "input")
        case "", "output" if block:
            yield "the shortcut (residual connection) around the feed-forward is missing", tensor("ff")
            yield (
                "the shortcut around the feed-forward adds the normalised input",
                tensor("norm2") + tensor("ff"),
            )
            yield (
                "the second shortcut adds the block's input: take it anew",
                tensor("", "input") + tensor("ff"),
            )
        case "", "output":
            yield "it returns probabilities, not logits", tensor("out_head").softmax(-1)


def _combined(kinds: type[StrEnum], compute: Callable[[Collection[str]], Tensor]) -> Guesses:
    """Each mistake alone, then each pair, and so on."""
    for mistakes in chain.from_iterable(combinations(kinds, n + 1) for n in range(_MOST_AT_ONCE)):
        yield "; ".join(mistakes), compute(mistakes)


def _norm(layer: LayerNorm, x: Tensor, mistakes: Collection[str]) -> Tensor:
    eps = 0 if NormMistake.NO_EPS in mistakes else layer.eps
    variance = x.var(-1, keepdim=True, unbiased=NormMistake.UNBIASED in mistakes)
    if NormMistake.NO_ROOT in mistakes:
        deviation = variance + eps
    elif NormMistake.EPS_OUTSIDE in mistakes:
        deviation = variance.sqrt() + eps
    else:
        deviation = (variance + eps).sqrt()
    mean = 0 if NormMistake.NO_MEAN in mistakes else x.mean(-1, keepdim=True)
    scale = 1 if NormMistake.NO_SCALE in mistakes else layer.scale
    shift = 0 if NormMistake.NO_SHIFT in mistakes else layer.shift
    return scale * (x - mean) / deviation + shift


def _attention(
    layer: MultiHeadAttention, queries: Tensor, keys: Tensor, values: Tensor, mistakes: Collection[str]
) -> Tensor:
    """[batch, time, width] in and out."""
    batch, time, width = queries.shape
    if AttentionMistake.SPLIT_WITHOUT_TRANSPOSE in mistakes:
        queries, keys, values = (x.view(batch, layer.num_heads, time, -1) for x in (queries, keys, values))
    else:
        queries, keys, values = map(layer.split_heads, (queries, keys, values))
    scores = keys @ queries.mT if AttentionMistake.SWAPPED in mistakes else queries @ keys.mT

    divisors = {
        AttentionMistake.NO_SCALING: 1,
        AttentionMistake.SCALED_BY_WIDTH: math.sqrt(width),
        AttentionMistake.SCALED_WITHOUT_ROOT: layer.head_dim,
    }
    scores /= next((divisors[kind] for kind in divisors if kind in mistakes), math.sqrt(layer.head_dim))

    diagonal = 0 if AttentionMistake.MASK_HIDES_SELF in mistakes else 1
    future = torch.ones_like(scores, dtype=torch.bool).triu(diagonal)
    hidden = future.mT if AttentionMistake.MASK_REVERSED in mistakes else future
    if AttentionMistake.NO_MASK not in mistakes and AttentionMistake.MASK_AFTER_SOFTMAX not in mistakes:
        scores.masked_fill_(hidden, 0 if AttentionMistake.MASK_OF_ZEROS in mistakes else -math.inf)
    weights = scores.softmax(-2 if AttentionMistake.SOFTMAX_OVER_QUERIES in mistakes else -1)
    if AttentionMistake.MASK_AFTER_SOFTMAX in mistakes:
        weights.masked_fill_(hidden, 0)

    gathered = weights @ values
    if AttentionMistake.JOINED_WITHOUT_TRANSPOSE not in mistakes:
        gathered = gathered.transpose(1, 2)
    return gathered.reshape(batch, time, width)


def _activations(x: Tensor) -> Guesses:
    yield "another GELU: this is the exact one, with erf", F.gelu(x)
    yield "another GELU: this is the tanh approximation", F.gelu(x, approximate="tanh")
    yield "another GELU: this is the sigmoid approximation", x * torch.sigmoid(1.702 * x)
    yield "the activation is ReLU, not GELU", F.relu(x)
    yield "the activation is SiLU, not GELU", F.silu(x)
    yield "there is no activation (GELU) between the two linear layers", x
