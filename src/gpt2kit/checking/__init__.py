"""`gpt2kit.check`: where, and why, someone's own GPT-2, or one piece of it, goes wrong.

`tracing` records how the module uses its weights, `parts` finds GPT-2's parts among them, and `comparison`
compares each part with GPT-2's, trying the usual `mistakes` on any that differs. This file adds the tests
that need no comparison, and writes the report.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from gpt2kit.checking.comparison import Comparison, Settings
from gpt2kit.checking.mistakes import Mask
from gpt2kit.checking.parts import Kind, Problem
from gpt2kit.checking.tracing import Layer, hooked_layers, relative_difference, run
from gpt2kit.checkpoints import Checkpoint, LoadOptions, Source, checkpoint_from_tensors, open_checkpoint
from gpt2kit.checkpoints.tensors import Floats, InMemory
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.options import checked, takes
from gpt2kit.system.terminal import escape, html_paragraph, html_table

_COLUMNS = ("module", "found to be", "difference", "result")
_SIMILAR = 0.9  # the correlation above which a tensor was loaded and then changed
# Names place nothing. But a layer called W_key, or a setting called num_heads, says what its author meant.
_ROLE_IN_NAME = re.compile(r"(?:^|[._])w?([qkv])(?:uery|ueries|eys?|alues?)?(?=$|[._])")
_HEAD_COUNT_NAME = re.compile(r"n(um)?_?heads?")


class LayerResult(NamedTuple):
    """One of the checked module's layers."""

    name: str  # as in model.named_modules(); "" is the model's own forward
    difference: float  # of its output or its weights, as a share of their length
    problem: str | None  # in words; None if it is right


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. Print it, or leave it as a notebook cell's value, to see the table.

    Attributes:
        model: The name of the module's class.
        reference: What it was compared with.
        layers: Each layer's `name`, `difference` and `problem`, in the order of running.
        notes: Advice that is no failure.
        parts: What each layer was found to be, by its name.
    """

    model: str
    reference: str
    layers: list[LayerResult]
    notes: list[str]
    parts: dict[str, str]

    @property
    def ok(self) -> bool:
        """Whether every layer is right."""
        return self.first_difference is None

    @property
    def first_difference(self) -> str | None:
        """The name of the first layer that differs, or None. "" is the module's own forward."""
        return next((layer.name for layer in self.layers if layer.problem), None)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows()]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        table = [
            f"{name:{first}}  {part:{second}}  {size:>10}  {result}" for name, part, size, result in rows
        ]
        return "\n".join(map(escape, [*self._summary(), "", *table]))

    def _repr_html_(self) -> str:
        return "".join(map(html_paragraph, self._summary())) + html_table(_COLUMNS, self._rows())

    def _summary(self) -> list[str]:
        for name, _, problem in self.layers:
            if problem:
                where = f", first in {name}" if name else ""
                return [f"{self.model} differs from {self.reference}{where}: {problem}.", *self.notes]
        return [f"{self.model} matches {self.reference}.", *self.notes]

    def _rows(self) -> list[tuple[str, str, str, str]]:
        """Layers whose names differ only in their numbers share a row if they have the same result."""
        groups: dict[tuple[str, str], dict[str | None, list[LayerResult]]] = {}
        for layer in self.layers:
            alike = groups.setdefault((re.sub(r"\b\d+\b", "*", layer.name), self.parts[layer.name]), {})
            alike.setdefault(layer.problem, []).append(layer)
        rows = []
        for (_, part), alike in groups.items():
            for problem, layers in alike.items():
                steps = zip(*(layer.name.split(".") for layer in layers), strict=True)
                pattern = ".".join(step[0] if len(set(step)) == 1 else "*" for step in steps)
                name = (layers[0].name if problem else pattern) or self.model
                count = f" (in {len(layers)} places)" if problem and layers[1:] else ""
                size = max(layer.difference for layer in layers)
                rows.append((name, part, f"{size:.1e}" if size else "", (problem or "ok") + count))
        return rows


