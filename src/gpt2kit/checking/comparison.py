"""Compares what each part of a module computed with what GPT-2's would have, from the same input.

The module is traced twice. The first trace, with its own weights, finds the parts. The second is the one
that is compared, and has random weights in their place, because a module's own can hide a mistake: a new
layer norm's scale is all ones, so it does not show whether the scale is applied.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.checking import mistakes
from gpt2kit.checking.mistakes import Arrangement, AttentionSearch, Expected, Mask, Scaling
from gpt2kit.checking.parts import Kind, Part, Parts, enclosing_call, first_trace, own_call
from gpt2kit.checking.tracing import Layer, Tracer, hooked_layers, relative_difference, run, tolerance_on
from gpt2kit.config import GPTConfig
from gpt2kit.errors import CheckpointError
from gpt2kit.model import ACTIVATIONS

# The size of the numbers that a layer norm is given. Their variance is so small that its eps shows.
_SMALL = 0.01
_DROPOUT = "dropout is left on in eval mode: make an nn.Dropout in __init__, or pass training=self.training"


@dataclass
class Settings:
    """What the module is held to. A setting that is None is taken from the first part that shows it."""

    n_heads: int | None = None
    activation: str | None = None
    norm_eps: float | None = None
    scales_by_width: bool | None = None  # Karpathy's lecture divides scores by the root of the whole width
    causal: bool = True
    transformers: dict[str, Any] = field(default_factory=dict)  # its config, which may scale the scores too


@dataclass
class Finding:
    """What was found out about one of the module's layers."""

    part: str = ""  # what it was found to be
    difference: float = 0.0
    problems: list[str] = field(default_factory=list)


