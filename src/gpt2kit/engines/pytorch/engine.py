"""The `Engine` protocol over `GPTModel`. On CUDA, on Apple's MPS, or on the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engines.protocol import (
    Floats,
    KVCache,
    Logits,
    MultiStepRun,
    Run,
    Scores,
    check_fork,
    check_layer,
    check_runs,
    check_targets,
)
from gpt2kit.engines.pytorch import reductions
from gpt2kit.engines.pytorch.arithmetic import exact_arithmetic
from gpt2kit.engines.pytorch.cuda_graphs import DecodeGraphs
from gpt2kit.engines.pytorch.kv_cache import ENGINE_LOCK, Indices, PagedKVCache, pages_for
from gpt2kit.engines.pytorch.network import Network, speed_up_cpu_decoding
from gpt2kit.engines.pytorch.passes import MAX_DECODE_ROWS, MAX_DECODE_TOKENS, plan_passes
from gpt2kit.engines.pytorch.reductions import to_device
from gpt2kit.engines.pytorch.steps import chosen_step
from gpt2kit.errors import ArgumentError, CheckpointError, check_integer
from gpt2kit.modules import build_model
from gpt2kit.system.devices import free_memory, gpu_has_bfloat16, is_out_of_memory

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
HEAD_ROWS = 512  # predictions whose logits exist at one time
MAX_STEPS = 16  # between two looks by the host: more would hold back a stream, and run far past a text's end
WORKING_BYTES = 3 * 2**29  # kept back from caches: the largest pass of the largest model needs this


class TorchEngine:
    """An `Engine` and `MultiStepEngine`, whose methods `engines/protocol.py` documents.

    Args:
        checkpoint: The model.
        precision: `"float32"` or `"bfloat16"`.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
        threads: For the CPU; by default as many as torch is set to use.
        step: How decode steps run: `"plain"`, `"graphs"` or `"fused"`. See `steps.py` for the default.
        copy: With False, float32 on the CPU reads the checkpoint's own arrays, and never writes to them.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: str = "float32",
        device: str = "cpu",
        threads: int | None = None,
        *,
        step: str | None = None,
        copy: bool = True,
    ) -> None:
        if threads is not None:
            check_integer("threads", threads, 1)
        self.config = checkpoint.config
        self.precision = precision
        self.device = device
        self._name = checkpoint.name
        self._threads = threads
        self._device = torch.device(device)
        if device == "cuda":  # stay on this card even if the caller makes another one current
            self._device = torch.device("cuda", torch.cuda.current_device())
        self.max_batch = 32 if device == "cpu" else MAX_DECODE_ROWS
        self.free_rows = 1 if device == "cpu" else MAX_DECODE_TOKENS
        self.step = chosen_step(self._device, step)
        self.max_steps = MAX_STEPS if self.step == "fused" else 1
        dtype = _checked_dtype(precision, self._device)
        self._require_memory(dtype)
        with ENGINE_LOCK, self._on_device():
            model = build_model(replace(checkpoint, tensors=checkpoint.finite_tensors), copy=copy)
            self.network = _network_for(self.step)(model, dtype, self._device)
            self.graphs = None if self.step == "plain" else DecodeGraphs(self.network)
        if (device, precision, self.step) == ("cpu", "float32", "plain"):
            speed_up_cpu_decoding(self.network.model)
        self._pool = self.network.pool
        self._kept_back = min(WORKING_BYTES, free_memory(self._device) // 2)

    def new_cache(self, capacity: int) -> KVCache:
        check_integer("capacity", capacity, 0)
        with self._pool.locked():
            return self._pool.new_cache(capacity)

    def fork(self, cache: KVCache, length: int, capacity: int) -> KVCache:
        check_fork(cache, length, capacity)
        with self._pool.locked():
            return self._pool.fork(self._own(cache), length, capacity)

    def cache_bytes(self, capacity: int) -> int:
        return pages_for(min(capacity, self.config.context_length)) * self._pool.page_bytes

    def available_bytes(self) -> int:
        with self._pool.locked():
            return self._spare_bytes() + self._pool.free_bytes()

    def draft(self, tokens: int | None = None) -> None:
        return None

    def logits(self, runs: Sequence[Run], vocabulary: int | None = None) -> list[Logits]:
        if vocabulary is not None:
            check_integer("vocabulary", vocabulary, 1)
        top_k = np.array([_usable_top_k(run) for run in runs for _ in range(run.outputs)], np.int64)
        found: dict[int, Logits] = {}
        with self._running(runs) as checked:
            for outputs, logits in self._logits(checked):
                predictions = reductions.predictions(logits[:, :vocabulary], top_k[outputs])
                found.update(zip(outputs.tolist(), predictions, strict=True))
        return [found[place] for place in range(len(found))]

    def decode(self, runs: Sequence[MultiStepRun], vocabulary: int) -> list[list[int]]:
        from gpt2kit.engines.pytorch.multi_step import decode_steps

        assert self.graphs and self.max_steps > 1
        check_integer("vocabulary", vocabulary, 1, self.config.vocab_size)
        with self._running([run.placeholder() for run in runs]):
            sampled = decode_steps(self.graphs, runs, vocabulary).tolist()
        for run, tokens in zip(runs, sampled, strict=True):
            del tokens[len(run.keys) :]
            if -1 in tokens:
                del tokens[tokens.index(-1) :]
                run.cache.length -= len(run.keys) - len(tokens)
        return sampled

    def score(
        self, runs: Sequence[Run], targets: Sequence[int], top: int = 0, groups: Floats | None = None
    ) -> Scores:
        check_targets(runs, targets, self.config)  # on a GPU, a bad index would end all work in the process
        count = len(targets)
        width = self.config.n_outputs
        check_integer("top", top, 0)
        top = min(top, width)
        groups = np.zeros((0, width), np.float32) if groups is None else groups
        if groups.ndim != 2 or groups.shape[1] != width:
            raise ArgumentError(f"groups must have a row of {width} per group, not the shape {groups.shape}")

        target_ids = np.asarray(targets, np.int64)
        scores = Scores(
            logprobs=np.empty(count, np.float32),
            top_ids=np.empty((count, top), np.int32),
            top_logprobs=np.empty((count, top), np.float32),
            group_logprobs=np.empty((count, len(groups)), np.float32),
            entropies=np.empty(count, np.float32),
        )
        with self._running(runs) as checked:
            outside_groups = to_device(groups == 0, self._device)
            for outputs, logits in self._logits(checked):
                parts = reductions.scores(logits, target_ids[outputs], top, outside_groups)
                for field, part in zip(scores, parts, strict=True):
                    field[outputs] = part
        return scores

    def hidden_states(self, runs: Sequence[Run], layer: int) -> Floats:
        check_layer(runs, layer, self.config)
        states = np.empty((sum(run.outputs for run in runs), self.config.emb_dim), np.float32)
        with self._running(runs) as checked:
            for outputs, hidden in self._hidden_states(checked, layer):
                states[outputs] = hidden.cpu().numpy()
        return states

    def _hidden_states(self, runs: Sequence[Run], layer: int) -> Iterator[tuple[Indices, Tensor]]:
        """A pass at a time: the places of some of the call's outputs, and their states on the device."""
        model = self.network.model
        is_last = layer == self.config.n_layers
        blocks = model.trf_blocks if is_last else model.trf_blocks[:layer]
        for step in plan_passes(runs, decodes_prompts=self.step == "fused"):
            if self.graphs and step.shape.time == 1 and step.shape.pages:
                x = self.graphs.forward(step)
            else:
                x = self.network.forward(to_device(step.packed(step.shape), self._device), step.shape, blocks)
            x = reductions.select_rows(x, step.wanted)
            yield step.outputs, model.final_norm(x) if is_last else x

    def _logits(self, runs: Sequence[Run]) -> Iterator[tuple[Indices, Tensor]]:
        """The same for logits."""
        for outputs, hidden in self._hidden_states(runs, self.config.n_layers):
            for first in range(0, len(outputs), HEAD_ROWS):
                rows = slice(first, first + HEAD_ROWS)
                yield outputs[rows], self.network.model.out_head(hidden[rows])

    @contextmanager
    def _running(self, runs: Sequence[Run]) -> Iterator[Sequence[Run]]:
        """Gives the runs, ready to compute. Caches grow last, so a failed call leaves them as they were."""
        with self._pool.locked(), self._on_device():
            check_runs(runs, self.config)
            writes = [(self._own(run.cache), len(run.tokens)) for run in runs if run.cache]
            self._pool.reserve(writes, self._spare_bytes)
            yield runs
            for cache, count in writes:
                cache.length += count

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with exact_arithmetic(self._device, self._threads):
            try:
                yield
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise CheckpointError(
                    f"{self.device} ran out of memory for {self._name}: free some, or choose a smaller model"
                ) from error

    def _own(self, cache: KVCache) -> PagedKVCache:
        if not isinstance(cache, PagedKVCache) or cache.pool is not self._pool:
            raise ArgumentError("a cache belongs to another engine: make it with this one's new_cache")
        return cache

    def _spare_bytes(self) -> int:
        return max(0, free_memory(self._device) - self._kept_back)

    def _require_memory(self, dtype: torch.dtype) -> None:
        config = self.config
        in_matrices = config.n_layers * config.emb_dim * (4 * config.emb_dim + 2 * config.inner_dim)
        needed = 4 * config.n_parameters - (4 - dtype.itemsize) * in_matrices
        if needed > (free := free_memory(self._device)):
            raise CheckpointError(
                f"{self._name} needs {needed / 1e9:.1f} GB of memory and {self.device} has "
                f"{free / 1e9:.1f} GB free: choose a smaller model, or device 'cpu'"
            )


def _network_for(step: str) -> type[Network]:
    if step != "fused":
        return Network
    from gpt2kit.engines.pytorch.fused import FusedNetwork  # which imports Triton

    return FusedNetwork


def _checked_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision not in DTYPES:
        raise ArgumentError(f"the torch engine's precision is float32 or bfloat16, not {precision!r}")
    if precision == "bfloat16" and device.type != "cpu" and not gpu_has_bfloat16(device):
        raise ArgumentError(f"device {device} has no bfloat16 arithmetic: use precision 'float32'")
    return DTYPES[precision]


def _usable_top_k(run: Run) -> int:
    """Logit edits come before top-k, and the caller applies them: it needs whole rows for that."""
    return 0 if any(params.edits is not None for params in run.sampling) else run.top_k
