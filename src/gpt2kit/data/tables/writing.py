"""CSV in which text stays text."""

import csv
import json
import re
from collections.abc import Iterable
from typing import Any, TextIO

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\n]")  # full-width signs start one too
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")


class CsvWriter:
    """Writes rows under a header. A text that a spreadsheet would run as a formula gets a leading `'`."""

    def __init__(self, file: TextIO, header: Iterable[str]) -> None:
        self._file = file
        self._writer = csv.writer(file, lineterminator="\n")
        self.write([header])

    def write(self, rows: Iterable[Iterable[Any]]) -> None:
        """The rows are flushed, so that a reader has them at once."""
        self._writer.writerows(map(_cell, row) for row in rows)
        self._file.flush()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = value.replace("\r\n", "\n").replace("\r", "\n")  # a bare carriage return would start a new row
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
