"""Runs a user's module for a moment, and leaves it as it was."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpt2kit.errors import CheckpointError


@dataclass
class Call:
    """What went into a layer and what came out, in float32 on the CPU. None if it was not such a tensor."""

    input: Tensor | None = None
    output: Tensor | None = None


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Afterwards every layer is in the mode that it was in."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextmanager
def replacing_weights(module: nn.Module, replacement: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside this `with`, each parameter holds what `replacement` returns for it."""
    originals = {parameter: parameter.data for parameter in module.parameters()}
    try:
        for parameter in originals:
            with torch.inference_mode(parameter.is_inference()):  # the two must be of one kind
                parameter.data = replacement(parameter).detach()
        yield
    finally:
        for parameter, original in originals.items():
            parameter.data = original


@contextmanager
def made_comparable(module: nn.Module) -> Iterator[None]:
    """For runs that are to be compared: in float32 or better, uncompiled, and sparing the user's seed."""
    device = next(module.parameters()).device
    with ExitStack() as stack:
        stack.enter_context(evaluating(module))
        stack.enter_context(replacing_weights(module, lambda weight: weight.to(_at_least_float32(weight))))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        for device_type in {"cpu", device.type}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def own_generator() -> torch.Generator:
    """Random numbers that are the same at every call, and that do not move the user's seed."""
    return torch.Generator("cpu").manual_seed(0)


def run_recorded(
    module: nn.Module, token_ids: Tensor, layers: Iterable[nn.Module]
) -> dict[nn.Module, list[Call]]:
    """Run the module, and return the calls of each of `layers` in order. A layer's hooks count as its own."""
    calls: dict[nn.Module, list[Call]] = defaultdict(list)
    running: list[nn.Module] = []

    def enter(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running.append(layer)
        calls[layer].append(Call(input=_copy_of((*args, *kwargs.values()))))

    def leave(layer: nn.Module, _: Any, output: Any) -> None:
        running.pop()
        calls[layer][-1].output = _copy_of(output)

    with ExitStack() as hooks:
        for layer in set(layers):
            hooks.enter_context(layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(leave))
        try:
            module(token_ids.to(next(module.parameters()).device, copy=True))
        except Exception as error:  # the user's code may raise anything
            path = next((path for path, layer in module.named_modules() if [layer] == running[-1:]), "")
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise CheckpointError(
                f"{type(module).__name__} cannot be run on token ids of shape {list(token_ids.shape)}, "
                f"for which it should return logits: {path or 'its forward'} raised {cause}"
            ) from error
    return calls


def _copy_of(value: Any) -> Tensor | None:
    """The first tensor in a layer's arguments or result. Copied, because later steps may work in place."""
    if isinstance(value, Mapping):  # transformers' outputs
        value = value.get("logits", tuple(value.values()))
    if isinstance(value, tuple | list):
        value = next(iter(value), None)
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to("cpu", torch.float32, copy=True)
    return None


def _at_least_float32(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)
