"""Results that have a record for each row, word or item: as CSV, or as JSON Lines."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from gpt2kit.cli.options import printable
from gpt2kit.data.tables import CsvWriter
from gpt2kit.data.tables.table import fold


class RecordWriter:
    """Prints records. CSV's header waits for the first, so that a run that cannot start prints nothing."""

    def __init__(self, columns: Sequence[str], as_json: bool) -> None:
        self._columns = columns
        self._as_json = as_json
        self._csv: CsvWriter | None = None

    def write(self, records: Iterable[Sequence[Any]], cells: Sequence[Any] = ()) -> None:
        """Print each record after the same `cells` of the input, whose numbers are left as they are."""
        rows = ([*cells, *map(self._figure, record)] for record in records)
        if self._as_json:
            objects = (dict(zip(self._columns, row, strict=True)) for row in rows)
            sys.stdout.writelines(json.dumps(record) + "\n" for record in objects)
            sys.stdout.flush()
            return
        self._csv = self._csv or CsvWriter(sys.stdout, map(printable, self._columns))
        if sys.stdout.isatty():
            rows = ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        self._csv.write(rows)

    def _figure(self, value: Any) -> Any:
        if isinstance(value, list) and not self._as_json:
            return list(map(self._figure, value))
        if not isinstance(value, float):
            return value
        if not math.isfinite(value):
            return None  # JSON has no infinity
        return value if self._as_json else round(value, 6)


def input_names(columns: Sequence[str], ours: Sequence[str]) -> list[str]:
    """The input's columns, with `input_` before any name that the output uses itself."""
    taken = set(map(fold, [*ours, *columns]))
    names = []
    for name in columns:
        if fold(name) in map(fold, ours):
            while fold(name) in taken:
                name = f"input_{name}"
            taken.add(fold(name))
        names.append(name)
    return names
