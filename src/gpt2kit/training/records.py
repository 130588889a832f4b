"""The `classify` and `instruct` tasks: a table's rows become examples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpt2kit.data.tables import Table, read_table
from gpt2kit.data.tables.table import line_error
from gpt2kit.data.text import Source
from gpt2kit.errors import CheckpointError, DataError
from gpt2kit.generation.templates import apply_template
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer
from gpt2kit.training.examples import (
    Dataset,
    Example,
    counted,
    first_few,
    hold_out,
    keys_of,
    nothing_to_hold_out,
)
from gpt2kit.training.settings import Settings

# Alpaca's headings, without its preamble, which would double the tokens of a short example.
TEMPLATE = {
    "prompt": "### Instruction:\n{instruction}\n\n### Response:\n",
    "prompt_with_input": "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
}
_FIELDS = {
    "instruction": ("instruction", "prompt", "question"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer", "completion"),
}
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


def read_instructions(source: Source) -> Records:
    table = read_table(source, [name for names in _FIELDS.values() for name in names])
    found = {field: next(filter(None, map(table.find, names)), "") for field, names in _FIELDS.items()}
    for field in ("instruction", "output"):
        if not found[field]:
            raise table.error(
                table.rows[0],
                f"no {field!r} field ({table.describe_columns()}): name them instruction, input and output",
            )
    rows = [
        Record(
            row.line,
            table.text(row, found["instruction"], required=True).strip(),
            table.text(row, found["output"], required=True).strip(),
            table.text(row, found["input"]).strip(),
        )
        for row in table.rows
    ]
    return Records(table.name, rows, skipped_lines_note(table))


def read_labelled(source: Source, settings: Settings, known_labels: set[str] | None = None) -> Records:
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
    text = table.column(settings.text_column) if settings.text_column else table.find("text")
    label = table.column(settings.label_column) if settings.label_column else table.find("label")
    if len(table.columns) == 2:
        label = label or (None if text else _label_by_content(table, known_labels))
        if others := [column for column in table.columns if (text or label) and column not in (text, label)]:
            text, label = text or others[0], label or others[0]
    if not text or not label or text == label:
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


def labelled_dataset(
    train: Records, held_out: Records, tokenizer: Tokenizer, window: int, settings: Settings
) -> Dataset:
    labels = tuple(sorted({row.answer for row in train.rows + held_out.rows}))
    targets = {label: np.array([number]) for number, label in enumerate(labels)}

    def examples(records: Records, longest: int) -> list[Example]:
        pairs = list(
            zip(records.rows, tokenizer.encode_batch([row.text for row in records.rows]), strict=True)
        )
        cut = [row.line for row, tokens in pairs if len(tokens) > longest]
        records.note(f"cut {{rows}} to the first {longest} tokens", cut)
        return [Example(np.array(tokens[:longest], np.int32), targets[row.answer]) for row, tokens in pairs]

    # Held-out texts are read as the finished classifier will read them: up to the whole window.
    parts = examples(train, settings.longest(window, window)), examples(held_out, window)
    return Dataset(*parts, train.notes + held_out.notes, labels=labels)


def instruction_dataset(
    train: Records,
    held_out: Records,
    tokenizer: Tokenizer,
    window: int,
    settings: Settings,
    template: Mapping[str, str] | None = None,
) -> Dataset:
    if tokenizer.eos_id == NO_TOKEN:
        raise CheckpointError(
            "the model has no end-of-text token, so it cannot learn to stop: choose another"
        )
    longest, template = settings.longest(window, window), template or TEMPLATE

    def examples(records: Records) -> list[Example]:
        # Encoded apart, because generation will see the prompt alone and no token may span the join.
        prompts = tokenizer.encode_batch(
            [apply_template(template, row.text, row.input) for row in records.rows]
        )
        answers = tokenizer.encode_batch([row.answer for row in records.rows])
        kept, cut, left_out = [], [], []
        for row, prompt, answer in zip(records.rows, prompts, answers, strict=True):
            if len(prompt) > longest:
                left_out.append(row.line)
                continue
            if len(prompt) + len(answer) > longest:
                cut.append(row.line)  # and so it has no end token, which would teach stopping in mid-answer
            ids = np.array([*prompt, *answer, tokenizer.eos_id][: longest + 1], np.int32)
            kept.append(Example(ids[:-1], ids[len(prompt) :]))
        if left_out and not kept:
            raise line_error(
                records.name,
                left_out[0],
                f"no instruction leaves room for an answer in {longest} tokens: "
                "shorten them, or raise --sequence-length",
            )
        records.note(f"left out {{rows}} with no room for an answer in {longest} tokens", left_out)
        records.note(f"cut the answer of {{rows}} to fit {longest} tokens", cut)
        return kept

    parts = examples(train), examples(held_out)
    return Dataset(*parts, train.notes + held_out.notes, template=template)
