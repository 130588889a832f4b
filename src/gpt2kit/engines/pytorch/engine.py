"""The `Engine` protocol over `GPTModel`. Top-k and scores are taken on the device, so little is copied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engines.protocol import Floats, Ids, Logits, Run, Scores, check_runs, check_tokens
from gpt2kit.engines.pytorch.arithmetic import exact_arithmetic
from gpt2kit.engines.pytorch.cuda_graphs import DecodeGraphs, chosen_step
from gpt2kit.engines.pytorch.kv_cache import ENGINE_LOCK, PagedKVCache
from gpt2kit.engines.pytorch.network import Network
from gpt2kit.engines.pytorch.passes import MAX_DECODE_ROWS, MAX_DECODE_TOKENS, Indices, plan_passes
from gpt2kit.errors import ArgumentError, CheckpointError, check_integer
from gpt2kit.modules import build_model
from gpt2kit.system.devices import free_memory, gpu_has_bfloat16

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
HEAD_ROWS = 512  # predictions whose logits exist at one time
WORKING_BYTES = 3 * 2**29  # kept back from caches: the largest pass of the largest model needs this


class TorchEngine:
    """An `Engine`, whose methods `engines/protocol.py` documents.

    Args:
        checkpoint: The model. Its weights are copied.
        precision: `"float32"` or `"bfloat16"`.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
        threads: For the CPU; by default as many as torch is set to use.
        step: How decode steps run: `"plain"`, `"graphs"` or `"fused"`. By default `GPT2KIT_CUDA_STEP` says.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: str = "float32",
        device: str = "cpu",
        threads: int | None = None,
        *,
        step: str | None = None,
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
        step = chosen_step(self._device, step)
        dtype = _checked_dtype(precision, self._device)
        self._require_memory(dtype)
        with self._working():
            self.network = Network(build_model(checkpoint), dtype, self._device)
            self.graphs = None if step == "plain" else DecodeGraphs(self.network, fuse=step == "fused")
        self._kept_back = min(WORKING_BYTES, free_memory(self._device) // 2)

    def new_cache(self, capacity: int) -> PagedKVCache:
        check_integer("capacity", capacity, 0)
        with self._working():
            return self.network.pool.new_cache(capacity, self._spare_bytes)

    def cache_bytes(self, capacity: int) -> int:
        return self.network.pool.pages_in(capacity) * self.network.pool.page_bytes

    def available_bytes(self) -> int:
        return self._spare_bytes() + self.network.pool.free_bytes

    def draft(self) -> None:
        return None

    def logits(self, runs: Sequence[Run], vocabulary: int | None = None) -> list[Logits]:
        if vocabulary is not None:
            check_integer("vocabulary", vocabulary, 1)
        found: dict[int, Logits] = {}
        with self._running(runs):
            top_k = np.array([run.top_k for run in runs for _ in range(run.outputs)], np.int64)
            for outputs, logits in self._predictions(runs):
                logits = logits[:, :vocabulary]
                is_whole = (top_k[outputs] == 0) | (top_k[outputs] >= logits.shape[1])
                if whole := outputs[is_whole].tolist():
                    values = self._select(logits, is_whole).cpu().numpy()
                    found.update(zip(whole, map(Logits, values), strict=True))
                if partial := outputs[~is_whole].tolist():
                    values, ids = _top_k(self._select(logits, ~is_whole), int(top_k[partial].max()))
                    found.update(zip(partial, map(Logits, values, ids), strict=True))
        return [found[place] for place in range(len(found))]

    def score(
        self, runs: Sequence[Run], targets: Sequence[int], top: int = 0, groups: Floats | None = None
    ) -> Scores:
        count = sum(run.outputs for run in runs)
        width = self.config.n_outputs
        if len(targets) != count:
            raise ArgumentError(f"{count} predictions need as many targets, not {len(targets)}")
        check_tokens(targets, width)  # on a GPU, a bad index would end all further work in the process
        check_integer("top", top, 0)
        top = min(top, width)
        groups = np.zeros((0, width), np.float32) if groups is None else groups
        if groups.ndim != 2 or groups.shape[1] != width:
            raise ArgumentError(f"groups must have a row of {width} per group, not the shape {groups.shape}")

        target_ids = np.asarray(targets, np.int64)
        totals = np.empty((count, 1 + len(groups)), np.float32)  # the target's, then each group's
        top_ids = np.empty((count, top), np.int32)
        top_logprobs = np.empty((count, top), np.float32)
        with self._running(runs):
            outsiders = self._send(groups == 0)
            for outputs, logits in self._predictions(runs):
                logprobs = logits.log_softmax(-1)
                columns = [logprobs.gather(1, self._send(target_ids[outputs, None]))]
                columns += [logprobs.masked_fill(row, -torch.inf).logsumexp(1, True) for row in outsiders]
                totals[outputs] = torch.cat(columns, 1).cpu().numpy()
                if top:
                    values, ids = _top_k(logprobs, top)
                    order = np.lexsort((ids, -values))
                    top_ids[outputs] = np.take_along_axis(ids, order, 1)
                    top_logprobs[outputs] = np.take_along_axis(values, order, 1)
        return Scores(totals[:, 0].copy(), top_ids, top_logprobs, totals[:, 1:].copy())

    def _predictions(self, runs: Sequence[Run]) -> Iterator[tuple[Indices, Tensor]]:
        """Some of the call's predictions at a time: their places, and their logits on the device."""
        model = self.network.model
        for step in plan_passes(runs):
            if self.graphs and step.shape.time == 1 and step.shape.pages:
                x = self.graphs.forward(step)
            else:
                x = self.network.forward(self._send(step.packed(step.shape)), step.shape, model.trf_blocks)
            if len(step.wanted) < len(x):
                x = x[self._send(step.wanted)]
            for first in range(0, len(x), HEAD_ROWS):
                rows = slice(first, first + HEAD_ROWS)
                yield step.outputs[rows], model.out_head(model.final_norm(x[rows]))

    @contextmanager
    def _running(self, runs: Sequence[Run]) -> Iterator[None]:
        """Caches grow only once the call has succeeded, so an interrupted one leaves them as they were."""
        with self._working():
            check_runs(runs, self.config)
            if any(run.cache and getattr(run.cache, "pool", None) is not self.network.pool for run in runs):
                raise ArgumentError("a cache belongs to another engine: make it with this one's new_cache")
            yield
            for run in runs:
                if run.cache:
                    run.cache.length += len(run.tokens)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """One engine at a time, with torch's settings as it needs them."""
        with ENGINE_LOCK, exact_arithmetic(self._device, self._threads):
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise CheckpointError(
                    f"{self.device} ran out of memory for {self._name}: free some, or choose a smaller model"
                ) from error

    def _send(self, array: np.ndarray) -> Tensor:
        # CUDA takes its own copy of an unpinned array before it returns, and need not wait. MPS does not.
        return torch.from_numpy(array).to(self._device, non_blocking=self._device.type == "cuda")

    def _select(self, rows: Tensor, wanted: np.ndarray) -> Tensor:
        return rows if wanted.all() else rows[self._send(np.flatnonzero(wanted))]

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


def _checked_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision not in DTYPES:
        raise ArgumentError(f"the torch engine's precision is float32 or bfloat16, not {precision!r}")
    if precision == "bfloat16" and device.type != "cpu" and not gpu_has_bfloat16(device):
        raise ArgumentError(f"device {device} has no bfloat16 arithmetic: use precision 'float32'")
    return DTYPES[precision]


def _top_k(rows: Tensor, count: int) -> tuple[Floats, Ids]:
    """Each row's `count` highest values and their ids, on the host. Of equals, the lowest ids are kept."""
    taken = min(count + 1, rows.shape[1])  # one more, to see a tie at the edge
    top = rows.topk(taken)
    both = torch.stack((top.values, top.indices.float())).cpu().numpy()  # one copy, so one wait
    values, ids = both[0], both[1].astype(np.int32)
    if taken > count:
        for row in np.flatnonzero(values[:, -1] == values[:, -2]):
            whole = rows[int(row)].cpu().numpy()
            ids[row] = np.argsort(-whole, kind="stable")[:taken]
            values[row] = whole[ids[row]]
    return values[:, :count], ids[:, :count]
