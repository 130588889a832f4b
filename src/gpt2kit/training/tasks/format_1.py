"""How a run of format 1 (gpt2kit 0.1) read its files. Only such a run, when it resumes, comes here.

A run keeps a fingerprint of its examples and not the examples, so it must read its files as it did when it
began. Never improve these rules. They check nothing: the fingerprint refuses files that have changed.
"""

import codecs
import copy
import csv
import io
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.tables import Row, Table
from gpt2kit.data.tables.grid import GridRow, name_columns
from gpt2kit.data.tables.records import parse_json
from gpt2kit.data.tables.table import fold
from gpt2kit.data.text import NotTextError, Source, name_of, unreadable
from gpt2kit.errors import DataError
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks.corpus import Corpus, files_under, text_files

_PIECE = 2**20
_ONE_COLUMN = "\x1f"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_COLUMNS = {
    "text": "text",
    "classify": "text label",
    "instruct": "instruction prompt question input context output response answer completion",
}


def read(source: Source, settings: Settings, out: Path) -> Table | Corpus:
    """The table or the documents that the run found at this path."""
    path = Path(source)
    is_table = settings.text_column or path.suffix.lower() in (".csv", ".tsv", *_JSON_SUFFIXES)
    if settings.task != "text" or (is_table and not path.is_dir()):
        return _table(source, settings)
    corpus = Corpus(name_of(source), _pieces)
    if path.is_dir():
        corpus.documents = text_files(files_under(path, out), corpus)
    else:
        corpus.documents = [path if path.is_file() else "".join(_pieces(source))]
    return corpus


def without_adapter(model: Any) -> Any:
    """The weights that the run began from: an adapter beside them was not applied."""
    if isinstance(model, str | Path) and Path(model, "adapter_config.json").is_file():
        files = (Path(model, name) for name in ("model.safetensors", "pytorch_model.bin"))
        return next(filter(Path.is_file, files), model)
    return model


def with_plain_tokenizer(base: Checkpoint) -> Checkpoint:
    """A copy whose tokenizer adds no token to a text, and encodes a continuation as any other text."""
    tokenizer = copy.copy(base.tokenizer)
    vars(tokenizer).update(prefix_ids=(), suffix_ids=(), bos_id=tokenizer.eos_id, adds_prefix_space=False)
    plain = copy.copy(base)
    vars(plain).update(tokenizer=tokenizer)
    return plain


def _pieces(source: Source) -> Iterator[str]:
    """Each piece is tokenized on its own, so where they are cut matters."""
    try:
        with _open(source) as file, io.TextIOWrapper(file, _encoding(file)) as text:
            while piece := text.read(_PIECE) + text.readline(_PIECE):
                if "\0" in piece:
                    raise UnicodeError
                yield unicodedata.normalize("NFC", piece).removeprefix("\ufeff")
    except UnicodeError:
        raise NotTextError(f"{name_of(source)} is not the text that the run began on: restore it") from None
    except OSError as error:
        raise unreadable(source, error) from None


def _open(source: Source) -> io.BufferedReader | io.BytesIO:
    if source != "-" and Path(source).is_file():
        return Path(source).open("rb")
    return io.BytesIO(sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes())


def _encoding(file: io.BufferedIOBase) -> str:
    while (sample := file.read(_PIECE) + file.readline()) and sample.isascii():
        pass
    file.seek(0)
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8" if sample.decode(errors="ignore").encode() == sample else "windows-1252"


def _table(source: Source, settings: Settings) -> Table:
    name = name_of(source)
    text = "".join(_pieces(source))
    if Path(source).suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text):
        table = parse_json(name, text)
    else:
        named = [column for column in (settings.text_column, settings.label_column) if column]
        usual = [] if named and settings.task == "text" else _COLUMNS[settings.task].split()
        names = {fold(column) for column in usual + named if not column.strip().isdigit()}
        table = _delimited(name, text, names)
    if not table.rows:
        raise DataError(f"{name} is not the table that the run began on: restore it")
    return table