class Comparison:
    """Traces a module and compares it, part by part.

    Attributes:
        parts: What the first trace found, with the module's own weights.
        findings: By the path of each layer, in the order of running. "" is the module's own forward.
        arrangements: For each attention in turn, where its queries, keys and values lie, if that was found.
    """

    @torch.autocast("cpu", enabled=False)
    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self.module = module
        self.settings = settings
        self.tolerance = tolerance_on(module)
        self.findings: dict[str, Finding] = {}
        self.arrangements: list[Arrangement | None] = []
        self._search = AttentionSearch(self.tolerance)

        first, x = first_trace(module)
        self.parts = Parts(module, first)
        self.piece = self.parts.piece
        self.weights = _random_weights(self.parts)
        size = {"activation": 2, Kind.NORM: _SMALL, "block": _SMALL}.get(self.piece, 1)
        self.input = (x + 0.3) * size if x.is_floating_point() else x  # with a mean that is not 0
        self._trace = Tracer(first.length, needs_matrices=False)
        self.output = run(module, self.input, self.weights, self._trace)

        misplaced = list(self.parts.order_problems())
        self.is_in_order = not misplaced
        for path, problem in [*self.parts.unused_problems(first.layers), *misplaced]:
            self.add(path, problem=problem)
        for call in self._trace.dropouts:
            self.add(call.path, problem=_DROPOUT)
        self._follow(Parts(module, self._trace, self.piece).found)
        self.add("", self.piece)

    @property
    def problems(self) -> dict[str, str]:
        """What is wrong with each layer that is not right, by its path."""
        return {path: "; ".join(found.problems) for path, found in self.findings.items() if found.problems}

    def add(self, path: str, part: str = "", difference: float = 0, problem: str | None = None) -> None:
        """Note a finding. A layer takes its place in the order at its first problem, or else as it ends."""
        finding = self.findings.setdefault(path, Finding())
        if not finding.problems:
            self.findings[path] = self.findings.pop(path)
        finding.part = part or finding.part
        finding.difference = max(difference, finding.difference)
        if problem and problem not in finding.problems:
            finding.problems.append(problem)

    def _follow(self, parts: list[Part]) -> None:
        """Go through the parts as GPT-2 would. `x` is always what the next one should be given."""
        root = self._trace.calls[0]
        x = Expected(root.input)
        if self.piece == "activation" and self.problems:  # it has unused weights, so it is some other layer
            return
        if self.piece == "activation":
            x = self._activation(root.input, root.output)
        elif not parts:  # a layer norm with neither a scale nor a shift
            x = self._norm(Layer("norm", [], frozenset(), [root]), x, root.output)
        while parts:
            first, *rest = parts
            if self.is_in_order and first.kind is Kind.NORM and rest and rest[0].kind is Kind.ATTENTION:
                x, parts = self._block(parts[:4], x), parts[4:]
            else:
                x, parts = self._part(first, "", x, next(iter(rest), None)), rest
        if self.parts.found and self.parts.found[-1].kind is Kind.HEAD:
            results = (x.tensor.softmax(1), x.tensor.log_softmax(1))
            guesses = [("it returns probabilities, not logits", result) for result in results]
            x = Expected(x.tensor, guesses, "it should return the output head's logits as they are")
        self._handed_on("", root.output, x)

    def _block(self, parts: list[Part], x: Expected) -> Expected:
        call = own_call([layer for part in parts for layer in part.layers])
        path = call.path if call else ""
        x = block_input = self._handed_on("", call.input if call else None, x)
        for norm, sublayer in (parts[:2], parts[2:]):
            shortcut = self._handed_on(path, norm.input, x)
            normalised = self._part(norm, path, shortcut, sublayer)
            result = self._part(sublayer, path, normalised)
            x = mistakes.shortcut(sublayer.kind, result, shortcut, normalised, block_input)
        x = self._handed_on(path, call.output if call else None, x)
        self.add(path, "block")
        return x

    def _part(self, part: Part, caller: str, x: Expected, following: Part | None = None) -> Expected:
        first, path = part.layers[0], self.parts.path_of(part.layers)
        has_unknown_input = part.kind is Kind.NORM and part.input is None and not self.is_in_order
        if part.kind is Kind.UNKNOWN or has_unknown_input:
            return x  # nothing says what it should give
        x = self._handed_on(caller, part.input, x)
        output = part.call.output if part.call else None
        if part.kind is Kind.TOKENS:
            scaled = first.output * math.sqrt(first.output.shape[1])
            x = Expected(first.output, [("the embeddings are multiplied by sqrt(emb_dim)", scaled)])
        elif part.kind is Kind.POSITIONS:
            advice = "it is given the wrong positions: they run from 0 to the number of tokens less 1"
            self._compare(path, first.output, Expected(first.weight[: len(first.output)].cpu(), (), advice))
            x = Expected(x.tensor + first.output, [(words, y + first.output) for words, y in x.guesses])
        elif part.kind is Kind.NORM:
            if not part.call and following and self.is_in_order:  # it is known by what the next part reads
                output = following.input
            x = self._compare(path, output, self._norm(first, x, output))
        else:
            for layer in [layer for layer in part.layers if layer.attends] or [first]:
                self._compare(path, layer.input, x)
            if part.kind is Kind.ATTENTION:
                self._attention(part, path)
            elif part.kind is Kind.FEED_FORWARD:
                self._feed_forward(part, path)
            if part.layers[-1].attends:  # it has no output projection
                x = Expected(enclosing_call(part.layers).output)
            else:
                x = self._compare(path, output, mistakes.after_linear(first.input, part.layers[-1].output))
        if part.call or part.kind in (Kind.TOKENS, Kind.POSITIONS):
            self.add(path, part.kind)
        return x

    def _handed_on(self, path: str, theirs: Tensor | None, expected: Expected) -> Expected:
        """Compare what one part hands to the next, unless they are out of order and nothing is expected."""
        if theirs is not None and (expected.tensor is None or not self.is_in_order):
            return Expected(theirs)
        return self._compare(path, theirs, expected)

    def _compare(self, path: str, theirs: Tensor | None, expected: Expected) -> Expected:
        """Compare one of the module's tensors with what it should be, if the trace saw that tensor.

        The module's own tensor is returned, right or wrong. The next part is then compared on the input that
        it really got, so a mistake is reported where it is made, and not again in every later layer.
        """
        if theirs is None:
            return expected
        # A model may compute only the last token's logits, as nanoGPT's does.
        rows = slice(-1 if len(theirs) == 1 and self.piece == "model" else 0, None)
        if expected.tensor.isfinite().all():  # otherwise an earlier mistake has left nothing to compare
            tolerance = self.tolerance * expected.share_of_tolerance
            difference, problem = relative_difference(theirs, expected.tensor[rows]), None
            if difference > tolerance:
                fitting = (
                    w for w, y in expected.guesses if relative_difference(theirs, y[rows]) <= tolerance
                )
                problem = next(fitting, None) or self._other_cause(path, expected.advice)
            self.add(path, difference=difference, problem=problem)
        return Expected(theirs)

    def _other_cause(self, path: str, advice: str) -> str:
        return "a hook changes its result" if hooked_layers(self.module.get_submodule(path)) else advice

    def _norm(self, layer: Layer, given: Expected, output: Tensor | None) -> Expected:
        x, call = given.tensor, layer.calls[-1]
        is_own = len(call.layers) <= 1  # the norm has a module to itself
        attributes = [*vars(call.module).values(), *call.module.buffers()] if is_own else []
        has_plain_vector = any(isinstance(a, Tensor) and a.numel() == x.shape[1] for a in attributes)
        if layer.weight is None:
            self.add(call.path, problem="the learned scale is not applied: multiply by an nn.Parameter")
        if layer.bias is None and is_own and (len(list(call.module.parameters())) > 1 or has_plain_vector):
            self.add(call.path, problem="the learned shift is not added: add an nn.Parameter")
        scale = torch.ones(1, device="cpu") if layer.weight is None else layer.weight.cpu()
        shift = torch.zeros(1, device="cpu") if layer.bias is None else layer.bias.cpu()

        stored_numbers = [value for value in attributes if isinstance(value, float)]
        possible_eps = [GPTConfig.norm_eps, 1e-6, *stored_numbers]
        if output is not None and output.shape == x.shape:
            possible_eps.append(mistakes.measured_eps(x, output, scale, shift))
            if self.settings.norm_eps is None:
                results = {eps: F.layer_norm(x, x.shape[1:], eps=eps) * scale + shift for eps in possible_eps}
                self.settings.norm_eps = self._first_fitting(output, results)
        eps = GPTConfig.norm_eps if self.settings.norm_eps is None else self.settings.norm_eps
        return mistakes.layer_norm(given, scale, shift, eps, possible_eps)

    def _activation(self, x: Tensor, output: Tensor) -> Expected:
        results = {name: make()(x) for name, make in ACTIVATIONS.items()}
        self.settings.activation = self.settings.activation or self._first_fitting(output, results)
        return mistakes.activation(x, results, self.settings.activation)

    def _first_fitting(self, output: Tensor, results: dict[Any, Tensor]) -> Any:
        """The first setting that gives `output`. If none does, GPT-2's, which is the first of all."""
        fitting = (key for key, y in results.items() if relative_difference(output, y) < self.tolerance / 10)
        return next(fitting, next(iter(results)))

    def _feed_forward(self, part: Part, path: str) -> None:
        up, down = part.layers
        self._name(up, path, "linear layer")
        between = [call for call in self._trace.calls if call.sources == {up} and not call.layers]
        call = next((call for call in between if not isinstance(call.module, nn.Dropout | nn.Identity)), None)
        hidden = self._compare(path, call.input if call else None, Expected(up.output))
        activated = self._activation(hidden.tensor, call.output if call else down.input)
        if call:  # the activation has a module to itself
            activated = self._compare(call.path, call.output, activated)
            self.add(call.path, "activation")
        self._compare(path, down.input, activated)
        self._name(down, path, "linear layer")
        if down.output.shape != up.input.shape:
            self.add(path, problem="its output is not as wide as its input")

    def _attention(self, part: Part, path: str) -> None:
        settings = self.settings
        layers, last = [layer for layer in part.layers if layer.attends], part.layers[-1]
        self.arrangements.append(None)
        if last.attends and self.piece != Kind.ATTENTION:
            return  # its lack of an output projection has been reported
        gathered = enclosing_call(layers).output if last.attends else last.input
        if {layer.output.shape[0] for layer in layers} != {len(gathered)} or (
            sum(layer.output.shape[1] for layer in layers) != 3 * gathered.shape[1]
        ):
            self.add(path, problem="it needs queries, keys and values, each as wide as its heads joined")
            return
        columns = torch.cat([layer.output for layer in layers], dim=1)
        if not columns.isfinite().all():
            return
        n_softmaxes = sum(heads for sources, heads in self._trace.softmaxes if sources <= set(layers))
        found = self._search.find(columns, gathered, n_softmaxes, layers[0].input.shape[1], self._scale)
        if found.arrangement is None:
            advice = "it is not GPT-2's attention: softmax(queries @ keys.T / sqrt(head_dim) + mask) @ values"
            self.add(path, difference=found.difference, problem=self._other_cause(path, advice))
            return

        self.arrangements[-1] = found.arrangement
        roles = part.roles(found.arrangement)
        for layer in layers:
            self._name(layer, path, ", ".join(role for role in roles if layer in roles[role]))
        if not last.attends:
            self._name(last, path, "output projection")
        if settings.scales_by_width is None:
            settings.scales_by_width = Scaling.BY_WIDTH in found.mistakes
        allowed: dict[str, bool] = {
            Scaling.BY_WIDTH: settings.scales_by_width,
            Mask.NONE: not settings.causal,
        }
        problems = [words for words in found.mistakes if not allowed.get(words)]
        settings.n_heads = settings.n_heads or found.arrangement.n_heads
        if found.arrangement.n_heads != settings.n_heads:
            problems.append(f"it has {found.arrangement.n_heads} heads, and should have {settings.n_heads}")
        difference = found.difference if problems or not found.mistakes else 0
        self.add(path, difference=difference, problem="; ".join(problems))
        window = max(
            (len(layer.weight) for layer in self.parts.layers if layer.kind == "positions"), default=0
        )
        call = None if problems or self.arrangements[2:] else part.call  # two will do, as a long text is slow
        if call and has_short_reach(call.module, window, gathered.shape[1], self.weights):
            self.add(path, problem="the last token of a full window cannot see the first")

    def _scale(self, head_dim: int) -> float:
        """What should multiply the scores of the attention at hand. transformers has two switches for it."""
        stated = self.settings.transformers
        scale = head_dim**-0.5 if stated.get("scale_attn_weights", True) else 1
        return scale / len(self.arrangements) if stated.get("scale_attn_by_inverse_layer_idx") else scale

    def _name(self, layer: Layer, outer: str, role: str) -> None:
        """List a linear layer that has a module to itself."""
        if (call := own_call([layer])) and call.path != outer:
            self.add(call.path, role)


