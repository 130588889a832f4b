"""Post-training quantization: the 8-bit copy of a model, for `int8` and as a draft model.

GPT-2's activations have a few huge, nearly constant coordinates, which would multiply the weights'
rounding errors and swamp the other activations' bytes. So each linear layer's input is

1. centred: its mean, found by calibration, goes through the exact weights once, into the bias;
2. smoothed: each coordinate shares its spread with the weights that it meets (as in SmoothQuant);
3. rotated, 64 coordinates at a time, by a Hadamard matrix that the weights undo (as in QuaRot).

After that one scale for each row is enough on both sides, and a product is all integer arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.engines.cpu.packing import HEAD, NamedArrays, in_panels
from gpt2kit.engines.protocol import Engine, Floats, Run
from gpt2kit.kernels.isa import PANEL
from gpt2kit.system.disk_cache import Arrays

ROUGH_HEAD = "rough_head"
Observer = Callable[[str, Floats], None]

_SAMPLE_TEXTS, _SAMPLE_TOKENS = 16, 32
_NIBBLE_STEP = 0.335  # in deviations: the best step for 16 even levels of a normal distribution
_HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(PANEL)] for i in range(PANEL)], np.float32)


class Moments(NamedTuple):
    mean: Floats
    variance: Floats


def calibrate(observed_engine: Callable[[Observer], Engine]) -> dict[str, Moments]:
    """Each linear layer's inputs while the model writes a little text of its own, so any model will do."""
    seen: dict[str, list[NDArray]] = defaultdict(list)
    engine = observed_engine(
        lambda name, rows: seen[name].append(np.stack([rows.mean(0), (rows**2).mean(0)]))
    )
    random, last_id = np.random.default_rng(0), engine.config.vocab_size - 1
    length = min(_SAMPLE_TOKENS, engine.config.context_length)
    caches = [engine.new_cache(length) for _ in range(_SAMPLE_TEXTS)]
    tokens = [last_id] * _SAMPLE_TEXTS  # GPT-2's end-of-text
    for _ in range(length):
        predictions = engine.logits(
            [Run(cache, [token]) for cache, token in zip(caches, tokens, strict=True)]
        )
        totals = [np.exp(logits - logits.max()).cumsum() for logits, _ in predictions]
        tokens = [min(last_id, int(total.searchsorted(random.random() * total[-1]))) for total in totals]
    # The first position counts too: its activations are unlike any other's, and every token attends to it.
    moments = {name: np.mean(steps, axis=0) for name, steps in seen.items()}
    return {name: Moments(mean, np.maximum(square - mean**2, 0)) for name, (mean, square) in moments.items()}


def round_to_int8(rotated: Floats) -> tuple[NDArray[np.int8], Floats]:
    scales = np.abs(rotated).max(1, initial=1e-30) / np.float32(127)
    return np.rint(rotated / scales[:, None]).astype(np.int8), scales


def round_to_int4(rotated: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Bytes whose low half is the high half of the one before, so that only high halves need storing.

    Each is chosen knowing its low half, and so lies as near its weight as any 16 even levels allow.
    """
    scales = np.sqrt(np.square(rotated).mean(1)) * np.float32(_NIBBLE_STEP / 16) + np.float32(1e-30)
    wanted = (rotated / scales[:, None]).reshape(-1, 8)
    levels, low = np.empty(wanted.shape, np.int8), np.zeros(len(wanted), np.int8)
    for place in (4, 0, 5, 1, 6, 2, 7, 3):  # from the lowest bits of a stored word to its highest
        high = np.rint((wanted[:, place] - low) / 16).clip(-8, 7).astype(np.int8)
        levels[:, place], low = 16 * high + low, high & 15
    return levels.reshape(rotated.shape), scales


def _round_rows(
    panels: Floats,
    centre: Floats | float,
    spread: Floats,
    rounding: Callable[[Floats], tuple[NDArray, Floats]],
) -> tuple[NDArray[np.int8], Floats]:
    """A row of bytes and a scale for each output. A panel at a time, to stay in the processor's cache."""
    rounded = []
    for panel in panels:
        smoothed = np.multiply(panel.T - centre, spread / PANEL, order="C")
        rounded.append(rounding((smoothed.reshape(-1, PANEL) @ _HADAMARD).reshape(smoothed.shape)))
    levels, scales = zip(*rounded, strict=True)
    return np.concatenate(levels), np.concatenate(scales)


def pack_int8(exact: Arrays, inputs: dict[str, Moments]) -> NamedArrays:
    for name, (mean, variance) in inputs.items():
        gain, shift, bias = (exact[f"{name}.{part}"].view(np.float32) for part in ("gain", "shift", "bias"))
        panels = exact[f"{name}.weights"].view(np.float32).reshape(-1, len(gain), PANEL)
        spread = (variance + variance.mean() / 10 + 1e-12) ** 0.25
        # The mean of the head's columns moves all logits alike, which changes no probability.
        centre = panels.mean(0).mean(1) if name == HEAD else 0.0
        levels, scales = _round_rows(panels, centre, spread, round_to_int8)
        pieces = {
            f"{name}.gain": gain / spread,
            f"{name}.shift": (shift - mean) / spread,
            f"{name}.bias": bias + (mean @ panels).ravel(),
            f"{name}.scales": scales,
            f"{name}.sums": levels.sum(1, dtype=np.int32),
            f"{name}.weights": in_panels(levels.view(np.int32)),
        }
        if name == HEAD:
            rough, rough_scales = _round_rows(panels, centre, spread, round_to_int4)
            nibbles = (rough.view(np.uint32) & 0xF0F0F0F0).reshape(len(rough), -1, 2)
            pieces |= {
                f"{HEAD}.columns": levels,
                f"{ROUGH_HEAD}.bias": pieces[f"{HEAD}.bias"],
                f"{ROUGH_HEAD}.scales": rough_scales,
                f"{ROUGH_HEAD}.sums": rough.sum(1, dtype=np.int32),
                f"{ROUGH_HEAD}.weights": in_panels(nibbles[..., 0] | nibbles[..., 1] >> 4),
            }
        yield from pieces.items()
