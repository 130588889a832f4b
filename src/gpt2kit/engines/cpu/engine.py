"""The CPU engine for a checkpoint: packs its weights, or finds them in the disk cache."""

from collections import ChainMap
from functools import partial
from typing import Any

import numpy as np

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engines.cpu.calibration import calibrate
from gpt2kit.engines.cpu.half_cache_draft import HalfCacheDraft
from gpt2kit.engines.cpu.packing import FLOAT32_EVERYWHERE, NamedArrays, pack_float32
from gpt2kit.engines.cpu.quantization import Moments, pack_quantized
from gpt2kit.engines.cpu.runner import FORMATS, Runner
from gpt2kit.engines.protocol import Engine, Run
from gpt2kit.kernels import bigrams
from gpt2kit.kernels.isa import HAS_HALF
from gpt2kit.kernels.microkernel import FLOAT16, FLOAT32, INT8
from gpt2kit.system.cores import performance_cores, usable_cores
from gpt2kit.system.disk_cache import Arrays, Builder, cached_arrays, digest, source_digest
from gpt2kit.system.locks import fork_safe_cached_property, fork_safe_lock
from gpt2kit.system.memory import available_memory, require_memory
from gpt2kit.system.terminal import notify

SMALLEST_DRAFTED = 20_000_000  # parameters: a smaller model is not held back by memory
# A draft model must save the time that it takes to make, or to map from the disk cache.
_MIN_TOKENS_FOR_QUANTIZING = 100
_MIN_TOKENS_FOR_MAPPING = {"float32": 0, "int16": 32, "int8": 0}
_COMMON_TOKENS = 8192  # BPE numbers tokens from the commonest, so these make most of a text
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
        self._exact = self._packed("float32 weights", partial(pack_float32, checkpoint, self._threads))
        self._draft: Engine | None = None
        self._draft_lock = fork_safe_lock()
        self._wants_draft = config.n_parameters >= SMALLEST_DRAFTED and not config.n_labels
        is_cached = checkpoint.fingerprint is not None
        self._tokens_until_draft = (
            _MIN_TOKENS_FOR_MAPPING[precision] if is_cached else _MIN_TOKENS_FOR_QUANTIZING
        )

        if precision == "float32":
            super().__init__(config, self._exact, FLOAT32, FLOAT32, self._threads)
        else:
            super().__init__(
                config, self._quantized(precision), FORMATS[precision], _HALF_CACHE, self._threads
            )
        if precision != "float32" and not is_cached:
            # These float32 matrices take real memory, not a file's, so they are used now and dropped.
            self.draft()
            self._exact = {}

    def draft(self, tokens: int | None = None) -> Engine | None:
        with self._draft_lock:
            if self._wants_draft and (tokens is None or tokens >= self._tokens_until_draft):
                self._prepare_drafting()
            self._tokens_until_draft -= 1
        return self._draft

    def _prepare_drafting(self) -> None:
        """`int8` drafts from its bigram table alone. The other precisions have it draft for them."""
        drafter: Runner = self
        if self.precision != "int8" and available_memory() > 6 * self.config.n_parameters:  # both copies fit
            runner = HalfCacheDraft if HAS_HALF and self.precision == "float32" else Runner
            drafter = self._draft = runner(
                self.config, self._quantized("int8"), INT8, _HALF_CACHE, self._threads
            )
        if self._checkpoint.fingerprint and drafter.precision == "int8":
            common = self._packed("bigram table", partial(_common_bigrams, drafter))["table"].view(
                bigrams.ENTRY
            )
            drafter.bigrams[: len(common)] = common
        self._wants_draft = False

    @fork_safe_cached_property
    def _moments(self) -> dict[str, Moments]:
        return calibrate(self._checkpoint.config, self._exact, self._threads)

    def _quantized(self, precision: str) -> Arrays:
        def build() -> NamedArrays:
            return pack_quantized(self._exact, self._moments, FORMATS[precision], self._threads)

        quantized: Any = self._packed(f"{precision} weights", build)
        return ChainMap(quantized, {name: self._exact[name] for name in FLOAT32_EVERYWHERE})

    def _packed(self, what: str, build: Builder) -> Arrays:
        checkpoint = self._checkpoint
        if checkpoint.fingerprint is None:
            return dict(build())

        def announced() -> NamedArrays:
            notify(f"preparing the {what} of {checkpoint.name} (first run only)...")
            yield from build()

        sources = ["engines/cpu/packing", "kernels/isa"]
        if what != "float32 weights":  # the others are computed by the engine itself
            sources += ["engines/cpu/*", "kernels/*"]
        key = digest(what, checkpoint.fingerprint, checkpoint.config, source_digest(*sources))
        return cached_arrays(key, announced)


def _common_bigrams(runner: Runner) -> NamedArrays:
    """The start of a bigram table: what the model predicts after each common token alone."""
    tokens = range(min(_COMMON_TOKENS, runner.config.vocab_size))
    runner.logits([Run(None, [token], top_k=8) for token in tokens])
    yield "table", runner.bigrams[: len(tokens)].view(np.uint8)
