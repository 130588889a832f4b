"""The tasks that make one example of each row of a table, and how the rows are split into two parts.

`classify` has labelled texts, with the label as the target of the last token. `instruct` has instructions
and conversations in a template, with the loss on the answers.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from gpt2kit.chat import instruction_chat_template
from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.files import Source
from gpt2kit.data.instructions import COLUMNS, Record, read_instructions
from gpt2kit.data.tables import Table, read_table
from gpt2kit.errors import DataError
from gpt2kit.instruction_format import TEMPLATE, InstructionFormat
from gpt2kit.system.terminal import counted
from gpt2kit.training.examples import (
    NO_TARGET,
    SINGLE_LABEL,
    Dataset,
    Example,
    hold_out,
    keys_of,
    nothing_to_hold_out,
)
from gpt2kit.training.settings import Settings

_FEWEST_ROWS = 5
_MOST_HELD_OUT = {"classify": 2000, "instruct": 500}


@dataclass
class Records:
    """Some of a table's rows. The table keeps the notes of what was cut or left out."""

    table: Table
    rows: list[Record]

    def select(self, chosen: NDArray[np.bool_]) -> "Records":
        return Records(self.table, list(compress(self.rows, chosen)))

    def keys(self) -> NDArray[np.uint64]:
        return keys_of(record.key() for record in self.rows)

    def texts(self) -> Iterator[str]:
        """All the text, to train a tokenizer on."""
        return (text for record in self.rows for text in (record.text, record.input, record.answer))


def open_table(data: Source | Table, expected: Collection[str], settings: Settings) -> Table:
    """A file's table, whose header may have the `expected` names. A Python list is a table already."""
    if isinstance(data, Table):
        return data
    return read_table(data, expected, encoding=settings.encoding, header=settings.header)


def _notes(train: Records, held_out: Records) -> list[str]:
    """Each table's notes, once."""
    return train.table.notes + ([] if held_out.table is train.table else held_out.table.notes)


def read(
    data: Source | Table, eval_data: Source | Table | None, settings: Settings
) -> tuple[Records, Records]:
    """The training rows and the held-out rows. No text is in both."""
    records = _read_records(data, settings)
    if eval_data is None:
        is_held_out = _choose_held_out(records, settings)
        return records.select(~is_held_out), records.select(is_held_out)
    eval_records = _read_records(eval_data, settings, training=records)
    is_shared = np.isin(records.keys(), eval_records.keys())
    if is_shared.all():
        raise DataError(
            f"every text of {records.table.name} is also in {eval_records.table.name}: give other --eval-data"
        )
    shared = [record.row for record in records.select(is_shared).rows]
    records.table.note("left out {rows} found in --eval-data", shared)
    return records.select(~is_shared), eval_records


def _read_records(data: Source | Table, settings: Settings, training: Records | None = None) -> Records:
    """A table's rows. Held-out ones may have only the labels that the `training` rows have."""
    if settings.task == "instruct":
        table = open_table(data, COLUMNS, settings)
        return Records(table, read_instructions(table))
    named = filter(None, (settings.text_column, settings.label_column))
    table = open_table(data, ["text", "label", *named], settings)
    known_labels = {record.answer for record in training.rows} if training else set()
    text, label = _find_columns(table, settings, known_labels)
    table.account_for([text, label])
    rows = table.complete_rows(text, label)
    records = [Record(row, table.text(row, text).strip(), table.text(row, label).strip()) for row in rows]
    if not training:
        _check_labels(table, records)
    elif unknown := [record for record in records if record.answer not in known_labels]:
        problem = f"the training data has no label {unknown[0].answer[:40]!r}: correct or remove the row"
        raise table.error(unknown[0].row, problem)
    return Records(table, records)


def _find_columns(table: Table, settings: Settings, known_labels: set[str]) -> tuple[str, str]:
    label = table.column(settings.label_column) if settings.label_column else table.find("label")
    if not label and len(table.columns) == 2:
        if settings.text_column or table.find("text"):
            [label] = set(table.columns) - {table.text_column(settings.text_column)}
        else:
            label = _label_by_content(table, known_labels)
    if not label or (text := table.text_column(settings.text_column, exclude=[label])) == label:
        raise DataError(
            f"cannot tell the texts from the labels in {table.name} ({table.describe_columns()}): "
            "name two columns with --text-column and --label-column"
        )
    return text, label


def _label_by_content(table: Table, known_labels: set[str]) -> str | None:
    """Of two columns, the one with the training data's labels, or else the one whose values repeat."""
    values = {column: {table.text(row, column).strip() for row in table.rows} for column in table.columns}
    few, many = sorted(values, key=lambda column: len(values[column]))
    for column in (few, many):
        if values[column] & known_labels:
            return column
    return few if 1.5 * len(values[few]) <= len(values[many]) else None


