"""From a user's files and a model's name to a dataset and the model to start from.

Each task is a module with two functions: `read` needs no model, and `tokenize` makes the `Dataset`.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints import Checkpoint, LoadOptions, use_tokenizer
from gpt2kit.checkpoints.tokenizer_files import TokenizerLoader, gpt2_tokenizer
from gpt2kit.config import GPTConfig
from gpt2kit.data.files import Source, check_path, unreadable
from gpt2kit.data.tables import Table, table_of
from gpt2kit.data.token_ids import is_token_file, is_token_ids
from gpt2kit.errors import ArgumentError, CheckpointError, check_integer
from gpt2kit.loading import open_model
from gpt2kit.tokenizer import Tokenizer
from gpt2kit.training import from_scratch
from gpt2kit.training.examples import Dataset
from gpt2kit.training.layers import check_base
from gpt2kit.training.settings import SHAPE, SMALLEST_BPE, Settings
from gpt2kit.training.tasks import classify, instruct, text

Data = Source | Iterable[str] | Iterable[Mapping[str, Any]] | Iterable[int]
_PADDING = range(1024)  # spare tokens that only round a vocabulary up, as nanoGPT's 50,304 does
_TASKS: dict[str, Any] = {"text": text, "classify": classify, "instruct": instruct}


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
                path = Path(source)
                digests[name] = _digest_of_files(text.files_under(path, out) if path.is_dir() else [path])
        return digests


def _digest_of_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise unreadable(path, error) from None
    return digest.hexdigest()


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
    task = _TASKS[settings.task]
    train, held_out = task.read(sources.data, sources.eval_data, settings, out)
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
        base = _new_model(base, _new_tokenizer(train, held_out, settings), settings)
    check_base(base, settings)
    dataset = task.tokenize(train, held_out, base, settings)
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


def _new_tokenizer(train: Any, held_out: Any, settings: Settings) -> Tokenizer | None:
    if settings.tokenizer is None:
        return None
    headings = instruct.TEMPLATE_TEXTS if settings.task == "instruct" else ()
    if settings.tokenizer == "char":
        return from_scratch.character_tokenizer(
            chain(train.texts(), held_out.texts() if held_out else (), headings)
        )
    size = settings.vocab_size or from_scratch.DEFAULT_VOCAB_SIZE
    check_integer("vocab_size", size, SMALLEST_BPE)
    return from_scratch.bpe_tokenizer(chain(train.texts(), headings), size)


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
        missing = TokenizerLoader(f"a model with --vocab-size {settings.vocab_size}", settings.vocab_size)
        base = replace(base, load_tokenizer=missing, generation_config={})
    return replace(base, config=replace(base.config, n_labels=0, **shape), tensors={}, pad_to=0)


def _check_vocabulary(dataset: Dataset, base: Checkpoint) -> None:
    size = base.config.vocab_size
    if base.tokenizer.vocab_size <= size:
        return
    for tokens, targets in chain(dataset.train, dataset.held_out):
        if tokens.max() >= size or (not dataset.labels and targets.max() >= size):
            raise CheckpointError(
                f"the data has a token beyond {base.name}'s vocabulary of {size}: give its own --tokenizer"
            )
