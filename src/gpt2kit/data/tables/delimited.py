"""CSV and TSV: finding the separator, and cutting the text into cells by CSV's rules."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from gpt2kit.data.tables.grid import GridRow, find_header, find_start, from_grid
from gpt2kit.data.tables.table import Table, line_error
from gpt2kit.errors import DataError

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\0"  # a separator that no text has
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 2**20
_EXCEL_HINT = re.compile(r"sep=(.)\n")

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


def parse_delimited(name: str, text: str, names: Collection[str], header: bool | None, quotes: bool) -> Table:
    """The table in a file's text. The arguments are as for `from_grid` and `read_table`."""
    if hint := _EXCEL_HINT.match(text):
        separator = hint[1]
        text = text[hint.end() - 1 :]  # its line end stays, so that lines keep their numbers
    else:
        separator = _choose_separator(name, text, names)
    # Files with tabs or one column are often written without quoting. Their quotes are then text.
    if quotes and separator in ("\t", _ONE_COLUMN):
        quotes = _follows_quoting_rules(text, separator)
    dialect = {
        "quoting": csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        "skipinitialspace": _has_spaced_header(text, separator, names),
    }
    rows = list(_rows(name, text, delimiter=separator, strict=True, **dialect))
    if not rows:
        return Table(name, [], [])
    _check_widths(name, rows, separator, names)
    table = from_grid(name, rows, names, header, "line")
    if separator == "\t":
        # A quotation that opens in one row of an unquoted file and closes in a later one looks just the same.
        doubtful = [row.line for row in rows if any("\t" in cell and "\n" in cell for cell in row.cells)]
        table.note_lines("read {rows} with tabs and line breaks inside quotes, by CSV's rules", doubtful)
    return table


def _choose_separator(name: str, text: str, names: Collection[str]) -> str:
    """The one that shows an expected header, or else cuts the most rows into as many cells as the first."""
    samples = {separator: _sample(text, separator) for separator in _SEPARATORS}
    headers = {
        separator: rows[index]
        for separator, rows in samples.items()
        if (index := find_header(rows, names)) is not None
    }
    if headers:
        best = min(headers, key=lambda separator: (headers[separator].line, -len(headers[separator].cells)))
        return best if len(headers[best].cells) > 1 else _ONE_COLUMN

    shares = {separator: _share_of_even_rows(rows) for separator, rows in samples.items()}
    if max(shares.values()) <= 0.5:
        return _ONE_COLUMN
    fitting = [separator for separator, share in shares.items() if share == max(shares.values())]
    fitting = [separator for separator in fitting if _follows_quoting_rules(text, separator)] or fitting
    if "\t" in fitting and name.lower().endswith(".tsv"):
        return "\t"
    if len(fitting) > 1:
        raise DataError(
            f"cannot tell whether {fitting[0]!r} or {fitting[1]!r} separates the columns of {name}: "
            "add a header with a column called text, or a first line such as sep=;"
        )
    return fitting[0]


def _sample(text: str, separator: str) -> list[GridRow]:
    """The first rows, read leniently: a wrong separator makes good quoting look bad."""
    rows = _rows("", text[:_SAMPLE_CHARACTERS], delimiter=separator, skipinitialspace=True)
    return list(islice(rows, _SAMPLE_ROWS))


def _share_of_even_rows(rows: list[GridRow]) -> float:
    """How many rows have the commonest number of cells above one."""
    widths = [len(row.cells) for row in rows[find_start(rows, ()) :]]
    return max((widths.count(width) / len(widths) for width in set(widths) - {1}), default=0)


def _has_spaced_header(text: str, separator: str, names: Collection[str]) -> bool:
    """Whether the file was typed with a space after each separator, as `text, label`."""
    rows = _sample(text, separator)
    if (index := find_header(rows, names)) is None:
        return False
    line = text[:_SAMPLE_CHARACTERS].split("\n")[rows[index].line - 1]
    return line.count(f"{separator} ") == line.count(separator) > 0


def _follows_quoting_rules(text: str, separator: str) -> bool:
    """Whether every quote encloses a whole cell, or is doubled inside such a cell (RFC 4180)."""
    other = f"[^{re.escape(separator)}\n]"
    return '"' not in re.sub(f'"(?<!{other}")[^"]*(?:""[^"]*)*"(?!{other})', "", text)


def _rows(name: str, text: str, **dialect: Any) -> Iterator[GridRow]:
    reader = csv.reader(io.StringIO(text), **dialect)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield GridRow(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        message = 'a quoted cell does not end with its quote: close it, and write "" for one inside'
        raise line_error(name, line, message) from None


def _check_widths(name: str, rows: list[GridRow], separator: str, names: Collection[str]) -> None:
    """Rows may be short only under a named header. Without one, even rows are what shows the separator."""
    first, *rest = rows[find_start(rows, names) :]
    width = len(first.cells)
    fewest = width if find_header(rows, names) is None else 1
    for row in rest:
        if len(row.cells) < fewest or row.has_values_past(width):
            count = f"{len(row.cells)} cells" if len(row.cells) > 1 else "1 cell"
            raise line_error(
                name,
                row.line,
                f"{count} where line {first.line} has {width}: give every row the same columns, "
                f"and put double quotes around a text that holds {separator!r}",
            )
