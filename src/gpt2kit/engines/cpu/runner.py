"""Runs one set of weights: turns runs into the kernels' tables, and their results into arrays."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from gpt2kit.config import GPTConfig
from gpt2kit.engines.cpu.kv_cache import CpuCache
from gpt2kit.engines.cpu.packing import padded
from gpt2kit.engines.cpu.program import HEAD_ROWS, Program, Transformer
from gpt2kit.engines.protocol import Engine, Floats, KVCache, Logits, Run, Scores, check_runs, check_tokens
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.kernels import attention
from gpt2kit.kernels import linear as projection
from gpt2kit.kernels import records as r
from gpt2kit.kernels.gemm import LINE_BYTES
from gpt2kit.kernels.isa import LANES, PANEL, REGISTER_BITS
from gpt2kit.kernels.sampling import as_record
from gpt2kit.kernels.thread_pool import team_of
from gpt2kit.system.disk_cache import Arrays
from gpt2kit.system.memory import aligned_zeros, available_memory

_PASS_ROWS = 1024  # tokens in one pass, or a whole window if that is longer
_ROUGH_BEST = 64  # the 4-bit head is trusted to find at most this many best tokens
_CERTAIN = np.broadcast_to(np.float32(0), 1)  # the logit of a token that has been drawn

_Request = tuple[int, tuple[float, ...]]  # for one output: how many logits to keep, and a `DRAW`


def _rough_shortlist(best: int) -> int:
    """How many of the 4-bit head's best tokens hold the true `best`."""
    return 32 + 6 * best


def _requests(runs: Sequence[Run], vocabulary: int) -> list[_Request]:
    requests = []
    for _, _, outputs, best, draws in runs:
        best = best if 0 < best < vocabulary else 0
        for i in range(outputs):
            requests.append((best, as_record(draws[i], vocabulary) if i < len(draws) else r.NO_DRAW))
    return requests


def _checked(cache: KVCache, position_bytes: int) -> CpuCache:
    if not isinstance(cache, CpuCache) or cache.position_bytes != position_bytes:
        raise ArgumentError("that cache was made by another engine")
    return cache


