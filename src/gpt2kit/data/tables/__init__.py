"""Users' tables: CSV, TSV, JSON and JSON Lines in; CSV that is safe in a spreadsheet out."""

import re
from collections.abc import Collection
from pathlib import Path

from gpt2kit.data.tables.delimited import parse_delimited
from gpt2kit.data.tables.json_rows import parse_records
from gpt2kit.data.tables.table import Row, Table
from gpt2kit.data.tables.writing import CsvWriter
from gpt2kit.data.text import Source, name_of, read_text
from gpt2kit.errors import DataError

__all__ = ["TABLE_SUFFIXES", "CsvWriter", "Row", "Table", "is_table", "read_lines", "read_table"]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def is_table(source: Source) -> bool:
    """Whether a file's name says that it is a table."""
    return Path(source).suffix.lower() in TABLE_SUFFIXES


def read_table(source: Source, expected: Collection[str] = ()) -> Table:
    """A file, or standard input for `-`. It has at least one row.

    `expected` holds column names that may be there, in any letter case. A row that has one is the
    header; failing that, the header is told from data by its content.
    """
    name, text = name_of(source), read_text(source)
    if Path(source).suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        table = parse_records(name, text)
    else:
        table = parse_delimited(name, text, expected)
    if not table.rows:
        raise DataError(f"{name} has no rows of data: check that it is the right file")
    return table


def read_lines(source: Source) -> Table:
    """A text file as one column, `text`. Rows go by their line numbers; there may be none."""
    lines = enumerate(read_text(source).split("\n"), 1)
    rows = [Row(number, number, {"text": line}) for number, line in lines if line.strip()]
    return Table(name_of(source), ["text"], rows)
