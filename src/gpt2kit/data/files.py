"""Users' files and their text. No encoding is guessed: the bytes decode exactly, or are refused."""

import codecs
import io
import math
import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import webencodings

from gpt2kit.errors import ArgumentError, DataError

Source = str | os.PathLike[str]
MAX_BYTES = 2**30  # of a file that is held whole
_BLOCK_BYTES = 2**20


class NotTextError(DataError):
    """A file holds something other than text."""


def name_of(source: Source) -> str:
    """What messages call a file."""
    return "standard input" if source == "-" else os.fspath(source)


def check_path(source: Source, advice: str = "save it in a file") -> None:
    """Refuse a path that leads nowhere. It may be a whole text, so `advice` says how to give one instead."""
    name = os.fspath(source)
    try:
        if source != "-":
            Path(name).stat()
    except (OSError, ValueError) as error:
        if "\n" in name or len(name) > 1000 or not re.search(r"\.\w+$|^\S*[/\\]", name):
            start = f"{name[:60]!r}..." if len(name) > 60 else repr(name)
            raise DataError(
                f"there is no file {start}: check the path, or if this is text, {advice}"
            ) from None
        raise _unreadable(source, error) from None


@contextmanager
def open_bytes(source: Source, max_bytes: float = math.inf) -> Iterator[BinaryIO]:
    """Open a user's file, or `-` for standard input. Any failure to read it becomes a `DataError`."""
    check_path(source)
    path = Path(source)
    if source != "-" and path.is_dir():
        raise DataError(f"{name_of(source)} is a folder: name a file in it")
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else path.open("rb") as file:
            if source == "-" or not path.is_file():
                # A pipe is read whole, up to the limit, because it may never end.
                file, max_bytes = io.BytesIO(file.read(MAX_BYTES + 1)), MAX_BYTES
            if file.seek(0, os.SEEK_END) > max_bytes:
                limit = f"{max_bytes / 2**30:g} GiB"
                raise DataError(f"{name_of(source)} is larger than {limit}: split it into parts")
            file.seek(0)
            yield file
    except OSError as error:
        raise _unreadable(source, error) from None


def read_text(source: Source, encoding: str | None = None) -> str:
    """Read a whole text file.

    Args:
        source: A path, or `-` for standard input.
        encoding: Any of Python's names for one. Default: UTF-8. A byte-order mark overrules it.

    Returns:
        The text, with `\\n` for every line end and with composed accents (NFC).
    """
    return "".join(read_pieces(source, encoding, MAX_BYTES))


def read_pieces(source: Source, encoding: str | None = None, max_bytes: float = math.inf) -> Iterator[str]:
    """Read a text file of any size, as `read_text` does, a megabyte or so at a time.

    Yields:
        Pieces that end with a whole line, where lines are shorter than that.
    """
    unfinished = ""
    with open_bytes(source, max_bytes) as file:
        for block in _decoded_blocks(name_of(source), file, encoding or "UTF-8"):
            text = unfinished + block
            end = text.rfind("\n") + 1 or len(text) - len(block)
            unfinished = text[end:]
            if end:
                yield unicodedata.normalize("NFC", text[:end])
    if unfinished:
        yield unicodedata.normalize("NFC", unfinished)


def _decoded_blocks(name: str, file: BinaryIO, encoding: str) -> Iterator[str]:
    decoder = webencodings.IncrementalDecoder(_look_up(encoding), errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, is_last = 1, False
    while not is_last:
        block = file.read(_BLOCK_BYTES)
        is_last = not block
        try:
            text = newlines.decode(decoder.decode(block, final=is_last), final=is_last)
        except UnicodeError as error:
            if b"\0" in block and not decoder.encoding.name.lower().startswith("utf-16"):
                raise _not_text(name) from None
            if isinstance(error, UnicodeDecodeError):
                good, _ = decoder.encoding.codec_info.decode(error.object[: error.start], "replace")
                line += newlines.decode(good, final=True).count("\n")
            raise DataError(
                f"{name}, line {line}: this is not {decoder.encoding.name} text: correct the "
                "line, or name the file's encoding (Excel on Windows needs --encoding windows-1252)"
            ) from None
        if "\0" in text:
            raise _not_text(name, line + text.count("\n", 0, text.index("\0")))
        line += text.count("\n")
        yield text


def _look_up(encoding: str) -> webencodings.Encoding:
    try:
        "a".encode(encoding)  # refuses codecs that are not for text, such as hex
    except (LookupError, TypeError, ValueError):
        raise ArgumentError(
            f"unknown encoding {encoding!r}: give a name such as utf-8, windows-1252, cp1251 or gbk"
        ) from None
    return webencodings.Encoding(encoding, codecs.lookup(encoding))


def _not_text(name: str, line: int = 1) -> NotTextError:
    return NotTextError(
        f"{name} is not plain text (NUL bytes, from line {line} on): save it as UTF-8 text or CSV"
    )


def _unreadable(source: Source, error: Exception) -> DataError:
    """The error for a file that the system cannot open."""
    return DataError(f"cannot read {name_of(source)}: {getattr(error, 'strerror', error)}; check the path")


def line_error(name: str, line: int, message: str, unit: str = "line") -> DataError:
    """An error about one line of a file."""
    return DataError(f"{name}, {unit} {line}: {message}")
