"""The CPU engine for a checkpoint: packs its weights, or finds them in the disk cache."""

from collections import ChainMap
from functools import cached_property, partial
from typing import Any

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engines.cpu.calibration import calibrate
from gpt2kit.engines.cpu.packing import FLOAT32_EVERYWHERE, NamedArrays, pack_float32
from gpt2kit.engines.cpu.quantization import Moments, pack_quantized
from gpt2kit.engines.cpu.runner import FORMATS, HalfCacheDraft, Runner
from gpt2kit.engines.protocol import Engine
from gpt2kit.kernels.isa import HAS_HALF
from gpt2kit.kernels.microkernel import FLOAT16, FLOAT32, INT8
from gpt2kit.system.cores import performance_cores, usable_cores
from gpt2kit.system.disk_cache import Arrays, Builder, cached_arrays, digest, source_digest
from gpt2kit.system.locks import fork_safe_lock
from gpt2kit.system.memory import available_memory, require_memory
from gpt2kit.system.terminal import notify

SMALLEST_DRAFTED = 20_000_000  # parameters: a smaller model is not held back by memory
TOKENS_TO_EARN_A_DRAFT = 128  # a draft model saves on so many about the time that quantizing it takes
_BYTES_PER_PARAMETER = {"float32": 4, "int16": 3, "int8": 2}
_HALF_CACHE = FLOAT16 if HAS_HALF else FLOAT32


class CpuEngine(Runner):
    """The `Engine` protocol for a checkpoint, in `float32`, `int16` or `int8`."""

    def __init__(
        self, checkpoint: Checkpoint, precision: str = "float32", threads: int | None = None
    ) -> None:
        config = checkpoint.config
        remedy = "choose a smaller model" + (", or precision int8" if precision != "int8" else "")
        require_memory(config.n_parameters * _BYTES_PER_PARAMETER[precision], checkpoint.name, remedy)
        self._checkpoint = checkpoint
        self._threads = min(threads or performance_cores(), usable_cores())  # more would only take turns
        self._exact = self._packed("float32", partial(pack_float32, checkpoint))
        self._cache_format = FLOAT32 if precision == "float32" else _HALF_CACHE
        self._draft: Engine | None = None
        self._draft_lock = fork_safe_lock()
        self._wants_draft = (
            precision != "int8" and not config.n_labels and config.n_parameters >= SMALLEST_DRAFTED
        )
        # Weights that are not in files are quantized again on every load, so they wait until it pays.
        self._tokens_until_draft = 0 if checkpoint.fingerprint else TOKENS_TO_EARN_A_DRAFT

        if precision != "float32" and checkpoint.fingerprint is None:
            # These float32 matrices take real memory, not a file's, so they are used now and dropped.
            weights = self._quantized(precision)
            self.draft(TOKENS_TO_EARN_A_DRAFT)
            self._exact = {}
        else:
            weights = self._exact if precision == "float32" else self._quantized(precision)
        super().__init__(config, weights, FORMATS[precision], self._cache_format, self._threads)

    def draft(self, tokens: int = 1) -> Engine | None:
        config = self._checkpoint.config
        with self._draft_lock:
            if self._wants_draft and tokens >= self._tokens_until_draft:
                if available_memory() > 6 * config.n_parameters:  # both copies fit
                    runner = Runner if self._cache_format == _HALF_CACHE else HalfCacheDraft
                    self._draft = runner(config, self._quantized("int8"), INT8, _HALF_CACHE, self._threads)
                self._wants_draft = False
            self._tokens_until_draft -= 1
        return self._draft

    @cached_property
    def _moments(self) -> dict[str, Moments]:
        return calibrate(self._checkpoint.config, self._exact, self._threads)

    def _quantized(self, precision: str) -> Arrays:
        def build() -> NamedArrays:
            return pack_quantized(self._exact, self._moments, FORMATS[precision], self._threads)

        quantized: Any = self._packed(precision, build)
        return ChainMap(quantized, {name: self._exact[name] for name in FLOAT32_EVERYWHERE})

    def _packed(self, precision: str, build: Builder) -> Arrays:
        checkpoint = self._checkpoint
        if checkpoint.fingerprint is None:
            return dict(build())

        def announced() -> NamedArrays:
            notify(f"preparing the {precision} weights of {checkpoint.name} (first run only)...")
            yield from build()

        sources = ["engines/cpu/packing", "kernels/isa"]
        if precision != "float32":
            sources += ["engines/cpu/calibration", "engines/cpu/quantization", "kernels/quantize*"]
        key = digest(precision, checkpoint.fingerprint, checkpoint.config, source_digest(*sources))
        return cached_arrays(key, announced)
