"""The `text` task: a corpus becomes one array of token ids, which is cut into windows."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.tables import Table
from gpt2kit.data.text import Source
from gpt2kit.errors import DataError
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer
from gpt2kit.training.examples import Dataset, Example, counted, hold_out, keys_of, nothing_to_hold_out
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks.corpus import Corpus, read_corpus

_FEWEST_TOKENS = 16
_HELD_OUT_TOKENS = 8192


class Windows(Sequence[Example]):
    """Views of one array of ids. Each window's last target is the next one's first token."""

    def __init__(self, ids: NDArray, length: int, starts: NDArray | None = None) -> None:
        self.ids = ids
        self.length = length
        self.starts = np.arange(0, len(ids) - 1, length) if starts is None else starts

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer):  # a slice or a mask
            return Windows(self.ids, self.length, self.starts[index])
        window = self.ids[self.starts[index] : self.starts[index] + self.length + 1]
        return Example(window[:-1], window[1:])

    def keys(self, typecode: str) -> NDArray:
        """Two arrays' keys can be compared if they are made with the same `typecode`."""
        return keys_of(example.tokens.astype(typecode).tobytes() for example in self)


def read(
    data: Source | Table | NDArray, eval_data: Source | Table | NDArray | None, settings: Settings, out: Path
) -> tuple[Corpus, Corpus | None]:
    """The corpus, and the held-out one if the user gave one."""
    corpus = read_corpus(data, settings, out)
    return corpus, None if eval_data is None else read_corpus(eval_data, settings, out)


def tokenize(corpus: Corpus, eval_corpus: Corpus | None, base: Checkpoint, settings: Settings) -> Dataset:
    """Windows of the corpus, none of which is on both sides of the split."""
    typecode = _typecode(base.tokenizer.vocab_size if base.has_tokenizer else base.config.vocab_size)
    seen: set[bytes] = set()
    eval_ids = _token_ids(eval_corpus, base, seen) if eval_corpus else np.array([])
    ids = _token_ids(corpus, base, seen)
    if len(ids) < _FEWEST_TOKENS:
        others = " that are not in --eval-data" if eval_corpus else ""
        raise DataError(f"{corpus.name} has only {counted(len(ids), 'token')}{others}: give it more text")
    usual = min(256, max(8, len(ids) // 16))  # even a page gives several windows
    windows = Windows(ids, settings.max_length(base.config.context_length, usual))
    notes = corpus.notes
    if eval_corpus:
        held_out = Windows(eval_ids, windows.length)
        is_excluded = np.isin(windows.keys(typecode), held_out.keys(typecode))
        if is_excluded.all() or not held_out:
            raise DataError(f"{eval_corpus.name} is too short, or the same as {corpus.name}: give other text")
        if is_excluded.any():
            notes.append(
                f"{corpus.name}: left out {counted(is_excluded.sum(), 'window')} found in --eval-data"
            )
        notes += eval_corpus.notes
    elif settings.eval_fraction == 0:
        is_excluded = np.zeros(len(windows), bool)
        held_out = windows[is_excluded]
    else:
        wanted = settings.held_out_count(len(windows), _HELD_OUT_TOKENS // windows.length)
        is_excluded = hold_out(windows.keys(typecode), wanted, settings.seed)
        if not is_excluded.any():
            raise nothing_to_hold_out(corpus.name)
        held_out = windows[is_excluded]
    # A model that was tuned on instructions now continues text again, so it loses both its templates.
    return Dataset(
        windows[~is_excluded],
        held_out,
        notes,
        chat_template=None if base.template else base.chat_template,
    )


def _typecode(vocab_size: int) -> str:
    return "H" if vocab_size <= 2**16 else "I"


def _token_ids(corpus: Corpus, base: Checkpoint, seen: set[bytes]) -> NDArray:
    """Two bytes a token, with the end token after each document. Ids that the user gave stay as they are.

    A document that has been seen is left out: its copies would be cut at different places, and so
    could lie on both sides of the split.
    """
    if corpus.load_ids:
        return np.asarray(corpus.load_ids(base.config.vocab_size))  # a memmap is slow to slice
    tokenizer = base.tokenizer
    ids = array(_typecode(tokenizer.vocab_size))
    repeats = 0
    for document in _documents(corpus, tokenizer):
        start = len(ids)
        digest = hashlib.blake2b(digest_size=16)
        for part in document:
            stored = part.astype(ids.typecode).tobytes()
            ids.frombytes(stored)
            digest.update(stored)
        if digest.digest() in seen:
            del ids[start:]
            repeats += 1
        elif tokenizer.eos_id != NO_TOKEN:
            ids.append(tokenizer.eos_id)
        seen.add(digest.digest())
    if repeats:
        corpus.notes.append(f"{corpus.name}: left out {counted(repeats, 'repeated document')}")
    return np.frombuffer(ids, ids.typecode)


def _documents(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[Iterator[NDArray]]:
    """Each document that has any ids, in runs of them, after the tokenizer's start token if it has one."""
    has_start_token = tokenizer.bos_id not in (NO_TOKEN, tokenizer.eos_id)
    encoded = (_encode_document(corpus.pieces(document), tokenizer) for document in corpus.documents)
    for is_end, parts in groupby(chain.from_iterable(encoded), key=lambda part: part is None):
        if not is_end:
            runs = cast(Iterator[NDArray], parts)
            first = next(runs)
            if has_start_token and first[0] != tokenizer.bos_id:
                first = np.insert(first, 0, tokenizer.bos_id)
            yield chain([first], runs)


def _encode_document(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[NDArray | None]:
    """Runs of ids. None stands at the end, and wherever the text spells out the end token."""
    for number, piece in enumerate(pieces):
        tokens = np.array(tokenizer.encode(piece, continues=number > 0), np.int64)
        for part in np.split(tokens, np.flatnonzero(tokens == tokenizer.eos_id)):
            if len(part) and part[0] == tokenizer.eos_id:
                yield None
                part = part[1:]
            if len(part):
                yield part
    yield None
