"""The CPU engine for a checkpoint: prepares its weights, or finds them in the cache."""

import threading
from functools import partial

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.config import GPTConfig
from gpt2kit.engines.cpu.packing import Pieces, exact_pieces
from gpt2kit.engines.cpu.program import Program
from gpt2kit.engines.cpu.quantization import Observer, measure_inputs, quantised_pieces
from gpt2kit.engines.cpu.runner import HalfCacheDraft, Runner
from gpt2kit.engines.protocol import Engine
from gpt2kit.errors import ArgumentError
from gpt2kit.kernels.compiler import source_digest
from gpt2kit.kernels.gemm import FLOAT16, FLOAT32
from gpt2kit.kernels.isa import HAS_HALF
from gpt2kit.kernels.thread_pool import team_of
from gpt2kit.system.cores import usable_cores
from gpt2kit.system.disk_cache import Arrays, Builder, cached_arrays, digest
from gpt2kit.system.memory import available_memory, require_memory
from gpt2kit.system.terminal import notify

_QUANTISED_CACHE = FLOAT16 if HAS_HALF else FLOAT32
_SMALLEST_DRAFTED = 20_000_000  # parameters: a smaller model is not held back by memory
_STEPS_TO_EARN_A_DRAFT = 300  # take about as long as quantising does


class _ObservedRunner(Runner):
    """Goes a step at a time, showing `observe` the input of every projection."""

    def __init__(self, config: GPTConfig, weights: Arrays, threads: int, observe: Observer) -> None:
        super().__init__(config, weights, FLOAT32, threads)
        self._observe = observe

    def _run(self, program: Program, n_runs: int, rows: int, outputs: int, vocabulary: int) -> None:
        for index, step in enumerate(program.steps):
            if "name" in step:
                self._observe(step["name"], step["source"][:rows, : step["width"]])
            address = program.address + index * program.table.itemsize
            super()._run(Program([step], program.table, address), n_runs, rows, outputs, vocabulary)


class CpuEngine(Runner):
    def __init__(
        self, checkpoint: Checkpoint, precision: str = "float32", threads: int | None = None
    ) -> None:
        config, is_exact = checkpoint.config, precision == "float32"
        if config.n_labels and not is_exact:
            raise ArgumentError("a classifier runs in float32 only: leave precision out")
        remedy = "choose a smaller model" + (", or precision int8" if is_exact else "")
        require_memory(config.n_parameters * (4 if is_exact else 2), checkpoint.name, remedy)
        self._checkpoint = checkpoint
        self._threads = min(threads or usable_cores(), usable_cores())  # more would only take turns
        team_of(self._threads)
        self._exact = self._prepared("float32", partial(exact_pieces, checkpoint))
        weights = self._exact if is_exact else self._quantised()
        super().__init__(config, weights, FLOAT32 if is_exact else _QUANTISED_CACHE, self._threads)

        self._draft: Engine | None = None
        self._draft_lock = threading.Lock()
        self._wants_draft = is_exact and config.n_parameters >= _SMALLEST_DRAFTED
        # Weights that are not in files would be quantised again on every load, so they wait until it pays.
        self._steps_until_draft = 0 if checkpoint.fingerprint else _STEPS_TO_EARN_A_DRAFT

    def draft(self) -> Engine | None:
        with self._draft_lock:
            self._steps_until_draft -= 1
            if self._wants_draft and self._steps_until_draft < 0:
                if available_memory() > 6 * self.config.n_parameters:  # both copies fit
                    drafter = HalfCacheDraft if HAS_HALF else Runner
                    self._draft = drafter(self.config, self._quantised(), _QUANTISED_CACHE, self._threads)
                self._wants_draft = False
        return self._draft

    def _quantised(self) -> Arrays:
        def build() -> Pieces:
            observed = partial(_ObservedRunner, self._checkpoint.config, self._exact, self._threads)
            return quantised_pieces(self._exact, measure_inputs(observed))

        return self._exact | self._prepared("int8", build)

    def _prepared(self, form: str, build: Builder) -> Arrays:
        checkpoint = self._checkpoint
        if checkpoint.fingerprint is None:
            return cached_arrays(None, build)

        def announced() -> Pieces:
            notify(f"preparing the {form} weights of {checkpoint.name} (first run only)...")
            yield from build()

        layout = source_digest("kernels/isa", "engines/cpu/packing", "engines/cpu/quantization")
        return cached_arrays(digest(form, checkpoint.fingerprint, checkpoint.config, layout), announced)
