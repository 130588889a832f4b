"""`gpt2kit.load`, and the one way in which every feature opens a name, a file or a live module."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, Unpack, cast

from gpt2kit.backends import compiling_meanwhile, create_backend
from gpt2kit.checkpoints import Checkpoint, LoadOptions, Source, apply_options, describe, open_checkpoint
from gpt2kit.engine.scheduler import Engine
from gpt2kit.errors import ArgumentError
from gpt2kit.language_model import LanguageModel
from gpt2kit.options import takes

if TYPE_CHECKING:
    from torch import nn


@takes(LoadOptions)
def load(
    source: "Source | nn.Module" = "124M",
    precision: str = "float32",
    device: str = "auto",
    engine: str = "auto",
    threads: int | None = None,
    *,
    draft: bool = True,
    prefix_cache: bool = True,
    **options: Unpack[LoadOptions],
) -> LanguageModel:
    """Load a model to generate and score text with.

    Args:
        source: A size ("124M"), Hub id, folder or file. Or a live module, whose weights are copied once it
            has been shown to compute what GPT-2 does. A `GPTModel` that has hooks is run with them.
        precision: "float32" for the model's own answers, "int16" or "int8" (CPU), or "bfloat16" (GPU).
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        engine: "auto", "numba" or "torch". With "torch", hooks may be added to a `GPTModel` after `load`.
        threads: CPU threads. Default: the physical cores that the process may use.
        draft: Use speculative decoding. It changes the speed and the memory, never the text.
        prefix_cache: Keep recent texts' KV caches, so that a later call need not compute their start again.
        options: What a model's files may not say.

    Returns:
        The model, on its engine.
    """
    engine_options = {"precision": precision, "device": device, "engine": engine, "threads": threads}
    build = partial(_language_model, engine_options, draft, prefix_cache)
    lm = build(source, options)
    # A pickled model is loaded again by another process, which may have another working folder.
    if isinstance(source, str | os.PathLike):
        place = Path(source).absolute() if os.path.exists(source) else source  # noqa: PTH110 - never raises
        return lm.reloaded_by(partial(build, place, options))
    if _runs_module(source, engine_options):
        return lm.reloaded_by(partial(build, source, options))
    return lm.reloaded_by(partial(build, lm.checkpoint, {}))


def open_model(
    source: "Source | nn.Module | Checkpoint", *, need_weights: bool = True, **options: Unpack[LoadOptions]
) -> Checkpoint:
    """The checkpoint of a size, Hub id, folder, file or live module.

    A module is refused if it has hooks or does not compute GPT-2, since the caller will run only its weights.
    Without `need_weights`, none are downloaded.
    """
    if isinstance(source, Checkpoint):
        return apply_options(source, options)
    if _is_module(source):
        from gpt2kit.modules import checkpoint_of

        return checkpoint_of(source, **options)
    return (open_checkpoint if need_weights else describe)(cast(Source, source), **options)


def open_on_engine(
    source: "Source | nn.Module | Checkpoint",
    engine_options: dict[str, Any],
    options: LoadOptions,
    require: Callable[[Checkpoint], None],
    prefix_cache: bool = False,
) -> tuple[Checkpoint, Engine]:
    """Open a model and start its engine. A live module's hooks are either run or refused, now and later.

    Args:
        source: As for `open_model`.
        engine_options: `precision`, `device`, `engine` and `threads`.
        options: For opening the source.
        require: Raises if the checkpoint is of the wrong kind, before any time is spent on an engine.
        prefix_cache: Keep recent texts' KV caches between calls.
    """
    if _is_module(source) and _runs_module(source, engine_options):
        from gpt2kit.modules import checkpoint_of, is_altered, read_module

        checkpoint = (read_module if is_altered(source) else checkpoint_of)(source, **options)
        engine_options = engine_options | {"engine": "torch", "module": source}
    else:
        with compiling_meanwhile(engine_options["engine"] != "torch" and not _is_module(source)):
            checkpoint = open_model(source, **options)
    require(checkpoint)
    engine = Engine(create_backend(checkpoint, **engine_options), prefix_cache)
    if _is_module(source) and "module" not in engine_options:
        from gpt2kit.modules import hook_guard

        engine.guard = hook_guard(source)
    return checkpoint, engine


def _is_module(source: object) -> "TypeGuard[nn.Module]":
    return hasattr(source, "state_dict")  # not isinstance, so that opening a file never imports torch


def _runs_module(module: "nn.Module", engine_options: dict[str, Any]) -> bool:
    """Whether the engine is to call the module itself. The torch engine can do that with a `GPTModel`."""
    from gpt2kit.checking.tracing import hooked_layers
    from gpt2kit.model import GPTModel

    engine = engine_options["engine"]
    may_be_torch = engine == "auto" and engine_options["precision"] in ("float32", "bfloat16")
    return isinstance(module, GPTModel) and (
        engine == "torch" or (may_be_torch and bool(hooked_layers(module)))
    )


def _language_model(
    engine_options: dict[str, Any], draft: bool, prefix_cache: bool, source: Any, options: LoadOptions
) -> LanguageModel:
    checkpoint, engine = open_on_engine(source, engine_options, options, _refuse_classifier, prefix_cache)
    return LanguageModel(checkpoint, engine, draft)


def _refuse_classifier(checkpoint: Checkpoint) -> None:
    if checkpoint.config.n_labels:
        raise ArgumentError(f"{checkpoint.name} is a classifier: use gpt2kit classify, or load_classifier")
