"""The usual mistakes. To explain a wrong result, each is made on purpose until one gives the same numbers.

Every tensor here is one text's, as [tokens, features].
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import chain, combinations, permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt2kit.checking.tracing import relative_difference

_ACTIVATION_NAMES = {"gelu_tanh": "GELU's tanh approximation", "gelu": "the exact GELU", "relu": "ReLU"}
_MOST_AT_ONCE = 3  # mistakes in one part


class Expected(NamedTuple):
    """A tensor as it should be, and as each usual mistake would leave it."""

    tensor: Any
    guesses: Iterable[tuple[str, Tensor]] = ()
    advice: str = "it changes a tensor between two layers, or hands on the wrong one"  # if no guess fits
    share_of_tolerance: float = 1


def _combined(kinds: Sequence[Sequence[str]], most: int) -> Iterator[tuple[str, ...]]:
    """No mistake, then each alone, then pairs, and so on. Mistakes of one kind exclude one another."""
    for count in range(most + 1):
        for chosen in combinations(kinds, count):
            yield from product(*chosen)


NO_MEAN = "the mean is not subtracted"
RMS = "the mean is not subtracted, even for the variance: this is RMSNorm"
NO_ROOT = "it divides by the variance, not by its square root"
EPS_OUTSIDE = "eps is added after the square root, not inside it"
OVER_TOKENS = "the mean and variance are taken over the tokens: use dim=-1"
OVER_ALL = "the mean and variance are taken over the whole text: use dim=-1"
UNBIASED = "the variance is unbiased, divided by n - 1: pass unbiased=False"
SHIFT_FIRST = "the shift is added before the scale is applied: scale first"
_NORM_MISTAKES = [[UNBIASED], [NO_ROOT, EPS_OUTSIDE], [NO_MEAN, RMS], [OVER_TOKENS, OVER_ALL]]


def layer_norm(
    given: Expected, scale: Tensor, shift: Tensor, eps: float, possible_eps: list[float]
) -> Expected:
    wrong_eps = {"eps is left out of the variance, or is too small": 0.0}
    wrong_eps |= {f"eps is {other:g}, and should be {eps:g}": other for other in possible_eps if other != eps}

    def result(x: Tensor, mistakes: Collection[str] = ()) -> Tensor:
        axes = (0,) if OVER_TOKENS in mistakes else (0, 1) if OVER_ALL in mistakes else (1,)
        variance = x.var(axes, keepdim=True, unbiased=UNBIASED in mistakes)
        if RMS in mistakes:
            variance = x.square().mean(axes, keepdim=True)
        used_eps = next((wrong_eps[words] for words in mistakes if words in wrong_eps), eps)
        if NO_ROOT in mistakes:
            deviation = variance + used_eps
        elif EPS_OUTSIDE in mistakes:
            deviation = variance.sqrt() + used_eps
        else:
            deviation = (variance + used_eps).sqrt()
        mean = 0 if NO_MEAN in mistakes or RMS in mistakes else x.mean(axes, keepdim=True)
        normalised = (x - mean) / deviation
        return scale * (normalised + shift) if SHIFT_FIRST in mistakes else scale * normalised + shift

    # If the norm's input was not seen, a mistake in that input shows only now.
    earlier = ((words, result(x)) for words, x in given.guesses)
    skipped = "the scale and shift are applied to the input as it came: normalise it first"
    possible = _combined([*_NORM_MISTAKES, [*wrong_eps], [SHIFT_FIRST]], _MOST_AT_ONCE)
    own = (("; ".join(mistakes), result(given.tensor, mistakes)) for mistakes in possible)
    guesses = chain(earlier, [(skipped, scale * given.tensor + shift)], own)
    advice = "it is not GPT-2's layer norm: scale * (x - mean) / sqrt(variance + eps) + shift, over dim=-1"
    return Expected(result(given.tensor), guesses, advice)


def measured_eps(x: Tensor, output: Tensor, scale: Tensor, shift: Tensor) -> float:
    """The eps, to two digits, with which a right layer norm would give `output`."""
    variance = x.double().var(-1, unbiased=False)
    remaining = ((output - shift) / scale).double().var(-1, unbiased=False)  # = variance / (variance + eps)
    return float(f"{(variance / remaining - variance).median().nan_to_num(0, 0, 0).clamp_min(0):.1e}")


class Scaling(StrEnum):
    NONE = "no scaling of the attention scores: divide them by sqrt(head_dim)"
    BY_WIDTH = "the attention scores are scaled by the whole width: divide them by sqrt(head_dim)"
    BY_INPUT = "the attention scores are scaled by the input's width: divide them by sqrt(head_dim)"
    BY_HEADS = "the attention scores are scaled by the number of heads: divide them by sqrt(head_dim)"
    NO_ROOT = "the attention scores are scaled by head_dim: divide them by its square root"
    MULTIPLIED = "the attention scores are multiplied by sqrt(head_dim): divide them by it"
    LATE = "the scaling comes after the softmax: divide the scores by sqrt(head_dim) before it"


class Mask(StrEnum):
    NONE = "no causal mask: tokens can see the future"
    ZEROS = "the causal mask sets scores to 0, not to -inf"
    ONES = "the causal mask adds 1 to the future's scores: make it boolean, or fill it with -inf"
    HIDES_SELF = "the causal mask hides each token from itself: use diagonal=1"
    SHOWS_NEXT = "the causal mask lets each token see the next one: move its diagonal by one"
    REVERSED = "the causal mask is reversed: it hides the past"
    INVERTED = "the causal mask is reversed: it hides just what it should show"
    ONLY_SELF = (
        "each token sees only itself: the batch and time axes are swapped, as without batch_first=True"
    )
    LATE = "the causal mask is applied after the softmax"


class Softmax(StrEnum):
    OVER_QUERIES = "the softmax runs over the queries: use dim=-1"
    OVER_HEADS = "the softmax runs over the heads or the batch: use dim=-1"
    NONE = "there is no softmax, so a token's attention does not sum to 1"


class Split(StrEnum):
    RESHAPE = "the heads are split by a reshape alone: view, then transpose(1, 2)"
    NO_TRANSPOSE = "the heads attend to one another, not to tokens: transpose(1, 2) after the view"


JOINED_BY_RESHAPE = "the heads are joined by a reshape alone: transpose(1, 2) first"
_ATTENTION_MISTAKES: list[Sequence[str]] = [*map(list, (Scaling, Mask, Softmax, Split)), [JOINED_BY_RESHAPE]]


class Arrangement(NamedTuple):
    """Where the queries, keys and values lie among the outputs of an attention's layers, set side by side."""

    n_heads: int
    groups: int  # 1 if all the queries lie together; n_heads if each head has its three together
    order: tuple[int, ...]  # the places of the queries, the keys and the values in a group

    def split(self, columns: Tensor) -> list[Tensor]:
        thirds = columns.unflatten(-1, (self.groups, 3, -1))
        return [thirds[..., place, :].flatten(-2) for place in self.order]


