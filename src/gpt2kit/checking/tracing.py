"""Runs someone's module without changing it, and records how it uses its weights.

No name is read here. Every torch function that the module calls is watched, and a *layer* is noted wherever
a weight meets a tensor that came from the input: a lookup is an embedding, a matrix product is a linear
layer, and a product with a vector is a layer norm's scale. So `nn.Linear`, `x @ W` and `einsum` look alike.
"""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpt2kit.errors import CheckpointError

# torch's names for its functions, less any underscores around them
_PRODUCTS = {"linear", "matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "dot"}
_SUMS, _SCALINGS = {"add", "iadd", "radd"}, {"mul", "imul", "rmul"}
_DIVISIONS = {"div", "truediv"}  # a layer norm may be written as scale / deviation * (x - mean)
_CONVERSIONS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}  # they read only their first tensor


@dataclass(eq=False)
class Layer:
    """One use of weights. Inputs and outputs are [tokens, features], in float32 on the CPU."""

    kind: Literal["tokens", "positions", "norm", "linear", "unknown"]
    parameters: list[Tensor]
    sources: frozenset["Layer"]  # the layers that its input was computed from, with no other in between
    calls: list["Call"]  # the modules that were running, outermost first
    input: Any = None
    output: Any = None
    weight: Any = None  # a table, a scale, or a matrix as [out, in]
    bias: Any = None
    attends: bool = False  # whether its output goes into attention, as queries, keys or values


@dataclass(eq=False)
class Call:
    """One call of a module, its hooks included. An input or output that is no tensor of floats is None."""

    path: str  # as in `named_modules`
    module: nn.Module
    sources: frozenset[Layer]
    input: Any
    output: Any = None
    layers: list[Layer] = field(default_factory=list)  # those that ran during it


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Afterwards every layer is in the mode that it was in."""
    modes = {layer: layer.training for layer in module.modules()}
    for layer in modes:  # not module.eval(), which in some LoRA layers rewrites the weights
        layer.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def run(
    module: nn.Module,
    x: Tensor,
    weights: Mapping[Tensor, Tensor] | None = None,
    tracer: "Tracer | None" = None,
) -> Tensor:
    """The module's result for `x`: in eval mode, in float32, uncompiled, and sparing the user's seed.

    `weights` gives stand-ins for some of its parameters. The module itself is left as it was.
    """
    device = next(module.parameters(), x).device
    with ExitStack() as stack:
        for layer in module.modules():  # a forward may store things on `self`, such as a KV cache
            for attributes in (vars(layer), layer._buffers):
                stack.callback(_restore, attributes, dict(attributes))
        stack.enter_context(evaluating(module))
        stack.enter_context(torch.set_grad_enabled(x.requires_grad))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        for device_type in {"cpu", device.type}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        given = x.to(device, torch.float32 if x.is_floating_point() else None, copy=True)
        buffers = {buffer: buffer.clone() for buffer in module.buffers()}
        if tracer:  # before the stand-ins hide which parameters are frozen
            tracer.masks = set(filter(_is_mask, module.parameters()))
        stack.enter_context(_StandIns({**buffers, **(weights or {})}))
        try:
            if tracer:
                stack.enter_context(tracer.watching(module, given))
            if (result := _first_floats(module(given))) is not None:
                return result.to("cpu", torch.float32)
        except Exception as error:  # the user's code may raise anything
            running = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
            paths = {id(layer): path for path, layer in module.named_modules()}
            where = [paths[id(layer)] for layer in running if id(layer) in paths] or [""]
            cause = " ".join(f"{where[-1] or 'its forward'} raised {type(error).__name__}: {error}".split())
            what = "vectors" if x.is_floating_point() else "token ids"
            if "required positional argument" in cause:
                cause += ". Check a function that supplies them, such as lambda x: layer(x, mask)"
            raise CheckpointError(
                f"{type(module).__name__} cannot be run on {what} of shape {list(x.shape)}: {cause}"
            ) from error
    raise CheckpointError(f"{type(module).__name__} returns no tensor of floats: return its result first")


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(saved)


class _StandIns(TorchFunctionMode):
    """Gives each torch function float32 stand-ins for the module's tensors, so that none is touched."""

    def __init__(self, stand_ins: dict[Tensor, Tensor]) -> None:
        self.stand_ins = stand_ins

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_replaced(args, self._stand_in), **_replaced(kwargs or {}, self._stand_in))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor not in self.stand_ins and not isinstance(tensor, nn.Parameter):
            return tensor
        if tensor not in self.stand_ins:  # vectors are copied, in case the module changes them in place
            self.stand_ins[tensor] = tensor.detach().clone() if tensor.squeeze().ndim < 2 else tensor.detach()
        if self.stand_ins[tensor].is_floating_point():
            self.stand_ins[tensor] = self.stand_ins[tensor].float()
        return self.stand_ins[tensor]


