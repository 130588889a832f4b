"""Drawing a token from logits: the kernel behind `generation/sampling.py`, which explains the race."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from gpt2kit.engines.protocol import Floats, Ids, Logits, SamplingParams
from gpt2kit.errors import ArgumentError
from gpt2kit.kernels import maths
from gpt2kit.kernels import simd as v
from gpt2kit.kernels.compiler import entry_point, kernel
from gpt2kit.kernels.isa import LANES
from gpt2kit.kernels.maths import Pointer
from gpt2kit.kernels.records import DRAW, draw_at
from gpt2kit.system.memory import aligned_zeros

_NO_IDS = np.empty(0, np.int32)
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


@kernel
def _move_tokens(tokens: Pointer, places: Pointer, count: int, is_listed: bool) -> None:
    for i in range(count):
        tokens[i] = tokens[places[i]] if is_listed else places[i]


@kernel
def draw(rule: Any, values: Pointer, tokens: Pointer, is_listed: bool, count: int, scratch: int) -> int:
    """The token, or -1 if the values are not numbers. `rule` is a `DRAW`.

    It overwrites `values` and `tokens`, and twice their room at `scratch`: `count`, in whole vectors.
    """
    temperature, top_p, min_p, key = rule.temperature, rule.top_p, rule.min_p, rule.key
    places, spare = v.ints(scratch), v.floats(scratch) + (count + LANES - 1) // LANES * LANES
    adjustments = v.floats(rule.adjustments)
    for i in range(count if rule.adjustments else 0):  # these come with unlisted values only
        values[i] += adjustments[i]

    keep = (rule.top_k or count) if temperature else 1
    if keep < count:
        count = maths.shortlist(values, count, keep, places, spare)
        _move_tokens(tokens, places, count, is_listed)
        is_listed = True
    if keep < count:  # a shortlist has a few to spare
        count = maths.keep_at_least(values, count, maths.cutoff(values, count, keep), places)
        _move_tokens(tokens, places, count, is_listed)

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


def as_record(rule: SamplingParams, vocabulary: int) -> tuple[Any, ...]:
    """The fields of a `DRAW`. It points into `rule`, which must outlive it."""
    adjustments = rule.adjustments
    if adjustments is None:
        return *rule[:-1], 0
    if (adjustments.shape, adjustments.dtype, adjustments.strides) != ((vocabulary,), np.float32, (4,)):
        raise ArgumentError(f"a draw's adjustments must be {vocabulary} float32 numbers, one for each logit")
    return *rule[:-1], adjustments.ctypes.data


@entry_point
def _draw_from_copy(rule: int, logits: Floats, ids: Ids, memory: int, room: int) -> int:
    values, tokens = v.floats(memory), v.ints(memory) + room
    for i in range(len(logits)):
        values[i] = logits[i]
    for i in range(len(ids)):
        tokens[i] = ids[i]
    return draw(draw_at(rule), values, tokens, len(ids) > 0, len(logits), memory + 8 * room)


def draw_alone(rule: SamplingParams, logits: Logits) -> int:
    """`draw` on the calling thread, for logits that have left the engine."""
    values, ids = logits
    if getattr(_per_thread, "room", 0) < len(values):
        _per_thread.room = -(-len(values) // LANES) * LANES
        _per_thread.arrays = np.zeros(1, DRAW), aligned_zeros(4 * _per_thread.room, np.float32)
        _per_thread.addresses = [array.ctypes.data for array in _per_thread.arrays]
    _per_thread.arrays[0][0] = as_record(rule, len(values))
    record, memory = _per_thread.addresses
    return _draw_from_copy(record, values, _NO_IDS if ids is None else ids, memory, _per_thread.room)
