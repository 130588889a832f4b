"""Tables whose rows name their own cells: JSON Lines, a JSON array, or a list in Python."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from gpt2kit.data.tables.table import Row, Table, fold, line_error


def parse_json(name: str, text: str) -> Table:
    """An array of objects, or an object on each line."""
    if text.lstrip().startswith("["):
        return from_records(name, enumerate(_load(name, text, 1), 1), "item")
    lines = enumerate(text.split("\n"), 1)
    records = ((number, _load(name, line, number)) for number, line in lines if line.strip())
    return from_records(name, records, "line")


def _load(name: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        message = f"this is not valid JSON ({reason}): write an array of objects, or one object a line"
        raise line_error(name, first_line + error.lineno - 1, message) from None
    except (RecursionError, ValueError):
        raise line_error(name, first_line, "a value is too long or too deeply nested: remove it") from None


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
