"""Users' tables. CSV, TSV, JSON, JSON Lines, workbooks and lists in Python all become one `Table`."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpt2kit.data import spreadsheets
from gpt2kit.data.files import Source, line_error, name_of, read_text
from gpt2kit.data.spreadsheets import CsvWriter as CsvWriter
from gpt2kit.data.spreadsheets import Grid, GridRow, fold
from gpt2kit.errors import DataError

_LINES_LISTED = 5
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_HEADER = re.compile(r"[^\W\d]\w*([,;|\t][^\W\d]\w*)+", re.ASCII)  # names, with no space between them
_ARRAY_START = re.compile(r"\s*\[")
_SPELLED_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")  # in a cell, as JSON or as Python
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class Row:
    """One row of data."""

    number: int  # from 1, among the rows of data
    line: int  # where it starts in the file, in the table's `unit`
    cells: dict[str, Any]  # strings from CSV; any value from JSON. A short row lacks its last columns.


@dataclass(frozen=True)
class Table:
    """Named columns, and the rows of data under them."""

    name: str
    columns: list[str]  # distinct; a column without a name is called by its place: "1", "2", ...
    rows: list[Row]  # without those that are wholly empty
    has_header: bool = True
    unit: str = "line"  # what `Row.line` counts: a file's lines, a sheet's rows, or a list's items
    notes: list[str] = field(default_factory=list)  # for the user: all that was passed over or left out
    spilled_lines: list[int] = field(default_factory=list)  # of rows left out for text past the last column

    def find(self, name: str) -> str | None:
        """The column with this name in any letter case, or at this place, counting from 1."""
        if name in self.columns:
            return name
        by_place = {str(place): column for place, column in enumerate(self.columns, 1)}
        by_name = {fold(column): column for column in reversed(self.columns)}
        return (by_place | by_name).get(fold(name))

    def column(self, name: str) -> str:
        """As `find`, but a missing column is an error that lists the others."""
        if (column := self.find(name)) is None:
            raise DataError(f"{self.name} has no column {name!r}: {self.describe_columns()}")
        return column

    def text_column(self, name: str | None = None, exclude: Collection[str] = ()) -> str:
        """Choose the column that holds the texts.

        Args:
            name: The user's choice, by name or number.
            exclude: Columns known to hold something else, such as labels.

        Returns:
            The named column, or else the one called `text`, or else the only one that is not excluded.
        """
        if name:
            return self.column(name)
        others = [column for column in self.columns if column not in exclude]
        if column := self.find("text") or (others[0] if len(others) == 1 else None):
            return column
        raise DataError(f"{self.name} is a table and {self.describe_columns()}: pass one as --text-column")

    def describe_columns(self) -> str:
        """The columns, as a clause for an error message."""
        if not self.has_header:
            return f"it has no header, so its columns go by number, from 1 to {len(self.columns)}"
        return f"its columns are {quote_cells(self.columns)}"

    def text(self, row: Row, column: str, required: bool = False) -> str:
        """A cell as text, with numbers as JSON spells them. A missing one is empty, unless `required`."""
        value = row.cells.get(column)
        if isinstance(value, list | dict):
            raise self.error(row, f"{column!r} holds a list or an object: make it one string")
        text = as_text(value)
        if required and not text.strip():
            raise self.error(row, f"{column!r} is missing or empty: fill it in or remove the row")
        return text

    def nested(self, row: Row, column: str) -> Any:
        """A cell's list or object. CSV spells one as JSON, or from pandas as Python. Other text stays."""
        value = row.cells.get(column)
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                value = parse(value) if isinstance(value, str) else value
        return value

    def with_cells(self, cells: Iterable[dict[str, Any]]) -> "Table":
        """The table with other cells in each of its rows. The two share their notes."""
        rows = [Row(row.number, row.line, own) for row, own in zip(self.rows, cells, strict=True)]
        return replace(self, rows=rows, columns=list({name: None for row in rows for name in row.cells}))

    def flattened(self) -> "Table":
        """The table with a column for each nested field, such as `question.stem`.

        A list of objects gives a list for each of their fields: ARC's choices become `question.choices.text`.
        """

        def fields(row: Row) -> Iterator[tuple[str, Any]]:
            for column, value in row.cells.items():
                spells_objects = isinstance(value, str) and _SPELLED_OBJECTS.match(value)
                yield from _inner_fields(column, self.nested(row, column) if spells_objects else value)

        return self.with_cells(dict(fields(row)) for row in self.rows)

    def account_for(self, used: Iterable[str | None], refused: Mapping[str, str] | None = None) -> list[str]:
        """The rule for every table: each column and field is used, refused, or named.

        A reader calls this once it has chosen its columns. If any are left over, one line in `notes`
        says which were used and which were not. A field that is empty in every row is not left over.

        A field inside a cell is named with dots, as `question.stem`, and `messages.role` is the `role`
        of every item of a list. A name stands for all that is inside it, in any letter case.

        Args:
            used: What the result is computed from. None, and names that the table lacks, are passed over.
            refused: What would change the result if it were followed, each with the advice on how to go on.

        Returns:
            The fields that are left over.

        Raises:
            DataError: If one of them is in `refused`.
        """
        known = set(filter(None, used))
        advice = {fold(name): remedy for name, remedy in (refused or {}).items()}
        # A cell is only looked into if the reader names something inside it.
        opened = {fold(name[: dot.start()]) for name in (*known, *advice) for dot in re.finditer(r"\.", name)}
        first_rows: dict[str, Row] = {}  # each field that has a value, and where it first has one
        for column in self.columns:
            is_opened = fold(column) in opened
            for row in self.rows:
                value = self.nested(row, column) if is_opened else row.cells.get(column)
                for name in _filled_fields(column, value, opened):
                    first_rows.setdefault(name, row)
                if column in first_rows and not is_opened:
                    break

        def is_used(name: str) -> bool:
            """Of two columns that differ only in letter case, a name means the one that `find` gives."""
            if name in self.columns:
                return name in known or any(self.find(n) == name for n in known if fold(n) == fold(name))
            return any(f"{fold(name)}.".startswith(f"{fold(other)}.") for other in known)

        unused = [name for name in first_rows if not is_used(name)]
        for name in unused:
            if fold(name) in advice:
                raise self.error(first_rows[name], f"{name!r} would not be used: {advice[fold(name)]}")
        if unused:
            listed = [", ".join(map(repr, names)) for names in (filter(is_used, first_rows), unused)]
            self.notes.append(f"{self.name}: used {listed[0]}; did not use {listed[1]}")
        return unused

    def refuse_spilled_rows(self) -> None:
        """For a use in which a row that is left out would make the others' results wrong."""
        if self.spilled_lines:
            message = "there is text in a column without a name: name the column, or quote the text"
            raise line_error(self.name, self.spilled_lines[0], message, self.unit)

    def complete_rows(self, *columns: str) -> list[Row]:
        """The rows that have a value in every one of these columns. The others are counted in `notes`."""
        empty = {
            row.number: [c for c in columns if not as_text(row.cells.get(c)).strip()] for row in self.rows
        }
        names = " or ".join(repr(name) for name in columns if any(name in own for own in empty.values()))
        if not (complete := [row for row in self.rows if not empty[row.number]]):
            raise DataError(f"every row of {self.name} has an empty {names}: check the file and its columns")
        self.note(f"left out {{rows}} with an empty {names}", [row for row in self.rows if empty[row.number]])
        return complete

    def note(self, what: str, rows: Sequence[Row]) -> None:
        """Add a line to `notes` about these rows, if any. `{rows}` in `what` becomes their count."""
        self.note_lines(what, [row.line for row in rows])

    def note_lines(self, what: str, lines: Sequence[int]) -> None:
        """As `note`, for rows given by their lines."""
        if not lines:
            return
        plural = "s" if len(lines) > 1 else ""
        listed = ", ".join(map(str, lines[:_LINES_LISTED]))
        if len(lines) > _LINES_LISTED:
            listed += f" and {len(lines) - _LINES_LISTED:,} more"
        what = what.replace("{rows}", f"{len(lines):,} row{plural}")
        self.notes.append(f"{self.name}: {what} ({self.unit}{plural} {listed})")

    def error(self, row: Row, message: str) -> DataError:
        """An error that names the file and the row's line."""
        return line_error(self.name, row.line, message, self.unit)


