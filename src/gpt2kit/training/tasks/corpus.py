"""Reading the `text` task's data: a file, a folder of files, a table, a list of texts, or token ids."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt2kit.data.tables import Table, is_table
from gpt2kit.data.text import NotTextError, Source, name_of, read_pieces, read_text
from gpt2kit.data.token_files import is_token_file, read_token_file
from gpt2kit.data.token_ids import as_token_ids
from gpt2kit.errors import DataError
from gpt2kit.system.terminal import escape
from gpt2kit.training.examples import counted
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks.rows import open_table


@dataclass
class Corpus:
    """Documents, or in their place token ids."""

    name: str
    read_file: Callable[[Path], Iterable[str]] = read_pieces
    documents: Sequence[Path | str] = ()  # a file, which is read piece by piece, or the text itself
    load_ids: Callable[[int], NDArray] | None = None  # checks the ids against a vocabulary of the given size
    notes: list[str] = field(default_factory=list)

    def pieces(self, document: Path | str) -> Iterable[str]:
        return self.read_file(document) if isinstance(document, Path) else [document]

    def texts(self) -> Iterator[str]:
        """All the text, to train a tokenizer on."""
        if self.load_ids:
            raise DataError(f"{self.name} holds token ids: give text to train a tokenizer on")
        return (piece for document in self.documents for piece in self.pieces(document))


def read_corpus(data: Source | Table | NDArray | Corpus, settings: Settings, out: Path) -> Corpus:
    """Checks that every document is text, without keeping any file in memory."""
    if isinstance(data, Corpus):
        return data
    if isinstance(data, np.ndarray):
        return Corpus("the list of ids", load_ids=partial(as_token_ids, data))
    if isinstance(data, Table) or (not Path(data).is_dir() and (settings.text_column or is_table(data))):
        table = open_table(data, [settings.text_column or "text"], settings)
        column = table.text_column(settings.text_column)
        documents = [table.text(row, column) for row in table.complete_rows(column)]
        return Corpus(table.name, documents=documents, notes=table.notes)
    path = Path(data)
    corpus = Corpus(name_of(data), partial(read_pieces, encoding=settings.encoding))
    if path.is_dir():
        corpus.documents = text_files(files_under(path, out), corpus)
    elif is_token_file(data):
        read_token_file(data)  # a fault is found now, before the model is fetched
        corpus.load_ids = partial(read_token_file, data)
    elif path.is_file():
        corpus.documents = [path] if _has_text(path, corpus) else []
    elif (text := read_text(data, settings.encoding)).strip():  # a pipe can be read only once
        corpus.documents = [text]
    if not corpus.documents and not corpus.load_ids:
        raise DataError(f"{corpus.name} has no text: give a text file, a folder of them, or one token file")
    return corpus


def files_under(root: Path, out: Path) -> Iterator[Path]:
    """In the same order on every system. Hidden files and saved models are no part of a corpus."""
    for folder, folders, files in os.walk(root):
        if Path(folder).resolve() == out or {"config.json", "model.safetensors"} <= set(files):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(files) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _has_text(path: Path, corpus: Corpus) -> bool:
    has_text = False
    for piece in corpus.pieces(path):  # to the end, so that a fault anywhere in the file is found now
        has_text = has_text or piece.strip() != ""
    return has_text


def text_files(files: Iterable[Path], corpus: Corpus) -> list[Path]:
    """Text in the wrong encoding is an error. Only files that hold no text at all are left out."""
    kept: list[Path] = []
    left_out: dict[str, list[Path]] = {"empty": [], "not text": []}
    for file in files:
        try:
            if _has_text(file, corpus):
                kept.append(file)
            else:
                left_out["empty"].append(file)
        except NotTextError:
            left_out["not text"].append(file)
    for reason, paths in left_out.items():
        if paths:
            names = ", ".join(escape(path.name) for path in paths[:5]) + (", ..." if paths[5:] else "")
            corpus.notes.append(f"{corpus.name}: left out {counted(len(paths), 'file')}, {reason} ({names})")
    return kept
