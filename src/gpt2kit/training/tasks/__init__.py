"""From a user's files and a model's name to a dataset and the model to start from.

Each task takes two steps: reading its data needs no model, and tokenizing it makes the `Dataset`.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.chat import apply_template
from gpt2kit.checkpoints import Checkpoint, LoadOptions, use_tokenizer
from gpt2kit.checkpoints.tokenizer_files import gpt2_tokenizer
from gpt2kit.config import GPTConfig
from gpt2kit.data.files import Source, check_path, open_bytes
from gpt2kit.data.tables import Table, table_of
from gpt2kit.data.token_ids import is_token_file, is_token_ids
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.instruction_format import TEMPLATE
from gpt2kit.loading import open_model
from gpt2kit.training import from_scratch
from gpt2kit.training.examples import Dataset
from gpt2kit.training.layers import check_base
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks import rows, text

Data = Source | Iterable[str] | Iterable[Mapping[str, Any]] | Iterable[int]
_TOKENIZE: dict[str, Any] = {
    "text": text.tokenize,
    "classify": rows.tokenize_labelled,
    "instruct": rows.tokenize_instructions,
}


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

    def or_recorded(self, recorded: Mapping[str, Any]) -> "Sources":
        """These, with a saved run's in place of any that were not given."""
        missing = {name: path for name, path in recorded.items() if getattr(self, name) is None}
        return self._replace(**missing)

    def token_files(self) -> dict[str, Source]:
        """For "train" and "held_out", the file of token ids that was given for that part, if one was."""
        parts = {"train": self.data, "held_out": self.eval_data}
        paths = {name: source for name, source in parts.items() if isinstance(source, str | os.PathLike)}
        return {name: path for name, path in paths.items() if is_token_file(path) and not os.path.isdir(path)}  # noqa: PTH112

    def digests(self, out: Path) -> dict[str, str]:
        """A hash of the data as it lies, which no reader has touched. A missing file or a pipe has none."""
        digests = dict.fromkeys(self.token_files(), "token file")  # the examples' fingerprint covers these
        for name, source in {"train": self.data, "held_out": self.eval_data}.items():
            if isinstance(source, Table):
                digests[name] = hashlib.sha256(ascii([row.cells for row in source.rows]).encode()).hexdigest()
            elif isinstance(source, np.ndarray):
                digests[name] = hashlib.sha256(source.tobytes()).hexdigest()
            elif source and name not in digests and (os.path.isdir(source) or os.path.isfile(source)):  # noqa: PTH112, PTH113
                digest = hashlib.sha256()
                for path in text.files_under(Path(source), out) if Path(source).is_dir() else [source]:
                    with open_bytes(path) as file:
                        digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
                digests[name] = digest.hexdigest()
        return digests


def prepare(
    sources: Sources,
    settings: Settings,
    out: Path,
    saved_model: Checkpoint | None = None,
    budget: float = 0,
) -> tuple[Dataset, Checkpoint]:
    """The examples, and the model to start from. All data is checked before any model is downloaded.

    Args:
        sources: What to read.
        settings: For a new model, those that the user left open are filled in.
        out: The run's folder, which is no part of the data.
        saved_model: What a resumed run has saved so far.
        budget: The operations that training may take, if a new model's size is to be chosen.
    """
    for source in (sources.data, sources.eval_data):
        if isinstance(source, str | os.PathLike):
            check_path(source, "save it in a file, or in Python pass it in a list: [text]")
    start = sources.recorded().get("model")
    if start and out in (Path(start), Path(start).parent if Path(start).is_file() else None):
        raise ArgumentError(
            f"{out} holds the model to start from, which must stay as it is: choose another --out"
        )
    if sources.eval_data is not None and settings.eval_fraction is not None:
        raise ArgumentError("--eval-data and --eval-fraction both say what to hold out: give one")
    train, held_out = _read(sources.data, sources.eval_data, settings, out)
    has_ids = isinstance(train, text.Corpus) and train.load_ids
    if budget:
        settings.fill_in(tokenizer=None if has_ids or sources.tokenizer else "bpe")
        n_bytes = 0 if has_ids else sum(len(piece.encode(errors="replace")) for piece in train.texts())
        from_scratch.choose_vocabulary(settings, n_bytes, budget)
    if settings.vocab_size and not (settings.tokenizer or has_ids):
        raise ArgumentError(
            "--vocab-size needs a new tokenizer, unless the data is token ids: add --tokenizer bpe"
        )
    base = open_base(sources, settings, saved_model)
    if settings.from_scratch and not saved_model:
        base = from_scratch.new_model(base, _tokenizer_texts(train, held_out, settings), settings)
    check_base(base, settings)
    dataset = _TOKENIZE[settings.task](train, held_out, base, settings)
    if budget:
        base = replace(base, config=from_scratch.choose_size(settings, base.config, dataset, budget))
    if settings.from_scratch:
        from_scratch.choose_training(settings, base.config, dataset)
    if base.has_tokenizer:
        _check_vocabulary(dataset, base)
        base = use_tokenizer(base, base.tokenizer.with_chat_template(dataset.chat_template))
    return dataset, base


def open_base(sources: Sources, settings: Settings, saved_model: Checkpoint | None) -> Checkpoint:
    """The model that the run starts from. A resumed run keeps the tokenizer that it has saved."""
    if settings.tokenizer and sources.tokenizer is not None:
        raise ArgumentError(f"the saved run trained its own tokenizer ({settings.tokenizer}): name no other")
    if saved_model and settings.from_scratch:
        return replace(saved_model, config=replace(saved_model.config, n_labels=0))
    if sources.model is None:
        raise ArgumentError("the saved run began from a live module: pass the same one as model")
    options = {name: getattr(settings, name) for name in LoadOptions.__annotations__}
    options["tokenizer"] = (
        saved_model.tokenizer if saved_model and saved_model.has_tokenizer else sources.tokenizer
    )
    model = sources.model
    if settings.from_scratch:
        options |= {"n_heads": None, "activation": None}  # these are the new model's
        if model == "124M":  # its shape is known, so nothing need be downloaded
            model = Checkpoint("the new model", "new", GPTConfig(), {}, gpt2_tokenizer)
    given = {name: value for name, value in options.items() if value is not None}
    base = open_model(model, need_weights=not settings.from_scratch, **given)
    return replace(base, generation_config=saved_model.generation_config) if saved_model else base


def _read(data: Any, eval_data: Any, settings: Settings, out: Path) -> tuple[Any, Any]:
    """The data to train on, and the held-out data. A corpus is only split once it has been tokenized."""
    if settings.task != "text":
        return rows.read(data, eval_data, settings)
    corpus = text.read_corpus(data, settings, out)
    return corpus, None if eval_data is None else text.read_corpus(eval_data, settings, out)


def _tokenizer_texts(train: Any, held_out: Any, settings: Settings) -> Iterator[str]:
    """What a new tokenizer is trained on. It must also be able to spell an instruction's template."""
    yield from train.texts()
    if held_out and settings.tokenizer == "char":  # a BPE can spell any text without having seen it
        yield from held_out.texts()
    if settings.task == "instruct":
        yield apply_template(TEMPLATE, " ", " ")


def _check_vocabulary(dataset: Dataset, base: Checkpoint) -> None:
    size = base.config.vocab_size
    if base.tokenizer.vocab_size <= size:
        return
    for tokens, targets in chain(dataset.train, dataset.held_out):
        if tokens.max() >= size or (not dataset.labels and targets.max() >= size):
            raise CheckpointError(
                f"the data has a token beyond {base.name}'s vocabulary of {size}: give its own --tokenizer"
            )