@takes(LoadOptions)
def check(
    model: Callable[..., Any],
    source: Source | None = None,
    *,
    causal: bool = True,
    **options: Unpack[LoadOptions],
) -> Report:
    """Compare your own GPT-2, or one piece of it, with the real thing, and say what is wrong and where.

    Args:
        model: A layer norm, GELU, attention, feed-forward, block or whole model, with any names for its
            parts. It may be trained or not, and is left as it was. A function will do too.
        source: A size, Hub id, folder or file whose weights a whole model should hold. They are compared too.
        causal: False, for an attention that is not yet meant to have a mask.
        options: For opening `source`. `n_heads` and `activation` also say what the module should have.

    Returns:
        A `Report`, which has `ok` and `first_difference`, and prints as a table.
    """
    module = _as_module(model)
    checkpoint = None if source is None else open_checkpoint(source, **options)
    comparison = Comparison(module, _expected(module, checkpoint, causal, checked(LoadOptions, options)))
    if checkpoint:
        _compare_weights(comparison, checkpoint)
    for find_problems in (_reused_or_unused, _swapped_roles, _bad_values):
        for path, words in list(find_problems(comparison)):
            comparison.add(path, problem=words)
    if not comparison.problems:  # in a module that is known to be wrong, these would only add confusion
        comparison.add("", problem=_batch_problem(comparison) or _gradient_problem(comparison))

    problems = comparison.problems
    piece = "GPT-2" if comparison.piece == "model" else f"GPT-2's {comparison.piece}"
    if comparison.piece == "activation" and list(module.parameters()):  # some other layer, still unfinished
        piece = "GPT-2"
    return Report(
        model=type(module).__name__,
        reference=checkpoint.name if checkpoint else piece + ("" if causal else " without its mask"),
        layers=[
            LayerResult(path, finding.difference, problems.get(path))
            for path, finding in comparison.findings.items()
        ],
        notes=list(dict.fromkeys(_notes(comparison))),
        parts={path: str(finding.part) for path, finding in comparison.findings.items()},
    )


def transformers_settings(module: nn.Module, attribute: str = "config") -> dict[str, Any]:
    """The `config` or `generation_config` of a module that is or wraps one of transformers'. Else empty."""
    configs: Iterator[Any] = (getattr(layer, attribute, None) for layer in module.modules())
    return next((config.to_dict() for config in configs if hasattr(config, "to_diff_dict")), {})


def _as_module(model: Any) -> nn.Module:
    """A function becomes a module, whose children are the modules that the function names."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, type) or not callable(model):
        raise ArgumentError(f"the model must be a torch module that has been built, not {model!r:.60}")
    module = type(getattr(model, "__name__", "function"), (nn.Module,), {"forward": staticmethod(model)})()
    if inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        for name, value in {**variables.globals, **variables.nonlocals}.items():
            if isinstance(value, nn.Module):
                module.add_module(name, value)
    return module


def _expected(
    module: nn.Module, source: Checkpoint | None, causal: bool, options: dict[str, Any]
) -> Settings:
    """A module is held to its source's settings, or else to those that it states, or else to GPT-2's."""
    stated = transformers_settings(module)
    config = source.config if source else getattr(module, "config", None)
    if isinstance(config, GPTConfig):
        settings = Settings(config.n_heads, config.activation, config.norm_eps, False, causal, stated)
    elif stated:
        settings = Settings(scales_by_width=False, causal=causal, transformers=stated)
    else:
        attributes = [item for layer in module.modules() for item in vars(layer).items()]
        counts = (n for name, n in attributes if _HEAD_COUNT_NAME.fullmatch(name) and isinstance(n, int))
        settings = Settings(next(counts, None), GPTConfig.activation, GPTConfig.norm_eps, False, causal)
    settings.n_heads = options["n_heads"] or settings.n_heads
    settings.activation = options["activation"] or settings.activation
    return settings


def _reused_or_unused(comparison: Comparison) -> Iterator[Problem]:
    """`[block] * 12` is one block twelve times. It runs as GPT-2 does, but cannot hold GPT-2's weights."""
    module = comparison.module
    layers = comparison.parts.layers
    if unused := list(comparison.parts.unused_problems(layers)):
        yield from unused  # if one layer is used twice, that is because another has been forgotten
        return
    registered = set(module.parameters())
    first_uses: dict[tuple[Tensor, int], Layer] = {}
    for layer in layers:
        if not registered.issuperset(layer.parameters):
            yield layer.calls[-1].path, "it makes a parameter inside forward: make it once, in __init__"
        if layer.kind == "tokens" or layer.weight is None:  # the head may share the embedding's table
            continue
        # Three layers may each use a third of one parameter, and then their weights start at other places.
        first = first_uses.setdefault((layer.parameters[0], layer.weight.storage_offset()), layer)
        if first is not layer:
            called_again = [call.module for call in layer.calls if call not in first.calls]
            call = next((call for call in first.calls if call.module in called_again), layer.calls[-1])
            paths = [path for path, m in module.named_modules(remove_duplicate=False) if m is call.module]
            again = f"as {paths[1]}" if paths[1:] else "in another place"
            yield call.path, f"the same object is used again {again}: build a new one for each place"


