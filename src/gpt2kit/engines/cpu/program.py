"""The transformer, as programs for the executor. Read `Transformer._body` beside `model.py`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.config import GPTConfig
from gpt2kit.engines.cpu import executor
from gpt2kit.engines.cpu.packing import HEAD
from gpt2kit.engines.cpu.quantization import ROUGH_HEAD
from gpt2kit.kernels import linear
from gpt2kit.kernels.attention import Attention
from gpt2kit.kernels.isa import CACHE_LINE
from gpt2kit.kernels.microkernel import FLOAT32, INT4, INT8
from gpt2kit.kernels.norm import Norm
from gpt2kit.kernels.quantize import Activations
from gpt2kit.kernels.records import Rows, dtype_of, padded
from gpt2kit.system.disk_cache import Arrays
from gpt2kit.system.memory import aligned_zeros

HEAD_ROWS = 96  # logits exist for this many tokens at a time
_EPILOGUES = {"gelu_tanh": linear.GELU_TANH, "gelu": linear.GELU, "relu": linear.RELU}
_DTYPES = {operation: dtype_of(operation) for operation in executor.OPERATIONS}
_NO_WEIGHTS = linear.Weights(0, 0, 0, 0, 0, 0, 0)


def address(array: NDArray) -> int:
    return array.ctypes.data


class Buffer:
    """A row for each token of a pass. Rows that are never used take no memory."""

    def __init__(self, count: int, width: int, dtype: type = np.float32) -> None:
        self.width = width
        # One more cache line a row, or the rows of a tile would compete for the same cache sets.
        length = padded(width) + CACHE_LINE // np.dtype(dtype).itemsize
        self.array = aligned_zeros(count * length, dtype).reshape(count, length)
        self.rows = Rows(address(self.array), self.array.strides[0])


class Operation(NamedTuple):
    arguments: Any  # a record from `executor.OPERATIONS`
    outputs_only: bool = False
    reads: tuple[str, Buffer] | None = None  # a linear layer's name and input, for calibration


class Program:
    """Operations, written to memory as the executor's steps."""

    def __init__(self, operations: Iterable[Operation], current: NDArray) -> None:
        self.operations = list(operations)
        self.arguments = [np.array([op.arguments], _DTYPES[type(op.arguments)]) for op in self.operations]
        self.steps = np.zeros(len(self.operations), dtype_of(executor.Step))
        for i, op in enumerate(self.operations):
            kind = executor.OPERATIONS.index(type(op.arguments))
            self.steps[i] = executor.Step(kind, address(self.arguments[i]), op.outputs_only, address(current))
        self.address = address(self.steps)


class Transformer:
    """The programs for one set of weights, and the buffers that they work in."""

    def __init__(
        self, config: GPTConfig, weights: Arrays, format: int, cache_format: int, max_rows: int
    ) -> None:
        self._config = config
        self._weights = weights
        self._format = format
        self._cache_format = cache_format
        width = config.emb_dim
        self._x = Buffer(max_rows, width)  # the residual stream
        self._qkv = Buffer(max_rows, 3 * width)
        self._attended = Buffer(max_rows, width)
        self._inner = Buffer(max_rows, config.inner_dim)
        input_type = np.float32 if format == FLOAT32 else np.int8
        self._inputs = {size: Buffer(max_rows, size, input_type) for size in (width, config.inner_dim)}
        self._scales = np.zeros(max_rows, np.float32)
        self._sums = np.zeros(max_rows, np.int32)

        # What the caller fills in before a program runs, and reads after it.
        self.current = np.zeros(1, dtype_of(executor.Pass))
        self.tokens = np.zeros(max_rows, np.int64)
        self.picks = np.zeros(HEAD_ROWS, np.int64)  # which of the body's outputs the head works on
        self.requests = np.zeros(HEAD_ROWS, dtype_of(executor.Request))
        self.logits = Buffer(HEAD_ROWS, config.n_outputs)
        self.ids = Buffer(HEAD_ROWS, config.n_outputs, np.int32)
        self.counts = np.zeros(HEAD_ROWS, np.int64)
        self.sampled = np.zeros(HEAD_ROWS, np.int32)

        self.body = Program(self._body(), self.current)
        self.head = list(self._linear(HEAD, self._x, self.logits, linear.STORE, address(self.picks)))
        self.predict = Program([*self.head, self._predict(_NO_WEIGHTS)], self.current)
        if format == INT8:
            self.predict_roughly = Program(self._rough_head(), self.current)

    def _body(self) -> Iterator[Operation]:
        config, x = self._config, self._x
        tables = address(self._weights["tok_emb"]), address(self._weights["pos_emb"])
        yield Operation(executor.Embed(address(self.tokens), *tables, padded(config.emb_dim), x.rows))
        for layer in range(config.n_layers):
            # Once the last block has its keys and values, only the rows that need a prediction matter.
            is_last = layer == config.n_layers - 1
            yield from self._linear(f"{layer}.qkv", x, self._qkv, linear.STORE)
            shape = config.n_heads, config.head_dim, layer
            yield Operation(
                Attention(self._qkv.rows, *shape, self._cache_format, is_last, self._attended.rows)
            )
            if is_last:
                yield Operation(executor.Gather(x.rows, padded(config.emb_dim)))
            for operation in (
                *self._linear(f"{layer}.attn_out", self._attended, x, linear.ADD),
                *self._linear(f"{layer}.mlp_up", x, self._inner, _EPILOGUES[config.activation]),
                *self._linear(f"{layer}.mlp_down", self._inner, x, linear.ADD),
            ):
                yield operation._replace(outputs_only=is_last)

    def _linear(
        self, name: str, source: Buffer, out: Buffer, epilogue: int, picks: int = 0
    ) -> Iterator[Operation]:
        """A linear layer. Whatever reads the residual stream reads it through a layer norm."""
        has_norm = source is self._x
        ready = self._inputs[source.width] if has_norm or self._format != FLOAT32 else source
        x = Activations(self._format, ready.rows, address(self._scales), address(self._sums))
        if ready is not source:
            gain, shift = (address(self._weights[f"{name}.{part}"]) for part in ("gain", "shift"))
            yield Operation(
                Norm(source.rows, picks, source.width, has_norm, self._config.norm_eps, gain, shift, x)
            )
        weights = self._matrix(name, self._format, source.width, out.width)
        yield Operation(linear.Linear(x, weights, epilogue, out.rows), reads=(name, ready))

    def _matrix(self, name: str, format: int, inputs: int, outputs: int) -> linear.Weights:
        def part(suffix: str) -> int:
            return address(self._weights[f"{name}.{suffix}"])

        scales, sums = (0, 0) if format == FLOAT32 else (part("scales"), part("sums"))
        return linear.Weights(
            format, part("weights"), padded(inputs), padded(outputs), part("bias"), scales, sums
        )

    def _predict(self, rescoring: linear.Weights) -> Operation:
        x = self.head[-1].arguments.x
        results = self.ids.rows, address(self.counts), address(self.sampled)
        return Operation(executor.Predict(self.logits.rows, address(self.requests), x, rescoring, *results))

    def _rough_head(self) -> Iterator[Operation]:
        """A 4-bit head shortlists the likely tokens for half the reading; the 8-bit one scores just those."""
        norm, head = self.head
        rough = self._matrix(ROUGH_HEAD, INT4, self._config.emb_dim, self._config.n_outputs)
        yield norm
        yield Operation(head.arguments._replace(weights=rough))
        yield self._predict(
            head.arguments.weights._replace(address=address(self._weights[f"{HEAD}.columns"]))
        )
