"""`gpt2kit.load`: from a name, a file or a live module to a `LanguageModel` on its engine."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from gpt2kit.checkpoints import Checkpoint, LoadOptions, Source, open_checkpoint
from gpt2kit.engines import create_engine
from gpt2kit.errors import ArgumentError
from gpt2kit.language_model import LanguageModel

if TYPE_CHECKING:
    from torch import nn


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
            has been shown to compute what GPT-2 does. With engine="torch", a `GPTModel`'s hooks are honoured.
        precision: "float32" for the model's own answers, "int16" or "int8" (CPU), or "bfloat16" (GPU).
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        engine: "auto", "numba" or "torch".
        threads: CPU threads. Default: the physical cores that the process may use.
        draft: Use speculative decoding. It changes the speed and the memory, never the text.
        prefix_cache: Keep recent texts' KV caches, so that a later call need not compute their start again.
        n_heads: Attention heads, for a file that does not say.
        activation: "gelu_tanh", "gelu" or "relu", for a file that does not say.
        tokenizer: A tokenizer, or where to find one, for a file that has none.
        revision: A branch, tag or commit of a Hub repository.
        subfolder: The folder in the repository that holds the model.

    Returns:
        The model, on its engine.
    """
    engine_options: dict[str, Any] = {
        "precision": precision,
        "device": device,
        "engine": engine,
        "threads": threads,
    }
    if engine == "torch" and hasattr(source, "override_attention"):  # a GPTModel
        engine_options["module"] = source
    build = partial(_build, engine_options=engine_options, draft=draft, prefix_cache=prefix_cache)
    if hasattr(source, "state_dict"):
        checkpoint = _copy_module(source, options, "module" in engine_options)  # type: ignore[arg-type]
        return build(checkpoint).reloaded_by(partial(build, checkpoint))
    lm = build(open_checkpoint(source, **options))
    # Another process may have another working folder.
    place = Path(source).absolute() if os.path.exists(source) else source  # noqa: PTH110 - it never raises
    return lm.reloaded_by(partial(_reopen, build, place, options))


def _copy_module(module: "nn.Module", options: LoadOptions, honours_hooks: bool) -> Checkpoint:
    from gpt2kit.engines.pytorch.live_module import is_altered
    from gpt2kit.modules import checkpoint_of, read_module

    read = read_module if honours_hooks and is_altered(module) else checkpoint_of
    return read(module, **options)


def _build(checkpoint: Checkpoint, engine_options: dict[str, Any], **switches: bool) -> LanguageModel:
    if checkpoint.config.n_labels:
        raise ArgumentError(f"{checkpoint.name} is a classifier: use gpt2kit classify, or load_classifier")
    return LanguageModel(checkpoint, create_engine(checkpoint, **engine_options), **switches)


def _reopen(
    build: Callable[[Checkpoint], LanguageModel], source: Source, options: LoadOptions
) -> LanguageModel:
    return build(open_checkpoint(source, **options))
