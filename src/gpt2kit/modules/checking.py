"""`gpt2kit.check`: where, and why, someone's own GPT-2 goes wrong."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Unpack

import torch
from torch import Tensor, nn

from gpt2kit.checkpoints import LoadOptions, Source, open_checkpoint
from gpt2kit.config import GPTConfig
from gpt2kit.modules.comparison import Comparison, Problem, compare
from gpt2kit.modules.diagnosis import diagnose
from gpt2kit.modules.loaded_weights import weight_problems
from gpt2kit.modules.matching import LiveModel, match_layers, transformers_settings
from gpt2kit.modules.report import LayerResult, Report
from gpt2kit.modules.running import own_generator, replacing_weights

_ACTIVATION_NAMES = {"gelu_tanh": "GELU's tanh approximation", "gelu": "the exact GELU", "relu": "ReLU"}
_NOT_A_NUMBER = "it gives NaN or infinity, as after training that diverged"
_DROPOUT_NOTE = "The model is in training mode, so dropout is left on: call model.eval() before you generate."


def check(model: nn.Module, source: Source | None = None, **options: Unpack[LoadOptions]) -> Report:
    """Run your own GPT-2 beside gpt2kit's, with the same weights, and find the modules that differ.

    Args:
        model: A module whose layers are named as in the book, the course, nanoGPT or transformers.
            It may be trained or not, and is left as it was.
        source: A size, Hub id, folder or file whose weights the model should hold. They are compared too.
        options: For opening `source`, as in `gpt2kit.load`.

    Returns:
        A `Report`, which has `ok` and `first_difference`, and prints as a table.
    """
    live = match_layers(model)
    checkpoint = None if source is None else open_checkpoint(source, **options)
    problems = list(weight_problems(live, checkpoint)) if checkpoint else []
    problems += _reused_layers(live)
    expected = checkpoint.config if checkpoint else _stated_config(live)
    wrong_settings = dict(_setting_problems(live, expected))

    with replacing_weights(model, partial(_revealing, live, own_generator())):
        comparison = compare(_held_to(match_layers(model), expected))
        causes = dict(diagnose(comparison))
    causes = {layer: _same_setting(layer, wrong_settings) or cause for layer, cause in causes.items()}
    problems += starmap(Problem, (wrong_settings | causes).items())
    problems = problems or _not_a_number(comparison)

    has_dropout = any(
        isinstance(layer, nn.Dropout) and layer.training and layer.p for layer in model.modules()
    )
    return Report(
        model=type(model).__name__,
        reference=checkpoint.name if checkpoint else "GPT-2",
        layers=_results(comparison, problems),
        notes=[_DROPOUT_NOTE] if has_dropout else [],
    )


def _reused_layers(live: LiveModel) -> list[Problem]:
    """`[block] * 12` is one block twelve times. It runs as GPT-2 does, but cannot hold GPT-2's weights."""
    first_names: dict[nn.Module, str] = {}
    reused: dict[str, str] = {}
    for name, path in live.paths.items():
        first = first_names.setdefault(live.layer(name), name)
        if live.paths[first] != path and list(live.layer(name).parameters()):
            reused.setdefault(first, path)
    return [
        Problem(name, f"the same object is used again as {path}: build a new one for each place")
        for name, path in reused.items()
        if not any(name.startswith(f"{outer}.") for outer in reused)
    ]


def _revealing(live: LiveModel, noise: torch.Generator, weight: Tensor) -> Tensor:
    """A weight with which mistakes show, as they may not with a new model's.

    Its scales are all 1 and its shifts and biases all 0, which would hide their misuse. Its embeddings, as
    torch starts them, have a variance of 1, beside which a norm's eps is lost in rounding.
    """
    is_embedding = any(weight is live.layer(name).weight for name in ("tok_emb", "pos_emb"))
    if is_embedding and (size := weight[-256:].std()) > 0.2:  # larger than GPT-2's ever are
        return weight * (0.02 / size)
    is_head_bias = "out_head" in live.paths and weight is getattr(live.layer("out_head"), "bias", None)
    if weight.ndim != 1 or is_head_bias or weight.min() != weight.max():
        return weight
    return weight + torch.randn(weight.shape, generator=noise, device="cpu").to(weight)


def _stated_config(live: LiveModel) -> GPTConfig:
    """A model that carries a config is held to that. Any other is held to GPT-2's activation and eps."""
    found = live.checkpoint.config
    if transformers_settings(live.module):
        return found
    stated = getattr(live.module, "config", None)
    stated = stated if isinstance(stated, GPTConfig) else GPTConfig()
    return replace(found, activation=stated.activation, norm_eps=stated.norm_eps)


def _held_to(live: LiveModel, expected: GPTConfig) -> LiveModel:
    settings = {name: getattr(expected, name) for name in ("n_heads", "activation", "norm_eps")}
    config = replace(live.checkpoint.config, **settings)
    return replace(live, checkpoint=replace(live.checkpoint, config=config))


def _setting_problems(live: LiveModel, expected: GPTConfig) -> Iterator[tuple[str, str]]:
    """A wrong setting is wrong even where these weights hardly show it. Settings are read in block 0."""
    found = live.checkpoint.config
    if found.norm_eps != expected.norm_eps:
        yield "trf_blocks.0.norm1", f"eps is {found.norm_eps:g}, and should be {expected.norm_eps:g}"
    if found.n_heads != expected.n_heads:
        yield "trf_blocks.0.att", f"it has {found.n_heads} heads, and should have {expected.n_heads}"
    if found.activation != expected.activation and "trf_blocks.0.ff.layers.1" in live.paths:
        kind = "activation" if "relu" in (found.activation, expected.activation) else "GELU"
        used = _ACTIVATION_NAMES[found.activation]
        wanted = _ACTIVATION_NAMES[expected.activation]
        yield "trf_blocks.0.ff.layers.1", f"another {kind}: this is {used}, and should be {wanted}"


def _same_setting(layer: str, wrong_settings: dict[str, str]) -> str | None:
    """The wrong setting, if any, of this layer's counterpart in block 0."""
    part = layer.split(".", 2)[-1]
    return wrong_settings.get("trf_blocks.0." + ("norm1" if "norm" in part else part))


def _not_a_number(comparison: Comparison) -> list[Problem]:
    """Once both models give NaN they agree, but nothing more has been checked."""
    for step in comparison.steps:
        if not comparison.tensors[step.layer, step.side].isfinite().all():
            return [Problem(step.computed_by, _NOT_A_NUMBER, math.inf)]
    return []


def _results(comparison: Comparison, problems: list[Problem]) -> list[LayerResult]:
    """A result for each of the module's layers, by its own name."""
    paths = comparison.live.paths
    words: dict[str, list[str]] = {}
    differences: dict[str, float] = {}
    for layer, problem, difference in problems:
        owner = layer if layer in paths else layer.rpartition(".")[0]  # a fused layer's is its attention
        words.setdefault(owner, []).append(problem)
        differences[owner] = max(difference, differences.get(owner, 0))

    # A layer takes its place in the order at its first wrong step, or else when it has finished.
    order = []
    for step in comparison.steps:
        if step.difference is not None:
            differences[step.computed_by] = max(step.difference, differences.get(step.computed_by, 0))
        if comparison.differs(step):
            order.append(step.computed_by)
        elif step.side == "output" and step.layer in paths:
            order.append(step.layer)
    return [
        LayerResult(paths[layer], differences[layer], "; ".join(dict.fromkeys(words.get(layer, []))) or None)
        for layer in dict.fromkeys(order)
        if layer in differences
    ]
