"""Sampling on the device, so that a step need not wait for the host to choose the token before it.

    token = argmax(logits / temperature + noise),    over the logits that are kept

The noise is that of `gpt2kit/kernels/sampling.py`, so both pick the same token. Top-k and top-p keep the
logits above a floor, which is found without a sort. A program is one row.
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

    lowest, maxima, token = _extremes(logits, VOCABULARY, BLOCK)
    top = tl.max(maxima)
    if (top <= -1e30) | (top >= 1e30):
        token = -1
    elif temperature > 0:
        factor = 1 / temperature
        key = tl.load(keys + row)
        floor = -float("inf")
        if top_k > 0:
            floor = _top_k_floor(logits, maxima, lowest, top_k, VOCABULARY, BLOCK)
        token = _gumbel_max(logits, floor, top, factor, min_p, key, VOCABULARY, BLOCK)
        if top_p < 1:
            # Top-p keeps the winner unless the tokens above it fill the nucleus. Then they alone go again.
            nucleus = top_p * _weight_above(logits, floor, top, factor, VOCABULARY, BLOCK)
            floor = tl.load(logits + token)
            while (floor < top) & (_weight_above(logits, floor, top, factor, VOCABULARY, BLOCK) >= nucleus):
                token = _gumbel_max(logits, floor, top, factor, min_p, key, VOCABULARY, BLOCK)
                floor = tl.load(logits + token)
    tl.store(out + row, token)


@triton.jit
def _extremes(logits: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The lowest finite logit, the highest at each place in a block, and the first token with the top one.

    NaN counts as infinity.
    """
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
    return tl.min(lowest), highest, tl.min(tl.where(highest == tl.max(highest), best, VOCABULARY))


@triton.jit
def _weight_above(
    logits: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    factor: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Of all the logits above `floor`. Each weighs `exp((logit - top) * factor)`, so 0 counts them."""
    weights = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf"))
        weights += tl.where(x > floor, tl.exp((x - top) * factor), 0.0)
    return tl.sum(weights)


@triton.jit
def _top_k_floor(
    logits: tl.tensor,
    maxima: tl.tensor,
    lowest: tl.tensor,
    top_k: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A floor that only the `top_k` highest logits are above, with any that tie with them, by bisection.

    If that many of the `maxima` are above a floor, so are that many logits, and seldom more. So the first
    stage counts the maxima, which are in registers, and the second usually reads the logits only once.
    """
    top = tl.max(maxima)
    floor = -float("inf")
    for stage in tl.static_range(2):
        low = tl.maximum(floor, lowest)
        high = top
        middle = low
        goes_on = top_k > 0
        while goes_on:
            if stage == 0:
                count = tl.sum((maxima > middle).to(tl.float32))
            else:
                count = _weight_above(logits, middle, top, 0.0, VOCABULARY, BLOCK)
            floor = tl.where(count >= top_k, middle, floor)
            low = tl.where(count >= top_k, middle, low)
            high = tl.where(count >= top_k, high, middle)
            middle = low / 2 + high / 2
            goes_on = (count != top_k) & (low < middle) & (middle < high)
    return floor


@triton.jit
def _gumbel_max(
    logits: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    factor: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """argmax(weight / -log(1 - u)) over the logits that are kept, with a uniform u for each token."""
    highest = tl.zeros([BLOCK], tl.float32)
    best = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf"))
        weights = tl.exp((x - top) * factor)
        scores = weights / _exponential(_uniform(tokens, key))
        scores = tl.where((x > floor) & (weights >= min_p), scores, 0.0)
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
