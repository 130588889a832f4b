"""Runs one set of weights: turns runs into the executor's records, and its results into arrays."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpt2kit.config import GPTConfig
from gpt2kit.engines import protocol
from gpt2kit.engines.cpu import head
from gpt2kit.engines.cpu.executor import Pass, run_steps, run_task
from gpt2kit.engines.cpu.kv_cache import PagedCache, PagePool, PageShape
from gpt2kit.engines.cpu.program import HEAD_ROWS, Buffer, Program, Transformer, address
from gpt2kit.engines.protocol import Engine, Floats, KVCache, Logits, Run, Scores
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.kernels import attention, linear
from gpt2kit.kernels.compiler import task_function
from gpt2kit.kernels.isa import PANEL, REGISTER_BITS
from gpt2kit.kernels.kv_pages import PAGE
from gpt2kit.kernels.microkernel import FLOAT32, INT8, INT16, LINE_BYTES
from gpt2kit.kernels.records import ceil_div, dtype_of, padded
from gpt2kit.kernels.spans import Span
from gpt2kit.kernels.thread_pool import shared_pool
from gpt2kit.system.disk_cache import Arrays
from gpt2kit.system.locks import fork_safe_lock
from gpt2kit.system.memory import available_memory

FORMATS = {"float32": FLOAT32, "int16": INT16, "int8": INT8}
PASS_ROWS = 1024  # tokens in one pass, or a whole window if that is longer


class CacheSlot(NamedTuple):
    """Where a `Span`'s keys and values go."""

    start: int
    pages: int
    originals: int
    copied: int


_NO_CACHE = CacheSlot(start=0, pages=0, originals=0, copied=0)


