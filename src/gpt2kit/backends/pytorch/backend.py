"""The `Backend` protocol over `GPTModel`. Logits are reduced on the device, and only results come back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpt2kit.backends.protocol import Backend, Chunk, Floats, Ids, PageCopy, Sample, Sampling, Scores
from gpt2kit.backends.pytorch import triton_kernels
from gpt2kit.backends.pytorch.arithmetic import exact_arithmetic
from gpt2kit.backends.pytorch.paged_model import PagedModel, speed_up_cpu_decoding
from gpt2kit.backends.pytorch.passes import (
    MAX_DECODE_ROWS,
    MAX_DECODE_TOKENS,
    PAGE_SIZE,
    Indices,
    plan_passes,
    plan_steps,
    to_device,
)
from gpt2kit.checkpoints import Checkpoint
from gpt2kit.errors import ArgumentError, CheckpointError, check_integer
from gpt2kit.kernels.sampling import SamplingParams, sample_token
from gpt2kit.modules import build_model
from gpt2kit.system.devices import free_memory, gpu_has_bfloat16, is_out_of_memory, refuse_forked_cuda
from gpt2kit.system.locks import fork_safe_lock

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
HEAD_ROWS = 512  # predictions whose logits exist at one time
MAX_STEPS = 16  # between two looks by the host: more would hold back a stream, and run far past a text's end
WORKING_BYTES = 3 * 2**29  # kept back from caches: the largest pass of the largest model needs this

# Held while a backend works. All of them share it, because the torch settings that they need are global.
_LOCK = fork_safe_lock()


class TorchBackend(Backend):
    """`backends/protocol.py` documents its methods.

    Args:
        checkpoint: The model.
        precision: `"float32"` or `"bfloat16"`.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
        threads: For the CPU; by default as many as torch is set to use.
        fused: Whether to decode with Triton kernels. Default: wherever they can run.
        copy: With False, float32 on the CPU reads the checkpoint's own arrays, and never writes to them.
    """

    page_size = PAGE_SIZE
    spare_bytes = 2**30  # since each change of the pool's size drops its CUDA graphs

    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: str = "float32",
        device: str = "cpu",
        threads: int | None = None,
        *,
        fused: bool | None = None,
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
        self.memory_bound_rows = 1 if device == "cpu" else MAX_DECODE_TOKENS
        self.prefill_tokens = 1024 if device == "cpu" else 16384
        self.is_fused = triton_kernels.are_usable(self._device) if fused is None else fused
        self.max_steps = MAX_STEPS if self.is_fused else 1
        dtype = _checked_dtype(precision, self._device)
        self._require_memory(dtype)
        with self._on_device():
            model = build_model(replace(checkpoint, tensors=checkpoint.finite_tensors), copy=copy)
            self.paged = _model_class(self.is_fused)(model, dtype, self._device)
        if (device, precision, self.is_fused) == ("cpu", "float32", False):
            speed_up_cpu_decoding(self.paged.model)
        self.page_bytes = self.paged.page_bytes
        self.weight_bytes = self.config.n_parameters * dtype.itemsize
        self._kept_back = min(WORKING_BYTES, free_memory(self._device) // 2)

    def sample(self, chunks: Sequence[Chunk], sampling: Sequence[Sampling], vocabulary: int) -> list[Sample]:
        samples: dict[int, Sample] = {}
        top_k = np.array([_usable_top_k(one, vocabulary) for one in sampling], np.int64)
        with self._on_device():
            for outputs, logits in self._logits(chunks):
                rows = _rows_for_host(logits[:, :vocabulary], top_k[outputs])
                for output, (values, ids) in zip(outputs.tolist(), rows, strict=True):
                    params, edits, wants_logits, _ = sampling[output]
                    samples[output] = Sample(
                        sample_token(params, values, ids, edits), values if wants_logits else None
                    )
        return [samples[output] for output in range(len(sampling))]

    def logits(self, chunks: Sequence[Chunk]) -> Floats:
        found = np.empty((sum(chunk.outputs for chunk in chunks), self.config.n_outputs), np.float32)
        with self._on_device():
            for outputs, logits in self._logits(chunks):
                found[outputs] = logits.cpu().numpy()
        return found

    def logprobs(self, chunks: Sequence[Chunk], targets: Sequence[int], top: int, groups: Floats) -> Scores:
        count = len(targets)
        target_ids = np.asarray(targets, np.int64)
        scores = Scores(
            logprobs=np.empty(count, np.float32),
            top_ids=np.empty((count, top), np.int32),
            top_logprobs=np.empty((count, top), np.float32),
            group_logprobs=np.empty((count, len(groups)), np.float32),
            entropies=np.empty(count, np.float32),
        )
        with self._on_device():
            outside_groups = to_device(groups == 0, self._device)
            for outputs, logits in self._logits(chunks):
                parts = _scores(logits, target_ids[outputs], top, outside_groups)
                for field, part in zip(scores, parts, strict=True):
                    field[outputs] = part
        return scores

    def hidden_states(self, chunks: Sequence[Chunk], layers: Sequence[int]) -> Floats:
        shape = sum(chunk.outputs for chunk in chunks), len(layers), self.config.emb_dim
        states = np.empty(shape, np.float32)
        with self._on_device():
            for outputs, hidden in self._hidden_states(chunks, layers):
                states[outputs] = torch.stack(hidden, 1).cpu().numpy()
        return states

    def sample_steps(
        self, chunks: Sequence[Chunk], params: Sequence[Sequence[SamplingParams]], vocabulary: int
    ) -> list[list[int]]:
        """The host queues all the steps and waits once, so its own work is spread over many tokens."""
        from gpt2kit.backends.pytorch.triton_kernels.sampling import sample

        fused: Any = self.paged
        model = self.paged.model
        plan = plan_steps(chunks)
        rows, steps, _ = plan.shape
        shape = fused.decode_shape(rows)
        keys = np.zeros((steps, rows), np.int64)
        for row, own in enumerate(params):
            keys[: len(own), row] = [one.key for one in own]
        rules = np.array([(p.temperature, p.top_k, p.top_p, p.min_p) for p, *_ in params], np.float32)

        with self._on_device():
            inputs = to_device(np.stack([plan.at(step).packed(shape) for step in range(steps)]), self._device)
            device_rules = to_device(rules, self._device)
            device_keys = to_device(keys, self._device)
            sampled = device_keys.new_empty(steps, rows)
            for step in range(steps):
                if step:  # the tokens come first in a step's inputs. After -1, which is no token, any will do
                    inputs[step, :rows] = sampled[step - 1].clamp(min=0)
                x = fused.decode(inputs[step], shape)
                logits = model.out_head(model.final_norm(x))[:, :vocabulary]
                sample(logits, device_rules, device_keys[step], out=sampled[step])
            columns = sampled.cpu().numpy().T.tolist()
        return [tokens[: len(own)] for tokens, own in zip(columns, params, strict=True)]

    def resize(self, pages: int) -> None:
        with self._on_device():
            self.paged.resize(pages)

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        if copies:
            with self._on_device():
                self.paged.copy_pages([copy.source for copy in copies], [copy.target for copy in copies])

    def available_bytes(self) -> int:
        return max(0, free_memory(self._device) - self._kept_back)

    def _hidden_states(
        self, chunks: Sequence[Chunk], layers: Sequence[int]
    ) -> Iterator[tuple[Indices, list[Tensor]]]:
        """A pass at a time: the places of some of the call's outputs, and their states on the device."""
        for one in plan_passes(chunks, decodes_prompts=self.is_fused):
            states = [_select_rows(x, one.wanted) for x in self.paged.run(one, layers)]
            final_norm, last = self.paged.model.final_norm, self.config.n_layers
            yield (
                one.outputs,
                [final_norm(x) if layer == last else x for layer, x in zip(layers, states, strict=True)],
            )

    def _logits(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Indices, Tensor]]:
        """The same for logits."""
        for outputs, (hidden,) in self._hidden_states(chunks, [self.config.n_layers]):
            for first in range(0, len(outputs), HEAD_ROWS):
                rows = slice(first, first + HEAD_ROWS)
                yield outputs[rows], self.paged.model.out_head(hidden[rows])

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        refuse_forked_cuda(self._device)
        with _LOCK, exact_arithmetic(self._device, self._threads):
            try:
                yield
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise CheckpointError(
                    f"{self.device} ran out of memory for {self._name}: free some, or choose a smaller model"
                ) from error

    def _require_memory(self, dtype: torch.dtype) -> None:
        config = self.config
        in_matrices = config.n_layers * config.emb_dim * (4 * config.emb_dim + 2 * config.inner_dim)
        needed = 4 * config.n_parameters - (4 - dtype.itemsize) * in_matrices
        if needed > (free := free_memory(self._device)):
            raise CheckpointError(
                f"{self._name} needs {needed / 1e9:.1f} GB of memory and {self.device} has "
                f"{free / 1e9:.1f} GB free: choose a smaller model, or device 'cpu'"
            )


