"""From a user's files and a model's name to a dataset and the model to start from."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from gpt2kit.checkpoints import Checkpoint, describe, open_checkpoint, use_tokenizer
from gpt2kit.data.text import Source
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.modules import checkpoint_of
from gpt2kit.training import corpus, records
from gpt2kit.training.examples import Dataset
from gpt2kit.training.layers import check_base
from gpt2kit.training.settings import SHAPE, Settings


class Sources(NamedTuple):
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
    dataset, base = _read(sources, settings, out)
    _check_vocabulary(dataset, base)
    return dataset, base


def _read(sources: Sources, settings: Settings, out: Path) -> tuple[Dataset, Checkpoint]:
    data, eval_data, model, tokenizer = sources
    if eval_data is not None and settings.eval_fraction is not None:
        raise ArgumentError("--eval-data and --eval-fraction both say what to hold out: give one")
    if settings.task == "text":
        train_text = corpus.read_corpus(data, settings, out)
        eval_text = None if eval_data is None else corpus.read_corpus(eval_data, settings, out)
        base = _open_base(model, tokenizer, settings)
        return corpus.text_dataset(
            train_text, eval_text, base.tokenizer, base.config.context_length, settings
        ), base
    if settings.task == "classify":
        rows = records.read_labelled(data, settings)
        labels = {row.answer for row in rows.rows}
        eval_rows = None if eval_data is None else records.read_labelled(eval_data, settings, labels)
    else:
        rows = records.read_instructions(data)
        eval_rows = None if eval_data is None else records.read_instructions(eval_data)
    train, held_out = records.split(rows, eval_rows, settings)
    base = _open_base(model, tokenizer, settings)
    window = base.config.context_length
    if settings.task == "classify":
        return records.labelled_dataset(train, held_out, base.tokenizer, window, settings), base
    return records.instruction_dataset(train, held_out, base.tokenizer, window, settings, base.template), base


def _open_base(model: Any, tokenizer: Any, settings: Settings) -> Checkpoint:
    if isinstance(model, nn.Module):
        base = checkpoint_of(model, tokenizer)
    elif settings.from_scratch:
        base = use_tokenizer(describe(model), tokenizer)
    else:
        base = open_checkpoint(model, n_heads=settings.n_heads, tokenizer=tokenizer)
    words = base.tokenizer
    if settings.from_scratch:
        shape = {name: value for name in (*SHAPE, "n_heads") if (value := getattr(settings, name))}
        if settings.emb_dim:
            shape = {"n_heads": max(1, settings.emb_dim // 64), "ff_dim": None, **shape}
        base = replace(base, config=replace(base.config, vocab_size=words.vocab_size, n_labels=0, **shape))
    check_base(base, settings)
    return use_tokenizer(base, words)  # so that no save has to read it again


def _check_vocabulary(dataset: Dataset, base: Checkpoint) -> None:
    size = base.config.vocab_size
    if base.tokenizer.vocab_size > size:
        for examples in (dataset.train, dataset.held_out):
            for example in examples:
                if max(example.tokens.max(), 0 if dataset.labels else example.targets.max()) >= size:
                    raise CheckpointError(
                        f"the data has a token beyond {base.name}'s vocabulary of {size}: "
                        "give its own --tokenizer"
                    )