class Tracer(TorchFunctionMode):
    """Pass one to `run`, with one text of `length` tokens. Afterwards it holds the `layers` and `calls`."""

    def __init__(self, length: int, needs_matrices: bool = True) -> None:
        self.length = length
        self.needs_matrices = needs_matrices  # without them, no time is spent on measuring any
        self.calls: list[Call] = []  # in the order in which they began; the first is the whole module's
        self.layers: list[Layer] = []
        self.softmaxes: list[tuple[frozenset[Layer], int]] = []  # the sources of each, and its heads
        self.dropouts: list[Call] = []  # the calls that applied dropout, though they are in eval mode
        self.result_sources: frozenset[Layer] = frozenset()
        self.activations: dict[Tensor, frozenset[Layer]] = {}  # what came from the input, with its sources
        self.masks: set[Tensor] = set()  # parameters that are no weights
        self._weights: dict[Tensor, list[Tensor]] = {}  # what came from parameters alone, such as W.T
        self._running: list[Call] = []
        self._paused = False

    @contextmanager
    def watching(self, module: nn.Module, x: Tensor) -> Iterator[None]:
        self._input = x
        self.activations[x] = frozenset()
        with ExitStack() as stack:
            for path, layer in module.named_modules():
                enter = partial(self._enter, path)
                stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(self._leave))
            with self:
                yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").strip("_")
        if self._paused:
            return function(*args, **kwargs)
        if name == "multi_head_attention_forward":
            # torch reports nn.MultiheadAttention as one step. A copy that does not report itself shows more.
            names = function.__globals__ | {"has_torch_function": lambda _: False}
            with self:
                return FunctionType(function.__code__, names, argdefs=function.__defaults__)(*args, **kwargs)
        if (name == "dropout" and kwargs.get("training") and kwargs.get("p")) or kwargs.get("dropout_p"):
            self.dropouts.append(self._running[-1])
            kwargs["p" if name == "dropout" else "dropout_p"] = 0.0  # so that all else can still be compared

        tensors = _tensors_in((args, kwargs))[: 1 if name in _CONVERSIONS else None]
        weights = [
            t for t in tensors if t in self._weights or (isinstance(t, nn.Parameter) and t not in self.masks)
        ]
        inputs = [t for t in tensors if t in self.activations and t.is_floating_point()]
        parameters = [p for t in weights for p in self._weights.get(t, [t])]
        sources = frozenset().union(*(self.activations[t] for t in inputs))
        result = function(*args, **kwargs)
        outputs = [t for t in _tensors_in(args[0] if name == "setitem" else result) if t.is_floating_point()]
        if not outputs:
            return result

        # What came from weights alone is still a weight, and what came from the input is an activation.
        layer = Layer("unknown", parameters, sources, list(self._running))
        if weights and name in ("embedding", "getitem", "index_select") and any(map(self._is_text, tensors)):
            layer.kind, layer.weight, layer.output = "tokens", weights[0].detach(), self._rows(outputs[0])
            sources = self._note(layer)
        elif weights and inputs:
            redo = partial(_call_with, function, args, kwargs, inputs[0])
            layer = self._classify(layer, name, inputs, weights, outputs[0], redo)
            # A bias may be added after the shortcut, whose sources must then not be forgotten.
            sources = sources if layer in self.layers else self._note(layer)
        elif weights:
            self._weights |= dict.fromkeys(outputs, parameters)
            return result
        elif inputs:
            self._look_for_attention(name, inputs, outputs[0], sources)
        else:
            return result
        for output in outputs:
            self._weights.pop(output, None)
            self.activations[output] = sources
        return result

    def _classify(
        self, layer: Layer, name: str, inputs: list[Tensor], weights: list[Tensor], result: Tensor, redo: Any
    ) -> Layer:
        """The layer that this use of weights is. It may complete an earlier one, as a bias does.

        `redo` calls the same function again on another input.
        """
        latest = max(layer.sources, key=self.layers.index, default=layer)
        weight, second = weights[0].detach(), weights[1].detach() if weights[1:] else None
        output = self._rows(result)
        if name in _PRODUCTS and len(inputs) == 1:
            matrix, bias = (second, weight) if name == "addmm" and second is not None else (weight, second)
            layer.input, layer.output = self._rows(inputs[0]), output
            if matrix.numel() == layer.input.shape[1] * output.shape[1]:
                layer.kind = "linear"
                if name in ("linear", "addmm") and matrix.ndim == 2:
                    layer.weight, layer.bias = matrix if name == "linear" else matrix.T, bias
                else:
                    self._measure(layer, redo, inputs[0])
        elif name in ("layer_norm", "rms_norm") and weight.ndim == 1:
            layer.kind, layer.input = "norm", self._rows(inputs[0])
            layer.weight, layer.bias = weight, second
        elif name in _SUMS and latest.kind == "tokens" and layer.parameters[0].ndim > 1:
            layer.kind, layer.output = "positions", self._rows(weight.expand_as(result))
            layer.weight = layer.parameters[0].detach().flatten(end_dim=-2)
        elif name in _SUMS | _SCALINGS | _DIVISIONS and weight.numel() == output.shape[1]:
            # A vector completes the layer before it, if that lacks one and the same module is still running.
            # Otherwise it begins a layer norm that is written out by hand.
            role = "bias" if name in _SUMS else "weight"
            goes_on = latest is not layer and latest.calls[: len(layer.calls)] == layer.calls
            kinds = ("linear", "norm") if role == "bias" else ("norm",)
            if goes_on and latest.kind in kinds and getattr(latest, role) is None:
                latest.parameters += layer.parameters
                layer = latest
            else:
                layer.kind = "norm"
            setattr(layer, role, weight.flatten())
            if layer.kind == "linear":
                layer.output = layer.output + weight.flatten().cpu()
        return layer

    def _note(self, layer: Layer) -> frozenset[Layer]:
        self.layers.append(layer)
        return frozenset([layer])

    def _look_for_attention(
        self, name: str, inputs: list[Tensor], result: Tensor, sources: frozenset[Layer]
    ) -> None:
        """Only attention multiplies two activations as matrices, or has a number for each pair of tokens."""
        is_fused = name == "scaled_dot_product_attention"
        is_pairwise = result.shape.count(self.length) > 1
        weighs_values = name in _SCALINGS and any(layer.attends for layer in sources)
        if is_fused or is_pairwise or weighs_values or (name in _PRODUCTS and len(inputs) > 1):
            for layer in sources:
                layer.attends = layer.kind == "linear"
        if is_fused and result.shape[-2] == self.length:
            self.softmaxes.append((sources, result.shape[:-2].numel()))
        elif is_pairwise and name == "softmax":
            self.softmaxes.append((sources, result.numel() // self.length**2))

    def _enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._paused:
            with self._pause():
                x = _first_floats((*args, *kwargs.values()))
                call = Call(path, module, self.activations.get(x, frozenset()), self._rows(x))
            self.calls.append(call)
            self._running.append(call)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        if not self._paused:
            with self._pause():
                call = self._running.pop()
                output = _first_floats(result)
                call.output = self._rows(output)
                call.layers = [layer for layer in self.layers if call in layer.calls]
                if isinstance(result, Tensor) and len(args) == 1 and self._is_adapted(call, args[0]):
                    self.activations[result] = self._merge(call, args[0])
                self.result_sources = self.activations.get(output, frozenset())

    def _is_adapted(self, call: Call, x: Tensor) -> bool:
        """Whether a module is one linear function made of several side by side, as a layer with LoRA is."""
        if call.input is None or any(layer.kind != "linear" or layer.attends for layer in call.layers):
            return False
        if sum(layer.sources == call.sources for layer in call.layers) < 2:
            return False
        # A linear f has f(-2x) = 3 f(0) - 2 f(x).
        at_zero, at_minus_two = (self._rows(call.module.forward(factor * x)) for factor in (0, -2))
        return relative_difference(at_minus_two, 3 * at_zero - 2 * call.output) < 1e-4

    def _merge(self, call: Call, x: Tensor) -> frozenset[Layer]:
        parameters = [parameter for layer in call.layers for parameter in layer.parameters]
        merged = Layer("linear", parameters, call.sources, [*self._running, call], call.input, call.output)
        self._measure(merged, call.module.forward, x)
        del self.layers[-len(call.layers) :]
        call.layers = [merged]
        return self._note(merged)

    def _measure(self, layer: Layer, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
        """Find a linear function's bias and matrix, however it keeps them.

        For a token of zeros it gives its bias. For a one-hot token it gives that plus a column of its matrix.
        """
        if self.needs_matrices:
            axis = x.shape.index(self.length) if self.length in x.shape else 0
            width = layer.input.shape[1]
            one_hots = torch.eye(width + 1, width).to(x).view(-1, *x.movedim(axis, 0).shape[1:])
            outputs = _as_rows(function(one_hots.movedim(0, axis)), width + 1)
            layer.weight = (outputs[:-1] - outputs[-1]).T
            layer.bias = outputs[-1] if outputs[-1].any() else None

    def _is_text(self, tensor: Tensor) -> bool:
        """Whether a tensor holds the token ids that the module was given."""
        is_ids = not tensor.is_floating_point() and not self._input.is_floating_point()
        return is_ids and tensor.flatten().tolist() == self._input.flatten().tolist()

    def _rows(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else _as_rows(tensor, self.length)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        yield
        self._paused = False


def _is_mask(parameter: Tensor) -> bool:
    """A causal mask may be stored as a frozen parameter. It holds only two different numbers."""
    is_frozen_matrix = not parameter.requires_grad and parameter.ndim > 1
    return is_frozen_matrix and len(parameter[..., -1].unique()) <= 2 and len(parameter.unique()) == 2


def hooked_layers(module: nn.Module) -> list[str]:
    """The paths of the layers that have a user's forward hook. A global hook counts as the root's."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return [""]
    # transformers' own hooks only collect outputs, and those of torch.nn.utils only compute a weight.
    return [
        path
        for path, layer in module.named_modules()
        for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
        if not str(getattr(hook, "__module__", "")).startswith(("transformers.", "torch.nn.utils."))
    ]


def tolerance_on(module: nn.Module) -> float:
    """The largest difference that rounding explains. It is more on a GPU that multiplies in TF32."""
    matrix = torch.randn(64, 64, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    on_device = matrix.to(next(module.parameters(), matrix).device)
    with torch.autocast(on_device.device.type, enabled=False):
        rounding = relative_difference((on_device @ on_device).cpu(), matrix.double() @ matrix.double())
    # One float32 layer differs by about 1e-6, and the subtlest usual mistakes by over 1e-4.
    return max(5e-5, 100 * rounding)


def _as_rows(tensor: Tensor, length: int) -> Tensor:
    """A copy of one text's tensor as [tokens, features], whichever of its axes is the `length` tokens'."""
    if length in tensor.shape:
        tensor = tensor.movedim(tensor.shape.index(length), 0).reshape(length, -1)
    return torch.atleast_2d(tensor).flatten(end_dim=-2).to("cpu", torch.float32, copy=True)


def relative_difference(theirs: Tensor, ours: Tensor) -> float:
    """The distance between two tensors' vectors as a share of their length, at the worst token."""
    if theirs.shape != ours.shape:
        return torch.inf
    distances = (theirs - ours).masked_fill(~theirs.isfinite() & ~ours.isfinite(), 0).norm(dim=-1)
    lengths = torch.maximum(theirs.nan_to_num(0, 0, 0).norm(dim=-1), ours.nan_to_num(0, 0, 0).norm(dim=-1))
    # No length counts as less than the median, so that a short vector's rounding is small.
    lengths = lengths.clamp_min(lengths.median()).clamp_min(1e-30)
    return (distances / lengths).nan_to_num(torch.inf, torch.inf).max().item()


def _call_with(function: Any, args: Any, kwargs: Any, old: Tensor, new: Tensor) -> Tensor:
    """The same call again, with one tensor changed."""
    args, kwargs = _replaced((args, kwargs), lambda tensor: new if tensor is old else tensor)
    return function(*args, **kwargs)


def _replaced(value: Any, replacement: Callable[[Tensor], Any]) -> Any:
    """Arguments with each tensor among them replaced, in lists and dicts too."""
    if isinstance(value, Tensor):
        return replacement(value)
    if type(value) is dict:
        return {key: _replaced(item, replacement) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return (list if isinstance(value, list) else tuple)(_replaced(item, replacement) for item in value)
    return value


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _replaced(value, found.append)
    return found


def _first_floats(value: Any) -> Any:
    """The first item of a module's arguments or results, if that is a tensor of floats."""
    if isinstance(value, Mapping):  # transformers' outputs
        value = value.get("logits", tuple(value.values()))
    if isinstance(value, tuple | list):
        value = next(iter(value), None)
    return value if isinstance(value, Tensor) and value.is_floating_point() else None