def _model_class(is_fused: bool) -> type[PagedModel]:
    if not is_fused:
        return PagedModel
    from gpt2kit.backends.pytorch.fused import FusedModel  # which imports Triton

    return FusedModel


def _checked_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision not in DTYPES:
        raise ArgumentError(f"the torch engine's precision is float32 or bfloat16, not {precision!r}")
    if precision == "bfloat16" and device.type != "cpu" and not gpu_has_bfloat16(device):
        raise ArgumentError(f"device {device} has no bfloat16 arithmetic: use precision 'float32'")
    return DTYPES[precision]


def _select_rows(rows: Tensor, wanted: Indices) -> Tensor:
    """The rows with these indices, which are in order."""
    return rows if len(wanted) == len(rows) else rows.index_select(0, to_device(wanted, rows.device))


def _usable_top_k(sampling: Sampling, vocabulary: int) -> int:
    """How many of a row's highest logits the host needs, or 0 for all. Edits come before top-k."""
    top_k = sampling.params.top_k if sampling.params.temperature else 1
    return 0 if sampling.edits or sampling.wants_logits or top_k >= vocabulary else top_k


def _rows_for_host(logits: Tensor, top_k: Indices) -> list[tuple[Floats, Ids | None]]:
    """Each whole row where `top_k` is 0, and otherwise at least that many of its highest, with their ids."""
    found: dict[int, tuple[Floats, Ids | None]] = {}
    if len(rows := np.flatnonzero(top_k == 0)):
        values = _select_rows(logits, rows).cpu().numpy()
        found.update((row, (own, None)) for row, own in zip(rows.tolist(), values, strict=True))
    if len(rows := np.flatnonzero(top_k)):
        values, ids = _top_k(_select_rows(logits, rows), int(top_k.max()))
        found.update(zip(rows.tolist(), zip(values, ids, strict=True), strict=True))
    return [found[row] for row in range(len(logits))]


