"""Finds `GPTModel`'s layers, weights and settings in someone else's module."""

from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.checkpoints.checkpoint import default_labels
from gpt2kit.checkpoints.formats import transformers_config
from gpt2kit.checkpoints.instantiate import origin_of
from gpt2kit.checkpoints.layouts import QKV, bare_names, find_layout
from gpt2kit.checkpoints.sources import Folder, LocalFolder, resolve, run_folder
from gpt2kit.checkpoints.tensors import LazyTensors
from gpt2kit.checkpoints.tokenizer_files import tokenizer_loader
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError, Error
from gpt2kit.model import ACTIVATIONS
from gpt2kit.modules.tensors import from_state_dict

_HEAD_COUNT_NAMES = ("num_heads", "n_heads", "n_head")
_GPT2_HEAD_DIM = 64


@dataclass(frozen=True)
class LiveModel:
    """A user's module, and the GPT-2 that its weights and settings describe."""

    module: nn.Module
    paths: dict[str, str]  # from GPTModel's name for a layer to the module's; "" is the whole model
    checkpoint: Checkpoint

    def layer(self, name: str) -> nn.Module:
        """The module's layer for the one that GPTModel calls `name`."""
        return self.module.get_submodule(self.paths[name])

    def hooked_layers(self) -> list[str]:
        """The module's names for its layers that have forward hooks."""
        layers = self.module.named_modules()
        return [path for path, layer in layers if layer._forward_hooks or layer._forward_pre_hooks]


def match_layers(module: nn.Module) -> LiveModel:
    """Read a module without running it. An error says what was looked for and not found."""
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"the model must be a torch module, not {type(module).__name__}")
    parameters = {path: weight.detach() for path, weight in module.named_parameters(remove_duplicate=False)}
    paths = _find_paths(module, list(parameters))
    origin = origin_of(module)
    name = origin.name if origin else type(module).__name__

    weights = Weights(from_state_dict(parameters), name)
    config = weights.infer_config(**_read_settings(module, paths))
    config, tensors = weights.assemble(config, optional_biases=True)
    if origin is None:
        return LiveModel(module, paths, _new_checkpoint(module, config, tensors))
    checkpoint = replace(origin, format="module", config=config, tensors=tensors)
    if len(origin.labels) != config.n_labels:  # it has a new head
        checkpoint = replace(checkpoint, labels=default_labels(config), problem_type=None)
    return LiveModel(module, paths, checkpoint)


def transformers_settings(module: nn.Module, attribute: str = "config") -> dict[str, Any]:
    """The `config` or `generation_config` of a module that is or wraps one of transformers'. Else empty."""
    for part in module.modules():
        config: Any = getattr(part, attribute, None)
        if hasattr(config, "to_diff_dict"):
            return config.to_dict()
    return {}


def _new_checkpoint(module: nn.Module, config: GPTConfig, tensors: LazyTensors) -> Checkpoint:
    """For a module that gpt2kit did not load. One of transformers' is read as its saved folder would be."""
    name = type(module).__name__
    settings = transformers_settings(module)
    transformers_config.scale_queries(tensors, config, settings)
    generation_config = transformers_config.read_generation_config(
        settings, transformers_settings(module, "generation_config")
    )
    loader = tokenizer_loader(name, config.vocab_size, _own_folders(settings), generation_config)
    checkpoint = Checkpoint(name, "module", config, tensors, loader, generation_config=generation_config)
    return transformers_config.with_settings(checkpoint, settings)


def _own_folders(settings: dict[str, Any]) -> list[Folder]:
    """Where transformers found the model, and so where its tokenizer is."""
    try:
        place = resolve(settings.get("_name_or_path", ""))
    except Error:  # it was built in memory, or its folder has gone
        return []
    folder = LocalFolder(place) if isinstance(place, Path) else place
    return list(filter(None, [folder, run_folder(folder)]))


