"""Filling a model, ours or a student's own, from the book's `params`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from gpt2kit.checkpoints.instantiate import as_tensor, set_parameter
from gpt2kit.checkpoints.layouts import BOOK, COURSE, bare_name, find_layout
from gpt2kit.checkpoints.tensors import Floats
from gpt2kit.errors import ArgumentError
from gpt2kit.model import GPTModel
from gpt2kit.textbook.params import weights_of


def load_weights_into_gpt(gpt: nn.Module, params: Mapping[str, Any]) -> None:
    """Copy `params` into a model named as in the book or the course. If anything misfits, nothing changes.

    The model keeps its device and type. One built with `qkv_bias=False` gains the biases, which GPT-2 needs.

    Args:
        gpt: A `GPTModel`, or your own class. It is changed in place.
        params: What `download_and_load_gpt2` returns second.
    """
    weights = weights_of(params)
    config, tensors = weights.assemble(weights.infer_config(n_heads=1))  # no shape depends on the heads
    arrays = dict(tensors)
    arrays.setdefault("out_head.weight", arrays["tok_emb.weight"])
    plan = _plan(gpt, arrays)

    present = dict(gpt.named_parameters(remove_duplicate=False))
    filled: dict[int, Floats] = {}
    for path, array in plan.items():
        parameter = present.get(path)
        if parameter is not None and filled.get(id(parameter)) is array:
            continue  # a tied head
        if parameter is None or parameter.is_meta or id(parameter) in filled:
            like = present[f"{path.rpartition('.')[0]}.weight"] if parameter is None else parameter
            empty = like.new_empty(array.shape, device="cpu" if like.is_meta else like.device)
            parameter = nn.Parameter(empty, like.requires_grad)
            set_parameter(gpt, path, parameter)
        with torch.no_grad():
            parameter.copy_(as_tensor(array))
        filled[id(parameter)] = array
    if isinstance(gpt, GPTModel):
        is_tied = gpt.out_head.weight is gpt.tok_emb.weight
        gpt.config = replace(gpt.config, qkv_bias=gpt.config.qkv_bias or config.qkv_bias, tie_head=is_tied)


load_weights = load_weights_into_gpt  # the course's name for it


def _plan(gpt: nn.Module, arrays: Mapping[str, Floats]) -> dict[str, Floats]:
    """What goes into each of the model's parameters, by the model's own names, with every shape checked."""
    if not isinstance(gpt, nn.Module):
        raise ArgumentError(f"the model comes first, then params: got {type(gpt).__name__} for the model")
    parameters = dict(gpt.named_parameters(remove_duplicate=False))
    paths = {bare: path for path in parameters if (bare := bare_name(path))}
    layout = find_layout(paths)
    if layout is not BOOK and layout is not COURSE:
        raise ArgumentError(
            f"{type(gpt).__name__} has neither trf_blocks[i].att.W_query nor "
            "transformer_blocks[i].attention.W_query: name its layers as the book or the course does"
        )
    plan: dict[str, Floats] = {}
    for name, array in arrays.items():
        wanted = layout.name(name)
        path = paths.pop(wanted, None)
        if path is None and name.endswith(".bias"):  # it follows its layer's weight, which has been checked
            path = next(reversed(plan)).removesuffix("weight") + "bias"
        elif path is None:
            raise ArgumentError(
                f"the model has no {wanted}: build it with the settings that came with params"
            )
        elif parameters[path].shape != array.shape:
            raise ArgumentError(
                f"{path} has shape {tuple(parameters[path].shape)} in the model and {array.shape} in params: "
                "build the model with the settings that came with params"
            )
        plan[path] = array
    if path := paths.pop(layout.name("out_head.bias"), None):
        plan[path] = np.zeros(parameters[path].shape, np.float32)
    if paths:
        raise ArgumentError(
            f"params has nothing for the model's {next(iter(paths.values()))}, which would stay random: "
            "build the model with the settings that came with params"
        )
    return plan
