"""The `text` task: documents become one array of token ids, cut into windows."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.tables import is_table, read_table
from gpt2kit.data.text import Source, name_of, read_pieces, read_text
from gpt2kit.errors import DataError
from gpt2kit.system.terminal import escape
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer
from gpt2kit.training.examples import (
    Dataset,
    Example,
    counted,
    first_few,
    hold_out,
    keys_of,
    nothing_to_hold_out,
)
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks.rows import skipped_lines_note

_FEWEST_TOKENS = 16
_HELD_OUT_TOKENS = 8192


@dataclass
class Corpus:
    name: str
    documents: Sequence[Path | str]  # a file, which is read piece by piece, or the text itself
    notes: list[str]


def read(
    data: Source, eval_data: Source | None, settings: Settings, out: Path
) -> tuple[Corpus, Corpus | None]:
    """The corpus, and the held-out one if the user gave one."""
    corpus = _read_corpus(data, settings, out)
    return corpus, None if eval_data is None else _read_corpus(eval_data, settings, out)


def _read_corpus(source: Source, settings: Settings, out: Path) -> Corpus:
    """Checks that every document is text, without keeping any file in memory."""
    path = Path(source)
    corpus = Corpus(name_of(source), [], [])
    if path.is_dir():
        corpus.documents = _readable(_files_under(path, out), corpus)
    elif settings.text_column or is_table(source):
        table = read_table(source, [settings.text_column or "text"])
        column = table.text_column(settings.text_column)
        corpus.documents = [table.text(row, column, required=True) for row in table.rows]
        corpus.notes += skipped_lines_note(table)
    elif path.is_file():
        corpus.documents = [path] if _has_text(path) else []
    else:  # a pipe can be read only once
        corpus.documents = [text for text in [read_text(source)] if text.strip()]
    if not corpus.documents:
        raise DataError(f"{corpus.name} has no text to train on: give a text file, or a folder of them")
    return corpus


def _files_under(root: Path, out: Path) -> Iterator[Path]:
    """In the same order on every system. Hidden files and saved models are no part of a corpus."""
    for folder, folders, files in os.walk(root):
        is_model = Path(folder).resolve() == out or {"config.json", "model.safetensors"} <= set(files)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and not is_model)
        paths = (Path(folder, name) for name in sorted(files) if not name.startswith(".") and not is_model)
        yield from filter(Path.is_file, paths)


def _has_text(path: Path) -> bool:
    """Reads to the end, so that a fault anywhere in the file is found now."""
    return any([piece.strip() != "" for piece in read_pieces(path)])  # noqa: C419


def _readable(files: Iterable[Path], corpus: Corpus) -> list[Path]:
    kept: list[Path] = []
    left_out: dict[str, list[Path]] = {"empty": [], "not readable as text": []}
    for file in files:
        try:
            (kept if _has_text(file) else left_out["empty"]).append(file)
        except DataError:
            left_out["not readable as text"].append(file)
    for reason, paths in left_out.items():
        if paths:
            names = first_few([escape(path.name) for path in paths])
            corpus.notes.append(f"{corpus.name}: left out {counted(len(paths), 'file')}, {reason} ({names})")
    return kept


class Windows(Sequence[Example]):
    """Views of one array of ids. Each window's last target is the next one's first token."""

    def __init__(self, ids: NDArray, length: int, starts: NDArray | None = None) -> None:
        self.ids, self.length = ids, length
        self.starts = np.arange(0, len(ids) - 1, length) if starts is None else starts

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer):  # a slice or a mask
            return Windows(self.ids, self.length, self.starts[index])
        window = self.ids[self.starts[index] : self.starts[index] + self.length + 1]
        return Example(window[:-1], window[1:])

    def keys(self) -> NDArray:
        return keys_of(example.tokens.tobytes() for example in self)


def tokenize(corpus: Corpus, eval_corpus: Corpus | None, base: Checkpoint, settings: Settings) -> Dataset:
    """Windows of the corpus, none of which is on both sides of the split."""
    seen: set[bytes] = set()
    eval_ids = _token_ids(eval_corpus, base.tokenizer, seen) if eval_corpus else None
    ids = _token_ids(corpus, base.tokenizer, seen)
    if len(ids) < _FEWEST_TOKENS:
        others = " that are not in --eval-data" if eval_corpus else ""
        raise DataError(f"{corpus.name} has only {counted(len(ids), 'token')}{others}: give it more text")
    usual = min(256, max(8, len(ids) // 16))  # even a page gives several windows
    length = settings.max_length(base.config.context_length, usual)
    windows = Windows(ids, length)
    if eval_corpus and eval_ids is not None:
        held_out = Windows(eval_ids, length)
        apart = np.isin(windows.keys(), held_out.keys())
        if apart.all() or not held_out:
            raise DataError(
                f"{eval_corpus.name} is too short, or the same text as {corpus.name}: give other text"
            )
        if apart.any():
            corpus.notes.append(
                f"{corpus.name}: left out {counted(apart.sum(), 'window')} found in --eval-data"
            )
        return Dataset(windows[~apart], held_out, corpus.notes + eval_corpus.notes)
    if settings.eval_fraction == 0:
        return Dataset(windows, [], corpus.notes)
    apart = hold_out(
        windows.keys(), settings.held_out_count(len(windows), _HELD_OUT_TOKENS // length), settings.seed
    )
    if not apart.any():
        raise nothing_to_hold_out(corpus.name)
    return Dataset(windows[~apart], windows[apart], corpus.notes)


def _token_ids(corpus: Corpus, tokenizer: Tokenizer, seen: set[bytes]) -> NDArray:
    """Two bytes a token, and end-of-text after each document.

    A document that has been seen is left out: its copies would be cut at different places, and so
    could lie on both sides of the split.
    """
    ids = array("H" if tokenizer.vocab_size <= 2**16 else "I")
    start = repeats = 0

    def end_document() -> None:
        nonlocal start, repeats
        with memoryview(ids) as view, view[start:] as document:
            digest = hashlib.blake2b(document, digest_size=16).digest()
        if digest in seen and len(ids) > start:
            del ids[start:]
            repeats += 1
        elif len(ids) > start and tokenizer.eos_id != NO_TOKEN:
            ids.append(tokenizer.eos_id)
        seen.add(digest)
        start = len(ids)

    for document in corpus.documents:
        for piece in read_pieces(document) if isinstance(document, Path) else [document]:
            tokens = np.array(tokenizer.encode(piece), np.int64)
            for number, part in enumerate(np.split(tokens, np.flatnonzero(tokens == tokenizer.eos_id))):
                if number:  # this part starts with an end-of-text token that the file spells out
                    end_document()
                    part = part[1:]
                ids.frombytes(part.astype(ids.typecode).tobytes())
        end_document()
    if repeats:
        corpus.notes.append(f"{corpus.name}: left out {counted(repeats, 'repeated document')}")
    return np.frombuffer(ids, ids.typecode)
