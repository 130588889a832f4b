"""Test items from a table: multiple choice, as HellaSwag has it, and minimal pairs, as BLiMP has them."""

import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpt2kit.data.tables import Row, Table
from gpt2kit.data.tables.table import as_text, fold
from gpt2kit.errors import ArgumentError, DataError

_PAIRS = [("sentence_good", "sentence_bad"), ("good", "bad"), ("grammatical", "ungrammatical")]
_CONTEXTS = ["context", "ctx", "question", "query", "prompt", "goal"]
_CHOICE_LISTS = ["choices", "endings", "options"]
_LABELS = ["label", "answer", "answerKey", "gold"]
_CHOICE_COLUMN = re.compile(r"(choice|ending|option|sol)[ _]?(\d+|[a-z])|[a-j]")
KNOWN_COLUMNS = [*(name for pair in _PAIRS for name in pair), *_CONTEXTS, *_CHOICE_LISTS, *_LABELS]


class Item(NamedTuple):
    """One question. A minimal pair has no context, and its good sentence first."""

    row: int  # its number in the table
    context: str
    choices: list[str]
    label: int  # the right choice, from 0


class Columns(NamedTuple):
    """Where the user says that things are. What is not said is found by its usual name."""

    context: str | None = None
    choices: Sequence[str] = ()
    label: str | None = None


def read_items(table: Table, named: Columns, label_format: str | None = None) -> list[Item]:
    """The items of a table. Rows with an empty field are left out, and counted in its notes.

    Args:
        table: Minimal pairs, or a context, choices and a label in each row.
        named: The user's choice of columns.
        label_format: How a label names the right choice, as a key of `LABEL_FORMATS`, if the user has said.
    """
    for pair in _PAIRS:
        if not any(named) and all(map(table.find, pair)):
            columns = [table.column(name) for name in pair]
            rows = table.complete_rows(*columns)
            return [Item(row.number, "", _choices(table, row, columns), 0) for row in rows]

    context = _column(table, named.context, _CONTEXTS, "context")
    label = _column(table, named.label, _LABELS, "label")
    choice_columns = [table.column(name) for name in named.choices] or _find_choice_columns(table)
    rows = table.complete_rows(context, label, *choice_columns[:2])
    choices = [_choices(table, row, choice_columns) for row in rows]
    # A number beside a list is an index into it. Columns may be counted from either 0 or 1.
    formats = ["0", "letter", "text"] if len(choice_columns) == 1 else list(LABEL_FORMATS)
    written = [_label(table, row, label, choice_columns[0]) for row in rows]
    labels = _read_labels(table, rows, written, choices, [label_format] if label_format else formats)
    items = [
        Item(row.number, table.text(row, context).strip(), own, index)
        for row, own, index in zip(rows, choices, labels, strict=True)
    ]
    if not any(named) and all(map(table.find, ("activity_label", "ctx_a", "ctx_b"))):
        return [_in_lm_eval_format(table, row, item) for row, item in zip(rows, items, strict=True)]
    return items


def _column(table: Table, name: str | None, usual: list[str], role: str) -> str:
    if name:
        return table.column(name)
    if column := next(filter(None, map(table.find, usual)), None):
        return column
    raise DataError(
        f"{table.name} has no {role} column ({table.describe_columns()}): pass one as --{role}-column, "
        "or for minimal pairs call the columns sentence_good and sentence_bad"
    )


def _find_choice_columns(table: Table) -> list[str]:
    if column := next(filter(None, map(table.find, _CHOICE_LISTS)), None):
        return [column]
    columns = [column for column in table.columns if _CHOICE_COLUMN.fullmatch(fold(column))]
    if len(columns) < 2:
        raise DataError(
            f"{table.name} has no choices ({table.describe_columns()}): pass --choice-column for each, "
            "or once for a column of lists"
        )
    return sorted(columns, key=lambda column: (len(column), fold(column)))  # choice2 before choice10


