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
from typing import NamedTuple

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


class _Field(NamedTuple):
    """The runners in a race. A value's weight is `exp((value - top) * factor)`."""

    values: Pointer
    tokens: Pointer
    is_listed: bool  # else a value's place is its token, and `tokens` is unused
    size: int
    top: np.float32
    factor: np.float32


@kernel
def _race(field: _Field, key: int, floor: float, weigh_all: bool, places: Pointer) -> tuple[int, float]:
    """The place of the winner among the values that are at least `floor`, and the field's rough weight."""
    values, tokens, is_listed, size, top, factor = field
    assured, finalists, total = np.float32(0), 0, v.splat(0.0)
    for i in range(0, size, LANES):
        x, real = v.load(values + i), v.first_lanes(size - i)
        if not weigh_all and not x >= floor:
            continue
        weights = v.where(real, maths.rough_exp((x - top) * factor), 0.0)
        uniforms = v.uniform(v.load_ids(tokens + i) if is_listed else v.ids_from(i), key)
        total += weights
        # A time is between u and u / (1 - u), which rules out nearly all without a logarithm.
        hopeful = (weights > uniforms * assured) & (x >= floor)
        if hopeful:
            least = weights * (1.0 - uniforms) / (uniforms * maths.ROUGH_EXCESS)
            assured = v.lane_max(v.maximum(v.where(hopeful, least, 0.0), assured))
            v.store_chosen(places + finalists, hopeful, v.ids_from(i))
            finalists += v.count_lanes(hopeful)

    best, winner = -1.0, 0
    for i in range(finalists):
        place = places[i]
        uniform = v.first_lane(v.uniform(v.ids_from(tokens[place] if is_listed else place), key))
        score = v.first_lane(maths.exp(v.splat((values[place] - top) * factor))) / -math.log1p(-uniform)
        if score > best:
            best, winner = score, place
    return winner, v.lane_sum(total)


@kernel
def _weight_above(field: _Field, value: float) -> float:
    total = v.splat(0.0)
    for i in range(0, field.size, LANES):
        x = v.load(field.values + i)
        above = (x > value) & v.first_lanes(field.size - i)
        if above:
            total += v.where(above, maths.exp((x - field.top) * field.factor), 0.0)
    return v.lane_sum(total)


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
    values, spare = v.floats(scratch), v.floats(scratch) + room
    places, tokens = v.ints(scratch) + room, v.ints(scratch) + 2 * room
    count = len(logits)
    if len(adjustments):
        for i in range(count):
            values[i] = logits[i] + adjustments[i]
    else:
        for i in range(count):
            values[i] = logits[i]

    keep = top_k if temperature else 1
    is_listed = 0 < keep < count or len(ids) > 0
    if is_listed:
        keep = keep or count
        count = maths.shortlist(values, count, keep, tokens, spare)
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

    field = _Field(values, tokens, is_listed, count, top, np.float32(1 / temperature))
    floor = np.float32(top + temperature * math.log(min_p) if min_p else -np.inf)
    winner, most = _race(field, key, floor, top_p < 1, places)
    least = most / maths.ROUGH_EXCESS
    while top_p < 1 and values[winner] < top:
        # Rather than sort, ask whether the winner is in the nucleus. If not, only likelier tokens can be.
        likelier = _weight_above(field, values[winner])
        if top_p * least <= likelier < top_p * most:  # too close for rough weights to tell
            least = most = _weight_above(field, np.float32(-np.inf))
        if likelier < top_p * least:
            break
        floor = np.nextafter(values[winner], top)
        winner, _ = _race(field, key, floor, np.bool_(False), places)
    return tokens[winner] if is_listed else winner


def _scratch(count: int) -> tuple[int, int]:
    """The address of three arrays of this thread's, and their length: at least `count` and a vector more."""
    if getattr(_per_thread, "count", -1) < count:
        room = (count // LANES + 2) * LANES
        _per_thread.memory = aligned_zeros(3 * room, np.float32)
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
