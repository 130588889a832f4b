"""The one form that every table takes, whatever its file format."""

import json
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gpt2kit.errors import DataError


def fold(name: str) -> str:
    """Column names match whatever their letter case and outer spaces."""
    return name.strip().casefold()


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # from 1, among the rows of data
    line: int  # where it starts in the file
    cells: dict[str, Any]  # strings from CSV; any value from JSON. A short row lacks its last columns.


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]  # distinct; a column without a name is called by its place: "1", "2", ...
    rows: list[Row]  # without those that are wholly empty
    has_header: bool = True
    skipped_lines: tuple[int, ...] = ()  # titles above the header, and repeats of the header

    def find(self, name: str) -> str | None:
        """The column with this name in any letter case, or at this place, counting from 1."""
        if name in self.columns:
            return name
        by_place = {str(place): column for place, column in enumerate(self.columns, 1)}
        return (by_place | {fold(column): column for column in reversed(self.columns)}).get(fold(name))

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
        names = ", ".join(repr(column[:40]) for column in self.columns[:30])
        return f"its columns are {names}{', ...' if len(self.columns) > 30 else ''}"

    def text(self, row: Row, column: str, required: bool = False) -> str:
        """A cell as text, with numbers as JSON spells them. A missing one is empty, unless `required`."""
        value = row.cells.get(column)
        if isinstance(value, list | dict):
            raise self.error(row, f"{column!r} holds a list or an object: make it one string")
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        if required and not text.strip():
            raise self.error(row, f"{column!r} is missing or empty: fill it in or remove the row")
        return unicodedata.normalize("NFC", text)

    def error(self, row: Row, message: str) -> DataError:
        return line_error(self.name, row.line, message)


def line_error(name: str, line: int, message: str) -> DataError:
    return DataError(f"{name}, line {line}: {message}")