class Runner:
    """The `Engine` protocol, for weights that are ready."""

    device = "cpu"
    max_batch = HEAD_ROWS

    def __init__(self, config: GPTConfig, weights: Arrays, cache_kind: int, threads: int) -> None:
        self.config, self._threads = config, threads
        self._max_rows = max(_PASS_ROWS, config.context_length)
        self._model = Transformer(config, weights, cache_kind, self._max_rows)
        self.precision = "int8" if self._model.quantised else "float32"
        self.free_rows = (6 if self._model.quantised else 12) * REGISTER_BITS // 512
        item_bytes = LINE_BYTES[cache_kind] // PANEL
        self._position_bytes = 2 * config.n_layers * config.n_heads * padded(config.head_dim) * item_bytes
        self._lock = threading.Lock()

        scratch_bytes = max(
            projection.BLOCK_ROWS * projection.SUMS_STRIDE,
            attention.scratch_bytes(padded(config.context_length), padded(config.head_dim)),
            4 * max(padded(config.emb_dim), padded(config.inner_dim), 2 * padded(config.n_outputs)),
        )
        self._scratch = aligned_zeros(threads * padded(scratch_bytes))
        self._runs = np.zeros(self._max_rows, r.RUN).view(np.int64)
        self._tokens = np.zeros(self._max_rows, np.int64)
        self._requests, self._counts = np.zeros(HEAD_ROWS, np.int64), np.zeros(HEAD_ROWS, np.int64)
        self._draws, self._drawn = np.zeros(HEAD_ROWS, r.DRAW), np.zeros(HEAD_ROWS, np.int32)
        self._logits = self._model.logits.array
        self._ids = np.zeros(self._logits.shape, np.int32)
        self._job = np.zeros(1, r.JOB)
        self._job_words, self._job_address = self._job.view(np.int64), self._job.ctypes.data
        self._job["scratch_bytes"] = padded(scratch_bytes)
        for field in ("runs", "tokens", "requests", "draws", "ids", "counts", "drawn", "scratch"):
            self._job[field] = getattr(self, f"_{field}").ctypes.data

    def new_cache(self, capacity: int) -> KVCache:
        check_integer("a cache's capacity", capacity, 1, self.config.context_length)
        return CpuCache(capacity, self._position_bytes)

    def cache_bytes(self, capacity: int) -> int:
        return padded(capacity, LANES) * self._position_bytes

    def available_bytes(self) -> int:
        return available_memory()

    def draft(self) -> Engine | None:
        return None

    def logits(self, runs: Sequence[Run], vocabulary: int | None = None) -> list[Logits]:
        vocabulary = min(vocabulary or self.config.n_outputs, self.config.n_outputs)
        predictions: list[Logits] = []
        with self._lock:
            for group in self._passes(runs):
                wanted = _requests(group, vocabulary)
                for start in range(0, len(wanted), HEAD_ROWS):
                    predictions += self._predict(start, wanted[start : start + HEAD_ROWS], vocabulary)
        return predictions

    def score(
        self, runs: Sequence[Run], targets: Sequence[int], top: int = 0, groups: Floats | None = None
    ) -> Scores:
        vocabulary, n_groups = self.config.n_outputs, 0 if groups is None else len(groups)
        check_tokens(targets, vocabulary)
        check_integer("top", top, 0, vocabulary)
        if len(targets) != sum(run.outputs for run in runs):
            raise ArgumentError("scoring needs exactly one target for each output")
        members = np.zeros((n_groups, padded(vocabulary)), np.float32)
        if groups is not None:
            members[:, :vocabulary] = groups
        results = np.empty((len(targets), 1 + n_groups + 2 * top), np.float32)
        done = 0
        with self._lock:
            self._job[["top", "groups", "n_groups"]] = (top, members.ctypes.data, n_groups)
            for group in self._passes(runs):
                outputs = sum(run.outputs for run in group)
                for start in range(0, outputs, HEAD_ROWS):
                    rows = range(start, min(outputs, start + HEAD_ROWS))
                    self._job["results"] = results[done:].ctypes.data
                    self._run_head(self._model.summarise, rows, targets[done : done + len(rows)], vocabulary)
                    done += len(rows)
        _, group_logprobs, top_logprobs, top_ids = np.split(
            results, [1, 1 + n_groups, 1 + n_groups + top], axis=1
        )
        return Scores(results[:, 0], top_ids.view(np.int32), top_logprobs, group_logprobs)

    def _passes(self, runs: Sequence[Run]) -> Iterator[Sequence[Run]]:
        """Runs the body on as many runs as fit its buffers, and yields them while their outputs are there."""
        check_runs(runs, self.config)
        start = rows = 0
        for end, run in enumerate(runs):
            if rows + len(run.tokens) > self._max_rows:
                yield self._run_body(runs[start:end])
                start, rows = end, 0
            rows += len(run.tokens)
        if rows:
            yield self._run_body(runs[start:])

    def _run_body(self, runs: Sequence[Run]) -> Sequence[Run]:
        fields: list[int] = []
        rows: list[int] = []
        outputs = 0
        for cache, tokens, wanted, _, _ in runs:
            fields += (0, padded(len(tokens)), 0, 0, 0) if cache is None else self._locate(cache, len(tokens))
            fields += len(rows), len(tokens), outputs, wanted
            rows.extend(tokens)
            outputs += wanted
        self._runs[: len(fields)], self._tokens[: len(rows)] = fields, rows
        self._run(self._model.body, len(runs), len(rows), outputs, 0)
        for cache, tokens, _, _, _ in runs:
            if cache is not None:
                cache.length += len(tokens)
        return runs

    def _locate(self, cache: KVCache, count: int) -> tuple[int, ...]:
        """The first fields of a `RUN` that adds `count` tokens to this cache."""
        own = _checked(cache, self._position_bytes)
        if own.copy:
            own.copy.length = min(own.copy.length, own.length)
        return own.address, own.positions, own.length, 0, 0

    def _predict(self, first: int, wanted: list[_Request], vocabulary: int) -> list[Logits]:
        """Which head a row gets depends on that row's request alone, never on the rows beside it."""
        most_rough = _ROUGH_BEST if self._model.quantised else 0
        rough = {i: _rough_shortlist(n) for i, (n, _) in enumerate(wanted) if 0 < n <= most_rough}
        whole = {i: n for i, (n, _) in enumerate(wanted) if i not in rough}
        predictions = {}
        for keeps in filter(None, (rough, whole)):
            program = self._model.predict_best if keeps is rough else self._model.predict
            self._draws[: len(keeps)] = [wanted[i][1] for i in keeps]
            self._run_head(program, [first + i for i in keeps], list(keeps.values()), vocabulary)
            drawn = self._drawn[: len(keeps), None].copy()
            for row, (i, keep) in enumerate(keeps.items()):
                if wanted[i][1] is r.NO_DRAW:
                    count = self._counts[row]
                    ids = self._ids[row, :count].copy() if keep else None
                    predictions[i] = Logits(self._logits[row, :count].copy(), ids)
                else:
                    predictions[i] = Logits(_CERTAIN, drawn[row])
        return [predictions[i] for i in range(len(wanted))]

    def _run_head(
        self, program: Program, picks: Sequence[int], requests: Sequence[int], vocabulary: int
    ) -> None:
        self._model.picks[: len(picks)] = picks
        self._requests[: len(picks)] = requests
        self._run(program, 0, len(picks), len(picks), vocabulary)

    def _run(self, program: Program, n_runs: int, rows: int, outputs: int, vocabulary: int) -> None:
        self._job_words[:6] = program.address, len(program.steps), n_runs, rows, outputs, vocabulary
        team_of(self._threads).run(self._job_address)


class HalfCacheDraft(Runner):
    """Drafts on float32 caches through float16 copies of them, as a long cache is slow to read."""

    def _locate(self, cache: KVCache, count: int) -> tuple[int, ...]:
        original = _checked(cache, 2 * self._position_bytes)
        copy = original.copy = original.copy or CpuCache(cache.capacity, self._position_bytes)
        copied, copy.length = min(copy.length, cache.length), cache.length + count
        return copy.address, copy.positions, cache.length, original.address, copied
