"""Compares the weights in a user's module with those of the checkpoint that they meant to load."""

from collections.abc import Iterator

import numpy as np
import torch

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.checkpoints.layouts import QKV
from gpt2kit.checkpoints.tensors import Floats
from gpt2kit.errors import ArgumentError
from gpt2kit.modules.comparison import Problem, relative_difference
from gpt2kit.modules.matching import LiveModel

_SIMILAR = 0.9  # the correlation above which a tensor was loaded and then changed


def weight_problems(live: LiveModel, source: Checkpoint) -> Iterator[Problem]:
    """A problem for each tensor that is not the source's."""
    ours = live.checkpoint
    for setting in ("n_layers", "emb_dim"):
        if getattr(ours.config, setting) != getattr(source.config, setting):
            raise ArgumentError(
                f"the model's {setting} is {getattr(ours.config, setting)} and {source.name}'s is "
                f"{getattr(source.config, setting)}: name the checkpoint that the model was built for"
            )
    rounding = torch.finfo(next(live.module.parameters()).dtype)
    for name in dict.fromkeys([*source.tensors, *ours.tensors]):
        if name.startswith("out_head") and "out_head" not in live.paths:
            continue
        found = _tensor(ours, name)
        wanted = _tensor(source, name)
        layer, _, leaf = name.rpartition(".")
        if wanted is None and not _is_zero(found):
            yield Problem(layer, f"it has a {leaf}, which {source.name} lacks", 1.0)
        elif layer.endswith(QKV) and leaf == "bias" and _is_zero(found) and not _is_zero(wanted):
            yield Problem(layer, "the query, key and value biases were dropped: set qkv_bias=True", 1.0)
        elif found is not None and wanted is not None and not _equal(found, wanted, rounding):
            cause = _cause(name, found, wanted, source, rounding)
            yield Problem(layer, f"its {leaf} {cause}", _difference(found, wanted))


def _tensor(checkpoint: Checkpoint, name: str) -> Floats | None:
    if name == "out_head.weight" and checkpoint.config.tie_head:
        name = "tok_emb.weight"
    return checkpoint.tensors.get(name)


def _is_zero(tensor: Floats | None) -> bool:
    return tensor is None or not tensor.any()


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


def _difference(found: Floats, wanted: Floats) -> float:
    if found.shape != wanted.shape:
        return 1.0
    return relative_difference(torch.tensor(_sample(found)), torch.tensor(_sample(wanted)))


def _equal(found: Floats, wanted: Floats, rounding: torch.finfo) -> bool:
    """Equal, once `wanted` is rounded to the module's type."""
    if found.shape != wanted.shape:
        return False
    return np.array_equal(found, wanted) or all(
        np.allclose(part(found), part(wanted), rtol=rounding.eps, atol=rounding.tiny)
        for part in (_sample, np.asarray)
    )


def _sample(tensor: Floats) -> Floats:
    """Some of the numbers, which are enough to tell most tensors apart."""
    return tensor[:: 1 + tensor.size // 100_000].ravel()
