"""Users' tables: CSV, TSV, JSON, JSON Lines and workbooks in; CSV that is safe in a spreadsheet out."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from gpt2kit.data.tables.delimited import parse_delimited
from gpt2kit.data.tables.records import from_records, parse_json
from gpt2kit.data.tables.table import Row, Table, fold
from gpt2kit.data.tables.writing import CsvWriter
from gpt2kit.data.text import Source, name_of, read_text
from gpt2kit.errors import DataError

__all__ = ["CsvWriter", "Row", "Table", "is_table", "read_lines", "read_rows", "read_table", "table_of"]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def is_table(source: Source) -> bool:
    """Whether a file's name says that it is a table."""
    return Path(source).suffix.lower() in (".csv", ".tsv", *_JSON_SUFFIXES, *_WORKBOOK_SUFFIXES)


def read_table(
    source: Source,
    expected: Collection[str] = (),
    *,
    encoding: str | None = None,
    header: bool | None = None,
    quotes: bool = True,
) -> Table:
    """Read a table, cell for cell.

    Args:
        source: A path, or `-` for standard input.
        expected: Column names that may be there, in any letter case. A row that has one is the header.
        encoding: As for `read_text`.
        header: Whether the first row names the columns. By default that must be plain from the file.
        quotes: If False, quotation marks in CSV or TSV are text, and enclose nothing.

    Returns:
        A table with at least one row. Its `notes` are for the user to see.
    """
    suffix = Path(source).suffix.lower()
    names = {fold(name) for name in expected if not name.strip().isdigit() and header is not False}
    if suffix in _WORKBOOK_SUFFIXES:
        from gpt2kit.data.tables.workbook import read_workbook

        return _require_rows(read_workbook(Path(source), names, header))
    text = read_text(source, encoding).replace("\n\ufeff", "\n")  # joined files keep their byte-order marks
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return _require_rows(parse_json(name_of(source), text))
    return _require_rows(parse_delimited(name_of(source), text, names, header, quotes))


def read_lines(source: Source, encoding: str | None = None) -> Table:
    """A text file as one column, `text`. Rows go by their line numbers; there may be none."""
    lines = enumerate(read_text(source, encoding).split("\n"), 1)
    rows = [Row(number, number, {"text": line}) for number, line in lines if line.strip()]
    return Table(name_of(source), ["text"], rows)


def read_rows(
    source: Source, text_column: str | None = None, *, encoding: str | None = None, header: bool | None = None
) -> Table:
    """A table's rows, or a text file's lines. A file is a table if its name or the options say so."""
    if text_column or header is not None or is_table(source):
        return read_table(source, [text_column or "text", "label"], encoding=encoding, header=header)
    return read_lines(source, encoding)


def table_of(records: Iterable[str | Mapping[str, Any]], name: str) -> Table:
    """Make a table of data that is already in Python.

    Args:
        records: A list of dicts, a pandas DataFrame, or a list of texts for a column called `text`.
        name: What messages call it.
    """
    if hasattr(records, "columns") and hasattr(records, "to_dict"):
        records = records.to_dict("records")
    elif isinstance(records, Mapping):  # iterating over it would give the columns' names as texts
        raise DataError(f"{name} is one dict: give a list with a dict for each row")
    mappings = ({"text": record} if isinstance(record, str) else record for record in records)
    return _require_rows(from_records(name, enumerate(mappings, 1), "item"))


def _require_rows(table: Table) -> Table:
    if not table.rows:
        raise DataError(f"{table.name} has no rows of data: check that it is the right file")
    return table
