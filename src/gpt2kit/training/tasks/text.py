"""The `text` task: a corpus becomes one array of token ids, which is cut into windows.

A corpus is a text file, a folder of them, a table, a list of texts, or token ids.
"""

import hashlib
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.files import NotTextError, Source, name_of, read_pieces, read_text
from gpt2kit.data.tables import Table, is_table
from gpt2kit.data.token_ids import as_token_ids, is_token_file, read_token_file
from gpt2kit.errors import DataError
from gpt2kit.system.terminal import counted, escape
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer
from gpt2kit.training.examples import Dataset, Windows, hold_out, nothing_to_hold_out
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks.rows import open_table

_FEWEST_TOKENS = 16
_HELD_OUT_TOKENS = 8192


@dataclass
class Corpus:
    """Documents, or in their place token ids."""

    name: str
    encoding: str | None = None
    documents: Sequence[Path | str] = ()  # a file, which is read piece by piece, or the text itself
    load_ids: Callable[[int], NDArray] | None = None  # checks the ids against a vocabulary of the given size
    notes: list[str] = field(default_factory=list)

    def pieces(self, document: Path | str) -> Iterable[str]:
        return read_pieces(document, self.encoding) if isinstance(document, Path) else [document]

    def texts(self) -> Iterator[str]:
        """All the text, to train a tokenizer on."""
        if self.load_ids:
            raise DataError(f"{self.name} holds token ids: give text to train a tokenizer on")
        return (piece for document in self.documents for piece in self.pieces(document))


def read_corpus(data: Source | Table | NDArray, settings: Settings, out: Path) -> Corpus:
    """Checks that every document is text, without keeping any file in memory."""
    if isinstance(data, np.ndarray):
        return Corpus("the list of ids", load_ids=partial(as_token_ids, data))
    if isinstance(data, Table) or (not Path(data).is_dir() and (settings.text_column or is_table(data))):
        table = open_table(data, [settings.text_column or "text"], settings)
        column = table.text_column(settings.text_column)
        table.account_for([column])
        documents = [table.text(row, column) for row in table.complete_rows(column)]
        return Corpus(table.name, documents=documents, notes=table.notes)
    path = Path(data)
    corpus = Corpus(name_of(data), settings.encoding)
    if path.is_dir():
        corpus.documents = _text_files(files_under(path, out), corpus)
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


def _text_files(files: Iterable[Path], corpus: Corpus) -> list[Path]:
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


def tokenize(corpus: Corpus, eval_corpus: Corpus | None, base: Checkpoint, settings: Settings) -> Dataset:
    """Windows of the corpus, none of which is on both sides of the split."""
    typecode = _typecode(base.tokenizer.vocab_size if base.has_tokenizer else base.config.vocab_size)
    seen: set[bytes] = set()
    eval_ids = _token_ids(eval_corpus, base, seen) if eval_corpus else None
    ids = _token_ids(corpus, base, seen)
    if len(ids) < _FEWEST_TOKENS:
        others = " that are not in --eval-data" if eval_corpus else ""
        raise DataError(f"{corpus.name} has only {counted(len(ids), 'token')}{others}: give it more text")
    usual = min(256, max(8, len(ids) // 16))  # even a page gives several windows
    windows = Windows(ids, settings.max_length(base.config.context_length, usual))
    held_out = windows[:0] if eval_ids is None else Windows(eval_ids, windows.length)
    notes, is_excluded = corpus.notes, np.zeros(len(windows), bool)
    if eval_corpus:
        is_excluded = np.isin(windows.keys(typecode), held_out.keys(typecode))
        if is_excluded.all() or not held_out:
            raise DataError(f"{eval_corpus.name} is too short, or the same as {corpus.name}: give other text")
        if is_excluded.any():
            notes.append(
                f"{corpus.name}: left out {counted(is_excluded.sum(), 'window')} found in --eval-data"
            )
        notes += eval_corpus.notes
    elif settings.eval_fraction != 0:
        wanted = settings.held_out_count(len(windows), _HELD_OUT_TOKENS // windows.length)
        is_excluded = hold_out(windows.keys(typecode), wanted, settings.seed)
        if not is_excluded.any():
            raise nothing_to_hold_out(corpus.name)
        held_out = windows[is_excluded]
    # A model that was tuned on instructions now continues text again, so it loses both its templates.
    chat_template = None if base.template else base.chat_template
    return Dataset(windows[~is_excluded], held_out, notes, chat_template=chat_template)


def _typecode(vocab_size: int) -> str:
    return "H" if vocab_size <= 2**16 else "I"


def _token_ids(corpus: Corpus, base: Checkpoint, seen: set[bytes]) -> NDArray:
    """Two bytes a token, with the end token after each document. Ids that the user gave stay as they are.

    Each document begins with the tokenizer's start token, if it has one. A document that has been seen is
    left out: its copies would be cut at different places, and so could lie on both sides of the split.
    """
    if corpus.load_ids:
        return np.asarray(corpus.load_ids(base.config.vocab_size))  # a memmap is slow to slice
    tokenizer = base.tokenizer
    ids = array(_typecode(tokenizer.vocab_size))
    has_start_token = tokenizer.bos_id not in (NO_TOKEN, tokenizer.eos_id)
    repeats = start = 0  # `start` is the place in `ids` of the document that is being read
    for run in _runs_of_ids(corpus, tokenizer):
        if run[0] != tokenizer.eos_id:
            if len(ids) == start and has_start_token and run[0] != tokenizer.bos_id:
                ids.append(tokenizer.bos_id)
            ids.frombytes(run.astype(ids.typecode).tobytes())
        elif len(ids) > start:  # a document has ended, and it was not empty
            digest = hashlib.blake2b(memoryview(ids)[start:], digest_size=16).digest()
            if digest in seen:
                del ids[start:]
                repeats += 1
            elif tokenizer.eos_id != NO_TOKEN:
                ids.append(tokenizer.eos_id)
            seen.add(digest)
            start = len(ids)
    if repeats:
        corpus.notes.append(f"{corpus.name}: left out {counted(repeats, 'repeated document')}")
    return np.frombuffer(ids, ids.typecode)


def _runs_of_ids(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[NDArray]:
    """The end token is a run by itself. It follows each document, and the text may also spell it out."""
    for document in corpus.documents:
        for number, piece in enumerate(corpus.pieces(document)):
            ids = np.array(tokenizer.encode(piece, continues=number > 0), np.int64)
            ends = np.flatnonzero(ids == tokenizer.eos_id)
            yield from filter(len, np.split(ids, sorted([*ends, *(ends + 1)])))
        yield np.array([tokenizer.eos_id])