def _inner_fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value under its name; or, if it holds objects, each of their fields under a dotted name."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        keys = {key: None for item in value for key in item}
        value = {key: [item.get(key) for item in value] for key in keys}
    if isinstance(value, dict) and name.count(".") < 8:
        for key, inner in value.items():
            yield from _inner_fields(f"{name}.{key}", inner)
    else:
        yield name, value


def _filled_fields(name: str, value: Any, opened: Collection[str]) -> Iterator[str]:
    """The name, if it has a value; or, if it is one of `opened`, the dotted names of the values inside."""
    if fold(name) in opened and isinstance(value, dict):
        for key, inner in value.items():
            yield from _filled_fields(f"{name}.{key}", inner, opened)
    elif fold(name) in opened and isinstance(value, list):
        for item in value:
            yield from _filled_fields(name, item, opened)
    elif as_text(value).strip() not in ("", "[]", "{}"):
        yield name


def as_text(value: Any) -> str:
    """A cell's value as a string, with composed accents."""
    if value is None:
        return ""
    return unicodedata.normalize("NFC", value if isinstance(value, str) else json.dumps(value, default=str))


def quote_cells(cells: Sequence[str]) -> str:
    """A row, short enough for a message."""
    quoted = ", ".join(repr(cell[:40]) for cell in cells[:30])
    return f"{quoted}, ..." if len(cells) > 30 else quoted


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
        return _require_rows(_from_workbook(Path(source), names, header))
    text = read_text(source, encoding).replace("\n\ufeff", "\n")  # joined files keep their byte-order marks
    name = name_of(source)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return _require_rows(_from_records(name, _json_values(name, text), "line"))
    grid = spreadsheets.parse_csv(name, text, names, quotes)
    return _require_rows(_from_grid(name, grid, names, header, "line"))


