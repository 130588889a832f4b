"""Faster stand-ins for three of PyTorch's operations on a CPU: linear layers, GELU and attention.

With `torch.int16`, a linear layer's three matrix products are quantized, and all else stays float32.
With `torch.bfloat16`, the arithmetic is autocast's.
"""

import ctypes
import sys
import threading
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gpt2kit.kernels.matmul import Product, matmul_int16, workspace_bytes
from gpt2kit.kernels.records import padded
from gpt2kit.kernels.thread_pool import BorrowedPool, Pool, shared_pool
from gpt2kit.kernels.training import HEAD_DIMS, attention, attention_gradients, gelu, softmax_in_place

_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(
    sys.platform, "libtorch_cpu.so"
)


class CpuOperations(TorchFunctionMode):
    """Within it, a model's calls reach the stand-ins. Any call that they do not cover is left to PyTorch."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_int16 = self.dtype == torch.int16
        if function is F.linear and len(args) == 3:
            x, weight, bias = args
            rows = x.flatten(0, -2) if is_int16 else x.flatten(0, -2).bfloat16()
            return _Linear.apply(rows, weight, bias, self.dtype).unflatten(0, x.shape[:-1])
        if function is F.gelu and is_int16 and kwargs == {"approximate": "tanh"}:
            return _Gelu.apply(args[0].contiguous())
        if function is F.scaled_dot_product_attention and kwargs.keys() == {"dropout_p", "is_causal"}:
            queries, keys, values = args
            is_ordinary = kwargs["is_causal"] and queries.shape == keys.shape == values.shape
            if is_ordinary and not is_int16:
                return _unfused_attention(queries, keys, values, kwargs["dropout_p"])
            if is_ordinary and has_attention_kernel(queries.shape[-1], kwargs["dropout_p"]):
                return _Attention.apply(queries, keys, values)
        return function(*args, **kwargs)


def has_attention_kernel(head_dim: int, dropout: float) -> bool:
    return head_dim in HEAD_DIMS and not dropout


def matmul(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    add_to: Tensor | None = None,
    keep_sums: bool = False,
) -> Tensor:
    """a @ b + bias, multiplied in `dtype`, on any device that has it.

    Args:
        a, b: Matrices of any sizes and strides. A transposed view costs nothing.
        dtype: With int16 the result is float32, and otherwise it has this type.
        bias: Added to every row.
        add_to: A matrix that the result is added to, and that is then returned.
        keep_sums: In int16, round the rows of `a` so that they keep their sums.
    """
    if dtype != torch.int16:
        out = F.linear(a.to(dtype), b.T.to(dtype), None if bias is None else bias.to(dtype))
        return out if add_to is None else add_to.add_(out)
    (m, k), (_, n) = a.shape, b.shape
    if not (a.dtype == b.dtype == torch.float32 and b.shape[0] == k):  # the kernel sees only addresses
        raise RuntimeError(f"cannot multiply {a.dtype} {tuple(a.shape)} by {b.dtype} {tuple(b.shape)}")
    width = padded(n)  # the kernel writes whole panels
    if add_to is not None and not (n == width and add_to.is_contiguous()):
        return add_to.add_(matmul(a, b, dtype, bias, keep_sums=keep_sums))
    a = a if 1 in a.stride() and not keep_sums else a.contiguous()
    b = b if 1 in b.stride() else b.contiguous()
    bias = None if bias is None else bias.contiguous()
    out = a.new_empty(m, width) if add_to is None else add_to
    pool = _pool()
    workspace = a.new_empty(workspace_bytes(m, k, n, pool.threads) // 4)
    operands = (
        a.data_ptr(),
        4 * a.stride(0),
        4 * a.stride(1),
        b.data_ptr(),
        4 * b.stride(0),
        4 * b.stride(1),
    )
    results = (0 if bias is None else bias.data_ptr(), out.data_ptr(), add_to is not None, keep_sums)
    matmul_int16(Product(m, k, n, *operands, *results, workspace.data_ptr()), pool)
    return out if n == width else out[:, :n]


def softmax_and_logsumexp(logits: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Of each row of what `matmul` gave in this `dtype`. The logits may be overwritten."""
    if dtype == torch.int16:
        return logits, torch.from_numpy(softmax_in_place(_array(logits), _pool()))
    softmax = logits.softmax(1, torch.float32)
    return softmax.to(logits.dtype), logits.amax(1) - softmax.amax(1).log()


class _Linear(Function):
    """It rounds the weight afresh for the backward pass, where autocast keeps a copy of the whole model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.dtype = dtype
        return matmul(x, weight.T, dtype, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        d_bias = d_out.sum(0) if wants_bias else None
        d_weight = matmul(d_out.T, x, ctx.dtype) if wants_weight else None
        d_x = matmul(d_out, weight, ctx.dtype) if wants_x else None
        return d_x, d_weight, d_bias, None


class _Gelu(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.from_numpy(gelu(_array(x), _pool()))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        [x] = ctx.saved_tensors
        return torch.from_numpy(gelu(_array(x), _pool(), _array(d_out.contiguous())))


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys, values)
        return torch.from_numpy(attention(_array(queries), _array(keys), _array(values), _pool()))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        queries, keys, values = map(_array, ctx.saved_tensors)
        gradients = attention_gradients(queries, keys, values, _array(d_out), _pool())
        return tuple(map(torch.from_numpy, gradients))


def _unfused_attention(queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
    """Plain products, which in bfloat16 run over twice as fast as the fused call."""
    time, head_dim = queries.shape[-2:]
    future = queries.new_full((time, time), -torch.inf).triu(1)
    scores = torch.baddbmm(future, queries.flatten(0, 1), keys.flatten(0, 1).mT, alpha=head_dim**-0.5)
    return (F.dropout(scores.softmax(-1), dropout) @ values.flatten(0, 1)).view(queries.shape)


def _array(x: Tensor) -> Any:
    return x.detach().numpy()


def _pool() -> Pool:
    """PyTorch's own threads. They spin after each operation, so another pool's would fight them for cores."""
    threads = torch.get_num_threads()
    return _borrowed_pool(threads, threading.get_ident()) if torch_parallel_for() else shared_pool(threads)


@lru_cache(8)
def _borrowed_pool(threads: int, caller: int) -> Pool:
    """Such a pool serves one calling thread, so each caller has its own."""
    return BorrowedPool(threads, torch_parallel_for())


@cache
def torch_function(name: str) -> Any:
    """A C function of PyTorch's library, or of one that it links to, such as OpenMP. None if it is absent."""
    try:
        return getattr(ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / _TORCH_LIBRARY)), name)
    except (OSError, AttributeError):
        return None


@cache
def torch_parallel_for() -> Any:
    """From PyTorch's stable C interface, which has had it since 2.10; otherwise None."""
    if not (function := torch_function("torch_parallel_for")):
        return None
    function.argtypes = [ctypes.c_int64] * 5
    return lambda threads, callback, argument: function(0, threads, 1, callback, argument)
