"""Between a Checkpoint and a live PyTorch module."""

from typing import Any

import torch
from torch import nn

from gpt2kit.checkpoints import Checkpoint, Source, use_tokenizer
from gpt2kit.checkpoints.checkpoint import default_labels
from gpt2kit.checkpoints.formats.pickles import from_state_dict
from gpt2kit.checkpoints.instantiate import instantiate, origin_of
from gpt2kit.checkpoints.layouts import bare_name
from gpt2kit.checkpoints.tokenizer_files import tokenizer_loader
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.model import GPTModel
from gpt2kit.tokenizer import Tokenizer


def build_model(checkpoint: Checkpoint) -> GPTModel:
    """The checkpoint as a float32 `GPTModel` on the CPU, in eval mode, with its own copy of the weights."""
    return instantiate(GPTModel, checkpoint)


def checkpoint_of(module: nn.Module, tokenizer: Source | Tokenizer | None = None) -> Checkpoint:
    """A module's weights as they are now, whatever has been assigned to it since it was built.

    Float32 tensors on the CPU are shared, not copied: use the result before the module trains on.
    """
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"a model is a source or a torch module, not {type(module).__name__}")
    origin = origin_of(module)
    name = origin.name if origin else type(module).__name__
    weights = Weights(from_state_dict(module.state_dict()), name)
    config, tensors = weights.assemble(
        weights.infer_config(**_settings(module, weights)), optional_biases=True
    )
    checkpoint = Checkpoint(name, "module", config, tensors, tokenizer_loader(name, config.vocab_size))
    checkpoint.labels = default_labels(config)
    if origin:
        checkpoint.load_tokenizer, checkpoint.template = origin.load_tokenizer, origin.template
        if len(origin.labels) == config.n_labels:
            checkpoint.labels = origin.labels
    return use_tokenizer(checkpoint, tokenizer)


def _settings(module: nn.Module, weights: Weights) -> dict[str, Any]:
    """What tensors do not show, read from the layers that will really run."""
    paths = {bare_name(path): path for path, _ in module.named_parameters(remove_duplicate=False)}

    def layer(name: str, levels_up: int = 1) -> nn.Module:
        if (path := paths.get(weights.layout.name(name))) is None:
            raise weights.missing(weights.layout.name(name))
        return module.get_submodule(path.rsplit(".", levels_up)[0])

    def count_heads(attention: nn.Module) -> int | None:
        return next(
            filter(None, (getattr(attention, key, 0) for key in ("num_heads", "n_heads", "n_head"))), None
        )

    blocks = [f"trf_blocks.{i}" for i in range(weights.layout.count_blocks(weights.stored))]
    norms = ["final_norm", *(f"{block}.norm{i}" for block in blocks for i in (1, 2))]
    found: dict[str, set[Any]] = {
        "activation": {_activation(layer(f"{b}.ff.layers.0.weight", 2), weights.origin) for b in blocks},
        "n_heads": {count_heads(layer(f"{block}.att.out_proj.weight", 2)) for block in blocks},
        "norm_eps": {getattr(layer(f"{norm}.scale"), "eps", 1e-5) for norm in norms},
    }
    for setting, values in found.items():
        if len(values) > 1:
            raise CheckpointError(f"{weights.origin}'s layers differ in {setting}: run the module itself")
    dropouts = (part.p for part in module.modules() if isinstance(part, nn.Dropout))
    return {setting: values.pop() for setting, values in found.items()} | {"drop_rate": next(dropouts, 0.0)}


def _activation(feed_forward: nn.Module, origin: object) -> str:
    """Known by what it computes, since every notebook writes its own GELU."""
    probe = torch.linspace(-4, 4, 17, device="cpu")
    known = {
        "gelu_tanh": nn.functional.gelu(probe, approximate="tanh"),
        "gelu": nn.functional.gelu(probe),
        "relu": probe.relu(),
    }
    bends = [
        layer
        for layer in feed_forward.children()
        if not isinstance(layer, nn.Dropout) and next(layer.parameters(), None) is None
    ]
    for name, expected in known.items():
        if len(bends) == 1 and torch.allclose(bends[0].forward(probe.clone()), expected, atol=1e-5):
            return name
    raise CheckpointError(f"{origin}'s activation is neither GELU nor ReLU: run the module itself")
