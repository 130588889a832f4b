"""Tables whose rows name their own cells: JSON Lines, a JSON array, or a list in Python."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpt2kit.data.tables.table import Row, Table, fold, line_error

_ARRAY_START = re.compile(r"\s*\[")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()


def parse_json(name: str, text: str) -> Table:
    """An array of objects, or objects one after another: one a line, or indented as jq prints them."""
    return from_records(name, _values(name, text), "line")


def _values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """Each value, with the line that it starts on."""
    array = _ARRAY_START.match(text)
    start, end = 0, array.end() if array else 0
    line = 1
    while True:
        previous, start = start, _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", previous, start)
        if text.startswith("]", start) and array and not text[start + 1 :].strip():
            return
        if start == len(text) and not array:
            return
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            reason = error.msg.removesuffix(" at").removesuffix(" starting")
            message = f"this is not valid JSON ({reason}): write an array of objects, or one object a line"
            # A line of JSON Lines that is cut short only fails on the next one.
            raise line_error(name, error.lineno if array else line, message) from None
        except (RecursionError, ValueError):
            raise line_error(name, line, "a value is too long or too deeply nested: remove it") from None
        yield line, value


def from_records(name: str, records: Iterable[tuple[int, Any]], unit: str) -> Table:
    """A table of numbered mappings. `unit` is what the numbers count."""
    spellings: dict[str, str] = {}  # a key goes by its first spelling, whatever its case in later records
    rows: list[Row] = []
    for line, record in records:
        if not isinstance(record, Mapping):
            raise line_error(name, line, 'this is not an object: write each row as {"text": "..."}', unit)
        cells: dict[str, Any] = {}
        for key, value in record.items():
            column = spellings.setdefault(fold(str(key)), str(key))
            cells[str(key) if column in record else column] = _plain(value)
        if cells:
            rows.append(Row(len(rows) + 1, line, cells))
    columns = dict.fromkeys(column for row in rows for column in row.cells)
    return Table(name, list(columns), rows, unit=unit)


def _plain(value: Any) -> Any:
    """NumPy's values become Python's. NaN is how pandas leaves a cell empty."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
