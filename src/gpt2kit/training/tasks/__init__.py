"""From a user's files and a model's name to a dataset and the model to start from.

Each task is a module with two functions: `read` needs no model, and `tokenize` makes the `Dataset`.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from gpt2kit.checkpoints import Checkpoint, describe, open_checkpoint, use_tokenizer
from gpt2kit.data.text import Source
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.modules import checkpoint_of
from gpt2kit.training.examples import Dataset
from gpt2kit.training.layers import check_base
from gpt2kit.training.settings import SHAPE, Settings
from gpt2kit.training.tasks import classify, instruct, text

_TASKS = {"text": text, "classify": classify, "instruct": instruct}


class Sources(NamedTuple):
    """What a run reads, as `finetune` was given it."""

    data: Source
    eval_data: Source | None
    model: Any  # a source or a live module
    tokenizer: Any

    def recorded(self) -> dict[str, str]:
        """What a resumed run need not be told again, spelled so that it holds in any working folder."""
        return {
            name: str(Path(source).resolve()) if Path(source).exists() else os.fspath(source)
            for name, source in self._asdict().items()
            if name != "data" and isinstance(source, str | os.PathLike)
        }

    def or_recorded(self, recorded: Mapping[str, str]) -> "Sources":
        """These, with a saved run's in place of any that were not given."""
        missing: dict[str, Any] = {
            name: path for name, path in recorded.items() if getattr(self, name) is None
        }
        return self._replace(**missing)


def prepare(sources: Sources, settings: Settings, out: Path) -> tuple[Dataset, Checkpoint]:
    """Every file is read and checked before the model is so much as downloaded."""
    if sources.model is None:
        raise ArgumentError("the saved run began from a live module: pass the same one as model")
    start = sources.recorded().get("model")
    if start and out in (Path(start), Path(start).parent if Path(start).is_file() else None):
        raise ArgumentError(
            f"{out} holds the model to start from, which must stay as it is: choose another --out"
        )
    if sources.eval_data is not None and settings.eval_fraction is not None:
        raise ArgumentError("--eval-data and --eval-fraction both say what to hold out: give one")
    task = _TASKS[settings.task]
    train, held_out = task.read(sources.data, sources.eval_data, settings, out)
    base = _open_base(sources.model, sources.tokenizer, settings)
    dataset = task.tokenize(train, held_out, base, settings)
    _check_vocabulary(dataset, base)
    return dataset, base


def _open_base(model: Any, tokenizer: Any, settings: Settings) -> Checkpoint:
    if isinstance(model, nn.Module):
        base = checkpoint_of(model, tokenizer)
    elif settings.from_scratch:
        base = use_tokenizer(describe(model), tokenizer)
    else:
        base = open_checkpoint(model, n_heads=settings.n_heads, tokenizer=tokenizer)
    base_tokenizer = base.tokenizer
    if settings.from_scratch:
        shape = {name: value for name in (*SHAPE, "n_heads") if (value := getattr(settings, name))}
        if settings.emb_dim:
            shape = {"n_heads": max(1, settings.emb_dim // 64), "ff_dim": None, **shape}
        config = replace(base.config, vocab_size=base_tokenizer.vocab_size, n_labels=0, **shape)
        base = replace(base, config=config)
    check_base(base, settings)
    return use_tokenizer(base, base_tokenizer)  # so that no save has to read it again


def _check_vocabulary(dataset: Dataset, base: Checkpoint) -> None:
    size = base.config.vocab_size
    if base.tokenizer.vocab_size <= size:
        return
    for tokens, targets in chain(dataset.train, dataset.held_out):
        if tokens.max() >= size or (not dataset.labels and targets.max() >= size):
            raise CheckpointError(
                f"the data has a token beyond {base.name}'s vocabulary of {size}: give its own --tokenizer"
            )
