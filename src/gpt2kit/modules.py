"""Between a `Checkpoint` and a live PyTorch module, which is run and compared before it is trusted.

Whoever takes a module's checkpoint runs only its weights. So a module that does anything more, by its own
code or by a hook, must be refused, or else be run itself.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpt2kit.checking import transformers_settings
from gpt2kit.checking.comparison import Comparison, Settings, has_short_reach
from gpt2kit.checking.parts import sample_tokens
from gpt2kit.checking.tracing import hooked_layers, relative_difference, run, tolerance_on
from gpt2kit.checkpoints import Checkpoint, TokenizerLike, apply_options, checkpoint_from_tensors
from gpt2kit.checkpoints.instantiate import instantiate, origin_of
from gpt2kit.checkpoints.sources import Folder, LocalFolder, resolve, with_parent
from gpt2kit.checkpoints.tensors import InMemory
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError, Error
from gpt2kit.model import ACTIVATIONS, FeedForward, GPTModel, LayerNorm, MultiHeadAttention, TransformerBlock

# Layers known to treat tokens independently, apart from attention. A subclass may not.
_KNOWN_LAYERS: set[Any] = {GPTModel, TransformerBlock, MultiHeadAttention, FeedForward, LayerNorm}
_KNOWN_LAYERS |= {nn.Embedding, nn.Linear, nn.Sequential, nn.Dropout, nn.GELU, nn.ReLU}
_TEST_TOKENS = 16  # a pass is bound by reading the weights, so fewer would be no quicker


def build_model(checkpoint: Checkpoint, *, copy: bool = True) -> GPTModel:
    """The checkpoint as a float32 `GPTModel` on the CPU, in eval mode.

    With `copy=False` it shares the checkpoint's arrays: quicker, for a model that will not be changed.
    """
    return instantiate(GPTModel, checkpoint, copy=copy)


def checkpoint_of(module: nn.Module, tokenizer: TokenizerLike | None = None, **options: Any) -> Checkpoint:
    """A module's weights as they are now, once a short run shows that it computes GPT-2 with them.

    Float32 tensors on the CPU may be shared, not copied: use the result before the module trains on.

    Args:
        module: Any GPT-2, whatever its layers are called. LoRA's matrices are merged into the weights.
        tokenizer: Takes the place of the tokenizer that the module was loaded with, or of GPT-2's.
        options: The other `LoadOptions`. One that contradicts the module is an error.

    Raises:
        CheckpointError: The module has a hook, or computes something else. The message says where.
    """
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"the model must be a torch module, not {type(module).__name__}")
    if hooked := hooked_layers(module):
        raise _hook_error(module, hooked[0])
    checkpoint = _read_by_name(module)
    if checkpoint is None or not _passes_quick_test(module, checkpoint):
        checkpoint = _read_by_tracing(module)
    return _with_options(checkpoint, tokenizer, options)


def read_module(module: nn.Module, tokenizer: TokenizerLike | None = None, **options: Any) -> Checkpoint:
    """As `checkpoint_of`, for a caller that will run the module itself, so that its hooks are no error.

    A module whose weights have `GPTModel`'s names is not run at all. Any other must be, to find its parts.
    """
    return _with_options(_read_by_name(module) or _read_by_tracing(module), tokenizer, options)


def hook_guard(module: nn.Module) -> Callable[[], None]:
    """A function that raises while the module has a hook, for an engine that runs a copy of its weights.

    A function that is later assigned to a layer's `forward` or `attend` counts as a hook.
    """
    # The references are weak, as the user may delete the module, or a wrapper of it, to free its memory.
    references = [weakref.ref(layer) for layer in module.modules()]
    assigned_before = weakref.WeakSet(filter(_has_assigned_method, module.modules()))

    def guard() -> None:
        if (alive := next((ref() for ref in references if ref() is not None), None)) is None:
            return
        assigned = (
            p for p, m in alive.named_modules() if _has_assigned_method(m) and m not in assigned_before
        )
        if hooked := [*hooked_layers(alive), *assigned]:
            raise _hook_error(alive, hooked[0])

    return guard


def _has_assigned_method(layer: nn.Module) -> bool:
    return any(vars(layer).get(name) for name in ("forward", "attend", "attend_override"))


def is_altered(model: nn.Module) -> bool:
    """Whether `model` has a hook, or a layer or method that `GPTModel` would not have built."""
    layers = [layer for _, layer in model.named_modules(remove_duplicate=False)]
    activations = {repr(layer) for layer in layers if isinstance(layer, nn.GELU | nn.ReLU)}
    if len(activations) > 1 or len(set(layers)) < len(layers):  # blocks differ, or a layer is used twice
        return True
    methods = [(kind, kind.forward) for kind in _KNOWN_LAYERS]
    methods.append((MultiHeadAttention, MultiHeadAttention.attend))
    if any(method.__module__ != kind.__module__ for kind, method in methods):  # assigned to a whole class
        return True
    return bool(hooked_layers(model)) or any(
        type(layer) not in _KNOWN_LAYERS or any(map(callable, vars(layer).values()))  # as a new `attend` is
        for layer in layers
    )


def _with_options(
    checkpoint: Checkpoint, tokenizer: TokenizerLike | None, options: dict[str, Any]
) -> Checkpoint:
    for name in ("revision", "subfolder", "lora_scale", "attention_scale"):
        if options.get(name) is not None:
            raise ArgumentError(f"{name} is for files, and a live module needs none: leave it out")
    return apply_options(checkpoint, {"tokenizer": tokenizer, **options})


def _hook_error(module: nn.Module, path: str) -> CheckpointError:
    remedy = 'gpt2kit.load(model, engine="torch") runs it as it is, hooks included'
    if not isinstance(module, GPTModel):
        remedy = (
            "take the hook off, copy the model with build_model(checkpoint_of(model)) from gpt2kit.modules, "
            'hook the copy, and load that with engine="torch"'
        )
    where = f"on {path}" if path else "of its own"
    return CheckpointError(f"{type(module).__name__} has a hook {where}, which would not run here: {remedy}")


def _read_by_name(model: Any) -> Checkpoint | None:
    """A short cut for a module whose weights have just `GPTModel`'s names, as the book's class has.

    Nothing that is read here is trusted until the module has been run.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if "tok_emb.weight" not in parameters or any(parameter.is_meta for parameter in parameters.values()):
        return None
    config = model.config if isinstance(model, GPTModel) else GPTConfig()
    settings = {name: getattr(config, name) for name in ("n_heads", "activation", "norm_eps")}
    with suppress(AttributeError, IndexError, TypeError):  # any layer may have been replaced
        first = model.trf_blocks[0]
        settings |= {"n_heads": first.att.num_heads, "norm_eps": first.norm1.eps}
        names = {repr(make()): name for name, make in ACTIVATIONS.items()}
        settings["activation"] = names.get(repr(first.ff.layers[1]), config.activation)
    try:
        return _checkpoint(model, parameters, settings)
    except Error:
        return None


