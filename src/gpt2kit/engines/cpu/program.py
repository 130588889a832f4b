"""The transformer, as programs for the executor. Read `Transformer._body` beside `model.py`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.config import GPTConfig
from gpt2kit.engines.cpu import executor
from gpt2kit.engines.cpu.packing import FINAL_NORM, HEAD
from gpt2kit.engines.cpu.quantization import INT4_HEAD
from gpt2kit.kernels import bigrams, linear
from gpt2kit.kernels.attention import AppendKV, Attention, uncached_bytes
from gpt2kit.kernels.isa import CACHE_LINE
from gpt2kit.kernels.microkernel import FLOAT32, INT4, INT8, INT16
from gpt2kit.kernels.norm import Norm
from gpt2kit.kernels.quantize import Activations
from gpt2kit.kernels.records import Rows, dtype_of, padded
from gpt2kit.system.disk_cache import Arrays
from gpt2kit.system.memory import aligned_zeros

HEAD_ROWS = 96  # logits exist for this many tokens at a time
_EPILOGUES = {"gelu_tanh": linear.GELU_TANH, "gelu": linear.GELU, "relu": linear.RELU}
_DTYPES = {operation: dtype_of(operation) for operation in executor.OPERATIONS}
_NO_WEIGHTS = linear.PackedMatrix(FLOAT32, address=0, inputs=0, outputs=0, bias=0, scales=0, sums=0)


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
        self._held: dict[str, NDArray] = {}  # keeps alive the weights that programs point to
        self._format = format
        width = config.emb_dim
        self.x = Buffer(max_rows, width)  # the residual stream
        self._qkv = Buffer(max_rows, 3 * width)
        self._attended = Buffer(max_rows, width)
        self._uncached = Buffer(config.n_heads, uncached_bytes(max_rows, config.head_dim), np.uint8)
        self._inner = Buffer(max_rows, config.inner_dim)
        input_type = {FLOAT32: np.float32, INT16: np.int16, INT8: np.int8}[format]
        self._inputs = {size: Buffer(max_rows, size, input_type) for size in (width, config.inner_dim)}
        self._scales = np.zeros(max_rows, np.float32)
        self._sums = np.zeros(max_rows, np.int32)
        self._offsets = np.zeros(HEAD_ROWS, np.float32)

        # What the caller fills in before a program runs, and reads after it.
        self.current = np.zeros(1, dtype_of(executor.Pass))
        self.tokens = np.zeros(max_rows, np.int64)
        self.row_indices = np.zeros(HEAD_ROWS, np.int64)  # which of the body's outputs the head works on
        self.requests = np.zeros(HEAD_ROWS, dtype_of(executor.LogitsRequest))
        self.logits = Buffer(HEAD_ROWS, config.n_outputs)
        self.ids = Buffer(HEAD_ROWS, config.n_outputs, np.int32)
        self.counts = np.zeros(HEAD_ROWS, np.int64)
        self.sampled = np.zeros(HEAD_ROWS, np.int32)
        self.bigrams = bigrams.empty_table(config.vocab_size)

        self.body = Program(self._body(config.n_layers, cache_format), self.current)
        self.head = list(self._linear(HEAD, self.x, self.logits, linear.STORE))
        self.predict = Program([*self.head, self._predict(_NO_WEIGHTS)], self.current)
        self.predict_with_int4 = Program(self._int4_head(), self.current) if format == INT8 else None

    def hidden_states(self, layer: int) -> Program:
        """A program that leaves the outputs' states after `layer` blocks at the front of `x`."""
        operations = list(self._body(layer, FLOAT32))  # keys and values are not kept, so need no rounding
        if layer == self._config.n_layers:
            gain, shift = map(self._address, FINAL_NORM)
            out = Activations(FLOAT32, self.x.rows, scales=0, sums=0, offsets=0)
            norm = Norm(self.x.rows, self.x.width, self._config.norm_eps, gain, shift, out)
            operations.append(Operation(norm, outputs_only=True))
        return Program(operations, self.current)

    def _body(self, n_layers: int, cache_format: int) -> Iterator[Operation]:
        config = self._config
        x = self.x
        tables = self._address("tok_emb.weight"), self._address("pos_emb.weight")
        gather = Operation(executor.Gather(x.rows, padded(config.emb_dim)))
        yield Operation(executor.Embed(address(self.tokens), *tables, padded(config.emb_dim), x.rows))
        if n_layers == 0:
            yield gather
        for layer in range(n_layers):
            # Once the last block has its keys and values, only the rows that need a prediction matter.
            is_last = layer == n_layers - 1
            yield from self._linear(f"{layer}.qkv", x, self._qkv, linear.STORE)
            attention = Attention(
                qkv=self._qkv.rows,
                heads=config.n_heads,
                head_dim=config.head_dim,
                layer=layer,
                format=cache_format,
                outputs_only=is_last,
                out=self._attended.rows,
                uncached=self._uncached.rows,
            )
            yield Operation(AppendKV(attention))
            yield Operation(attention)
            if is_last:
                yield gather
            for operation in (
                *self._linear(f"{layer}.attn_out", self._attended, x, linear.ADD),
                *self._linear(f"{layer}.mlp_up", x, self._inner, _EPILOGUES[config.activation]),
                *self._linear(f"{layer}.mlp_down", self._inner, x, linear.ADD),
            ):
                yield operation._replace(outputs_only=is_last)

    def _linear(self, name: str, source: Buffer, out: Buffer, epilogue: int) -> Iterator[Operation]:
        """A linear layer. Whatever reads the residual stream reads it through a layer norm."""
        has_norm = source is self.x
        ready = self._inputs[source.width] if has_norm or self._format != FLOAT32 else source
        mean_column = self._address(f"{name}.mean_column")
        offsets = address(self._offsets) if mean_column else 0
        x = Activations(self._format, ready.rows, address(self._scales), address(self._sums), offsets)
        if ready is not source:
            norm = Norm(
                x=source.rows,
                width=source.width,
                epsilon=self._config.norm_eps,
                gain=self._address(f"{name}.gain"),
                shift=self._address(f"{name}.shift"),
                out=x,
                normalises=has_norm,
                row_indices=address(self.row_indices) if name == HEAD else 0,
                mean_column=mean_column,
            )
            yield Operation(norm)
        weights = self._matrix(name, self._format, source.width, out.width)
        yield Operation(linear.Linear(x, weights, epilogue, out.rows), reads=(name, ready))

    def _matrix(self, name: str, format: int, inputs: int, outputs: int) -> linear.PackedMatrix:
        panels, *vectors = (self._address(f"{name}.{part}") for part in ("weights", "bias", "scales", "sums"))
        return linear.PackedMatrix(format, panels, padded(inputs), padded(outputs), *vectors)

    def _address(self, name: str) -> int:
        """0 for an array that this precision does not have."""
        if name not in self._held and name in self._weights:
            self._held[name] = self._weights[name]
        return address(self._held[name]) if name in self._held else 0

    def _predict(self, rescoring: linear.PackedMatrix) -> Operation:
        predict = executor.Predict(
            logits=self.logits.rows,
            requests=address(self.requests),
            x=self.head[-1].arguments.x,
            rescoring=rescoring,
            bigrams=address(self.bigrams),
            ids=self.ids.rows,
            counts=address(self.counts),
            tokens=address(self.sampled),
        )
        return Operation(predict)

    def _int4_head(self) -> Iterator[Operation]:
        """A 4-bit head shortlists the likely tokens for half the reading; the 8-bit one scores just those."""
        norm, head = self.head
        int4 = self._matrix(INT4_HEAD, INT4, self._config.emb_dim, self._config.n_outputs)
        yield norm
        yield Operation(head.arguments._replace(weights=int4._replace(bias=head.arguments.weights.bias)))
        yield self._predict(head.arguments.weights._replace(address=self._address(f"{HEAD}.columns")))
