"""Excel workbooks (`.xlsx`), through python-calamine."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from gpt2kit.data.tables.grid import GridRow, find_header, from_grid
from gpt2kit.data.tables.table import Table, as_text
from gpt2kit.data.text import unreadable
from gpt2kit.errors import DataError

MAX_UNPACKED_BYTES = 2**29
MAX_CELLS = 20_000_000  # from A1 to a sheet's last row and column, because the library holds empty cells too

_FILLED_CELL = re.compile(rb'\sr="([A-Z]+)(\d+)"[^>/]*>')


def read_workbook(path: Path, names: Collection[str], header: bool | None) -> Table:
    """The first visible sheet that has an expected header, or else the first that has anything.

    `names` and `header` are as for `from_grid`.
    """
    try:
        _check_size(path)
        sheets = _read_sheets(path)
    except (CalamineError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise DataError(
            f"{path} cannot be read as a workbook ({error}): save it again as .xlsx, without a password"
        ) from None
    except OSError as error:
        raise unreadable(path, error) from None
    if not sheets:
        return Table(str(path), [], [])
    with_header = [title for title, rows in sheets.items() if find_header(rows, names) is not None]
    title = (with_header or list(sheets))[0]
    table = from_grid(str(path), sheets[title], names, header, "row")
    if len(sheets) > 1:
        table.notes.append(
            f"{path}: read only the sheet {title!r} of {len(sheets)}; to read another, move it to the front"
        )
    return table


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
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


def _read_sheets(path: Path) -> dict[str, list[GridRow]]:
    sheets = {}
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        for sheet in workbook.sheets_metadata:
            if sheet.typ != SheetTypeEnum.WorkSheet or sheet.visible != SheetVisibleEnum.Visible:
                continue
            sheets[sheet.name] = list(_rows(workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)))
    return {title: rows for title, rows in sheets.items() if rows}


def _rows(sheet: CalamineSheet) -> Iterator[GridRow]:
    if not sheet.height:
        return
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for line, values in enumerate(rows, 1):
        if values.count("") == len(values):  # quicker than spelling a million empty rows
            continue
        row = GridRow(line, list(map(_spell, values)))
        if row.filled:
            yield row


def _spell(value: Any) -> str:
    """A cell as an export to CSV has it, without its number format."""
    if isinstance(value, str):
        return as_text(value).replace("\r\n", "\n")
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, bool):
        return str(value).upper()
    return str(value).removesuffix(".0")  # a sheet keeps whole numbers as floats