def _choices(table: Table, row: Row, columns: list[str]) -> list[str]:
    """A row may have fewer choices than there are columns, but no gap among them."""
    if len(columns) > 1:
        choices = [table.text(row, column).strip() for column in columns]
        while not choices[-1]:
            choices.pop()
    else:
        values = _as_list(table.nested(row, columns[0]))
        if values is None:
            raise table.error(row, f'{columns[0]!r} is not a list of texts: write it as ["one", "two"]')
        choices = [as_text(value).strip() for value in values]
    if len(choices) < 2 or not all(choices):
        raise table.error(row, "an item needs at least two choices, and none empty: correct or remove it")
    return choices


def _as_list(value: Any) -> list[Any] | None:
    if isinstance(value, dict):  # as ARC and OpenBookQA have them
        value = value.get("text")
    is_flat = isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)
    return value if is_flat else None


def _label(table: Table, row: Row, column: str, choice_column: str) -> str:
    """ARC names each item's choices, some from A and some from 1. Its labels all become letters."""
    label = table.text(row, column).strip()
    choices = row.cells[choice_column]
    names = choices.get("label") if isinstance(choices, dict) else None
    return chr(ord("A") + names.index(label)) if isinstance(names, list) and label in names else label


def _by_number(label: str, first: int) -> int | None:
    try:
        number = float(label)  # a spreadsheet may have made it 2.0
    except ValueError:
        return None
    return int(number) - first if number.is_integer() else None


def _by_letter(label: str) -> int | None:
    return string.ascii_lowercase.find(label.lower()) if len(label) == 1 else None


# For each way to write a label: from a label and the choices, the right choice's index.
LABEL_FORMATS: dict[str, Callable[[str, list[str]], int | None]] = {
    "0": lambda label, choices: _by_number(label, first=0),
    "1": lambda label, choices: _by_number(label, first=1),
    "letter": lambda label, choices: _by_letter(label),
    "text": lambda label, choices: choices.index(label) if label in choices else None,
}


def _read_labels(
    table: Table, rows: list[Row], labels: list[str], choices: list[list[str]], formats: list[str]
) -> list[int]:
    """The labels in the one format that fits every row."""
    if not set(formats) <= set(LABEL_FORMATS):
        raise ArgumentError(f"--label-format must be 0, 1, letter or text, not {formats[0]!r}")
    readings = {name: _read_until_misfit(LABEL_FORMATS[name], labels, choices) for name in formats}
    fitting = {name: indexes for name, indexes in readings.items() if len(indexes) == len(rows)}
    if not fitting:
        misfit = max(map(len, readings.values()))
        raise table.error(
            rows[misfit],
            f"the label {labels[misfit][:40]!r} names none of the {len(choices[misfit])} choices: "
            "correct it, or pass --label-format (0 or 1 for the first choice's number, letter or text)",
        )
    first, *others = fitting.values()
    if any(indexes != first for indexes in others):
        raise DataError(
            f"the labels of {table.name} can be read in more than one way: pass --label-format "
            f"{' or '.join(fitting)} (a number is that of the first choice)"
        )
    return first


def _read_until_misfit(
    read: Callable[[str, list[str]], int | None], labels: list[str], choices: list[list[str]]
) -> list[int]:
    indexes = []
    for label, own in zip(labels, choices, strict=True):
        index = read(label, own)
        if index is None or not 0 <= index < len(own):
            break
        indexes.append(index)
    return indexes


def _in_lm_eval_format(table: Table, row: Row, item: Item) -> Item:
    """An item of HellaSwag's own file, in the wording that lm-evaluation-harness's figures are for."""
    activity, sentences, subject = (
        table.text(row, table.column(name)) for name in ("activity_label", "ctx_a", "ctx_b")
    )
    context = _without_markup(f"{activity}: {sentences} {subject.capitalize()}")
    return item._replace(context=context, choices=list(map(_without_markup, item.choices)))


def _without_markup(text: str) -> str:
    """The items that come from wikiHow have its markers, such as [header] and [step]."""
    with_stops = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[[^\]\n]*\]", "", with_stops).replace("  ", " ")
