"""Calibration: the mean and variance of each linear layer's input, which quantization needs.

They are measured while the model writes a little text of its own, so any model will do, with no data.
"""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from gpt2kit.config import GPTConfig
from gpt2kit.engines.cpu.executor import Pass
from gpt2kit.engines.cpu.program import Program
from gpt2kit.engines.cpu.quantization import Moments
from gpt2kit.engines.cpu.runner import Runner
from gpt2kit.engines.protocol import Run, SamplingParams
from gpt2kit.kernels.microkernel import FLOAT32
from gpt2kit.system.disk_cache import Arrays

_TEXTS = 16
_TOKENS = 32
_PLAIN_SAMPLING = SamplingParams(temperature=1, top_k=0, top_p=1, min_p=0, key=0)


class _RecordingRunner(Runner):
    """Goes a step at a time, and notes the mean and mean square of what every linear layer reads."""

    def __init__(self, config: GPTConfig, weights: Arrays, threads: int) -> None:
        super().__init__(config, weights, FLOAT32, FLOAT32, threads)
        self.seen: dict[str, list[NDArray]] = defaultdict(list)

    def _run(self, program: Program, current: Pass, steps: range | None = None) -> None:
        first = 0
        for index, operation in enumerate(program.operations):
            if operation.reads:
                super()._run(program, current, range(first, index))
                name, buffer = operation.reads
                x = buffer.array[: current.rows, : operation.arguments.weights.inputs]
                self.seen[name].append(np.stack([x.mean(0), np.square(x).mean(0)]))
                first = index
        super()._run(program, current, range(first, len(program.operations)))


def calibrate(config: GPTConfig, weights: Arrays, threads: int) -> dict[str, Moments]:
    """The moments of each linear layer's input, by its name. `weights` are from `pack_float32`."""
    runner = _RecordingRunner(config, weights, threads)
    random = np.random.default_rng(0)
    length = min(_TOKENS, config.context_length)
    caches = [runner.new_cache(length) for _ in range(_TEXTS)]
    tokens = [config.vocab_size - 1] * _TEXTS  # GPT-2's end-of-text
    # The first position counts too: its activations are unlike any other's, and every token attends to it.
    for _ in range(length):
        sampling = [_PLAIN_SAMPLING._replace(key=key) for key in random.integers(2**32, size=_TEXTS)]
        runs = [Run(caches[i], [tokens[i]], sampling=[sampling[i]]) for i in range(_TEXTS)]
        tokens = [max(0, ids.item()) for _, ids in runner.logits(runs) if ids is not None]
        if config.n_labels:  # a classifier writes no text
            tokens = random.integers(config.vocab_size, size=_TEXTS).tolist()
    means = {name: np.mean(steps, axis=0) for name, steps in runner.seen.items()}
    return {name: Moments(mean, np.maximum(square - mean**2, 0)) for name, (mean, square) in means.items()}