def _check_labels(table: Table, records: list[Record]) -> None:
    counts = Counter(record.answer for record in records)
    spellings: dict[str, str] = {}
    for label, count in counts.most_common():
        usual = spellings.setdefault(label.casefold(), label)
        if len(counts) == 1:
            problem = "is on every row: a classifier needs examples of at least two"
        elif usual != label:
            problem = f"differs from {usual[:40]!r} only in letter case: spell them alike, or rename one"
        elif count == 1:
            problem = "has only this one example: add more, or correct or remove the row"
        else:
            continue
        first = next(record.row for record in records if record.answer == label)
        raise table.error(first, f"the label {label[:40]!r} {problem}")


def _choose_held_out(records: Records, settings: Settings) -> NDArray[np.bool_]:
    """A stratified sample: each label gives its share."""
    rows = records.rows
    is_held_out = np.zeros(len(rows), bool)
    if settings.eval_fraction == 0:
        return is_held_out
    if len(rows) < _FEWEST_ROWS:
        problem = f"the data ends after only {counted(len(rows), 'example')}: give at least {_FEWEST_ROWS}"
        raise records.table.error(rows[-1].row, problem)
    keys = records.keys()
    label_of: dict[int, str] = {}  # a text that has two labels goes with its first
    strata: dict[str, list[int]] = {}
    for index, (key, record) in enumerate(zip(keys.tolist(), rows, strict=True)):
        label = label_of.setdefault(key, record.answer if settings.task == "classify" else "")
        strata.setdefault(label, []).append(index)
    share = settings.held_out_count(len(rows), _MOST_HELD_OUT[settings.task]) / len(rows)
    for members in strata.values():
        is_held_out[members] = hold_out(keys[members], share * len(members), settings.seed)
    if not is_held_out.any():
        raise nothing_to_hold_out(records.table.name)
    return is_held_out


def tokenize_labelled(train: Records, held_out: Records, base: Checkpoint, settings: Settings) -> Dataset:
    """An example for each row. Labels are numbered in alphabetical order."""
    tokenizer = base.tokenizer
    labels = tuple(sorted({record.answer for record in train.rows + held_out.rows}))
    targets = {label: np.array([number]) for number, label in enumerate(labels)}

    def examples(records: Records, longest: int) -> list[Example]:
        longest = min(longest, base.pad_to or longest)
        room = longest - len(tokenizer.prefix_ids) - len(tokenizer.suffix_ids)
        encoded = tokenizer.encode_batch([record.text for record in records.rows])
        kept, cut = [], []
        for record, tokens in zip(records.rows, encoded, strict=True):
            if len(tokens) > room:
                cut.append(record.row)
            tokens = base.padded(tokenizer.add_special_tokens(tokens, longest))
            kept.append(Example(np.array(tokens, np.int32), targets[record.answer]))
        records.table.note(f"cut {{rows}} to the first {longest} tokens", cut)
        return kept

    # Held-out texts are read as the finished classifier will read them: up to the whole window.
    window = base.config.context_length
    parts = examples(train, settings.max_length(window, window)), examples(held_out, window)
    notes = _notes(train, held_out)
    if base.problem_type not in (None, SINGLE_LABEL):
        notes.append(f"{base.name} was trained for {base.problem_type}; the new model chooses one label")
    return Dataset(*parts, notes, labels=labels)


def tokenize_instructions(train: Records, held_out: Records, base: Checkpoint, settings: Settings) -> Dataset:
    """An example for each row, in the model's own template if it has one."""
    template = base.template or TEMPLATE
    # A chat template has no place for an instruction's input, so it serves only conversations.
    keeps_chat_template = base.chat_template and all(record.turns for record in train.rows + held_out.rows)
    chat_template = base.chat_template if keeps_chat_template else None
    chat_template = chat_template or instruction_chat_template(template, base.tokenizer)
    form = InstructionFormat(replace(base, template=template), chat_template)
    longest = settings.max_length(base.config.context_length, base.config.context_length)

    def examples(records: Records) -> Iterator[Example]:
        for _, ids, is_learned in form.encode_each(records.table, records.rows, longest):
            targets = np.where(is_learned, ids, NO_TARGET).astype(np.int32)
            yield Example(np.array(ids[:-1], np.int32), targets[is_learned.index(True) :])

    parts = list(examples(train)), list(examples(held_out))
    saved_template = base.template if keeps_chat_template else template
    return Dataset(*parts, _notes(train, held_out), template=saved_template, chat_template=chat_template)
