"""From a user's files and a model's name to a dataset and the model to start from.

Each task is a module with two functions: `read` needs no model, and `tokenize` makes the `Dataset`.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from gpt2kit.checkpoints import Checkpoint, describe, open_checkpoint, use_tokenizer
from gpt2kit.checkpoints.tokenizer_files import tokenizer_loader
from gpt2kit.data.tables import Table, table_of
from gpt2kit.data.text import Source
from gpt2kit.data.token_ids import is_token_ids
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.modules import checkpoint_of
from gpt2kit.tokenizer import Tokenizer
from gpt2kit.training.examples import Dataset
from gpt2kit.training.layers import check_base
from gpt2kit.training.settings import SHAPE, Settings
from gpt2kit.training.tasks import classify, format_1, instruct, text
from gpt2kit.training.tasks.corpus import Corpus
from gpt2kit.training.tokenizer_training import DEFAULT_VOCAB_SIZE, bpe_tokenizer, character_tokenizer

Data = Source | Iterable[str] | Iterable[Mapping[str, Any]] | Iterable[int]
_PADDING = range(1024)  # spare tokens that only round a vocabulary up, as nanoGPT's 50,304 does
_TASKS = {"text": text, "classify": classify, "instruct": instruct}


def checked_data(task: str, name: str, data: Any) -> Source | Table | NDArray:
    """A path stays as it is. Token ids become an array, and texts or records a table."""
    if isinstance(data, str | os.PathLike) and os.fspath(data):
        return data
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise ArgumentError(f"{name} must be a path, or a list of texts or records, not {data!r:.40}")
    if not is_token_ids(data):
        return table_of(data, name)
    if task != "text":
        raise ArgumentError(f"{name} holds token ids, which only the text task takes: give records")
    return np.asarray(data)


class Sources(NamedTuple):
    """What a run reads, as `finetune` was given it."""

    data: Source | Table | NDArray
    eval_data: Source | Table | NDArray | None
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
    if is_format_1 := settings.began_in_format == 1:
        sources = _as_format_1_read(sources, settings, out)
    train, held_out = task.read(sources.data, sources.eval_data, settings, out)
    has_ids = isinstance(train, Corpus) and train.load_ids
    if settings.vocab_size and not (settings.tokenizer or has_ids):
        raise ArgumentError(
            "--vocab-size needs a new tokenizer, unless the data is token ids: add --tokenizer bpe"
        )
    base = _open_base(sources, settings)
    if is_format_1 and (out / "model.safetensors").is_file():
        base = replace(base, generation_config=describe(out).generation_config)  # its start and end tokens
    if settings.from_scratch:
        base = _new_model(base, _new_tokenizer(train, held_out, settings), settings)
    check_base(base, settings)
    reader = format_1.with_plain_tokenizer(base) if is_format_1 else base
    dataset = task.tokenize(train, held_out, reader, settings)
    if base.has_tokenizer:
        _check_vocabulary(dataset, base)
        base = use_tokenizer(base, base.tokenizer.with_chat_template(dataset.chat_template))
    return dataset, base


def _as_format_1_read(sources: Sources, settings: Settings, out: Path) -> Sources:
    """What a run of that format began with. The tokenizer that it saved still gives the same ids."""
    data: dict[str, Any] = {
        name: format_1.read(source, settings, out)
        for name in ("data", "eval_data")
        if isinstance(source := getattr(sources, name), str | os.PathLike)
    }
    tokenizer = out if (out / "model.safetensors").is_file() else sources.tokenizer
    return sources._replace(**data, model=format_1.without_adapter(sources.model), tokenizer=tokenizer)


def _open_base(sources: Sources, settings: Settings) -> Checkpoint:
    if settings.tokenizer and sources.tokenizer is not None:
        raise ArgumentError(f"the saved run trained its own tokenizer ({settings.tokenizer}): name no other")
    if isinstance(sources.model, nn.Module):
        return checkpoint_of(sources.model, sources.tokenizer)
    if settings.from_scratch:
        return describe(sources.model, tokenizer=sources.tokenizer)
    return open_checkpoint(
        sources.model, tokenizer=sources.tokenizer, n_heads=settings.n_heads, activation=settings.activation
    )


def _new_tokenizer(train: Any, held_out: Any, settings: Settings) -> Tokenizer | None:
    """The same data gives the same tokenizer, so a resumed run trains it again."""
    if settings.tokenizer is None:
        return None
    headings = instruct.TEMPLATE_TEXTS if settings.task == "instruct" else ()
    if settings.tokenizer == "bpe":
        return bpe_tokenizer(chain(train.texts(), headings), settings.vocab_size or DEFAULT_VOCAB_SIZE)
    return character_tokenizer(chain(train.texts(), held_out.texts() if held_out else (), headings))


def _new_model(base: Checkpoint, tokenizer: Tokenizer | None, settings: Settings) -> Checkpoint:
    """The base in the shape that the options ask for, without its weights."""
    shape = {name: value for name in (*SHAPE, "n_heads", "activation") if (value := getattr(settings, name))}
    if settings.emb_dim:
        shape = {"n_heads": max(1, settings.emb_dim // 64), "ff_dim": None, **shape}
    if tokenizer:
        base = use_tokenizer(replace(base, template=None, generation_config={}), tokenizer)
        shape["vocab_size"] = tokenizer.vocab_size
    elif not settings.vocab_size:
        shape["vocab_size"] = base.tokenizer.vocab_size if base.has_tokenizer else base.config.vocab_size
    elif base.has_tokenizer and settings.vocab_size - base.tokenizer.vocab_size not in _PADDING:
        # The data has some other tokenizer's ids, so the new model is saved without one.
        missing = tokenizer_loader(f"a model with --vocab-size {settings.vocab_size}", settings.vocab_size)
        base = replace(base, load_tokenizer=missing, generation_config={})
    return replace(base, config=replace(base.config, n_labels=0, **shape), tensors={})


def _check_vocabulary(dataset: Dataset, base: Checkpoint) -> None:
    size = base.config.vocab_size
    if base.tokenizer.vocab_size <= size:
        return
    for tokens, targets in chain(dataset.train, dataset.held_out):
        if tokens.max() >= size or (not dataset.labels and targets.max() >= size):
            raise CheckpointError(
                f"the data has a token beyond {base.name}'s vocabulary of {size}: give its own --tokenizer"
            )