def _scores(logits: Tensor, targets: Indices, top: int, outside_groups: Tensor) -> Scores:
    """`Backend.logprobs` for rows of logits. `outside_groups` is True for each token that a group lacks."""
    logprobs = logits.log_softmax(-1)
    finite = logprobs.clamp(min=torch.finfo(logprobs.dtype).min)  # so that 0 * log 0 is 0
    columns = [
        logprobs.gather(1, to_device(targets[:, None], logits.device))[:, 0],
        -torch.linalg.vecdot(logprobs.exp(), finite),
        *(logprobs.masked_fill(outside, -torch.inf).logsumexp(1) for outside in outside_groups),
    ]
    figures = torch.stack(columns, 1).cpu().numpy()  # one copy, so one wait
    values, ids = _top_k(logprobs, top)
    order = np.lexsort((ids, -values))
    return Scores(
        logprobs=figures[:, 0],
        top_ids=np.take_along_axis(ids, order, 1),
        top_logprobs=np.take_along_axis(values, order, 1),
        group_logprobs=figures[:, 2:],
        entropies=figures[:, 1],
    )


def _top_k(rows: Tensor, count: int) -> tuple[Floats, Ids]:
    """Each row's `count` highest values and their ids, on the host. Of equals, the lowest ids are kept."""
    if count == 0:
        return np.empty((len(rows), 0), np.float32), np.empty((len(rows), 0), np.int32)
    taken = min(count + 1, rows.shape[1])  # one more, to see a tie at the edge
    top = rows.topk(taken)
    values, ids = torch.stack((top.values, top.indices.float())).cpu().numpy()  # one copy, so one wait
    ids = ids.astype(np.int32)
    if taken > count:
        for row in np.flatnonzero(values[:, -1] == values[:, -2]):
            whole = rows[int(row)].cpu().numpy()
            ids[row] = np.argsort(-whole, kind="stable")[:taken]
            values[row] = whole[ids[row]]
    return values[:, :count], ids[:, :count]
