import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2kit.data import text as reading
from gpt2kit.data.tables import CsvWriter, read_table
from gpt2kit.data.text import read_pieces, read_text
from gpt2kit.errors import DataError

ROWS = [
    ['Well, the café\u2019s owner said "no".', "ham"],
    ["Win £100; call now", "spam"],
    ["See you at 6", "ham"],
]


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def save(text, name="table.csv", encoding="utf-8"):
        (folder / name).write_bytes(text.encode(encoding))
        return folder / name

    return save


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return file.getvalue()


def cells(table):
    return [[table.text(row, column) for column in table.columns] for row in table.rows]


@given(
    st.text('ab ,\n"éñ£µ€\x1b\x92涧🦉Ж', max_size=40),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_unicode_files_are_never_misread(save, text, encoding, line_end):
    assert read_text(save(text.replace("\n", line_end), encoding=encoding)) == text


@pytest.mark.parametrize("text", ["naïve", "£100", "it\u2019s", "El niño comió mañana", "Straße über"])
def test_short_windows_1252_files(save, text):
    assert read_text(save(text, encoding="cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_long_file_comes_in_whole_lines(save, monkeypatch, encoding):
    monkeypatch.setattr(reading, "_PIECE", 101)
    text = "plain line\n" * 50 + "ééé £5\n" * 50
    pieces = list(read_pieces(save(text.replace("\n", "\r\n"), encoding=encoding)))
    assert "".join(pieces) == text
    assert all(len(piece) < 120 and piece.endswith("\n") for piece in pieces)


def test_accents_are_composed(save):
    assert read_text(save("cafe\u0301")) == "café"


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é\r\n".encode("utf-16"))))
    assert read_text("-") == "é\n"


def test_what_is_not_a_text_file_is_named(save, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 100)
    for path, cause in [
        (tmp_path, "is a folder"),
        (tmp_path / "absent", "cannot read"),
        (save("PK\3\4\0\0", "book.xlsx"), "not plain text"),
        (save("x" * 101), "larger than"),
    ]:
        with pytest.raises(DataError, match=cause):
            read_text(path)


@given(
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    titles=st.sampled_from([[], [["Messages"]], [["Messages", ""], ["", ""]], [["Export, May"], []]]),
    header=st.sampled_from([["text", "label"], ["Text ", "LABEL"], ["message", "kind"], None]),
    padding=st.sampled_from([[], [""], ["", ""]]),
    gap=st.sampled_from([[], [[]], [["", ""]], [["  "]]]),
)
def test_spreadsheet_files_read_as_the_clean_one(
    save, separator, quoting, encoding, titles, header, padding, gap
):
    rows = [*([header] if header else []), *ROWS]
    rows = [padding[:1] + row + padding[1:] for row in rows]
    rows = titles + rows[:-1] + gap + rows[-1:] + gap
    text = as_csv(rows, delimiter=separator, quoting=quoting, lineterminator="\r\n")
    table = read_table(save(text, encoding=encoding), ["text", "label"])
    assert cells(table) == ROWS
    assert table.has_header == bool(header)
    assert [row.number for row in table.rows] == [1, 2, 3]
    assert len(table.skipped_lines) == bool(titles)


@given(st.lists(st.text('ab,;"\n |', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=8))
def test_any_text_survives_csv(save, texts):
    rows = [[str(index), text] for index, text in enumerate(texts)]
    assert cells(read_table(save(as_csv([["id", "text"], *rows])), ["text"])) == rows


def test_rows_know_their_lines(save):
    table = read_table(save('Title\n\ntext,label\n"two\nlines",a\n\nnext,b\ntext,label\nshort\n'), ["text"])
    assert [row.line for row in table.rows] == [4, 7, 9]
    assert table.skipped_lines == (1, 8)
    with pytest.raises(DataError, match="line 9: 'label' is missing"):
        table.text(table.rows[2], "label", required=True)


def test_one_column_keeps_its_commas_and_quotes(save):
    lines = ["Well, no.", '"Yes," she said, twice.', "One, two."]
    assert cells(read_table(save("\n".join(["sentence", *lines])), ["sentence"])) == [[x] for x in lines]


def test_a_cell_that_equals_a_column_name_is_not_a_header(save):
    table = read_table(save("ham\tSee you soon.\nspam\tText\nham\tOk\n"), ["text", "label"])
    assert (table.columns, len(table.rows)) == (["1", "2"], 3)


def test_stray_quotes_swallow_no_rows(save):
    table = read_table(save('ham\t"Keep going\nspam\tWin\nham\tHe is 6"\n'))
    assert cells(table) == [["ham", '"Keep going'], ["spam", "Win"], ["ham", 'He is 6"']]


def test_a_quoted_cell_may_hold_tabs_and_lines(save):
    rows = [["ham", "a\tb\nc"], ["spam", "d"]]
    assert cells(read_table(save(as_csv([["label", "text"], *rows], delimiter="\t")), ["text"])) == rows


def test_sms_spam_collection(data):
    lines = (data / "SMSSpamCollection.tsv").read_text(encoding="utf-8").rstrip("\n").split("\n")
    table = read_table(data / "SMSSpamCollection.tsv", ["text", "label"])
    assert len(table.rows) == 5574
    assert cells(table) == [[cell.strip() for cell in line.split("\t")] for line in lines]


def test_columns_by_name_case_or_place(save):
    table = read_table(save("sep=;\nid;Text;id;\n1;a;2;x\n"), ["text"])
    assert table.columns == ["id", "Text", "id_3", "4"]
    assert table.column("TEXT") == table.column("2") == "Text"
    with pytest.raises(DataError, match="no column 'body': its columns are 'id', 'Text'"):
        table.column("body")


@given(
    st.lists(st.fixed_dictionaries({"text": st.text('a"\n\u2028{],é'), "label": st.integers()}), min_size=1),
    st.booleans(),
)
def test_json_and_json_lines_agree(save, records, escape):
    lines = "\n\n".join(json.dumps(record, ensure_ascii=escape) for record in records)
    from_lines = read_table(save(lines, "table.txt"))
    from_array = read_table(save(json.dumps(records, indent=1, ensure_ascii=escape), "table.JSON"))
    assert [row.cells for row in from_lines.rows] == [row.cells for row in from_array.rows] == records
    assert [row.line for row in from_lines.rows] == list(range(1, 2 * len(records), 2))
    assert [row.line for row in from_array.rows] == list(range(2, 4 * len(records), 4))


def test_json_keys_in_another_case_are_one_column(save):
    table = read_table(save('{"text": "a", "n": 1}\n{"Text": "b", "n": NaN}', "table.jsonl"))
    assert cells(table) == [["a", "1"], ["b", ""]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\nfine,a\nwell, no,b\n", "line 3: 3 cells"),
        ("a.csv", 'text,label\nfine,a\n"open,b\nmore,c\n', "line 3: a quoted cell"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2: this is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n\n7\n', "line 3: this is not an object"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: the file must end"),
        ("a.json", "[" * 100_000, "line 1: a value is too long or too deeply nested"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_tables(save, name, text, message):
    with pytest.raises(DataError, match=message):
        read_table(save(text, name), ["text"])


def test_written_text_cannot_become_a_formula():
    file = io.StringIO()
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "-"]
    CsvWriter(file, ["=name"]).write([risky, ["-1.5", -2.5, "a=b", "a\r=b", None, ["é"]]])
    assert list(csv.reader(io.StringIO(file.getvalue()))) == [
        ["'=name"],
        [f"'{text}" for text in risky],
        ["-1.5", "-2.5", "a=b", "a\n=b", "", '["é"]'],
    ]
