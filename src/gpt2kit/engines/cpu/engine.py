"""The CPU engine for a checkpoint: packs its weights, or finds them in the disk cache."""

import threading
from functools import partial

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.config import GPTConfig
from gpt2kit.engines.cpu.executor import Pass
from gpt2kit.engines.cpu.packing import NamedArrays, pack_float32
from gpt2kit.engines.cpu.program import Program
from gpt2kit.engines.cpu.quantization import Observer, calibrate, pack_int8
from gpt2kit.engines.cpu.runner import HalfCacheDraft, Runner
from gpt2kit.engines.protocol import Engine
from gpt2kit.errors import ArgumentError
from gpt2kit.kernels.isa import HAS_HALF
from gpt2kit.kernels.microkernel import FLOAT16, FLOAT32, INT8
from gpt2kit.kernels.thread_pool import shared_pool
from gpt2kit.system.cores import usable_cores
from gpt2kit.system.disk_cache import Arrays, Builder, cached_arrays, digest, source_digest
from gpt2kit.system.memory import available_memory, require_memory
from gpt2kit.system.terminal import notify

_QUANTIZED_CACHE = FLOAT16 if HAS_HALF else FLOAT32
_SMALLEST_DRAFTED = 20_000_000  # parameters: a smaller model is not held back by memory
_STEPS_TO_EARN_A_DRAFT = 300  # take about as long as quantizing does


class _ObservedRunner(Runner):
    """Goes a step at a time, showing `observe` the input of every linear layer."""

    def __init__(self, config: GPTConfig, weights: Arrays, threads: int, observe: Observer) -> None:
        super().__init__(config, weights, FLOAT32, FLOAT32, threads)
        self._observe = observe

    def _run(self, program: Program, current: Pass) -> None:
        for operation in program.operations:
            if operation.reads:
                name, buffer = operation.reads
                self._observe(name, buffer.array[: current.rows, : operation.arguments.weights.inputs])
            super()._run(Program([operation], self._model.current), current)


class CpuEngine(Runner):
    """The `Engine` protocol for a checkpoint, in `float32` or `int8`, on at most `threads` threads."""

    def __init__(
        self, checkpoint: Checkpoint, precision: str = "float32", threads: int | None = None
    ) -> None:
        config = checkpoint.config
        is_exact = precision == "float32"
        if config.n_labels and not is_exact:
            raise ArgumentError("a classifier runs in float32 only: leave precision out")
        remedy = "choose a smaller model" + (", or precision int8" if is_exact else "")
        require_memory(config.n_parameters * (4 if is_exact else 2), checkpoint.name, remedy)
        self._checkpoint = checkpoint
        self._threads = min(threads or usable_cores(), usable_cores())  # more would only take turns
        shared_pool(self._threads)
        self._exact = self._packed("float32", partial(pack_float32, checkpoint))
        if is_exact:
            super().__init__(config, self._exact, FLOAT32, FLOAT32, self._threads)
        else:
            super().__init__(config, self._quantized(), INT8, _QUANTIZED_CACHE, self._threads)

        self._draft: Engine | None = None
        self._draft_lock = threading.Lock()
        self._wants_draft = is_exact and config.n_parameters >= _SMALLEST_DRAFTED
        # Weights that are not in files would be quantized again on every load, so they wait until it pays.
        self._steps_until_draft = 0 if checkpoint.fingerprint else _STEPS_TO_EARN_A_DRAFT

    def draft(self) -> Engine | None:
        with self._draft_lock:
            self._steps_until_draft -= 1
            if self._wants_draft and self._steps_until_draft < 0:
                if available_memory() > 6 * self.config.n_parameters:  # both copies fit
                    runner = HalfCacheDraft if HAS_HALF else Runner
                    self._draft = runner(
                        self.config, self._quantized(), INT8, _QUANTIZED_CACHE, self._threads
                    )
                self._wants_draft = False
        return self._draft

    def _quantized(self) -> Arrays:
        def build() -> NamedArrays:
            observed = partial(_ObservedRunner, self._checkpoint.config, self._exact, self._threads)
            return pack_int8(self._exact, calibrate(observed))

        return self._exact | self._packed("int8", build)

    def _packed(self, precision: str, build: Builder) -> Arrays:
        checkpoint = self._checkpoint
        if checkpoint.fingerprint is None:
            return cached_arrays(None, build)

        def announced() -> NamedArrays:
            notify(f"preparing the {precision} weights of {checkpoint.name} (first run only)...")
            yield from build()

        layout = source_digest("kernels/isa", "engines/cpu/packing", "engines/cpu/quantization")
        return cached_arrays(digest(precision, checkpoint.fingerprint, checkpoint.config, layout), announced)