def _passes_quick_test(model: Any, checkpoint: Checkpoint) -> bool:
    """One layer's share of the logits is small, so this is strict. If it fails, tracing has the last word."""
    config = checkpoint.config
    if _logits_difference(model, checkpoint) > tolerance_on(model) / 10:
        return False
    attention = model.get_submodule("trf_blocks.0.att")
    is_ours = isinstance(model, GPTModel) and not is_altered(model)
    return is_ours or not has_short_reach(attention, config.context_length, config.emb_dim, {})


def _read_by_tracing(module: nn.Module) -> Checkpoint:
    stated = transformers_settings(module)
    comparison = Comparison(module, Settings(transformers=stated))
    if comparison.piece != "model":
        raise CheckpointError(f"{type(module).__name__} is a GPT-2's {comparison.piece}: give a whole model")
    wrong = list(comparison.problems.items())
    if not wrong:
        tensors = {
            name: tensor for name, (tensor, _) in comparison.parts.tensors(comparison.arrangements).items()
        }
        if stated and any(name.endswith("score.weight") for name, _ in module.named_parameters()):
            tensors["score.weight"] = tensors.pop("out_head.weight")  # one of transformers' classifiers
        found = comparison.settings
        settings = {"n_heads": found.n_heads, "activation": found.activation, "norm_eps": found.norm_eps}
        if found.scales_by_width:  # smaller queries give the same scores under GPT-2's scaling
            tensors |= {
                name: t * (found.n_heads or 1) ** -0.5 for name, t in tensors.items() if ".W_query." in name
            }
        checkpoint = _checkpoint(module, tensors, stated | settings)
        if _logits_difference(module, checkpoint) < comparison.tolerance:
            return checkpoint
        wrong = [("", "its logits differ, though each part is right")]
    remedy = "run the module itself, or see gpt2kit.check(model)"
    if isinstance(module, GPTModel):
        remedy = 'gpt2kit.load(model, engine="torch") runs it as it is, hooks included'
    raise CheckpointError(
        f"{type(module).__name__} does not compute GPT-2 with its weights. "
        f"It differs first in {wrong[0][0] or 'its own forward'} ({wrong[0][1]}): {remedy}"
    )


def _checkpoint(module: nn.Module, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> Checkpoint:
    """`tensors` have `GPTModel`'s names. A module that gpt2kit loaded keeps its tokenizer and labels."""
    origin = origin_of(module)
    arrays = {
        name: InMemory(tensor.detach().to("cpu", torch.float32).numpy()) for name, tensor in tensors.items()
    }
    dropouts = (layer.p for layer in module.modules() if isinstance(layer, nn.Dropout))
    checkpoint = checkpoint_from_tensors(
        origin.name if origin else type(module).__name__,
        arrays,
        settings | {"drop_rate": next(dropouts, 0.0)},
        folders=_own_folders(settings),
        generation_settings=transformers_settings(module, "generation_config"),
    )
    if origin is None:
        return checkpoint
    if len(origin.labels) == checkpoint.config.n_labels:
        return replace(origin, format="module", config=checkpoint.config, tensors=checkpoint.tensors)
    # It has a new head, about which its origin knows nothing.
    return replace(
        checkpoint, load_tokenizer=origin.load_tokenizer, generation_config=origin.generation_config
    )


def _own_folders(settings: dict[str, Any]) -> list[Folder]:
    """Where transformers found the model, and so where its tokenizer is."""
    try:
        place = resolve(settings.get("_name_or_path", ""))
    except Error:  # it was built in memory, or its folder has gone
        return []
    return with_parent(LocalFolder(place) if isinstance(place, Path) else place)


def _logits_difference(module: nn.Module, checkpoint: Checkpoint) -> float:
    """How far the module's logits for a few tokens are from those of a `GPTModel` with these weights."""
    config = checkpoint.config
    token_ids = sample_tokens(module, config.vocab_size, min(_TEST_TOKENS, config.context_length))
    reference = build_model(checkpoint, copy=False)
    theirs = run(module, token_ids).flatten(end_dim=-2)  # [tokens, outputs], or the last token's alone
    if theirs.shape[-1] != config.n_outputs:  # it has no head, as transformers' GPT2Model has none
        reference.add_module("out_head", nn.Identity())
    ours = run(reference, token_ids)[0, -len(theirs) :]
    return relative_difference(theirs, ours)
