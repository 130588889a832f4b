"""GPT-2's GELU and its gradient, over a whole array, for training. A task is a run of its values."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.kernels.compiler import kernel, task_function
from gpt2kit.kernels.elementwise import exp, gelu_tanh
from gpt2kit.kernels.intrinsics import Address, floats
from gpt2kit.kernels.isa import LANES
from gpt2kit.kernels.records import ceil_div, dtype_of, padded, reader
from gpt2kit.kernels.simd import Vector, fma, store
from gpt2kit.kernels.thread_pool import Pool
from gpt2kit.kernels.transpose import load_first
from gpt2kit.system.memory import aligned_empty

_VALUES_PER_TASK = 2**15
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class Gelu(NamedTuple):
    x: Address
    d_out: Address  # if the gradient is wanted
    out: Address  # padded
    size: int


_RECORD = dtype_of(Gelu)
_read = reader(Gelu)


@kernel
def _slope(x: Vector) -> Vector:
    """gelu(x) = x * s, where s = sigmoid(u) and u is a cubic in x. Its slope is s + x * s * (1 - s) * u'."""
    squared = x * x
    s = 1.0 / (1.0 + exp(x * fma(squared, -_CUBIC, -_LINEAR)))
    return fma(x * fma(squared, 3 * _CUBIC, _LINEAR), s * (1.0 - s), s)


def _task(record: Address, task: int, thread: int) -> None:
    op = _read(record, 0)
    for i in range(task * _VALUES_PER_TASK, min(op.size, (task + 1) * _VALUES_PER_TASK), LANES):
        x = load_first(floats(op.x) + i, op.size - i)
        if op.d_out:
            store(floats(op.out) + i, load_first(floats(op.d_out) + i, op.size - i) * _slope(x))
        else:
            store(floats(op.out) + i, gelu_tanh(x))


def gelu(x: NDArray[np.float32], pool: Pool, d_out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
    """gelu(x), or given the gradient of that, the gradient of `x`. The arrays are contiguous."""
    out = aligned_empty(padded(x.size), np.float32)
    op = Gelu(x.ctypes.data, 0 if d_out is None else d_out.ctypes.data, out.ctypes.data, x.size)
    record = np.array(op, _RECORD)
    pool.run_tasks(task_function(_task), record.ctypes.data, ceil_div(x.size, _VALUES_PER_TASK))
    return out[: x.size].reshape(x.shape)