def _swapped_roles(comparison: Comparison) -> Iterator[Problem]:
    """With queries and keys swapped it is still attention, so only the author's names can show the slip."""
    attentions = [part for part in comparison.parts.found if part.kind is Kind.ATTENTION]
    words = dict(zip("qkv", ("queries", "keys", "values"), strict=True))
    for part, arrangement in zip(attentions, comparison.arrangements, strict=False):
        if arrangement is None:
            continue
        layers = [members[0] for members in part.roles(arrangement).values()]
        names = [comparison.parts.name_of(layer) for layer in layers]
        if len(set(layers)) == 1:  # a fused layer gives q, k, v in that order, unless its name has another
            spelled, *_ = *re.findall("qvk|kqv|kvq|vqk|vkq", names[0].lower()), "qkv"
            meant = [spelled[place] for place in arrangement.order]
        else:
            stated = [_ROLE_IN_NAME.findall(name.lower()) for name in names]
            meant = [found[-1] if found else role for found, role in zip(stated, "qkv", strict=True)]
        swapped = [words[role] for role, other in zip("qkv", meant, strict=True) if role != other]
        if len(set(meant)) == 3 and swapped:
            yield comparison.parts.path_of(part.layers), f"{' and '.join(swapped)} are swapped"


def _bad_values(comparison: Comparison) -> Iterator[Problem]:
    """What the comparison cannot see, because it runs with other weights."""
    for layer in comparison.parts.layers:
        path = comparison.parts.path_of([layer])
        if layer.kind == "norm" and layer.weight is not None and not layer.weight.any():
            yield path, "what multiplies the normalised input is all zeros: the scale starts at ones"
        if layer.kind == "norm" and layer.bias is not None and (layer.bias == 1).all():
            yield path, "what is added to the normalised input is all ones: the shift starts at zeros"
        tensors = (layer.output, layer.weight, layer.bias) if layer.kind == "norm" else (layer.output,)
        is_finite = all(tensor.isfinite().all() for tensor in tensors if tensor is not None)
        if not is_finite and not comparison.problems:
            yield path, "it gives NaN or infinity, as after training that diverged"
            return


def _batch_problem(comparison: Comparison) -> str | None:
    """All else was tested on one text. A batch of shorter texts must give what each gives alone."""
    module, x = comparison.module, comparison.input
    if x.is_floating_point() and comparison.output.shape[:-1] != x.shape[:-1]:
        return f"for an input of shape {list(x.shape)} it returns {list(comparison.output.shape)}"
    is_batched = x.ndim == 2 + x.is_floating_point()
    if comparison.settings.transformers or not (is_batched or comparison.settings.causal):
        return None  # transformers' classifiers refuse a batch without a padding token
    text = x[0] if is_batched else x
    texts = torch.stack([text[1:], text[:-1], text[1:].flip(0)])
    try:
        together = run(module, texts, comparison.weights)
        alone = torch.cat([run(module, text[None], comparison.weights) for text in texts])
    except CheckpointError as error:
        return f"it fails on a batch, or on another length of text: {error}"
    if relative_difference(together, alone) > comparison.tolerance:
        return "a text's result depends on the others in its batch: check each view, transpose and dim"
    return None


def _gradient_problem(comparison: Comparison) -> str | None:
    """A piece may give the right numbers and still not learn. A whole model's gradients take too long."""
    if comparison.piece == "model" or torch.is_inference_mode_enabled():
        return None
    x = comparison.input.clone().requires_grad_()
    weights = {parameter: weight.clone().requires_grad_() for parameter, weight in comparison.weights.items()}
    try:
        output = run(comparison.module, x, weights)
        torch.autograd.grad(output, [x, *weights.values()], torch.ones_like(output))
    except (CheckpointError, RuntimeError):
        return "its results are right, but it cannot be trained: look for +=, .detach(), .data or NumPy"
    return None


