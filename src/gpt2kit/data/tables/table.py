"""The one form that every table takes, whatever its file format."""

import ast
import json
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpt2kit.errors import DataError

_LINES_LISTED = 5


def fold(name: str) -> str:
    """Column names match whatever their letter case and outer spaces."""
    return name.strip().casefold()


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

    def refuse_spilled_rows(self) -> None:
        """For a use in which a row that is left out would make the others' results wrong."""
        if self.spilled_lines:
            message = "there is text in a column without a name: name the column, or quote the text"
            raise line_error(self.name, self.spilled_lines[0], message, self.unit)

    def complete_rows(self, *columns: str) -> list[Row]:
        """The rows that have a value in every one of these columns. The others are counted in `notes`."""
        complete, incomplete = [], []
        for row in self.rows:
            if all(as_text(row.cells.get(column)).strip() for column in columns):
                complete.append(row)
            else:
                incomplete.append(row)
        names = " or ".join(map(repr, columns))
        if not complete:
            raise DataError(f"every row of {self.name} has an empty {names}: check the file and its columns")
        self.note(f"left out {{rows}} with an empty {names}", incomplete)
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


def as_text(value: Any) -> str:
    """A cell's value as a string, with composed accents."""
    if value is None:
        return ""
    return unicodedata.normalize("NFC", value if isinstance(value, str) else json.dumps(value, default=str))


def quote_cells(cells: Sequence[str]) -> str:
    """A row, short enough for a message."""
    quoted = ", ".join(repr(cell[:40]) for cell in cells[:30])
    return f"{quoted}, ..." if len(cells) > 30 else quoted


def line_error(name: str, line: int, message: str, unit: str = "line") -> DataError:
    """An error about one line of a file."""
    return DataError(f"{name}, {unit} {line}: {message}")