def _delimited(name: str, text: str, names: set[str]) -> Table:
    if hint := re.match(r"sep=(.)\n", text):
        rows = _split(text[hint.end() - 1 :], hint[1])
    else:
        rows = _split(text, max("\t;,|" + _ONE_COLUMN, key=lambda separator: _fit(text, separator, names)))
    if not rows:
        return Table(name, [], [])
    named = _named_header(rows, names)
    first, *body = rows[_count_titles(rows) if named is None else named :]
    if named is None and not _looks_like_header(first, body):
        body = [first, *body]
        header = [""] * _usual_width(body)
    else:
        header = first.cells
        body = [row for row in body if len(header) < 2 or row.cells != header]
    columns = name_columns(header, body)
    table = Table(name, list(columns.values()), [])
    for number, (line, cells) in enumerate(body, 1):
        by_name = {column: cells[place] for place, column in columns.items() if place < len(cells)}
        table.rows.append(Row(number, line, by_name))
    return table


def _stripped(rows: Iterator[tuple[int, list[str]]]) -> list[GridRow]:
    return [GridRow(line, list(map(str.strip, cells))) for line, cells in rows if any(map(str.strip, cells))]


def _fit(text: str, separator: str, names: set[str]) -> tuple[bool, float]:
    """Whether a separator shows a named header, and the share of rows that it cuts alike."""
    reader = csv.reader(io.StringIO(text[:_PIECE]), delimiter=separator, skipinitialspace=True)
    rows = _stripped(enumerate(islice(reader, 200)))
    named = _named_header(rows, names)
    width = _usual_width(rows) if named is None else len(rows[named].cells)
    if width < 2:
        return (named is not None, 0.5) if separator == _ONE_COLUMN else (False, 0)
    rows = rows[_count_titles(rows) if named is None else named :]
    return named is not None, sum(len(row.cells) == width for row in rows) / len(rows)


def _split(text: str, separator: str) -> list[GridRow]:
    lines = text.split("\n")
    with suppress(csv.Error):
        return _stripped(_quoted_rows(lines, separator))
    return _stripped(enumerate((line.split(separator) for line in lines), 1))


def _quoted_rows(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    start = 0
    for cells in reader:
        own = lines[start : reader.line_num]
        are_whole_rows = all(line.count("\t") == len(cells) - 1 for line in own if line)
        if separator == "\t" and len(own) > 1 and len(cells) > 1 and are_whole_rows:
            raise csv.Error("a stray quote has swallowed rows")
        yield start + 1, cells
        start = reader.line_num


def _usual_width(rows: list[GridRow]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _named_header(rows: list[GridRow], names: set[str]) -> int | None:
    for index, row in enumerate(rows[:21]):
        is_widest = all(above.filled < row.filled for above in rows[:index])
        if names.intersection(map(fold, row.cells)) and (is_widest or row.line > rows[index - 1].line + 1):
            return index
    return None


def _count_titles(rows: list[GridRow]) -> int:
    [(usual, _)] = Counter(row.filled for row in reversed(rows[:200])).most_common(1)
    titles = 0
    for index, row in enumerate(rows[: min(20, len(rows) - 1)]):
        if row.filled >= usual:
            break
        if (row.filled == 1 and titles == index) or rows[index + 1].line > row.line + 1:
            titles = index + 1
    return titles


def _looks_like_header(first: GridRow, rest: list[GridRow]) -> bool:
    rest = [row for row in rest if row.cells != first.cells]
    stands_out = False
    for place, cell in enumerate(first.cells):
        below = [fold(row.cells[place]) for row in rest if row.has_value(place)]
        if not cell or not below:
            continue
        if _NUMBER.fullmatch(cell) or fold(cell) in below:
            return False
        stands_out |= all(map(_NUMBER.fullmatch, below)) or 10 * len(set(below)) <= len(below)
    has_sentence = any(len(cell.split()) > 3 or cell.endswith((".", "!", "?")) for cell in first.cells)
    return stands_out or not has_sentence