class Runner:
    """The `Engine` and `TreeEngine` protocols, for weights that are packed."""

    device = "cpu"
    max_batch = HEAD_ROWS

    def __init__(
        self, config: GPTConfig, weights: Arrays, format: int, cache_format: int, threads: int
    ) -> None:
        self.config = config
        self.precision = next(name for name in FORMATS if FORMATS[name] == format)
        self.free_rows = (6 if format == INT8 else 12) * REGISTER_BITS // 512
        self._threads = threads
        self._task_function = task_function(run_task)
        self._lock = fork_safe_lock()
        self._max_rows = max(PASS_ROWS, config.context_length)
        self._model = Transformer(config, weights, format, cache_format, self._max_rows)
        item_bytes = LINE_BYTES[cache_format] // PANEL
        self._pages = PagePool(
            PageShape(config.n_layers * config.n_heads, padded(config.head_dim), item_bytes)
        )
        self._spans = np.zeros(self._max_rows, dtype_of(Span))
        self._spans_address = address(self._spans)
        self._ancestors = np.zeros(self._max_rows, np.int64)
        self._ancestors_address = address(self._ancestors)
        self.bigrams = self._model.bigrams
        scratch_bytes = max(
            linear.SCRATCH_BYTES,
            attention.scratch_bytes(config.context_length, config.head_dim),
            4 * max(padded(config.emb_dim), padded(config.inner_dim), 2 * padded(config.n_outputs)),
        )
        self._scratch = Buffer(threads, scratch_bytes, np.uint8)

    def new_cache(self, capacity: int) -> KVCache:
        check_integer("a cache's capacity", capacity, 1, self.config.context_length)
        return PagedCache(self._pages, capacity)

    def fork(self, cache: KVCache, length: int, capacity: int) -> KVCache:
        protocol.check_fork(cache, length, capacity)
        with self._lock:
            return checked_cache(cache, self._pages.shape).fork(
                length, min(capacity, self.config.context_length)
            )

    def keep_branch(self, cache: KVCache, root: int, branch: Sequence[int]) -> None:
        check_integer("a branch's end", root + max(branch), 0, cache.length - 1)
        with self._lock:
            written = self._written(cache)
            for depth, output in enumerate(branch):
                if output > depth:
                    written.reserve(root + depth, cache.length)
                    written.move(root + output, root + depth)
            cache.length = root + len(branch)

    def cache_bytes(self, capacity: int) -> int:
        return ceil_div(capacity, PAGE) * self._pages.shape.bytes

    def available_bytes(self) -> int:
        return available_memory()

    def draft(self, tokens: int | None = None) -> Engine | None:
        return None

    def logits(self, runs: Sequence[Run], vocabulary: int | None = None) -> list[Logits]:
        vocabulary = min(vocabulary or self.config.n_outputs, self.config.n_outputs)
        predictions: list[Logits] = []
        with self._lock:
            for group in self._passes(runs, self._model.body):
                predictions += head.predict(self._model, self._run_head, group, vocabulary)
        return predictions

    def score(
        self, runs: Sequence[Run], targets: Sequence[int], top: int = 0, groups: Floats | None = None
    ) -> Scores:
        vocabulary = self.config.n_outputs
        protocol.check_targets(runs, targets, self.config)
        check_integer("top", top, 0, vocabulary)
        n_groups = 0 if groups is None else len(groups)
        members = Buffer(n_groups, vocabulary)
        members.array[:, :vocabulary] = groups if n_groups else 0
        target_ids = np.array(targets, np.int64)
        results = np.empty((len(targets), 2 + n_groups + 2 * top), np.float32)
        done = 0
        with self._lock:
            for group in self._passes(runs, self._model.body):
                rows = slice(done, done + sum(run.outputs for run in group))
                head.score(self._model, self._run_head, target_ids[rows], top, members, results[rows])
                done = rows.stop
        group_logprobs, top_logprobs, top_ids = np.split(results[:, 2:], [n_groups, n_groups + top], axis=1)
        return Scores(results[:, 1], top_ids.view(np.int32), top_logprobs, group_logprobs, results[:, 0])

    def hidden_states(self, runs: Sequence[Run], layer: int) -> Floats:
        protocol.check_layer(runs, layer, self.config)
        states = np.empty((sum(run.outputs for run in runs), self.config.emb_dim), np.float32)
        done = 0
        with self._lock:
            for group in self._passes(runs, self._model.hidden_states(layer)):
                outputs = sum(run.outputs for run in group)
                states[done : done + outputs] = self._model.x.array[:outputs, : self.config.emb_dim]
                done += outputs
        return states

    def _passes(self, runs: Sequence[Run], body: Program) -> Iterator[Sequence[Run]]:
        """Run the body on as many runs as fit its buffers, and yield them while their outputs are there."""
        protocol.check_runs(runs, self.config)
        first = rows = 0
        for end, run in enumerate(runs):
            if rows + len(run.tokens) > self._max_rows:
                yield self._run_body(body, runs[first:end])
                first = end
                rows = 0
            rows += len(run.tokens)
        if rows:
            yield self._run_body(body, runs[first:])

    def _run_body(self, body: Program, runs: Sequence[Run]) -> Sequence[Run]:
        tokens: list[int] = []
        outputs = 0
        for index, run in enumerate(runs):
            ancestors = self._ancestors_of(run, outputs) if run.parents else 0
            place = self._place(run.cache, len(run.tokens)) if run.cache else _NO_CACHE
            self._spans[index] = Span(
                first_row=len(tokens),
                rows=len(run.tokens),
                first_output=outputs,
                outputs=run.outputs,
                ancestors=ancestors,
                start=place.start,
                pages=place.pages,
                originals=place.originals,
                copied=place.copied,
            )
            tokens.extend(run.tokens)
            outputs += run.outputs
        self._model.tokens[: len(tokens)] = tokens
        splits = attention.query_splits(max(len(run.tokens) for run in runs))
        current = Pass(len(tokens), outputs, self._scratch.rows, self._spans_address, len(runs), splits)
        self._run(body, current)
        for run in runs:
            if run.cache is not None:
                run.cache.length += len(run.tokens)
        return runs

    def _ancestors_of(self, run: Run, first_output: int) -> int:
        """Write down which of a tree's rows each one may see, and give the address."""
        masks = [1]
        for output, parent in enumerate(run.parents, 1):
            masks.append(masks[parent] | 1 << output)
        self._ancestors[first_output : first_output + len(masks)] = masks
        return self._ancestors_address + first_output * self._ancestors.itemsize

    def _written(self, cache: KVCache) -> PagedCache:
        """The pages that this runner writes for a cache."""
        return checked_cache(cache, self._pages.shape)

    def _place(self, cache: KVCache, count: int) -> CacheSlot:
        """Make room in a cache for `count` more tokens."""
        paged = self._written(cache)
        paged.reserve(paged.length, paged.length + count)
        if paged.half_copy:
            paged.half_copy.length = min(paged.half_copy.length, paged.length)
        return CacheSlot(paged.length, paged.table_address, originals=0, copied=0)

    def _run_head(self, program: Program, row_indices: Sequence[int], vocabulary: int) -> None:
        self._model.row_indices[: len(row_indices)] = row_indices
        rows = len(row_indices)
        self._run(program, Pass(rows, outputs=rows, scratch=self._scratch.rows, vocabulary=vocabulary))

    def _run(self, program: Program, current: Pass, steps: range | None = None) -> None:
        """Run a program, or some of its steps."""
        steps = range(len(program.steps)) if steps is None else steps
        stride = program.steps.itemsize
        self._model.current[0] = current
        first = program.address + steps.start * stride
        shared_pool(self._threads).run(run_steps, self._task_function, first, len(steps), stride)


def checked_cache(cache: KVCache, shape: PageShape) -> PagedCache:
    """`cache`, if its pages have this shape."""
    if not isinstance(cache, PagedCache) or cache.pool.shape != shape:
        raise ArgumentError("that cache was made by another engine")
    return cache
