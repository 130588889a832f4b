"""Stand-ins for two of PyTorch's operations, for bfloat16 on a CPU. The arithmetic is autocast's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def attend(dropout: nn.Dropout, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Causal attention as plain products, which run over twice as fast here as the fused call."""
    time, head_dim = queries.shape[-2:]
    future = queries.new_full((time, time), -torch.inf).triu(1)
    scores = torch.baddbmm(future, queries.flatten(0, 1), keys.flatten(0, 1).mT, alpha=head_dim**-0.5)
    return (dropout(scores.softmax(-1)) @ values.flatten(0, 1)).view(queries.shape)


class LinearLayers(TorchFunctionMode):
    """Within it, weights are rounded afresh for the backward pass, where autocast keeps a copy of each."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.linear:
            return function(*args, **kwargs or {})
        x, weight, bias = args
        return _Linear.apply(x.flatten(0, -2).bfloat16(), weight, bias).unflatten(0, x.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return F.linear(x, weight.bfloat16(), None if bias is None else bias.bfloat16())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        to_x, to_weight, to_bias = ctx.needs_input_grad
        return (
            upstream @ weight.bfloat16() if to_x else None,
            upstream.T @ x if to_weight else None,
            upstream.sum(0) if to_bias else None,
        )
