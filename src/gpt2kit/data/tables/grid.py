"""From the cells of a CSV file or a sheet to a table: titles, the header, and the columns' names."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpt2kit.data.tables.table import Row, Table, fold, quote_cells
from gpt2kit.errors import DataError

_MOST_TITLES = 20
_FEWEST_ROWS_AS_EVIDENCE = 3
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")


class GridRow(NamedTuple):
    """A row that is not wholly empty, before anything is known of its role."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    def has_value(self, place: int) -> bool:
        return place < len(self.cells) and bool(self.cells[place].strip())

    def has_values_past(self, width: int) -> bool:
        return any(map(str.strip, self.cells[width:]))


def find_header(rows: Sequence[GridRow], names: Collection[str]) -> int | None:
    """The index of the first row that has one of these names and only titles above it, if there is one."""
    for index, row in enumerate(rows[: _MOST_TITLES + 1]):
        has_name = any(fold(cell) in names for cell in row.cells)
        if has_name and (_is_wider_than_above(rows, index) or _follows_gap(rows, index)):
            return index
    return None


def find_start(rows: Sequence[GridRow], names: Collection[str]) -> int:
    """The index of the table's first row. Without a named header, a title must be narrower and set apart."""
    if (header := find_header(rows, names)) is not None:
        return header
    later = range(1, min(len(rows), _MOST_TITLES + 1))
    return next((i for i in later if _is_wider_than_above(rows, i) and _follows_gap(rows, i)), 0)


def _is_wider_than_above(rows: Sequence[GridRow], index: int) -> bool:
    return all(above.filled < rows[index].filled for above in rows[:index])


def _follows_gap(rows: Sequence[GridRow], index: int) -> bool:
    above = rows[index - 1]
    return rows[index].line > above.line + 1 + sum(cell.count("\n") for cell in above.cells)


def from_grid(
    name: str, rows: Sequence[GridRow], names: Collection[str], header: bool | None, unit: str
) -> Table:
    """Make a table.

    Args:
        name: What messages call the file.
        rows: At least one. None has a value past the cells of the table's first row.
        names: Column names that may be there, folded.
        header: Whether the first row names the columns, if the user has said.
        unit: What the rows' lines count.
    """
    start = find_start(rows, names)
    first, rest = rows[start], rows[start + 1 :]
    is_inferred = header is None and find_header(rows, names) is None
    if is_inferred:
        header = _infer_header(first, rest)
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

    width = _table_width(headings, body)
    columns = name_columns(headings[:width], body)
    table = Table(name, list(columns.values()), [], has_header, unit)
    for number, row in enumerate(body, 1):
        if row.has_values_past(width):
            table.spilled_lines.append(row.line)
        else:
            cells = {column: row.cells[place] for place, column in columns.items() if place < len(row.cells)}
            table.rows.append(Row(number, row.line, cells))
    table.note_lines("read {rows} as a title or header", passed_over)
    table.note_lines("left out {rows} with text that spills into columns without a name", table.spilled_lines)
    return table


def _infer_header(first: GridRow, rest: Sequence[GridRow]) -> bool | None:
    """Whether a row that has no expected name is a header, or None if the rows below do not show it."""
    width = _table_width([cell.strip() for cell in first.cells], rest)
    rest = [row for row in rest if not row.has_values_past(width)]
    if first.filled < 2 or len(rest) < _FEWEST_ROWS_AS_EVIDENCE:
        return None
    stands_out, belongs = [], []
    for place, cell in enumerate(map(fold, first.cells)):
        below = Counter(fold(cells[place]) for _, cells in rest if place < len(cells))
        del below[""]
        if not cell or not below:
            continue
        kind = _kind(cell)
        alike = sum(count for value, count in below.items() if _kind(value) == kind) / below.total()
        is_new_label = kind != "number" and cell not in below and min(below.values()) > 1
        stands_out.append(alike < 0.1 or is_new_label)
        belongs.append(cell in below or (kind == "number" and alike == 1))
    if len(stands_out) > 1 and all(stands_out) and {_kind(cell) for cell in first.cells} == {"word"}:
        return True
    return False if any(belongs) and not any(stands_out) else None


def _ask_about_header(place: str, first: GridRow, names: Collection[str]) -> DataError:
    # The user may have mistyped a column's name, so a few names are worth listing.
    lacks = f", as it has no column {' or '.join(map(repr, sorted(names)))}" if 0 < len(names) < 5 else ""
    by_name = ", or a name from it as --text-column" if "text" in names else ""
    return DataError(
        f"cannot tell whether {place} ({quote_cells(first.cells)}) is a header{lacks}: "
        f"pass --header or --no-header{by_name}"
    )


def _kind(cell: str) -> str:
    if _NUMBER.fullmatch(cell.strip()):
        return "number"
    return "phrase" if len(cell.split()) > 1 else "word"


def _table_width(headings: list[str], body: Sequence[GridRow]) -> int:
    """Past the last name, only a column that every row fills is real. Stray cells there are text that
    was cut at a separator, and which of the row's cells it belongs to cannot be told.
    """
    if not any(headings):
        return len(headings)
    width = max(place for place, heading in enumerate(headings, 1) if heading)
    while width < len(headings) and all(row.has_value(width) for row in body):
        width += 1
    return width


def name_columns(headings: list[str], body: Sequence[GridRow]) -> dict[int, str]:
    """Distinct names by place, for the columns that have a name or a value."""
    places: dict[str, int] = {}
    for place, heading in enumerate(headings):
        if heading or any(row.has_value(place) for row in body):
            name = heading or str(len(places) + 1)
            while name in places:
                name = f"{name}_{place + 1}"
            places[name] = place
    return {place: name for name, place in places.items()}
