"""Groups the layers that a module used into the parts of GPT-2, and says what is missing or left over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import cycle, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt2kit.checking.mistakes import Arrangement
from gpt2kit.checking.tracing import Call, Layer, Tracer, relative_difference, run
from gpt2kit.errors import CheckpointError

# Lengths of text to try, as a window may be short. They are unusual, as the tokens' axis is known by size.
_LENGTHS = (37, 13, 11, 7, 5, 4, 3, 2)

Problem = tuple[str, str]  # a module's path, and what is wrong with it


class Kind(StrEnum):
    TOKENS = "token embedding"
    POSITIONS = "position embedding"
    NORM = "layer norm"
    ATTENTION = "attention"
    FEED_FORWARD = "feed-forward"
    HEAD = "output head"
    UNKNOWN = "unknown"


@dataclass(eq=False)
class Part:
    """Layers that work together, in the order of running."""

    kind: Kind
    layers: list[Layer]

    @property
    def call(self) -> Call | None:
        """The module that is this part, unless the part is written inside a larger one."""
        return None if self.kind in (Kind.TOKENS, Kind.POSITIONS) else own_call(self.layers)

    @property
    def input(self) -> Tensor | None:
        """What it was given, if that was seen."""
        return self.call.input if self.call and self.call.input is not None else self.layers[0].input

    def roles(self, arrangement: Arrangement) -> dict[str, list[Layer]]:
        """Which of an attention's layers give its queries, its keys and its values."""
        layers = [layer for layer in self.layers if layer.attends]
        makers = torch.tensor([i for i, layer in enumerate(layers) for _ in layer.output[0].tolist()])
        thirds = ([layers[i] for i in third.unique().tolist()] for third in arrangement.split(makers))
        return dict(zip(("queries", "keys", "values"), thirds, strict=True))


def first_trace(module: nn.Module) -> tuple[Tracer, Tensor]:
    """Find an input that the module takes, by trying those that its weights' shapes suggest, and trace it."""
    _refuse_unusable(module)
    noise = torch.Generator("cpu").manual_seed(0)  # so that the user's seed does not move
    shapes = [parameter.shape for parameter in module.parameters() if parameter.ndim]
    widths = dict.fromkeys(size for shape in shapes for size in shape[:-3:-1] if size > 1)
    if not widths:  # an activation takes any width; a norm that lacks its parameters may still need its own
        kept = [getattr(value, "shape", value) for value in (*vars(module).values(), *module.buffers())]
        widths = dict.fromkeys(
            [64, *(n for shape in kept if isinstance(shape, tuple) for n in shape[-1:] if type(n) is int)]
        )
    tables = [layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)]
    n_ids = min(tables or [shape[-2] for shape in shapes if len(shape) > 1] or [1])

    def inputs() -> Iterator[Tensor]:
        for batch in ((1,), ()):  # the book's first attention takes no batch
            for length in sorted(_LENGTHS, key=lambda length: length in widths):
                for width in [] if tables else widths:
                    yield torch.randn((*batch, length, width), generator=noise, device="cpu")
                if batch and shapes:
                    yield sample_tokens(module, n_ids, length)

    failures = []
    for x in inputs():
        tracer = Tracer(x.shape[-2 if x.is_floating_point() else -1])
        try:
            run(module, x, tracer=tracer)
            if tracer.length != _LENGTHS[0]:  # wrong shapes may fit by chance at one length, but not at two
                run(module, x.narrow(-2 if x.is_floating_point() else -1, 1, tracer.length - 1))
            return tracer, x
        except CheckpointError as error:
            failures.append((len(tracer.activations), error))
    raise max(failures, key=lambda failure: failure[0])[1]  # the try that got furthest had the right input