def read_lines(source: Source, encoding: str | None = None, unless_table: str = "") -> Table:
    """A text file as one column, `text`. Rows go by their line numbers; there may be none.

    A table under another name, such as a .txt file with tabs, would have its labels or answers read as part
    of its texts. With `unless_table`, which says how to have its lines read all the same, it is refused.
    """
    text = read_text(source, encoding)
    lines = enumerate(text.split("\n"), 1)
    rows = [Row(number, number, {"text": line}) for number, line in lines if line.strip()]
    first_lines = [row.cells["text"].strip() for row in rows[:20]]
    has_tabs = len(rows) > 2 and all("\t" in line for line in first_lines)
    if unless_table and rows and (has_tabs or _JSON_START.match(text) or _HEADER.fullmatch(first_lines[0])):
        raise DataError(
            f"{name_of(source)} looks like a table: to read it as one, pass --header or --no-header; "
            f"or if each line is one text, {unless_table}"
        )
    return Table(name_of(source), ["text"], rows)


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
    return _require_rows(_from_records(name, enumerate(mappings, 1), "item"))


def _require_rows(table: Table) -> Table:
    if not table.rows or not table.columns:
        raise DataError(f"{table.name} has no rows of data: check that it is the right file")
    return table


def _from_workbook(path: Path, names: Collection[str], header: bool | None) -> Table:
    """The first visible sheet that has an expected header, or else the first that has anything."""
    sheets = spreadsheets.read_sheets(path, names)
    named = [name for name, grid in sheets.items() if spreadsheets.find_header(grid.rows, names) is not None]
    title = next(iter(named or sheets), "")
    table = _from_grid(str(path), sheets.get(title, Grid([], [])), names, header, "row")
    if len(sheets) > 1:
        table.notes.append(
            f"{path}: read only the sheet {title!r} of {len(sheets)}; to read another, move it to the front"
        )
    return table