def has_short_reach(attention: nn.Module, window: int, width: int, weights: dict[Tensor, Tensor]) -> bool:
    """Whether it attends only to the latest tokens, as a sliding window does. No short text shows that."""
    if window <= 16:
        return False
    # The last of many equal tokens gets what it would alone, unless it sees the two odd ones at the start.
    x = torch.randn(2, width, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    text = torch.cat([3 * x[:1], -3 * x[:1], x[1:].expand(window - 2, width)])
    try:
        last, alone = (run(attention, tokens[None], weights)[0, -1:] for tokens in (text, x[1:]))
    except CheckpointError:  # it takes other arguments too
        return False
    return relative_difference(last, alone) < 1e-5


def _random_weights(parts: Parts) -> dict[Tensor, Tensor]:
    """Weights with which mistakes show: norms are given small numbers, and softmax and GELU ones near 1."""
    noise = torch.Generator("cpu").manual_seed(1)
    spreads: dict[Tensor, float] = {}
    weights: dict[Tensor, Tensor] = {}
    for part in parts.found:
        for layer in part.layers:
            adds_to_stream = len(part.layers) > 1 and layer is part.layers[-1] and not layer.attends
            spread = _SMALL if adds_to_stream or layer.kind != "linear" else 1
            spread /= math.sqrt(layer.input.shape[1]) if layer.kind == "linear" else 1
            largest = max(parameter.numel() for parameter in layer.parameters)
            for parameter in layer.parameters:
                if layer.kind == "norm":
                    weights[parameter] = 0.5 + torch.rand(parameter.shape, generator=noise, device="cpu")
                elif layer.kind != "unknown":  # the smaller ones are biases, or LoRA's matrices
                    spreads.setdefault(parameter, spread if parameter.numel() == largest else 0.3 * spread)
    # To spare time and memory, the weights of one size are overlapping slices of the same random numbers.
    drawn: dict[tuple[int, float], Tensor] = {}
    for i, (parameter, spread) in enumerate(spreads.items()):
        count = parameter.numel()
        if (count, spread) not in drawn:
            numbers = torch.randn(count + 16 * len(spreads), generator=noise, device="cpu")
            drawn[count, spread] = numbers.mul_(spread).to(parameter.device)
        weights[parameter] = drawn[count, spread][16 * i :][:count].view(parameter.shape)
    return {parameter: weight.to(parameter.device) for parameter, weight in weights.items()}
