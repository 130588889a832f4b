"""Sampling on the device, so that a step need not wait for the host to choose the token before it.

    token = argmax(logits / temperature + noise),    over the logits that reach a floor

The noise is that of `gpt2kit/kernels/sampling.py`, so both pick the same token. Top-k, top-p and min-p
each raise the floor. It is found by bisection, which needs no sort. A program is one row.
"""

import triton
import triton.language as tl
from torch import Tensor

LOGITS_PER_BLOCK = 8192
WARPS = 32


def sample(logits: Tensor, rules: Tensor, keys: Tensor, out: Tensor) -> None:
    """Writes each row's token, or -1 if its logits are not numbers.

    Args:
        logits: [rows, vocabulary].
        rules: float32 [rows, 4]: temperature, top_k, top_p and min_p, as in `SamplingParams`.
        keys: [rows], of the noise.
        out: [rows].
    """
    rows, vocabulary = logits.shape
    block = min(LOGITS_PER_BLOCK, triton.next_power_of_2(vocabulary))
    _sample[(rows,)](
        logits, rules, keys, out, STRIDE=logits.stride(0), VOCABULARY=vocabulary, BLOCK=block, num_warps=WARPS
    )


@triton.jit(do_not_specialize=["keys", "out"])
def _sample(
    logits: tl.tensor,
    rules: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row * STRIDE
    temperature = tl.load(rules + 4 * row)
    top_k = tl.load(rules + 4 * row + 1)
    top_p = tl.load(rules + 4 * row + 2)
    min_p = tl.load(rules + 4 * row + 3)

    floor, top, token = _extremes(logits, VOCABULARY, BLOCK)
    if (top <= -1e30) | (top >= 1e30):
        token = -1
    elif temperature > 0:
        factor = 1 / temperature
        if top_k > 0:
            floor = _bisect(logits, floor, top, 0.0, top_k, VOCABULARY, BLOCK)
        if top_p < 1:
            total, _, _ = _split(logits, floor, top, factor, VOCABULARY, BLOCK)
            floor = _bisect(logits, floor, top, factor, top_p * total, VOCABULARY, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, top + temperature * tl.log(min_p))
        token = _gumbel_max(logits, floor, top, factor, tl.load(keys + row), VOCABULARY, BLOCK)
    tl.store(out + row, token)


@triton.jit
def _extremes(logits: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The lowest finite logit, the highest, and the first token that has it. NaN counts as infinity."""
    lowest = tl.full([BLOCK], float("inf"), tl.float32)
    highest = -lowest
    best = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf"))
        x = tl.where(x == x, x, float("inf"))
        lowest = tl.where(x > -float("inf"), tl.minimum(lowest, x), lowest)
        best = tl.where(x > highest, tokens, best)
        highest = tl.maximum(highest, x)
    top = tl.max(highest)
    return tl.min(lowest), top, tl.min(tl.where(highest == top, best, VOCABULARY))


@triton.jit
def _split(
    logits: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    factor: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """The weight of the logits that reach `floor`, the lowest of them, and the highest of the others.

    A logit's weight is `exp((logit - top) * factor)`, so a `factor` of 0 counts them.
    """
    weights = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = -above
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf"))
        reaches = x >= floor
        weights += tl.where(reaches, tl.exp((x - top) * factor), 0.0)
        above = tl.where(reaches, tl.minimum(above, x), above)
        below = tl.where(reaches, below, tl.maximum(below, x))
    return tl.sum(weights), tl.min(above), tl.max(below)


@triton.jit
def _bisect(
    logits: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    factor: tl.tensor,
    wanted: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `low` up, that keeps the `wanted` weight. Both bounds move to real logits."""
    high = top
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)  # the bounds may be neighbouring floats
        weight, above, below = _split(logits, middle, top, factor, VOCABULARY, BLOCK)
        low = tl.where(weight >= wanted, above, low)
        high = tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _gumbel_max(
    logits: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    factor: tl.tensor,
    key: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """argmax(weight / -log(1 - u)) over the logits that reach `floor`, with a uniform u for each token."""
    highest = tl.zeros([BLOCK], tl.float32)
    best = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf"))
        scores = tl.where(x >= floor, tl.exp((x - top) * factor) / _exponential(_uniform(tokens, key)), 0.0)
        best = tl.where(scores > highest, tokens, best)
        highest = tl.maximum(highest, scores)
    return tl.min(tl.where(highest == tl.max(highest), best, VOCABULARY))


@triton.jit
def _uniform(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Between 0 and 1, bit for bit as `gpt2kit.kernels.simd.uniform`."""
    x = tokens.to(tl.uint32) * 0x9E3779B9 + key.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    x ^= x >> 16
    return ((x >> 1).to(tl.float32) + 0.5) * (0.99999994 / 2**31)


@triton.jit
def _exponential(u: tl.tensor) -> tl.tensor:
    """-log(1 - u). Winners have a small u, most of which 1 - u would round away, so they take the series."""
    return tl.where(u < 0.01, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