def _from_grid(name: str, grid: Grid, names: Collection[str], header: bool | None, unit: str) -> Table:
    """Set the titles and the header apart from the data. `names` are expected columns, in lower case."""
    rows = grid.rows
    if not rows:
        return Table(name, [], [])
    start = spreadsheets.find_start(rows, names)
    first, rest = rows[start], rows[start + 1 :]
    is_inferred = header is None and spreadsheets.find_header(rows, names) is None
    if is_inferred:
        header = spreadsheets.infer_header(first, rest)
        if header is None:
            raise _ask_about_header(f"{unit} {first.line} of {name}", first, names)
    has_header = header is not False
    headings = [cell.strip() if has_header else "" for cell in first.cells]
    body = rest if has_header else rows[start:]

    passed_over = [row.line for row in rows[:start]]
    if is_inferred and has_header:
        passed_over.append(first.line)
    if has_header and first.filled > 1:  # files that were joined repeat their header
        passed_over += [row.line for row in body if row.cells == first.cells]
        body = [row for row in body if row.cells != first.cells]
    empty = [line for line in grid.empty_lines if line > first.line]
    if len(first.cells) == 1:  # in a table of one column, this is a row whose text is missing
        body, empty = sorted([*body, *(GridRow(line, [""]) for line in empty)]), []

    width = spreadsheets.table_width(headings, body)
    columns = spreadsheets.name_columns(headings[:width], body)
    table = Table(name, list(columns.values()), [], has_header, unit)
    for number, row in enumerate(body, 1):
        if row.has_values_past(width):
            table.spilled_lines.append(row.line)
        else:
            cells = {column: row.cells[place] for place, column in columns.items() if place < len(row.cells)}
            table.rows.append(Row(number, row.line, cells))
    table.note_lines("read {rows} as a title or header", passed_over)
    table.note_lines("left out {rows} with text that spills into columns without a name", table.spilled_lines)
    table.note_lines("passed over {rows} of empty cells", [line for line in empty if line < rows[-1].line])
    if grid.separator == "\t":
        # A quotation that opens in one row of an unquoted file and closes in a later one looks just the same.
        doubtful = [row.line for row in rows if any("\t" in cell and "\n" in cell for cell in row.cells)]
        table.note_lines("read {rows} with tabs and line breaks inside quotes, by CSV's rules", doubtful)
    return table


def _ask_about_header(place: str, first: GridRow, names: Collection[str]) -> DataError:
    # The user may have mistyped a column's name, so a few names are worth listing.
    lacks = f", as it has no column {' or '.join(map(repr, sorted(names)))}" if 0 < len(names) < 5 else ""
    by_name = ", or a name from it as --text-column" if "text" in names else ""
    return DataError(
        f"cannot tell whether {place} ({quote_cells(first.cells)}) is a header{lacks}: "
        f"pass --header or --no-header{by_name}"
    )


def _json_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """Each value and its first line, from an array or from values that follow one another."""
    array = _ARRAY_START.match(text)
    start, end = 0, array.end() if array else 0
    line = 1
    while True:
        previous, start = start, _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", previous, start)
        if text.startswith("]", start) and array and not text[start + 1 :].strip():
            return
        if start == len(text) and not array:
            return
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            reason = error.msg.removesuffix(" at").removesuffix(" starting")
            message = f"this is not valid JSON ({reason}): write an array of objects, or one object a line"
            # A line of JSON Lines that is cut short only fails on the next one.
            raise line_error(name, error.lineno if array else line, message) from None
        except (RecursionError, ValueError):
            raise line_error(name, line, "a value is too long or too deeply nested: remove it") from None
        yield line, value


def _from_records(name: str, records: Iterable[tuple[int, Any]], unit: str) -> Table:
    """A table of numbered mappings. `unit` is what the numbers count."""
    spellings: dict[str, str] = {}  # a key goes by its first spelling, whatever its case in later records
    rows: list[Row] = []
    for line, record in records:
        if not isinstance(record, Mapping):
            raise line_error(name, line, 'this is not an object: write each row as {"text": "..."}', unit)
        cells: dict[str, Any] = {}
        for key, value in record.items():
            column = spellings.setdefault(fold(str(key)), str(key))
            cells[str(key) if column in record else column] = _plain(value)
        rows.append(Row(len(rows) + 1, line, cells))
    columns = dict.fromkeys(column for row in rows for column in row.cells)
    return Table(name, list(columns), rows, unit=unit)


def _plain(value: Any) -> Any:
    """NumPy's values become Python's. NaN is how pandas leaves a cell empty."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
