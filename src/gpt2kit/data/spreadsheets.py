"""CSV files and Excel workbooks: cutting them into cells, finding the header, and writing CSV."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, TextIO

from gpt2kit.data.files import Source, line_error, open_bytes
from gpt2kit.errors import DataError

MAX_UNPACKED_BYTES = 2**29
MAX_CELLS = 20_000_000  # from A1 to a sheet's last row and column, because the library holds empty cells too

_MOST_TITLES = 20  # rows above the header
_FEWEST_ROWS_AS_EVIDENCE = 3
_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\0"  # a separator that no text has
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 2**20
_EXCEL_HINT = re.compile(r"sep=(.)\n")
_FILLED_CELL = re.compile(rb'\sr="([A-Z]+)(\d+)"[^>/]*>')
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\n]")  # full-width signs start one too
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


def fold(name: str) -> str:
    """Column names match whatever their letter case and outer spaces."""
    return name.strip().casefold()


class GridRow(NamedTuple):
    """A row of cells, before it is known whether it is a title, the header or data."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many of its cells have a value."""
        return sum(map(bool, map(str.strip, self.cells)))

    def has_value(self, place: int) -> bool:
        return place < len(self.cells) and bool(self.cells[place].strip())

    def has_values_past(self, width: int) -> bool:
        return any(map(str.strip, self.cells[width:]))


class Grid(NamedTuple):
    """The cells of a CSV file or of one sheet."""

    rows: list[GridRow]  # those that have a value
    empty_lines: list[int]  # of rows whose cells are all empty. A blank line in CSV has no cells at all.
    separator: str = ""


# Finding the table among the cells. `names` are column names that may be there, in lower case.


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


def infer_header(first: GridRow, rest: Sequence[GridRow]) -> bool | None:
    """Whether a row that has no expected name is a header, or None if the rows below do not show it.

    It is one if each of its cells is a word unlike the cells below it: those are numbers or phrases, or
    labels that all repeat. It is data if none of its cells stands out, and some are like those below.
    """
    width = table_width([cell.strip() for cell in first.cells], rest)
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


def _kind(cell: str) -> str:
    if re.fullmatch(r"[-+]?[\d.,]*\d", cell.strip()):
        return "number"
    return "phrase" if len(cell.split()) > 1 else "word"


def table_width(headings: list[str], body: Sequence[GridRow]) -> int:
    """The number of columns. After the last one with a name, a column counts only if every row fills it.

    Stray cells there come from a text with an unquoted comma, which was cut into several cells.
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


# Reading CSV and TSV


def parse_csv(name: str, text: str, names: Collection[str], quotes: bool) -> Grid:
    """Cut a file's text into cells. Without `quotes`, quotation marks are text like any other."""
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
    every_row = list(_csv_rows(name, text, delimiter=separator, strict=True, **dialect))
    rows = [row for row in every_row if row.filled]
    if rows:
        _check_widths(name, rows, separator, names)
    empty = [row.line for row in every_row if row.cells == [""] or (len(row.cells) > 1 and not row.filled)]
    return Grid(rows, empty, separator)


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
    rows = _csv_rows("", text[:_SAMPLE_CHARACTERS], delimiter=separator, skipinitialspace=True)
    return list(islice((row for row in rows if row.filled), _SAMPLE_ROWS))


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


