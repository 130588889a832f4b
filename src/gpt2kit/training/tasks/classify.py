"""The `classify` task: labelled texts, with the label as the target of the last token."""

from collections import Counter
from pathlib import Path

import numpy as np

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.tables import Table, read_table
from gpt2kit.data.tables.table import line_error
from gpt2kit.data.text import Source
from gpt2kit.errors import DataError
from gpt2kit.training.examples import (
    Dataset,
    Example,
)
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks.rows import Record, Records, skipped_lines_note, split


def read(data: Source, eval_data: Source | None, settings: Settings, out: Path) -> tuple[Records, Records]:
    """The training rows and the held-out rows."""
    records = _read_labelled(data, settings)
    labels = {row.answer for row in records.rows}
    eval_records = None if eval_data is None else _read_labelled(eval_data, settings, labels)
    return split(records, eval_records, settings)


def _read_labelled(source: Source, settings: Settings, known_labels: set[str] | None = None) -> Records:
    """`known_labels` are the training data's, when this is the held-out data."""
    table = read_table(
        source, ["text", "label", *filter(None, (settings.text_column, settings.label_column))]
    )
    text, label = _find_columns(table, settings, known_labels)
    rows = [
        Record(
            row.line,
            table.text(row, text, required=True).strip(),
            table.text(row, label, required=True).strip(),
        )
        for row in table.rows
    ]
    records = Records(table.name, rows, skipped_lines_note(table))
    if known_labels is None:
        _check_labels(records)
    elif stray := next((row for row in rows if row.answer not in known_labels), None):
        raise line_error(
            table.name,
            stray.line,
            f"the training data has no label {stray.answer[:40]!r}: correct or remove the row",
        )
    return records


def _find_columns(table: Table, settings: Settings, known_labels: set[str] | None) -> tuple[str, str]:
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


def _label_by_content(table: Table, known_labels: set[str] | None) -> str | None:
    """Labels repeat, and texts hardly do."""
    values = {column: {table.text(row, column).strip() for row in table.rows} for column in table.columns}
    few, many = sorted(
        values, key=lambda column: (not values[column] & (known_labels or set()), len(values[column]))
    )
    return (
        few if values[few] & (known_labels or set()) or 1.5 * len(values[few]) <= len(values[many]) else None
    )


def _check_labels(records: Records) -> None:
    name, rows = records.name, records.rows
    counts = Counter(row.answer for row in rows)
    if len(counts) == 1:
        raise DataError(
            f"{name}, lines {rows[0].line} to {rows[-1].line}: "
            f"every row has the label {rows[0].answer[:40]!r}: "
            "a classifier needs examples of at least two"
        )
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        usual = spellings.setdefault(label.casefold(), label)
        if usual != label:
            problem = f"differs from {usual[:40]!r} only in letter case: spell them alike, or rename one"
        elif counts[label] == 1:
            problem = "has only this one example: add more, or correct or remove the row"
        else:
            continue
        raise line_error(
            name, next(r.line for r in rows if r.answer == label), f"the label {label[:40]!r} {problem}"
        )


def tokenize(train: Records, held_out: Records, base: Checkpoint, settings: Settings) -> Dataset:
    """An example for each row. Labels are numbered in alphabetical order."""
    window = base.config.context_length
    labels = tuple(sorted({row.answer for row in train.rows + held_out.rows}))
    targets = {label: np.array([number]) for number, label in enumerate(labels)}

    def examples(records: Records, longest: int) -> list[Example]:
        encoded = base.tokenizer.encode_batch([row.text for row in records.rows])
        pairs = list(zip(records.rows, encoded, strict=True))
        cut = [row.line for row, tokens in pairs if len(tokens) > longest]
        records.note(f"cut {{rows}} to the first {longest} tokens", cut)
        return [Example(np.array(tokens[:longest], np.int32), targets[row.answer]) for row, tokens in pairs]

    # Held-out texts are read as the finished classifier will read them: up to the whole window.
    parts = examples(train, settings.max_length(window, window)), examples(held_out, window)
    return Dataset(*parts, train.notes + held_out.notes, labels=labels)