def sample_tokens(module: nn.Module, n_ids: int, length: int) -> Tensor:
    """[1, length] token ids, the same at every call."""
    ids = torch.randint(n_ids, (1, length), generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    # transformers' classifiers answer for the last token that is not padding.
    if ids[0, -1].item() == getattr(getattr(module, "config", None), "pad_token_id", None):
        ids[0, -1] = (ids[0, -1] + 1) % n_ids
    return ids


def _refuse_unusable(module: nn.Module) -> None:
    known = set(module.modules())
    for path, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise CheckpointError(
                "a TorchScript module cannot be traced: give the module that it was made from"
            )
        if any(parameter.is_meta for parameter in layer.parameters(recurse=False)):
            raise CheckpointError("the model's tensors are on torch's meta device: load its weights first")
        if isinstance(layer, nn.Linear) and layer.in_features != layer.out_features == layer.weight.shape[-1]:
            raise CheckpointError(f"{path}.weight is transposed: nn.Linear keeps its weight as [out, in]")
        for name, value in vars(layer).items():
            if type(value) is list and any(isinstance(v, nn.Module) and v not in known for v in value):
                raise CheckpointError(
                    f"{path or type(module).__name__}.{name} is a plain list, whose layers torch will not "
                    "train, save or put in eval mode: make it an nn.ModuleList"
                )


class Parts:
    """The parts of GPT-2 that a trace shows.

    Attributes:
        found: Those that bear on the module's result, in the order of running.
        piece: What they add up to: "model", "block", "activation" or a `Kind`.
    """

    def __init__(self, module: nn.Module, tracer: Tracer, piece: str | None = None) -> None:
        self.module = module
        self.tracer = tracer
        self.found = _grouped(tracer)
        self.layers = [layer for part in self.found for layer in part.layers]
        self.piece = piece or self._identify()

    def _identify(self) -> str:
        kinds = {part.kind for part in self.found} - {Kind.UNKNOWN}
        # An unfinished model may not call its blocks yet, and is told so.
        if Kind.TOKENS in kinds and (len(kinds) > 2 or any(self.unused_problems(self.layers))):
            return "model"
        if kinds and Kind.TOKENS not in kinds:
            return kinds.pop() if len(kinds) == 1 else "block"
        root = self.tracer.calls[0]
        if not self.found and root.input is not None and not self.tracer.softmaxes:
            normalised = F.layer_norm(root.input, root.input.shape[-1:])
            return Kind.NORM if relative_difference(root.output, normalised) < 0.3 else "activation"
        names = ", ".join(self.name_of(part.layers[0]) for part in self.found[:4])
        raise CheckpointError(
            f"{type(self.module).__name__} is not a layer norm, GELU, attention, feed-forward, block or "
            f"model of GPT-2's: {f'{names} cannot be placed' if names else 'it uses no weights'}"
        )

    def name_of(self, layer: Layer) -> str:
        """What the module calls a layer's first parameter, less any `.weight`."""
        names = (name for name, weight in self.module.named_parameters() if weight is layer.parameters[0])
        return next(names, "a parameter that is made inside forward").removesuffix(".weight")

    def path_of(self, layers: Sequence[Layer]) -> str:
        """The path of the module that holds these layers."""
        if layers[0].kind == "positions":  # they were looked up earlier, and here they were only added
            name = self.name_of(layers[0])
            return name if name in dict(self.module.named_modules()) else name.rpartition(".")[0]
        return enclosing_call(layers).path

    def order_problems(self) -> Iterator[Problem]:
        """GPT-2's order is: embeddings; blocks of a norm, attention, a norm, a feed-forward; norm; head."""
        for layer in (part.layers[0] for part in self.found if part.kind is Kind.UNKNOWN):
            cause = {
                "tokens": "it is given the token ids, where GPT-2's second embedding is given positions",
                "linear": "GPT-2 has no linear layer at this point",
            }.get(layer.kind, "no part of GPT-2 uses such a weight in this way")
            yield layer.calls[-1].path, f"{self.name_of(layer)} cannot be placed: {cause}"
        if self.piece not in ("model", "block"):
            return
        parts = [part for part in self.found if part.kind is not Kind.UNKNOWN]
        sublayers = [part for part in parts if part.kind in (Kind.ATTENTION, Kind.FEED_FORWARD)]
        kinds = [part.kind for part in parts if part.kind not in (Kind.TOKENS, Kind.POSITIONS)]
        if self.piece == "model" and not any(part.kind is Kind.POSITIONS for part in parts):
            yield "", "the positions' embeddings are not added: GPT-2 learns them, in a second nn.Embedding"
        if kinds[:4] == [Kind.ATTENTION, Kind.NORM, Kind.FEED_FORWARD, Kind.NORM]:
            for part in sublayers:
                yield _caller(part), "the norms come after the layers: GPT-2's come before"
            return
        for before, part in pairwise([Part(Kind.UNKNOWN, []), *parts]):
            if (part in sublayers or part.kind is Kind.HEAD) and before.kind is not Kind.NORM:
                yield _caller(part), f"no layer norm with a learned scale comes before the {part.kind}"
            ends_block = part is parts[-1] and self.piece == "block"
            if part.kind is Kind.NORM and (before.kind is Kind.NORM or ends_block):
                name = self.name_of(part.layers[0])
                yield _caller(part), f"{name} cannot be placed: GPT-2 has no norm there"
            if part.kind is Kind.ATTENTION and part.layers[-1].attends:
                yield self.path_of(part.layers), "no linear layer (output projection) follows the heads"
        in_turn = zip(sublayers, cycle((Kind.ATTENTION, Kind.FEED_FORWARD)))
        misplaced = [part for part, kind in in_turn if part.kind is not kind]
        if misplaced or len(sublayers) % 2 or not sublayers:
            culprit, *_ = misplaced or sublayers[-1:] or parts
            yield _caller(culprit), "a block should run attention and then a feed-forward, once each"
        elif self.piece == "model" and kinds[-1] is Kind.FEED_FORWARD:
            yield "", "no layer norm and no output head follow the last block"

    def unused_problems(self, layers: list[Layer]) -> Iterator[Problem]:
        """Weights that are in none of `layers`. Each is blamed on the module that should have used it."""
        used = {parameter for layer in layers for parameter in layer.parameters} | self.tracer.masks
        called = {call.module for call in self.tracer.calls}

        def search(path: str, parent: nn.Module, caller: str) -> Iterator[Problem]:
            caller = path if parent in called else caller  # a list of layers is looped over, and never called
            for name, parameter in parent.named_parameters(path, recurse=False):
                if parameter not in used:
                    yield caller, f"it never uses {name}"
            for name, child in parent.named_children():
                inner = f"{path}.{name}".lstrip(".")
                if not used.isdisjoint(child.parameters()):
                    yield from search(inner, child, caller)
                elif list(child.parameters()):
                    yield caller, f"it never {'uses the result of' if child in called else 'calls'} {inner}"

        return search("", self.module, "")

    def tensors(self, arrangements: Sequence[Arrangement | None]) -> dict[str, tuple[Tensor, str]]:
        """A right model's weights under `GPTModel`'s names, each with the path of its module."""
        blocks = [f"trf_blocks.{i}" for i in range(len(arrangements))]
        in_blocks = [f"{block}.{name}" for block in blocks for name in ("norm1", "att", "norm2", "ff")]
        names = ["tok_emb", "pos_emb", *in_blocks, "final_norm", "out_head"]
        layers: dict[str, Layer] = {}
        for name, part in zip(names, self.found, strict=False):
            *firsts, last = part.layers
            if part.kind is Kind.FEED_FORWARD:
                layers |= {f"{name}.layers.0": firsts[0], f"{name}.layers.2": last}
            elif part.kind is Kind.ATTENTION and (arrangement := arrangements[in_blocks.index(name) // 4]):
                weights = arrangement.split(torch.cat([layer.weight.cpu() for layer in firsts]).T)
                joined = [torch.zeros_like(f.output[0]) if f.bias is None else f.bias.cpu() for f in firsts]
                biases = arrangement.split(torch.cat(joined))
                makers = [members[0] for members in part.roles(arrangement).values()]
                for i, role in enumerate(("query", "key", "value")):
                    bias = None if makers[i].bias is None else biases[i]
                    layers[f"{name}.W_{role}"] = replace(makers[i], weight=weights[i].T, bias=bias)
                layers[f"{name}.out_proj"] = last
            else:
                layers[name] = last
        found = {}
        for name, layer in layers.items():
            leaves = ("scale", "shift") if layer.kind == "norm" else ("weight", "bias")
            for leaf, tensor in zip(leaves, (layer.weight, layer.bias), strict=True):
                if tensor is not None:
                    found[f"{name}.{leaf}"] = (tensor.cpu(), self.path_of([layer]))
        # Without a head of its own, a model is read as if it used its embedding for one.
        return {"out_head.weight": (found["tok_emb.weight"][0], "")} | found


def _grouped(tracer: Tracer) -> list[Part]:
    needed = set(tracer.result_sources)
    for layer in reversed(tracer.layers):
        needed |= layer.sources if layer in needed else set()
    parts: list[Part] = []
    for layer in filter(needed.__contains__, tracer.layers):
        last = parts[-1] if parts else Part(Kind.UNKNOWN, [])
        follows = bool(layer.sources) and layer.sources <= set(last.layers)
        if layer.kind != "linear":
            parts.append(Part(Kind[layer.kind.upper()], [layer]))
        elif last.kind is Kind.ATTENTION and last.layers[-1].attends and follows != layer.attends:
            last.layers.append(layer)  # more queries, keys or values, or else the output projection
        elif last.kind is Kind.HEAD and follows and not layer.attends:  # what looked like a head goes on
            parts[-1] = Part(Kind.FEED_FORWARD, [*last.layers, layer])
        else:
            parts.append(Part(Kind.ATTENTION if layer.attends else Kind.HEAD, [layer]))

    # What is left over cannot be placed. There is one table of tokens, the largest, and one of positions.
    # Only a model has a head, at its end. A module with only one kind of part should have just one.
    tables = sorted((p for p in parts if p.kind is Kind.TOKENS), key=lambda p: len(p.layers[0].weight))
    heads = [part for part in parts if part.kind is Kind.HEAD and not (tables and part is parts[-1])]
    others = [part for part in parts if part not in heads and part.kind is not Kind.UNKNOWN]
    repeats = others[1:] if len({part.kind for part in others}) == 1 else []
    positions = [part for part in parts if part.kind is Kind.POSITIONS]
    for part in (*tables[:-1], *positions[1:], *heads, *repeats):
        part.kind = Kind.UNKNOWN
    return parts


def enclosing_call(layers: Sequence[Layer]) -> Call:
    """The innermost module that ran all of these layers."""
    return [call for call in layers[0].calls if call in layers[-1].calls][-1]


def own_call(layers: Sequence[Layer]) -> Call | None:
    """The module that ran these layers and no others, if there is one."""
    call = enclosing_call(layers)
    return call if len(call.layers) == len(layers) else None


def _caller(part: Part) -> str:
    """The path of the module that runs this part among others."""
    calls = [call for call in part.layers[0].calls if len(call.layers) > len(part.layers)]
    return calls[-1].path if calls else ""
