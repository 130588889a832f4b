"""What `classify` and `instruct` share: texts with their answers, and how they are split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpt2kit.data.tables import Table
from gpt2kit.data.tables.table import line_error
from gpt2kit.errors import DataError
from gpt2kit.training.examples import counted, first_few, hold_out, keys_of, nothing_to_hold_out
from gpt2kit.training.settings import Settings

_FEWEST_ROWS = 5
_MOST_HELD_OUT = {"classify": 2000, "instruct": 500}


class Record(NamedTuple):
    line: int
    text: str  # to classify, or the instruction
    answer: str  # the label, or the output
    input: str = ""

    def key(self) -> bytes:
        """Texts count as equal whatever their letter case and spacing."""
        return " ".join([*self.text.split(), "\0", *self.input.split()]).casefold().encode(errors="replace")


@dataclass
class Records:
    name: str
    rows: list[Record]
    notes: list[str]

    def note(self, what: str, lines: Sequence[int]) -> None:
        if lines:
            self.notes.append(
                f"{self.name}: {what.format(rows=counted(len(lines), 'row'))} (line {first_few(lines)})"
            )


def skipped_lines_note(table: Table) -> list[str]:
    titles = Records(table.name, [], [])
    titles.note("read {rows} as a title or header", table.skipped_lines)
    return titles.notes


def split(records: Records, eval_records: Records | None, settings: Settings) -> tuple[Records, Records]:
    """The training and held-out rows. No text is in both, and each label gives its share."""
    rows, keys = records.rows, keys_of(row.key() for row in records.rows)
    if eval_records:
        apart = np.isin(keys, keys_of(row.key() for row in eval_records.rows))
        if apart.all():
            raise DataError(
                f"every text of {records.name} is also in {eval_records.name}: give other --eval-data"
            )
        records.note("left out {rows} found in --eval-data", [rows[i].line for i in np.flatnonzero(apart)])
    elif settings.eval_fraction == 0:
        apart = np.zeros(len(rows), bool)
    elif len(rows) < _FEWEST_ROWS:
        raise line_error(
            records.name,
            rows[-1].line,
            f"the data ends after only {counted(len(rows), 'example')}: give at least {_FEWEST_ROWS}",
        )
    else:
        share = settings.held_out_count(len(rows), _MOST_HELD_OUT[settings.task]) / len(rows)
        label_of: dict[int, str] = {}  # a text that has two labels goes with its first
        strata: dict[str, list[int]] = {}
        for index, (key, row) in enumerate(zip(keys.tolist(), rows, strict=True)):
            label = label_of.setdefault(key, row.answer if settings.task == "classify" else "")
            strata.setdefault(label, []).append(index)
        apart = np.zeros(len(rows), bool)
        for members in strata.values():
            apart[members] = hold_out(keys[members], share * len(members), settings.seed)
        if not apart.any():
            raise nothing_to_hold_out(records.name)
    train = Records(records.name, [rows[i] for i in np.flatnonzero(~apart)], records.notes)
    return train, eval_records or Records(records.name, [rows[i] for i in np.flatnonzero(apart)], [])
