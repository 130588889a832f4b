"""Choosing a token, as a pure function of the logits, the seed and the step.

Every token runs a race with a random time that depends on (seed, choice, step, token) alone, and the
highest probability over time wins: the Gumbel-max trick. No random state is used up, so the text
cannot depend on batching or drafting, and a close copy of the model usually picks the same token.
"""

import hashlib
import math
import secrets
import threading
from collections import Counter

import numpy as np

from gpt2kit.cache import aligned_zeros
from gpt2kit.engines.cpu import maths
from gpt2kit.engines.cpu import vectors as v
from gpt2kit.engines.cpu.compiler import entry_point, kernel
from gpt2kit.engines.cpu.maths import Pointer
from gpt2kit.engines.cpu.target import LANES
from gpt2kit.engines.protocol import Floats, Ids, Logits
from gpt2kit.errors import CheckpointError
from gpt2kit.generation.options import Options

_COLDEST = 1e-20  # any lower temperature picks the same tokens, and its inverse would overflow
_NO_IDS, _NO_ADJUSTMENTS = np.empty(0, np.int32), np.empty(0, np.float32)
_per_thread = threading.local()


@kernel
def _uniform(key: int, token: int) -> np.float32:
    """Between 0 and 1: MurmurHash3's finaliser of a Weyl sequence, as in SplitMix."""
    x = np.uint32(np.uint32(key) + np.uint32(token) * np.uint32(0x9E3779B9))
    x = np.uint32((x ^ (x >> 16)) * 0x85EBCA6B)
    x = np.uint32((x ^ (x >> 13)) * 0xC2B2AE35)
    return (np.float32(np.int32((x ^ (x >> 16)) >> 1)) + np.float32(0.5)) * np.float32(0.99999994 / 2**31)


@kernel
def _race(weights: Pointer, uniforms: Pointer, values: Pointer, count: int, floor: float, leader: int) -> int:
    """The winner among `leader` and the values that are at least `floor`."""
    best = np.float32(weights[leader] / -math.log1p(-uniforms[leader]))
    for i in range(0, count, LANES):
        # A time is never below its uniform number, which rules out nearly all without a logarithm.
        hopeful = (v.load(weights + i) > v.load(uniforms + i) * best) & (v.load(values + i) >= floor)
        while hopeful:
            runner = i + v.lowest_lane(hopeful)
            score = np.float32(weights[runner] / -math.log1p(-uniforms[runner]))
            if score > best:
                best, leader = score, runner
            hopeful &= hopeful - 1
    return leader


@entry_point
def _draw(
    logits: Floats,
    ids: Ids,
    adjustments: Floats,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    key: int,
    scratch: int,
    room: int,
) -> int:
    """The token, or -1 if the logits are not numbers. Without `ids`, a logit's place is its token."""
    values, weights = v.floats(scratch), v.floats(scratch) + room
    uniforms, tokens = weights + room, v.ints(scratch) + 3 * room
    count = len(logits)
    if len(adjustments):
        for i in range(count):
            values[i] = logits[i] + adjustments[i]
    else:
        for i in range(count):
            values[i] = logits[i]

    keep = top_k if temperature else 1
    is_listed = 0 < keep < count or len(ids) > 0  # else a value's place is its token, and `tokens` is unused
    if is_listed:
        places, keep = v.ints(scratch) + room, keep or count
        count = maths.shortlist(values, count, keep, tokens, uniforms)
        count = maths.keep_at_least(values, count, maths.cutoff(values, count, keep), places)
        for i in range(count):
            tokens[i] = ids[tokens[places[i]]] if len(ids) else tokens[places[i]]

    top = maths.largest(values, count)
    if not -1e30 < top < 1e30:
        return -1
    if not temperature:
        lowest = tokens[0] if is_listed else 0
        for i in range(1, count):
            lowest = min(lowest, tokens[i])
        return lowest

    total = maths.exponentiate(values, count, top, np.float32(1 / temperature), weights)
    for i in range(count):
        uniforms[i] = _uniform(key, tokens[i] if is_listed else i)
    floor = np.float32(top + temperature * math.log(min_p) if min_p else -np.inf)
    likeliest = maths.position_of(values, count, top)
    while True:
        winner = _race(weights, uniforms, values, count, floor, likeliest)
        if top_p >= 1 or values[winner] == top:
            break
        # Rather than sort, ask whether the winner is in the nucleus. If not, only likelier tokens can be.
        mass, next_up = v.splat(0.0), v.splat(-top)
        for i in range(0, count, LANES):
            likelier = (v.load(values + i) > values[winner]) & v.first_lanes(count - i)
            mass += v.where(likelier, v.load(weights + i), 0.0)
            next_up = v.maximum(v.where(likelier, 0.0 - v.load(values + i), -top), next_up)
        if v.lane_sum(mass) < top_p * total:
            break
        floor = -v.lane_max(next_up)
    return tokens[winner] if is_listed else winner


def _scratch(count: int) -> tuple[int, int]:
    """The address of four arrays of this thread's, and their length: at least `count` and a vector more."""
    if getattr(_per_thread, "count", -1) < count:
        room = (count // LANES + 2) * LANES
        _per_thread.memory = aligned_zeros(4 * room, np.float32)
        _per_thread.count, _per_thread.place = count, (_per_thread.memory.ctypes.data, room)
    return _per_thread.place


class Sampler:
    """One sequence's rules. `vocabulary` is the length of a whole row of logits."""

    def __init__(self, options: Options, vocabulary: int, choice: int = 0) -> None:
        self._options = options
        temperature, top_k = options.sampling_temperature, min(int(options.top_k or 0), vocabulary)
        top_p = 1.0 if options.top_p is None else float(options.top_p)
        self._rules = (temperature and max(temperature, _COLDEST), top_k, top_p, float(options.min_p or 0))
        self._seed = b"%d,%d," % (secrets.randbits(64) if options.seed is None else options.seed, choice)

        self._counts: Counter[int] = Counter()
        self._penalises = bool(options.frequency_penalty or options.presence_penalty)
        self._adjustments = _NO_ADJUSTMENTS
        if self._penalises or options.logit_bias:
            self._adjustments = np.zeros(vocabulary, np.float32)
            self._adjustments[list(options.logit_bias)] = list(options.logit_bias.values())
        # How many of the highest logits decide the token; 0 if any might.
        self.best = 0 if len(self._adjustments) else top_k if temperature else 1

    def draw(self, logits: Logits, step: int) -> int:
        values, ids = logits
        if len(self._adjustments) not in (0, len(values)):
            raise CheckpointError("the engine gave logits for another vocabulary")
        key = int.from_bytes(hashlib.blake2s(b"%s%d" % (self._seed, step), digest_size=4).digest())
        ids = _NO_IDS if ids is None else ids
        token = _draw(values, ids, self._adjustments, *self._rules, key, *_scratch(len(values)))
        if token < 0:
            raise CheckpointError("the model's logits are NaN or infinite: its weights are damaged")
        return token

    def count(self, token: int, change: int) -> None:
        """Notes that a token was generated (+1) or taken back (-1)."""
        if self._penalises:
            options = self._options
            count = self._counts[token] = self._counts[token] + change
            penalty = options.frequency_penalty * count + options.presence_penalty * (count > 0)
            self._adjustments[token] = options.logit_bias.get(token, 0) - penalty