def _csv_rows(name: str, text: str, **dialect: Any) -> Iterator[GridRow]:
    reader = csv.reader(io.StringIO(text), **dialect)
    line = 1
    try:
        for cells in reader:
            yield GridRow(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        message = 'a quoted cell does not end with its quote: close it, and write "" for one inside'
        raise line_error(name, line, message) from None


def _check_widths(name: str, rows: list[GridRow], separator: str, names: Collection[str]) -> None:
    """Refuse long rows. Without a named header, refuse short ones too: the separator may be wrong."""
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


# Reading workbooks


def read_sheets(path: Source, names: Collection[str]) -> dict[str, Grid]:
    """A workbook's visible sheets that are not empty, by their titles."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with open_bytes(path) as file:
        try:
            _check_workbook_size(path, file)
            file.seek(0)
            book = CalamineWorkbook.from_filelike(file)
            grids = {
                sheet.name: _sheet_grid(book.get_sheet_by_name(sheet.name, load_merged_cells=True), names)
                for sheet in book.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
            }
        except (DataError, MemoryError):
            raise
        except Exception as error:  # a damaged or encrypted archive fails in many ways
            remedy = "save it again as .xlsx, without a password"
            raise DataError(f"{path} cannot be read as a workbook ({error!s:.80}): {remedy}") from None
    return {title: grid for title, grid in grids.items() if grid.rows}


def _check_workbook_size(path: Source, file: BinaryIO) -> None:
    with zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
            raise DataError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 2**20} MiB: save it as CSV")
        for part in parts:
            rows, columns = _extent(archive.read(part))
            if rows * columns > MAX_CELLS:
                raise DataError(
                    f"{path} has a sheet of {rows:,} rows and {columns:,} columns, over the limit of "
                    f"{MAX_CELLS:,} cells: delete any stray cell far from the table, or save it as CSV"
                )


def _extent(xml: bytes) -> tuple[int, int]:
    """The last row and column that have a value. The extent that a sheet states counts formatting too."""
    last_rows = {match[1]: match[2] for match in _FILLED_CELL.finditer(xml)}
    last_column = 0
    for letter in max(last_rows, key=lambda letters: (len(letters), letters), default=b""):
        last_column = 26 * last_column + letter - ord("A") + 1
    return max(map(int, last_rows.values()), default=0), last_column


def _sheet_grid(sheet: Any, names: Collection[str]) -> Grid:
    grid = Grid([], [])
    for line, values in enumerate(sheet.iter_rows(preserve_errors=True) if sheet.height else (), 1):
        # Counting first is quicker than spelling out a million empty rows.
        if values.count("") < len(values) and (row := GridRow(line, list(map(_spell, values)))).filled:
            grid.rows.append(row)
        else:
            grid.empty_lines.append(line)
    if grid.rows:
        header = find_header(grid.rows, names)
        body = grid.rows[find_start(grid.rows, names) if header is None else header + 1 :]
        first_column = sheet.end[1] + 1 - len(grid.rows[0].cells)  # empty columns before it are not given
        for (top, left), (bottom, right) in sheet.merged_cell_ranges:
            _fill_merged(body, top + 1, bottom + 1, slice(left - first_column, right + 1 - first_column))
    return grid


def _fill_merged(rows: list[GridRow], top: int, bottom: int, columns: slice) -> None:
    """A merged cell's value is stored only in its top left corner. Copy it to the cells that it covers."""
    start, end = (bisect_left(rows, line, key=lambda row: row.line) for line in (top, bottom + 1))
    if start == end or rows[start].line != top or not 0 <= columns.start < len(rows[start].cells):
        return
    if end - start == 1 and rows[start].filled == 1:
        return  # a heading across the table, which is no column's value
    value = rows[start].cells[columns.start]
    for row in rows[start:end]:
        row.cells[columns] = [value] * len(row.cells[columns])


def _spell(value: Any) -> str:
    """A cell as an export to CSV has it, without its number format."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    # An error's `value` is its spelling, such as #N/A. A sheet keeps whole numbers as floats.
    return str(getattr(value, "value", value)).removesuffix(".0")


# Writing CSV


class CsvWriter:
    """Writes rows under a header. A text that a spreadsheet would run as a formula gets a leading `'`."""

    def __init__(self, file: TextIO, header: Iterable[str]) -> None:
        self.n_escaped = 0  # how many cells got one
        self._file = file
        self._writer = csv.writer(file, lineterminator="\n")
        self.write([header])

    def write(self, rows: Iterable[Iterable[Any]]) -> None:
        """The rows are flushed, so that a reader has them at once."""
        self._writer.writerows(map(self._cell, row) for row in rows)
        self._file.flush()

    def _cell(self, value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False)
        if not isinstance(value, str):
            return value
        text = value.replace("\r\n", "\n").replace("\r", "\n")  # a bare carriage return would start a new row
        text = text.encode(errors="replace").decode()  # JSON may hold half an emoji, which has no UTF-8
        if not _FORMULA.match(text) or _NUMBER.fullmatch(text):
            return text
        self.n_escaped += 1
        return f"'{text}"