class FoundAttention(NamedTuple):
    arrangement: Arrangement | None  # None if nothing that was tried gives the module's numbers
    mistakes: tuple[str, ...]
    difference: float  # from a right attention


class AttentionSearch:
    """Tries each arrangement with each mistake, for one model's attentions in turn."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.last = FoundAttention(None, (), 0)
        self.has_failed = False

    def find(
        self,
        columns: Tensor,
        gathered: Tensor,
        n_softmaxes: int,
        input_width: int,
        scale: Callable[[int], float],
    ) -> FoundAttention:
        """How `gathered` came from `columns`. `scale` gives the scores' right factor for a `head_dim`."""
        width = gathered.shape[1]
        counts = [count for count in range(1, width + 1) if width % count == 0]
        counts = [n_softmaxes] if n_softmaxes in counts else counts  # each head has a softmax, if it was seen
        orders = list(permutations(range(3)))
        arrangements = [
            Arrangement(n, groups, order) for n in counts for groups in {1, n} for order in orders
        ]

        def distance(arrangement: Arrangement, mistakes: tuple[str, ...] = ()) -> float:
            ours = _attention(
                columns, arrangement, scale(width // arrangement.n_heads), input_width, mistakes
            )
            # A token that may look nowhere gets NaN from a softmax, and zeros from torch's fused attention.
            return relative_difference(gathered.nan_to_num(0), ours.nan_to_num(0))

        # Blocks are alike, so the last one's answer is tried first, and a failed search is not repeated.
        like_last = [
            (arrangement, self.last.mistakes) for arrangement in arrangements if arrangement == self.last[0]
        ]
        most = 0 if self.has_failed else _MOST_AT_ONCE if len(counts) == 1 else 1
        others = ((a, mistakes) for mistakes in _combined(_ATTENTION_MISTAKES, most) for a in arrangements)
        tolerance = self.tolerance * max(1, columns.var().item())  # large scores are rounded more
        for arrangement, mistakes in chain(like_last, others):
            if distance(arrangement, mistakes) <= tolerance:
                self.last = FoundAttention(arrangement, mistakes, distance(arrangement))
                return self.last
        self.has_failed = True
        return FoundAttention(None, (), min(map(distance, arrangements)))


def _attention(
    columns: Tensor, arrangement: Arrangement, scale: float, input_width: int, mistakes: Collection[str]
) -> Tensor:
    """What the heads gather, joined. `scale` is what should multiply the scores."""
    time, n_heads = len(columns), arrangement.n_heads
    if Split.RESHAPE in mistakes:
        queries, keys, values = (x.reshape(n_heads, time, -1) for x in arrangement.split(columns))
    else:
        queries, keys, values = (x.reshape(time, n_heads, -1) for x in arrangement.split(columns))
    if not any(kind in mistakes for kind in Split):
        queries, keys, values = (x.transpose(0, 1) for x in (queries, keys, values))

    head_dim = queries.shape[-1]
    scales: dict[str, float] = {
        Scaling.NONE: 1,
        Scaling.LATE: 1,
        Scaling.BY_WIDTH: (n_heads * head_dim) ** -0.5,
        Scaling.BY_INPUT: input_width**-0.5,
        Scaling.BY_HEADS: n_heads**-0.5,
        Scaling.NO_ROOT: 1 / head_dim,
        Scaling.MULTIPLIED: head_dim**0.5,
    }
    scores = queries @ keys.mT * next((scales[kind] for kind in mistakes if kind in scales), scale)

    places = torch.arange(scores.shape[-1], device="cpu")
    ahead = places - places[:, None]  # how far each key lies after each query
    masks: dict[str, Tensor] = {
        Mask.HIDES_SELF: ahead >= 0,
        Mask.SHOWS_NEXT: ahead > 1,
        Mask.REVERSED: ahead < 0,
        Mask.INVERTED: ahead <= 0,
        Mask.ONLY_SELF: ahead != 0,
    }
    hidden = next((masks[kind] for kind in mistakes if kind in masks), ahead > 0)
    if Mask.ONES in mistakes:
        scores += hidden
    elif Mask.NONE not in mistakes and Mask.LATE not in mistakes:
        scores.masked_fill_(hidden, 0 if Mask.ZEROS in mistakes else -math.inf)

    axis = 1 if Softmax.OVER_QUERIES in mistakes else 0 if Softmax.OVER_HEADS in mistakes else 2
    weights = scores if Softmax.NONE in mistakes else scores.softmax(axis)
    if Mask.LATE in mistakes:
        weights.masked_fill_(hidden, 0)
    gathered = weights @ values * (scale if Scaling.LATE in mistakes else 1)
    return (gathered if JOINED_BY_RESHAPE in mistakes else gathered.transpose(0, 1)).reshape(time, -1)


def activation(x: Tensor, results: dict[str, Tensor], wanted: Any) -> Expected:
    """`results` has what each activation that a config can name gives for `x`."""
    advice = "it is not GPT-2's GELU: 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))"
    # With no sum to round, it can be held to less. That matters, as the two GELUs differ by only 1e-4.
    return Expected(results[wanted], _wrong_activations(x, results, wanted), advice, share_of_tolerance=0.1)


def _wrong_activations(x: Tensor, results: dict[str, Tensor], wanted: str) -> Iterator[tuple[str, Tensor]]:
    for name, result in results.items():
        kind = "activation" if "relu" in (name, wanted) else "GELU"
        words = f"this is {_ACTIVATION_NAMES[name]}, and should be {_ACTIVATION_NAMES[wanted]}"
        yield f"another {kind}: {words}", result
    yield "another GELU: this is the sigmoid approximation", x * torch.sigmoid(1.702 * x)
    yield "the activation is SiLU, not GELU", F.silu(x)
    yield "there is no activation (GELU): the input goes through unchanged", x
    root, cube = math.sqrt(2 / math.pi), 0.044715 * x**3
    for words, factor, inside in (
        ("the factor of 0.5 is missing", 1, root * (x + cube)),
        ("the square root of 2 / pi is not taken", 0.5, root**2 * (x + cube)),
        ("it has pi / 2 for 2 / pi", 0.5, (x + cube) / root),
        ("sqrt(2 / pi) multiplies x alone: put x + 0.044715 * x**3 in brackets", 0.5, root * x + cube),
        ("it has x**2 for x**3", 0.5, root * (x + 0.044715 * x**2)),
        ("it has 0.44715 for 0.044715", 0.5, root * (x + 10 * cube)),
    ):
        yield f"it is not GPT-2's GELU: {words}", factor * x * (1 + torch.tanh(inside))


def after_linear(x: Tensor, output: Tensor) -> Expected:
    """The `output` of a part's last linear layer is the part's result. `x` is the part's input."""
    guesses = [("an activation follows the last linear layer", F.gelu(output, approximate="tanh"))]
    if output.shape == x.shape:
        guesses += [("it adds its own input: the shortcut belongs in the block", x + output)]
    return Expected(output, guesses, "it changes the result of its last linear layer")


def shortcut(
    part: str, result: Expected, x: Expected, normalised: Expected, block_input: Expected
) -> Expected:
    """The residual stream `x`, once the `result` of attention or a feed-forward has been added."""
    name = part if part == "attention" else f"the {part}"
    advice = f"it should add the result of {name} to what went into the layer norm before it"
    if result.tensor.shape != x.tensor.shape:
        return Expected(x.tensor, (), advice)
    guesses = [
        (f"the shortcut (residual connection) around {name} is missing", result.tensor),
        (f"the shortcut around {name} adds the normalised input", normalised.tensor + result.tensor),
        ("the second shortcut adds the block's input: take it anew", block_input.tensor + result.tensor),
        ("the feed-forward reads the block's input, without attention's result", x.tensor),
    ]
    return Expected(x.tensor + result.tensor, guesses, advice)
