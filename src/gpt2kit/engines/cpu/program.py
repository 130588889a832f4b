"""The transformer, as lists of steps for the kernels. Read `_body` beside `model.py`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.config import GPTConfig
from gpt2kit.engines.cpu.packing import HEAD, padded
from gpt2kit.engines.cpu.quantization import ROUGH_HEAD
from gpt2kit.kernels import records as r
from gpt2kit.kernels.gemm import FLOAT32, INT4, INT8
from gpt2kit.kernels.isa import LANES
from gpt2kit.system.disk_cache import Arrays
from gpt2kit.system.memory import aligned_zeros

HEAD_ROWS = 96  # logits exist for this many tokens at a time
_ACTIVATIONS = {"gelu_tanh": r.GELU_TANH, "gelu": r.GELU, "relu": r.RELU}

Step = dict[str, Any]


class Rows:
    """A buffer with a row for each token of a pass. Pages that are never used take no memory."""

    def __init__(self, count: int, width: int, dtype: type = np.float32) -> None:
        self.width, self.columns = width, padded(width)
        # One more cache line a row, or the rows of a tile would compete for the same cache sets.
        length = self.columns + 4 * LANES // np.dtype(dtype).itemsize
        self.array = aligned_zeros(count * length, dtype).reshape(count, length)

    def as_source(self) -> Step:
        return {"source": self.array, "source_stride": self.array.strides[0], "width": self.columns}

    def as_target(self) -> Step:
        return {"target": self.array, "target_stride": self.array.strides[0], "columns": self.columns}


class Program(NamedTuple):
    steps: list[Step]  # these keep alive the arrays that the table points to
    table: NDArray
    address: int

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Program":
        steps = list(steps)
        addresses = {id(x): x for step in steps for x in step.values() if isinstance(x, np.ndarray)}
        address_of = {key: array.ctypes.data for key, array in addresses.items()}
        fields = [[step.get(field, 0) for field in r.STEP.names or ()] for step in steps]
        table = np.array([tuple(address_of.get(id(x), x) for x in row) for row in fields], r.STEP)
        return cls(steps, table, table.ctypes.data)


class Transformer:
    """The programs for one set of weights, exact or quantised, and the buffers that they work in."""

    def __init__(self, config: GPTConfig, weights: Arrays, cache_kind: int, max_rows: int) -> None:
        self._config, self._weights, self._cache_kind = config, weights, cache_kind
        self.quantised = f"{HEAD}.scales" in weights
        width = config.emb_dim
        self._x, self._normed, self._attended = (Rows(max_rows, width) for _ in range(3))
        self._qkv, self._inner = Rows(max_rows, 3 * width), Rows(max_rows, config.inner_dim)
        self._bytes = {size: Rows(max_rows, size, np.int8) for size in (width, config.inner_dim)}
        self._row_scales, self._row_sums = np.zeros(max_rows, np.float32), np.zeros(max_rows, np.int32)
        self.logits = Rows(HEAD_ROWS, config.n_outputs)
        self.picks = np.zeros(HEAD_ROWS, np.int64)  # which of the body's outputs the head works on

        self.body = Program.of(self._body())
        head = list(self._linear(HEAD, self._x, self.logits, r.STORE, picks=self.picks))
        on_logits = {"outputs_only": True, **self.logits.as_target()}
        narrow, choose, summarise = ({"operation": o, **on_logits} for o in (r.NARROW, r.CHOOSE, r.SUMMARISE))
        self.predict, self.summarise = Program.of([*head, narrow, choose]), Program.of([*head, summarise])
        if self.quantised:
            prepare, project = head
            rough = project | self._matrix(ROUGH_HEAD) | {"kind": INT4}
            rescore = project | on_logits | {"operation": r.RESCORE, "weights": weights[f"{HEAD}.rows"]}
            self.predict_best = Program.of([prepare, rough, narrow, rescore, choose])

    def _body(self) -> Iterator[Step]:
        config, x, weights = self._config, self._x, self._weights
        yield {
            "operation": r.EMBED,
            "weights": weights["tok_emb"],
            "bias": weights["pos_emb"],
            **x.as_target(),
        }
        for layer in range(config.n_layers):
            # Once the last block has its keys and values, only the rows that need a prediction matter.
            last = layer == config.n_layers - 1
            yield from self._linear(f"{layer}.qkv", x, self._qkv, r.STORE)
            yield self._attention(layer) | {"outputs_only": last}
            if last:
                yield {"operation": r.GATHER, **x.as_target()}
            for step in (
                *self._linear(f"{layer}.mix", self._attended, x, r.ADD),
                *self._linear(f"{layer}.widen", x, self._inner, _ACTIVATIONS[config.activation]),
                *self._linear(f"{layer}.narrow", self._inner, x, r.ADD),
            ):
                yield step | {"outputs_only": last}

    def _attention(self, layer: int) -> Step:
        shape = {"layer": layer, "heads": self._config.n_heads, "width": self._config.emb_dim}
        rows = self._qkv.as_source() | self._attended.as_target()
        return {"operation": r.ATTEND, "kind": self._cache_kind, **rows, **shape}

    def _linear(self, name: str, source: Rows, target: Rows, finish: int, picks: Any = 0) -> Iterator[Step]:
        """A projection. Whatever reads `x` reads it through a layer norm."""
        has_norm = source is self._x
        kind = INT8 if self.quantised else FLOAT32
        common = {"kind": kind, "row_scales": self._row_scales, "row_sums": self._row_sums}
        if has_norm or self.quantised:
            ready = self._bytes[source.width] if self.quantised else self._normed
            yield {
                "operation": r.PREPARE,
                **common | source.as_source() | ready.as_target(),
                "width": source.width,
                "picks": picks,
                "epsilon": self._config.norm_eps if has_norm else -1,
                "scales": self._weights[f"{name}.gain"],
                "bias": self._weights[f"{name}.shift"],
            }
            source = ready
        rows = source.as_source() | target.as_target()
        yield {"operation": r.PROJECT, "name": name, "finish": finish, **common | rows | self._matrix(name)}

    def _matrix(self, name: str) -> Step:
        parts = ("weights", "bias", "scales", "column_sums") if self.quantised else ("weights", "bias")
        return {part: self._weights[f"{name}.{part}"] for part in parts}