def _find_paths(module: nn.Module, parameter_paths: list[str]) -> dict[str, str]:
    owners = {bare: path.rpartition(".")[0] for path, bare in bare_names(parameter_paths).items()}
    layout = find_layout(owners)
    if layout is None:
        raise CheckpointError(
            f"{type(module).__name__} is not a GPT-2 that gpt2kit can match. It looked for layers such as "
            "trf_blocks[0].att.W_query (the book's names), transformer_blocks[0].attention.W_query "
            "(the course's) and h[0].attn.c_attn (transformers' and nanoGPT's): use one of those spellings, "
            "and keep the blocks in an nn.Sequential or nn.ModuleList, not in a plain list"
        )

    def find(name: str, leaf: str = "weight") -> str:
        wanted = layout.name(f"{name}.{leaf}")
        if wanted not in owners:
            raise CheckpointError(
                f"{type(module).__name__} has no parameter {wanted}, which GPT-2 needs: "
                "name its layers so, and merge any adapters into their weights"
            )
        _refuse_transposed(module, owners[wanted])
        return owners[wanted]

    paths = {"": "", "tok_emb": find("tok_emb"), "pos_emb": find("pos_emb")}
    for block in (f"trf_blocks.{i}" for i in range(layout.count_blocks(owners))):
        for norm in (f"{block}.norm1", f"{block}.norm2"):
            paths[norm] = find(norm, "scale")
        for linear in (*QKV, "att.out_proj", "ff.layers.0", "ff.layers.2"):
            path = find(f"{block}.{linear}")
            if layout.place(f"{block}.{linear}.weight").third is None:  # a fused layer equals none of ours
                paths[f"{block}.{linear}"] = path
        paths[block] = _common_parent(paths[f"{block}.norm1"], paths[f"{block}.norm2"])
        paths[f"{block}.att"] = _child_holding(paths[f"{block}.att.out_proj"], paths[block])
        paths[f"{block}.ff"] = _child_holding(paths[f"{block}.ff.layers.0"], paths[block])
        feed_forward = _common_parent(paths[f"{block}.ff.layers.0"], paths[f"{block}.ff.layers.2"])
        if activation := _find_activation(module.get_submodule(feed_forward)):
            paths[f"{block}.ff.layers.1"] = f"{feed_forward}.{activation}"
    paths["trf_blocks"] = paths["trf_blocks.0"].removesuffix("._orig_mod").rpartition(".")[0]
    paths["final_norm"] = find("final_norm", "scale")
    if head := owners.get(layout.name("out_head.weight"), owners.get("score.weight")):
        paths["out_head"] = head
    return paths


def _refuse_transposed(module: nn.Module, path: str) -> None:
    layer = module.get_submodule(path)
    if isinstance(layer, nn.Linear) and layer.in_features != layer.out_features == layer.weight.shape[-1]:
        raise CheckpointError(f"{path}.weight is transposed: nn.Linear keeps its weight as [out, in]")


def _common_parent(first: str, second: str) -> str:
    pairs = zip(first.split("."), second.split("."), strict=False)
    return ".".join(name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _child_holding(path: str, parent: str) -> str:
    return f"{parent}.{path.removeprefix(parent).split('.')[1]}"


def _find_activation(feed_forward: nn.Module) -> str | None:
    """The name of the one layer that has no weights and is not dropout."""
    names = [
        name
        for name, layer in feed_forward.named_children()
        if not isinstance(layer, nn.Dropout) and not list(layer.parameters())
    ]
    return names[0] if len(names) == 1 else None


def _read_settings(module: nn.Module, paths: dict[str, str]) -> dict[str, Any]:
    """What the weights do not show, as the first block has it. Where it is silent, GPT-2's own.

    Nothing here is trusted: the comparison fails if a setting is wrong, or differs in a later block.
    """
    activation = paths.get("trf_blocks.0.ff.layers.1")
    norm = module.get_submodule(paths["trf_blocks.0.norm1"])
    attention = module.get_submodule(paths["trf_blocks.0.att"])
    dropouts = (layer.p for layer in module.modules() if isinstance(layer, nn.Dropout))
    return {
        "n_heads": _count_heads(attention, width=len(next(norm.parameters()))),
        "activation": _identify(module.get_submodule(activation)) if activation else "gelu_tanh",
        "norm_eps": getattr(norm, "eps", 1e-5),
        "drop_rate": next(dropouts, 0.0),
    }


def _count_heads(attention: nn.Module, width: int) -> int:
    for name in _HEAD_COUNT_NAMES:
        if count := getattr(attention, name, 0):
            return count
    head_dim = getattr(attention, "head_dim", _GPT2_HEAD_DIM)
    if width % head_dim:
        raise CheckpointError(
            f"{type(attention).__name__} does not say how many heads it has. gpt2kit looked for "
            f"{', '.join(_HEAD_COUNT_NAMES)} and head_dim: give it one of those attributes"
        )
    return width // head_dim


def _identify(activation: nn.Module) -> str:
    """An activation is known by what it computes, since every notebook writes its own GELU."""
    inputs = torch.linspace(-4, 4, 17, device="cpu").view(1, 1, -1)
    outputs = activation.forward(inputs.clone())
    matches = (
        name for name, known in ACTIVATIONS.items() if torch.allclose(known()(inputs), outputs, atol=1e-5)
    )
    return next(matches, "gelu_tanh")
