"""JSON Lines, or a JSON array of objects, with the line that each record starts on."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gpt2kit.data.tables.table import Row, Table, fold, line_error

_SPACE = re.compile(r"\s*")
_SPACE_AND_COMMA = re.compile(r"\s*,?\s*")
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is how pandas leaves a cell empty


def parse_records(name: str, text: str) -> Table:
    spellings: dict[str, str] = {}  # a key goes by its first spelling, whatever its case in later records
    rows: list[Row] = []
    for line, record in _values(name, text):
        if not isinstance(record, dict):
            raise line_error(name, line, 'this is not an object: write each row as {"text": "..."}')
        cells: dict[str, Any] = {}
        for key, value in record.items():
            column = spellings.setdefault(fold(key), key)
            cells[key if column in record else column] = value
        if cells:
            rows.append(Row(len(rows) + 1, line, cells))
    return Table(name, list(dict.fromkeys(column for row in rows for column in row.cells)), rows)


def _values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    position = _skip(_SPACE, text, 0)
    if in_array := text.startswith("[", position):
        position = _skip(_SPACE, text, position + 1)
    line = 1 + text.count("\n", 0, position)
    while position < len(text) and not (in_array and text[position] == "]"):
        try:
            value, end = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            reason = error.msg.removesuffix(" at").removesuffix(" starting")
            # A line of JSON Lines that is cut short only fails on the next one.
            where = error.lineno if in_array else line
            raise line_error(name, where, f"this is not valid JSON ({reason}): correct it") from None
        except (RecursionError, ValueError):
            raise line_error(name, line, "a value is too long or too deeply nested: remove it") from None
        yield line, value
        end = _skip(_SPACE_AND_COMMA, text, end)
        line, position = line + text.count("\n", position, end), end
    if in_array and text[position:].rstrip() != "]":
        raise line_error(name, line, "the file must end with its array's ']': check that it is whole")


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
