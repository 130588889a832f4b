"""What `gpt2kit score` prints: a summary, coloured text, CSV or JSON."""

import codecs
import math
import sys
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import fields
from json import dumps
from typing import Any

from gpt2kit.cli.options import printable
from gpt2kit.data.tables import CsvWriter, Table
from gpt2kit.data.tables.table import fold
from gpt2kit.scoring import Score, Word
from gpt2kit.system.terminal import escape, token_label
from gpt2kit.tokenizer import Tokenizer

_SUMMARY = ["n_tokens", "n_words", "n_bytes", "logprob", "perplexity", "word_perplexity", "bits_per_byte"]
_LISTS = ["tokens", "logprobs"]
_WORD = [field.name for field in fields(Word)]
_TOKEN = ["token", "text", "logprob", "bits"]
# The same on light and dark terminals: the more bits, the hotter the background.
_BITS = [2, 5, 10, 15]
_STYLES = ["none", *(f"color(16) on color({colour})" for colour in (230, 222, 209, 196))]


def write_text(
    text: str, score: Score, tokenizer: Tokenizer, *, words: bool, tokens: bool, json: bool
) -> None:
    if tokens and not json and sys.stdout.isatty():
        given = text.encode()[: len(text.encode()) - score.n_bytes]
        _print_coloured(score, tokenizer, given)
        _print_legend()
    elif words or tokens or json:
        _Output(_columns(words, tokens, json), json).write(_records(score, tokenizer, words, tokens, json))
        return
    print(
        f"scored                {score.n_tokens:,} tokens, {score.n_words:,} words, {score.n_bytes:,} bytes"
    )
    print(f"perplexity per token  {_number(score.perplexity)}")
    print(f"perplexity per word   {_number(score.word_perplexity)}")
    print(f"bits per byte         {score.bits_per_byte:.4f}")


def write_table(
    table: Table,
    column: str,
    scores: Iterable[Score | None],
    tokenizer: Tokenizer,
    *,
    words: bool,
    tokens: bool,
    json: bool,
) -> None:
    """A record for each row, word or token, with the row's own cells. A row without text has no score."""
    if tokens and not json and sys.stdout.isatty():
        for scored in filter(None, scores):
            _print_coloured(scored, tokenizer)
        _print_legend()
        return
    ours = _columns(words, tokens, json)
    kept = [name for name in table.columns if name != column or not (words or tokens)]
    output = _Output(["row", *_renamed(kept, ["row", *ours]), *ours], json)
    for row, score in zip(table.rows, scores, strict=True):
        cells = [row.number, *(row.cells.get(name) for name in kept)]
        output.write(_records(score, tokenizer, words, tokens, json), cells)


class _Output:
    """The header waits for the first records, so that a run that cannot start prints nothing."""

    def __init__(self, columns: list[str], json: bool) -> None:
        self._columns, self._json = columns, json
        self._writer: CsvWriter | None = None

    def write(self, records: list[list[Any]], cells: Sequence[Any] = ()) -> None:
        rows = ([*cells, *map(self._figure, record)] for record in records)
        if self._json:
            sys.stdout.writelines(dumps(dict(zip(self._columns, row, strict=True))) + "\n" for row in rows)
            sys.stdout.flush()
        else:
            self._writer = self._writer or CsvWriter(sys.stdout, map(printable, self._columns))
            if sys.stdout.isatty():
                rows = ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
            self._writer.write(rows)

    def _figure(self, value: Any) -> Any:
        if not isinstance(value, float):
            return value
        return (value if self._json else round(value, 6)) if math.isfinite(value) else None


def _columns(words: bool, tokens: bool, json: bool) -> list[str]:
    if words or tokens:
        return ["position", *(_WORD if words else _TOKEN)]
    return _SUMMARY + _LISTS if json else _SUMMARY


def _records(
    score: Score | None, tokenizer: Tokenizer, words: bool, tokens: bool, json: bool
) -> list[list[Any]]:
    if not (words or tokens):
        return [[score and getattr(score, name) for name in _columns(words, tokens, json)]]
    if score is None:
        return []
    if words:
        return [
            [place, *(getattr(word, name) for name in _WORD)] for place, word in enumerate(score.words, 1)
        ]
    spell = (lambda piece: piece.decode(errors="backslashreplace")) if json else token_label
    return [
        [place, token, spell(tokenizer.token_bytes(token)), logprob, -logprob / math.log(2)]
        for place, (token, logprob) in enumerate(zip(score.tokens, score.logprobs, strict=True), 1)
    ]


def _renamed(columns: list[str], ours: list[str]) -> list[str]:
    """The input's columns, with `input_` before any name that the output uses itself."""
    taken = {*ours, *map(fold, columns)}
    names = []
    for name in columns:
        if fold(name) in ours:
            while fold(name) in taken:
                name = f"input_{name}"
            taken.add(fold(name))
        names.append(name)
    return names


def _print_coloured(score: Score, tokenizer: Tokenizer, given: bytes = b"") -> None:
    """A character that takes several tokens is coloured by their sum."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    parts, bits = [(decoder.decode(given), "dim")], 0.0
    for token, logprob in zip(score.tokens, score.logprobs, strict=True):
        bits -= logprob / math.log(2)
        if text := decoder.decode(tokenizer.token_bytes(token)):
            parts.append((text, _STYLES[bisect(_BITS, bits)]))
            bits = 0.0
    _print_styled(parts)


def _print_legend() -> None:
    ranges = [f" {low}-{high} " for low, high in zip([0, *_BITS], _BITS, strict=False)] + [f" {_BITS[-1]}+ "]
    _print_styled([("\nsurprisal in bits    ", "none"), *zip(ranges, _STYLES, strict=True)])


def _print_styled(parts: list[tuple[str, str]]) -> None:
    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    segments = (Segment(escape(text, keep="\n\t"), Style.parse(style)) for text, style in parts)
    lines = [[*line, Segment.line()] for line in Segment.split_lines(segments)]
    Console().print(Segments(segment for line in lines for segment in line), crop=False)


def _number(value: float) -> str:
    return f"{value:,.3f}" if value < 1e9 else f"{value:.3e}"
