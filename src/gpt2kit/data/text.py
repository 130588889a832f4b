"""Users' text files, however they were saved."""

import io
import math
import os
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from charset_normalizer import from_bytes

from gpt2kit.errors import DataError

Source = str | os.PathLike[str]
MAX_BYTES = 2**30  # of what is held whole
_PIECE = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def name_of(source: Source) -> str:
    """What messages call a file."""
    return "standard input" if source == "-" else os.fspath(source)


def read_text(source: Source) -> str:
    """A file, or standard input for `-`, with newline line ends and composed accents (NFC).

    It may be UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark.
    """
    if Path(source).is_file():
        _check_size(source, Path(source).stat().st_size)
    return "".join(read_pieces(source))


def read_pieces(source: Source) -> Iterator[str]:
    """`read_text`'s result, a million or so characters at a time. Pieces end with a line if they can."""
    name = name_of(source)
    try:
        with _open(source) as file, io.TextIOWrapper(file, _encoding(file)) as text:
            while piece := text.read(_PIECE) + text.readline(_PIECE):
                if "\0" in piece:
                    raise UnicodeError
                yield unicodedata.normalize("NFC", piece).removeprefix("\ufeff")
    except UnicodeError:
        raise DataError(
            f"{name} is not plain text (it has NUL bytes, or an unknown or mixed encoding): "
            "save it as UTF-8 text or CSV"
        ) from None
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}; check the path") from None


def _open(source: Source) -> BinaryIO:
    path = Path(source)
    if source == "-":
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    elif path.is_dir():
        raise DataError(f"{path} is a folder: name a file in it")
    elif path.is_file():
        return path.open("rb")
    else:
        with path.open("rb") as pipe:
            data = pipe.read(MAX_BYTES + 1)
    _check_size(source, len(data))
    return io.BytesIO(data)


def _check_size(source: Source, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{name_of(source)} is larger than {MAX_BYTES / 2**30:g} GiB: split it into parts")


def _encoding(file: BinaryIO) -> str:
    """The first of the encodings that fits the first piece that is not plain ASCII."""
    while (sample := file.read(_PIECE) + file.readline()) and sample.isascii():
        pass
    file.seek(0)
    # With chunks of one byte nothing is guessed from letter statistics, which misread even valid UTF-8.
    match = from_bytes(
        sample + bytes(-len(sample) % 4 if sample.endswith(b"\n") else 0),  # completes a wide line end
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else "utf_8"
