"""Users' text files, however they were saved."""

import math
import os
import sys
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

from gpt2kit.errors import DataError

Source = str | os.PathLike[str]
MAX_BYTES = 2**31
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def name_of(source: Source) -> str:
    """What messages call a file."""
    return "standard input" if source == "-" else os.fspath(source)


def read_text(source: Source) -> str:
    """A file, or standard input for `-`, with newline line ends and composed accents (NFC).

    It may be UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark.
    """
    # Sampling one byte leaves nothing to guess from, so the first encoding that fits wins. Guesses from
    # letter statistics misread short files, even valid UTF-8.
    match = from_bytes(
        _read_bytes(source),
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise DataError(
            f"{name_of(source)} is not plain text (it has NUL bytes or an unknown encoding): "
            "save it as UTF-8 text or CSV"
        )
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _read_bytes(source: Source) -> bytes:
    name, path = name_of(source), Path(source)
    too_large = DataError(f"{name} is larger than {MAX_BYTES / 2**30:g} GiB: split it into several files")
    try:
        if source == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        elif path.is_dir():
            raise DataError(f"{name} is a folder: name a file in it")
        elif path.stat().st_size > MAX_BYTES:
            raise too_large
        else:
            with path.open("rb") as file:
                data = file.read() if path.is_file() else file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES:
        raise too_large
    return data
