import datetime

import openpyxl
import pandas as pd
import pytest

from gpt2kit.data.tables import read_table, workbook
from gpt2kit.errors import DataError


def book(path, **sheets):
    file = openpyxl.Workbook()
    file.remove(file.active)
    for title, rows in sheets.items():
        sheet = file.create_sheet(title)
        for row in rows:
            sheet.append(row)
    file.save(path)
    return path


def cells(table):
    return [list(row.cells.values()) for row in table.rows]


def test_what_pandas_writes(tmp_path):
    texts = ["Чайник, «да»", 'two\nlines "quoted"', " 007 ", "NA"]
    pd.DataFrame({"Text": texts, "n": [1, 2.5, 3, None]}).to_excel(tmp_path / "a.XLSX", engine="openpyxl")
    table = read_table(tmp_path / "a.XLSX", ["text"])
    assert table.columns == ["1", "Text", "n"]
    assert cells(table) == [list(row) for row in zip("0123", texts, ["1", "2.5", "3", ""], strict=True)]
    assert table.notes == []


def test_cells_are_spelled_as_an_export_has_them(tmp_path):
    values = [True, 1990, datetime.date(2020, 5, 1), "#N/A", "1.0"]
    table = read_table(book(tmp_path / "a.xlsx", one=[["text"], *([value] for value in values)]), ["text"])
    assert cells(table) == [["TRUE"], ["1990"], ["2020-05-01"], ["#N/A"], ["1.0"]]


def test_the_sheet_with_the_table_is_found_and_rows_keep_their_numbers(tmp_path):
    rows = [[], ["Stimuli"], [], [None, "item", "text"], [None, 1, "One."], [], [None, 2, None]]
    table = read_table(book(tmp_path / "a.xlsx", notes=[["Read me"]], empty=[], data=rows), ["text"])
    assert cells(table) == [["1", "One."], ["2", ""]]
    assert "title or header (row 2)" in table.notes[0]
    assert "only the sheet 'data' of 2" in table.notes[1]
    with pytest.raises(DataError, match="row 7: 'text' is missing"):
        table.text(table.rows[1], "text", required=True)


def test_a_stray_cell_in_the_far_corner_is_refused_before_the_sheet_is_loaded(tmp_path):
    file = openpyxl.Workbook()
    file.active["A1"], file.active["A2"] = "text", "One."
    file.active["XFD1048576"].number_format = "0.00"
    file.save(tmp_path / "a.xlsx")
    assert cells(read_table(tmp_path / "a.xlsx", ["text"])) == [["One."]]
    file.active["XFD1048576"] = "x"
    file.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="1,048,576 rows and 16,384 columns"):
        read_table(tmp_path / "a.xlsx")


def test_workbooks_that_cannot_be_used(tmp_path, save, monkeypatch):
    causes = {
        book(tmp_path / "empty.xlsx", one=[]): "no rows",
        save("text\nOne.\n", "renamed.xlsx"): "cannot be read as a workbook",
        tmp_path / "absent.xlsx": "cannot read",
    }
    for path, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            read_table(path)
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(DataError, match="unpacks to more than"):
        read_table(tmp_path / "empty.xlsx")
