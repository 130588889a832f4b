"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from gpt2kit.data.tables.table import Row, Table, fold, line_error

_SEPARATORS = "\t;,|"  # of two that fit equally well, the first is the less likely to be punctuation
_ONE_COLUMN = "\x1f"  # a separator that no text has
_SAMPLE_ROWS = 200
_MOST_TITLES = 20
_EXCEL_HINT = re.compile(r"sep=(.)\n")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


class _Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def parse_delimited(name: str, text: str, expected: Collection[str]) -> Table:
    names = {fold(column) for column in expected if not column.strip().isdigit()}
    if hint := _EXCEL_HINT.match(text):
        separator, text = hint[1], text[hint.end() - 1 :]
    else:
        separator = _choose_separator(text, names)
    records = [record for record in _split(name, text, separator) if record.filled]
    if not records:
        return Table(name, [], [])

    start = _named_header(records, names)
    has_header = start is not None
    if start is None:
        start = _count_titles(records)
        has_header = _looks_like_header(records[start], records[start + 1 :])
    skipped = [record.line for record in records[:start]]
    header, body = (records[start].cells, records[start + 1 :]) if has_header else ([], records[start:])
    skipped += [record.line for record in body if len(header) > 1 and record.cells == header]
    body = [record for record in body if len(header) < 2 or record.cells != header]

    width = len(header) or _usual_width(body)
    for line, cells in body:
        if any(cells[width:]):
            raise line_error(
                name,
                line,
                f"{len(cells)} cells where the table has {width} columns: "
                f"put double quotes around a text that holds {separator!r}",
            )
    columns = _name_columns(header or [""] * width, body)
    rows = [
        Row(number, line, {column: cells[place] for place, column in columns.items() if place < len(cells)})
        for number, (line, cells) in enumerate(body, 1)
    ]
    return Table(name, list(columns.values()), rows, has_header, tuple(skipped))


def _choose_separator(text: str, names: set[str]) -> str:
    """The one that shows an expected header, and cuts the most rows into the same number of cells."""

    def merit(separator: str) -> tuple[bool, float]:
        reader = csv.reader(io.StringIO(text[: 2**20]), delimiter=separator, skipinitialspace=True)
        sample = [_record(line, cells) for line, cells in enumerate(islice(reader, _SAMPLE_ROWS))]
        sample = [record for record in sample if record.filled]
        header = _named_header(sample, names)
        width = _usual_width(sample) if header is None else len(sample[header].cells)
        if width < 2:
            return header is not None and separator == _ONE_COLUMN, 0.5 * (separator == _ONE_COLUMN)
        rows = sample[_count_titles(sample) if header is None else header :]
        return header is not None, sum(len(record.cells) == width for record in rows) / len(rows)

    return max(_SEPARATORS + _ONE_COLUMN, key=merit)


def _split(name: str, text: str, separator: str) -> list[_Record]:
    """Quotes follow CSV's rules. Files with tabs or one column often have none, and then quotes are text."""
    quoting_is_optional = separator in ("\t", _ONE_COLUMN)
    lines = text.split("\n")
    reader = csv.reader(
        (f"{row}\n" for row in lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    records, line = [], 1
    try:
        for cells in reader:
            if separator == "\t" and _are_whole_rows(lines[line - 1 : reader.line_num], len(cells)):
                raise csv.Error  # a stray quote has swallowed them
            records.append(_record(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        if not quoting_is_optional:
            raise line_error(
                name, line, 'a quoted cell does not end with its quote: close it, and write "" for one inside'
            ) from None
        return [_record(line, row.split(separator)) for line, row in enumerate(lines, 1)]
    return records


def _are_whole_rows(lines: list[str], width: int) -> bool:
    """Whether the several lines of one quoted row would each do as a row."""
    return len(lines) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in lines if line)


def _record(line: int, cells: list[str]) -> _Record:
    return _Record(line, [cell.strip() for cell in cells])


def _usual_width(records: list[_Record]) -> int:
    counts = Counter(len(record.cells) for record in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _named_header(records: list[_Record], names: set[str]) -> int | None:
    """The first row with an expected name, if the rows above it are narrower or set apart, as titles are."""
    for index, record in enumerate(records[: _MOST_TITLES + 1]):
        if names.intersection(map(fold, record.cells)) and (
            all(above.filled < record.filled for above in records[:index])
            or record.line > records[index - 1].line + 1
        ):
            return index
    return None


def _count_titles(records: list[_Record]) -> int:
    """Leading rows that have one cell, or that are narrower than the table and set apart from it."""
    usual = Counter(record.filled for record in reversed(records[:_SAMPLE_ROWS])).most_common(1)[0][0]
    titles = 0
    for index, record in enumerate(records[: min(_MOST_TITLES, len(records) - 1)]):
        if record.filled >= usual:
            break
        if (record.filled == 1 and titles == index) or records[index + 1].line > record.line + 1:
            titles = index + 1
    return titles


def _looks_like_header(first: _Record, rest: list[_Record]) -> bool:
    """Names are unlike what stands below them: not numbers, not among a column's labels, not sentences."""
    rest = [record for record in rest if record.cells != first.cells]
    stands_out = False
    for place, cell in enumerate(first.cells):
        below = [fold(cells[place]) for _, cells in rest if place < len(cells) and cells[place]]
        if not cell or not below:
            continue
        if _NUMBER.fullmatch(cell) or fold(cell) in below:
            return False
        stands_out |= all(map(_NUMBER.fullmatch, below)) or 10 * len(set(below)) <= len(below)
    return stands_out or not any(
        len(cell.split()) > 3 or cell.endswith((".", "!", "?")) for cell in first.cells
    )


def _name_columns(header: list[str], body: list[_Record]) -> dict[int, str]:
    """Distinct names by place, for the columns that have a name or a value."""
    used = {place for _, cells in body for place, cell in enumerate(cells) if cell}
    columns: dict[str, int] = {}
    for place, cell in enumerate(header):
        if cell or place in used:
            name = cell or str(len(columns) + 1)
            while name in columns:
                name = f"{name}_{place + 1}"
            columns[name] = place
    return {place: name for name, place in columns.items()}