def _notes(comparison: Comparison) -> Iterator[str]:
    module, problems = comparison.module, " ".join(comparison.problems.values())
    dropouts = (layer for layer in module.modules() if isinstance(layer, nn.Dropout))
    if comparison.piece == "model" and any(layer.training and layer.p for layer in dropouts):
        yield "The model is in training mode, so dropout is left on: call model.eval() before you generate."
    if hooked_layers(module):
        yield "It has hooks, and what they do to other texts has not been checked."
    for part in comparison.parts.found:
        first, last = part.layers[0], part.layers[-1]
        if comparison.piece == part.kind == Kind.ATTENTION and last.attends:
            yield "It has no output projection yet: in GPT-2, one more linear layer follows the joined heads."
            if Mask.NONE in problems:
                yield "If it is not meant to have a mask yet, pass causal=False."
        if part.kind is Kind.FEED_FORWARD and first.output.shape[1] != 4 * first.input.shape[1]:
            yield "GPT-2's feed-forward is four times as wide inside as its input, and this one is not."
        if part.kind is Kind.NORM and first.bias is None and not problems:
            yield "GPT-2's layer norm also adds a learned shift, and this one has none."
    for name, words in (("gelu", "this is the exact GELU"), ("relu", "this is ReLU")):
        if words in problems:
            yield f'If that activation is the one you meant, pass activation="{name}".'


def _compare_weights(comparison: Comparison, source: Checkpoint) -> None:
    """Add a problem for each tensor that is not the source's."""
    if comparison.piece != "model":
        raise ArgumentError(f"only a whole model's weights can be compared with {source.name}: leave it out")
    if not comparison.is_in_order or None in comparison.arrangements:
        return  # the report already says why its weights cannot all be found
    placed = comparison.parts.tensors(comparison.arrangements)
    paths = {name.rpartition(".")[0]: path for name, (_, path) in placed.items()}
    arrays = {name: InMemory(tensor.numpy()) for name, (tensor, _) in placed.items()}
    ours = checkpoint_from_tensors(type(comparison.module).__name__, arrays, {"n_heads": 1})
    for setting in ("n_layers", "emb_dim"):
        if getattr(ours.config, setting) != getattr(source.config, setting):
            raise ArgumentError(
                f"the model's {setting} is {getattr(ours.config, setting)} and {source.name}'s is "
                f"{getattr(source.config, setting)}: name the checkpoint that the model was built for"
            )
    has_head = comparison.parts.found[-1].kind is Kind.HEAD
    rounding = torch.finfo(next(comparison.module.parameters()).dtype)
    for name in dict.fromkeys([*source.tensors, *ours.tensors, "out_head.weight"]):
        layer, _, leaf = name.rpartition(".")
        found, wanted = _tensor(ours, name), _tensor(source, name)
        if (layer == "out_head" and not has_head) or _equal(found, wanted, rounding):
            continue
        problem = f"its {leaf} {_cause(name, found, wanted, source, rounding)}"
        if ".W_" in layer and leaf == "bias" and not found.any():
            problem = "the query, key and value biases were dropped: set qkv_bias=True"
        size = relative_difference(torch.tensor(_sample(found)), torch.tensor(_sample(wanted)))
        comparison.add(paths[layer], difference=size, problem=problem)


def _tensor(checkpoint: Checkpoint, name: str) -> Floats:
    """A tied head is the embedding, and a missing bias is zeros."""
    if name == "out_head.weight" and checkpoint.config.tie_head:
        name = "tok_emb.weight"
    return checkpoint.tensors.get(name, np.zeros(checkpoint.config.emb_dim, np.float32))


def _cause(name: str, found: Floats, wanted: Floats, source: Checkpoint, rounding: torch.finfo) -> str:
    if _equal(found, wanted.T, rounding):
        return "is transposed"
    if found.shape != wanted.shape:
        return f"has shape {list(found.shape)}, and {source.name}'s has {list(wanted.shape)}"
    block = ".".join(name.split(".")[:2]) + "."
    for other, shape in source.config.tensor_shapes().items():
        if other.startswith(block) and shape == found.shape:
            tensor = source.tensors[other]
            if tensor.std() > 0 and _equal(found, tensor, rounding):
                return f"holds what belongs in {other.removeprefix(block)}"
    if found.std() > 0 and wanted.std() > 0 and np.corrcoef(_sample(found), _sample(wanted))[0, 1] > _SIMILAR:
        return f"is close to {source.name}'s, but has changed, as by training"
    return f"is not loaded from {source.name}"


def _equal(found: Floats, wanted: Floats, rounding: torch.finfo) -> bool:
    """Equal, once `wanted` is rounded to the module's type. A matrix that was measured may be off by 1e-6."""
    return found.shape == wanted.shape and (
        np.array_equal(found, wanted)
        or all(np.allclose(part(found), part(wanted), rounding.eps, 1e-6) for part in (_sample, np.asarray))
    )


def _sample(tensor: Floats) -> Floats:
    """Some of the numbers, which are enough to tell most tensors apart."""
    return tensor[:: 1 + tensor.size // 100_000].ravel()
