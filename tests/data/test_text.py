import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2kit.data import files as reading
from gpt2kit.data.files import NotTextError, read_pieces, read_text
from gpt2kit.errors import ArgumentError, DataError


@given(
    st.text('ab ,\n"éñ£µ€\x1b\x92涧🦉Ж', max_size=40),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]),
    st.sampled_from([None, "cp1251"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_byte_order_mark_decides(save, text, saved_as, claimed, line_end):
    assert read_text(save("\ufeff" + text.replace("\n", line_end), encoding=saved_as), claimed) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Чайник стоит на плите.", "cp1251"),
        ("Zażółć gęślą jaźń", "windows-1250"),
        ("今天水很清", "gbk"),
        ("It\u2019s £100", "windows-1252"),
        ("naïve", "latin-1"),
    ],
)
def test_a_legacy_encoding_is_refused_until_it_is_named(save, text, encoding):
    path = save(f"first\r\nsecond\r{text}\n", encoding=encoding)
    with pytest.raises(DataError, match=r"line 3: .*Excel on Windows needs --encoding windows-1252"):
        read_text(path)
    assert read_text(path, encoding) == f"first\nsecond\n{text}\n"


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("Café crème\r\n".encode() * 200_000 + b"price \xa35\n", 200_001),
        ("cut\nshort é".encode()[:-1], 2),
        ("上\n上\nab".encode("utf-16")[:-1], 3),
    ],
    ids=["stray byte", "cut", "UTF-16"],
)
def test_the_line_of_a_bad_byte_is_named(save, content, line):
    with pytest.raises(DataError, match=f"line {line}:"):
        read_text(save(content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_long_file_comes_in_whole_lines_with_composed_accents(save, encoding):
    pieces = list(read_pieces(save("cafe\u0301 £5\r\n" * 200_000, encoding=encoding)))
    assert "".join(pieces) == "café £5\n" * 200_000
    assert len(pieces) > 1
    assert all(piece.endswith("\n") for piece in pieces)


def test_a_line_of_any_length_comes_in_pieces(save):
    pieces = list(read_pieces(save("word " * 10**6)))
    assert "".join(pieces) == "word " * 10**6
    assert max(map(len, pieces)) < 3 * 10**6


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é\r\n".encode("utf-16"))))
    assert read_text("-") == "é\n"


def test_a_pipe_is_read_no_further_than_the_limit(monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 100)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(pipe := io.BytesIO(b"y\n" * 1000)))
    with pytest.raises(DataError, match="standard input is larger than"):
        list(read_pieces("-"))
    assert pipe.tell() == 101


@pytest.mark.parametrize("content", [b"PK\3\4\0\0", b"\x89PNG\r\n\0\0", "wide".encode("utf-32")])
def test_other_kinds_of_file_are_not_text(save, content):
    with pytest.raises(NotTextError):
        read_text(save(content))


def test_a_file_that_cannot_be_read_is_named(save, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 100)
    causes = {tmp_path: "is a folder", tmp_path / "absent": "cannot read", save("x" * 101): "larger than"}
    for path, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            read_text(path)


@pytest.mark.parametrize("name", ["russian", "hex"])
def test_an_unknown_encoding(save, name):
    with pytest.raises(ArgumentError, match="unknown encoding"):
        read_text(save("text"), name)
