"""Benchmarks, asked as lm-evaluation-harness asks them: multiple choice, minimal pairs and LAMBADA.

`read_items` turns a table's rows into items, by the first of `LAYOUTS` that fits its columns. `answer_each`
then asks which choice of each item the model finds likeliest.
"""

import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat, takewhile
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from gpt2kit.data.tables import Row, Table, as_text, fold, quote_cells, read_lines
from gpt2kit.errors import ArgumentError, DataError
from gpt2kit.scoring import Scorer
from gpt2kit.scoring.result import perplexity
from gpt2kit.scoring.windows import Progress, predict

Fields = dict[str, str]  # one row's texts, by the names that a prompt has in braces
Wording = tuple[str, list[str]]  # a context and its choices


class Item(NamedTuple):
    """One question. For each choice, the model reads a context and then a text, which is scored."""

    row: int  # its number in the table
    contexts: list[str]  # all alike, unless the choices fill a blank. A minimal pair's are empty.
    texts: list[str]
    label: int  # the right choice, from 0


class Columns(NamedTuple):
    """Where the user says that things are. What is not said is found by its usual name."""

    context: str | None = None
    choices: Sequence[str] = ()
    label: str | None = None
    prompt: str | None = None  # builds the context from several columns

    def expected(self) -> list[str]:
        """The names by which a table's header can be told from its data."""
        given = [self.context, self.label, *self.choices, *_FIELD.findall(self.prompt or "")]
        return [*_CONTEXTS, *_CHOICE_LISTS, *_LABELS, *chain(*_PAIRS), *filter(None, given)]


class Layout(NamedTuple):
    """A known kind of table. Its choices and labels are found by their usual names, unless it lists them."""

    name: str  # of the benchmark; empty for a kind of table that people write themselves
    columns: str  # those that it is known by. `id=PATTERN` also needs a cell that matches the pattern.
    prompt: str
    reword: Callable[[str, Fields, list[str]], Wording] | None = None  # if filling the prompt is not all
    choices: Sequence[str] = ()
    label: str | None = None
    label_format: str = ""  # decides, if the labels can be read in several ways
    unread: str = ""  # a pattern for columns of text that the harness does not show the model either


def _fill(prompt: str, fields: Fields) -> str:
    return _FIELD.sub(lambda match: fields[match[1]], prompt)


def _copa(prompt: str, fields: Fields, choices: list[str]) -> Wording:
    """One sentence: "It rained therefore  the grass got wet." The harness does put two spaces there."""
    connector = {"cause": "because", "effect": "therefore"}.get(fold(fields["question"]), fields["question"])
    context = _fill(prompt, {"premise": fields["premise"].strip().rstrip(".!?"), "question": connector})
    return context, [f" {text[0].lower()}{text[1:]}" for text in choices]


def _hellaswag(prompt: str, fields: Fields, choices: list[str]) -> Wording:
    """The items that come from wikiHow have its markers, such as [header] and [step], which are removed."""
    texts = [_fill(prompt, fields | {"ctx_b": fields["ctx_b"].capitalize()}), *choices]
    with_stops = (text.strip().replace(" [title]", ". ") for text in texts)
    context, *endings = (re.sub(r"\[[^\]\n]*\]", "", text).replace("  ", " ") for text in with_stops)
    return context, endings


def _lettered(prompt: str, fields: Fields, choices: list[str]) -> Wording:
    """The choices are listed above the prompt's last line, and the model chooses a letter."""
    tidy = {name: text.strip() for name, text in fields.items()}
    tidy["subject"] = tidy.get("subject", "").replace("_", " ")
    question, _, last_line = _fill(prompt, tidy).rpartition("\n")
    letters = [chr(ord("A") + index) for index in range(len(choices))]
    return "\n".join([question, *map("{}. {}".format, letters, choices), last_line]), letters


def _sciq(prompt: str, fields: Fields, choices: list[str]) -> Wording:
    return _fill(prompt, fields | {"support": fields["support"].lstrip()}), choices


def _blimp(prompt: str, fields: Fields, choices: list[str]) -> Wording:
    """The harness puts a space before each sentence, though nothing comes before it."""
    return "", [f" {text}" for text in choices]


_ASK = "Question: {question}\nAnswer:"
_ASK_STEM = "Question: {question.stem}\nAnswer:"
_MMLU = "The following are multiple choice questions (with answers) about {subject}.\n\n{question}\nAnswer:"
_ACTIVITY = "{activity_label}: {ctx_a} {ctx_b}"
_STORY = " ".join(f"{{input_sentence_{number}}}" for number in "1234")
_SCIQ_CHOICES = ("distractor1", "distractor2", "distractor3", "correct_answer")
_PAIRS = [("sentence_good", "sentence_bad"), ("good", "bad"), ("grammatical", "ungrammatical")]
_PASSAGES = ("passage", "context", "article", "paragraph", "story", "text")
_CONTEXTS = ("context", "ctx", "question", "query", "prompt", "goal", "sentence")
_WINOGRANDE = Layout("Winogrande", "sentence=.*_.* option1 option2", "{sentence}", label_format="1")
LAYOUTS = [
    Layout("HellaSwag", "activity_label ctx_a ctx_b", _ACTIVITY, _hellaswag, label_format="0", unread="ctx"),
    Layout("COPA", "premise question=cause|effect", "{premise} {question}", _copa, label_format="0"),
    _WINOGRANDE,
    Layout("PIQA", "goal sol1 sol2", "Question: {goal}\nAnswer:", label_format="0"),
    Layout("Social IQa", "context question answerA answerC", "Q: {context} {question}\nA:", label_format="1"),
    Layout("CommonsenseQA", "question.question_concept question.stem", _ASK_STEM, _lettered),
    Layout("CommonsenseQA", "question_concept question", _ASK, _lettered),
    # OpenBookQA's original files differ from ARC's only in their ids, such as 8-343.
    Layout("OpenBookQA", r"question.stem id=[789]-\d+", "{question.stem}", unread="fact1"),
    Layout("OpenBookQA", "question_stem", "{question_stem}", unread="fact1"),
    Layout("ARC", "question.stem answerKey", _ASK_STEM),
    Layout("ARC", "question choices.text answerKey", _ASK),
    Layout("MMLU", "subject question choices answer=[0-3A-D]", _MMLU, _lettered, label_format="0"),
    Layout("SciQ", "support distractor3", "{support}\n" + _ASK, _sciq, _SCIQ_CHOICES, "correct_answer"),
    Layout("RACE", "article question options", "Article: {article}\n\n{question}"),
    Layout("Story Cloze", "input_sentence_4", _STORY, label="answer_right_ending", label_format="1"),
    Layout("SWAG", "startphrase", "{startphrase}", unread="sent[12]", label_format="0"),
    Layout("BLiMP", "sentence_good UID lexically_identical", "", _blimp, _PAIRS[0], unread=".*prefix.*"),
    *(Layout("", " ".join(pair), "", choices=pair) for pair in _PAIRS),
    *(Layout("", f"{passage} question", f"{{{passage}}}\n{_ASK}") for passage in _PASSAGES),
    *(Layout("", context, f"{{{context}}}") for context in _CONTEXTS),
    Layout("", "", ""),
]
# BoolQ's columns are those of any reading test, but it has no choices, and its labels say yes or no.
_BOOLQ = Layout("BoolQ", "passage question", "{passage}\nQuestion: {question}?\nAnswer:")
_TRUTH_VALUES = {"false": "no", "true": "yes"}

_CHOICE_LISTS = ("choices", "endings", "options", "question.choices")
_LABELS = ("label", "answer", "answerKey", "gold", "correct_answer", "correct answer")
LABEL_FORMATS = ("0", "1", "letter", "text")  # a number is that of the first choice
_CHOICE_COLUMN = re.compile(r"((?:choice|ending|option|sol|answer|sentence_quiz)s?[ _.]?)(\d+|[a-z])|[a-z]")

_FIELD = re.compile(r"\{([^{}]+)\}")
_BLANK = re.compile(r"\b_+\b")
_MAY_BE_EMPTY = ("support", "ctx_b")  # as they often are in SciQ and HellaSwag
# An unused column bears on the answer if it has one of these names, or holds sentences and is no remark.
_BEARING = {*_PASSAGES, *_CONTEXTS, "premise", "hypothesis", "prefix", "stem", "support"}
_HAS_LETTER = re.compile(r".*[^\W\d]")
# Four words or more; or a word and a full stop; or a Chinese or Japanese full stop or question mark.
_SENTENCE = re.compile(r"\s*(\S+\s+){3}\S|.*[^\W\d][.?!]\s*$|.*[\u3002\uff1f]")
_REMARK = re.compile(
    r"(\b|_)(u?id|url|source|title|notes?|comments?|explanation|rationale|solution|reference|citation|license"
    r"|category|topic|subject|domain|phenomenon|condition|type|tags?|answer|answer_text)$"
)


def read_items(
    table: Table, named: Columns, label_format: str | None = None, label_file: str | None = None
) -> list[Item]:
    """The items of a table. Its notes say how it was read, and count the rows left out for an empty field.

    Args:
        table: Minimal pairs, or a context, choices and a label in each row.
        named: What the user has said of its columns.
        label_format: How a label names the right choice, as one of `LABEL_FORMATS`.
        label_file: A file with a label on each line, for a table that has none.
    """
    if label_format not in (None, *LABEL_FORMATS):
        raise ArgumentError(f"--label-format must be 0, 1, letter or text, not {label_format!r}")
    if named.context and named.prompt is not None:
        raise ArgumentError("--context-column and --prompt both say what the context is: give one")
    table = _with_labels(_last_race_question(_with_mmlu_names(table.flattened())), label_file)
    layout = next(each for each in LAYOUTS if _fits(table, each, named))

    choices = [_column(table, name) for name in named.choices or layout.choices] or _choice_columns(table)
    label = _label_column(table, named, layout, choices)
    prompt = f"{{{named.context}}}" if named.context else named.prompt
    if not choices:
        layout = _yes_or_no_layout(table, layout, label, has_prompt=bool(prompt))
    if prompt is not None:
        layout = layout._replace(name="", prompt=prompt.replace("\\n", "\n").rstrip(" "), reword=None)
    columns = {name: _column(table, name) for name in _FIELD.findall(layout.prompt)}

    needed = [column for name, column in columns.items() if name not in _MAY_BE_EMPTY]
    rows = table.complete_rows(*dict.fromkeys([*needed, label, *choices[:2]]))
    choice_names = table.find(choices[0].removesuffix("text") + "label") if len(choices) == 1 else None
    unused = table.account_for([*columns.values(), *choices, label, choice_names])
    if prompt is None:
        _refuse_unplaced(table, unused, layout)
        if not layout.columns and not named.choices:
            raise _missing(table, "context column", "pass --context-column, or --prompt '' for none")
    if layout.name:
        table.notes.append(f"{table.name}: read as {layout.name}, in lm-evaluation-harness's wording")

    texts = [_choices(table, row, choices) for row in rows]
    if label in choices:
        labels = [choices.index(label)] * len(rows)
    else:
        written = [_written_label(table, row, label, choice_names, is_yes_or_no=not choices) for row in rows]
        # A number beside a list is an index into it. Columns may be counted from either 0 or 1.
        formats = [name for name in LABEL_FORMATS if name != "1" or len(choices) > 1]
        formats = [label_format] if label_format else formats
        labels = _read_labels(table, rows, written, texts, formats, layout.label_format)
    return [
        Item(row.number, *_worded(table, row, layout, columns, own), index)
        for row, own, index in zip(rows, texts, labels, strict=True)
    ]


def _worded(
    table: Table, row: Row, layout: Layout, columns: dict[str, str], choices: list[str]
) -> tuple[list[str], list[str]]:
    """An item's `contexts` and `texts`."""
    fields = {name: table.text(row, column) for name, column in columns.items()}
    if not layout.name:  # a benchmark's own stray spaces stay, as they do in the harness
        fields = {name: text.strip() for name, text in fields.items()}
        choices = [text.strip() for text in choices]
    context = _fill(layout.prompt, fields)
    if layout.reword:
        context, choices = layout.reword(layout.prompt, fields, choices)

    # A choice may fill a blank in the field that ends the prompt. As in Winogrande, the model is then
    # judged on the rest of the sentence, so that a choice is not marked down for being a rare word.
    is_winogrande = layout.columns == _WINOGRANDE.columns
    last_field = fields[_FIELD.findall(layout.prompt)[-1]] if re.search(r"\{[^{}]+\}$", layout.prompt) else ""
    has_blank = len(_BLANK.findall(last_field)) == 1
    if layout is _WINOGRANDE and not has_blank:
        raise table.error(row, "the sentence needs one blank: write _ where the options go")
    if not has_blank or (layout.name and not is_winogrande):
        return [context] * len(choices), choices
    *_, blank = _BLANK.finditer(context)
    before, rest = context[: blank.start()], context[blank.end() :]
    if re.search(r"\w", rest) or (is_winogrande and rest.strip()):
        return [before + text for text in choices], [rest.strip()] * len(choices)
    # Only a full stop follows the blank, which is too little to judge by. So the choice itself is scored.
    return [before.rstrip()] * len(choices), [text + rest for text in choices]


def _with_mmlu_names(table: Table) -> Table:
    """MMLU's original files have six columns and no header, and are named after their subject."""
    subject = re.fullmatch(r"(.+)_(dev|val|test)\.csv", Path(table.name).name)
    if table.has_header or not subject or len(table.columns) != 6:
        return table
    rows = ([row.cells.get(column) for column in table.columns] for row in table.rows)
    cells = ({"subject": subject[1], "question": c[0], "choices": c[1:5], "answer": c[5]} for c in rows)
    return replace(table.with_cells(cells), has_header=True)


def _last_race_question(table: Table) -> Table:
    """RACE has an article's questions in one row. The harness asks the last, after answering the others."""
    spellings = [
        ("questions", "options", "answers"),
        ("problems.question", "problems.options", "problems.answer"),
    ]
    lists = next((names for names in spellings if {"article", *names} <= set(table.columns)), None)
    if lists is None:
        return table
    rows = []
    for row in table.rows:
        try:
            *earlier, (last, options, answer) = zip(*(table.nested(row, name) for name in lists), strict=True)
            shown = [(question, own["ABCD".index(letter)]) for question, own, letter in earlier]
            lines = [  # a question that ends with a blank is shown as the finished sentence
                text.removesuffix(" _  .") + right
                if text.endswith("  _  .")
                else f"Question: {text}\nAnswer: {right}"
                for text, right in shown
            ]
            asked = {"question": "\n".join([*lines, last]), "options": options, "answer": answer}
        except (TypeError, ValueError, LookupError, AttributeError):
            raise table.error(row, "each question needs its options and a letter from A to D") from None
        rows.append({name: value for name, value in row.cells.items() if name not in lists} | asked)
    table.notes.append(f"{table.name}: only each article's last question is asked, after the others' answers")
    return table.with_cells(rows)


def _with_labels(table: Table, label_file: str | None) -> Table:
    """Add the labels from a second file, such as the `valid-labels.lst` beside PIQA's `valid.jsonl`."""
    path = Path(table.name)
    beside = path.parent / f"{path.stem}-labels.lst"
    if label_file is None and (_first(table, _LABELS) or not beside.is_file()):
        return table
    labels = read_lines(label_file or beside)
    if len(labels.rows) != len(table.rows):
        counts = f"{labels.name} has {len(labels.rows):,} labels for {len(table.rows):,} rows"
        raise DataError(f"{counts}: give the label file of {table.name}")
    if column := _first(table, _LABELS):
        raise DataError(f"{table.name} has labels of its own, in {column!r}: leave out --label-file")
    table.notes.append(f"{table.name}: its labels are read from {labels.name}")
    pairs = zip(table.rows, labels.rows, strict=True)
    return table.with_cells((row.cells | {"label": own.cells["text"]} for row, own in pairs))


def _fits(table: Table, layout: Layout, named: Columns) -> bool:
    """Whether the table has the layout's columns, and the user has not taken them for other choices."""
    taken = set(map(fold, named.choices))
    if taken and (layout.choices or taken & set(_FIELD.findall(layout.prompt))):
        return False
    for name, _, pattern in (needed.partition("=") for needed in layout.columns.split()):
        column = table.find(name)
        cells = (as_text(row.cells.get(column or "")).strip() for row in table.rows)
        if column is None or (pattern and not any(re.fullmatch(pattern, cell, re.I) for cell in cells)):
            return False
    return True


def _yes_or_no_layout(table: Table, layout: Layout, label: str, has_prompt: bool) -> Layout:
    """A table may have no choices if it is BoolQ or the user words it, and its labels say yes or no."""
    is_boolq = _fits(table, _BOOLQ, Columns())
    allowed = {"", "no", "yes", *_TRUTH_VALUES}
    if is_boolq and len(table.columns) <= 4:  # there is no room for choices under names that we do not know
        allowed |= {"0", "1"}
    if not (is_boolq or has_prompt) or any(fold(table.text(row, label)) not in allowed for row in table.rows):
        raise _missing(table, "choices", "pass --choice-column for each, or once for a column of lists")
    return _BOOLQ if is_boolq else layout


def _first(table: Table, names: Sequence[str]) -> str | None:
    return next(filter(None, map(table.find, names)), None)


def _column(table: Table, name: str) -> str:
    """The column that a name means. One item of a list, as in `choices.0`, gets a column of its own."""
    index = re.search(r"\.(\d+)\b|\[(\d+)\]", name)
    if (column := _first(table, [name, f"{name}.text"])) or not index:
        return column or table.column(name)
    column, place = _column(table, name.replace(index[0], "", 1)), int(index[1] or index[2])
    for row in table.rows:
        items = table.nested(row, column)
        row.cells[name] = items[place] if isinstance(items, list) and place < len(items) else None
    table.columns.append(name)
    return name


def _missing(table: Table, what: str, remedy: str) -> DataError:
    return DataError(f"{table.name} has no {what} ({table.describe_columns()}): {remedy}")


def _label_column(table: Table, named: Columns, layout: Layout, choices: list[str]) -> str:
    """The column that names each right choice; or one of the choices' columns, which is always right."""
    if label := named.label or layout.label or (choices[0] if layout.choices else _first(table, _LABELS)):
        return _column(table, label)
    if len(named.choices) == 2 and not (layout.prompt or named.context or named.prompt):
        table.notes.append(f"{table.name} has no labels, so {choices[0]!r} is taken as the good one")
        return choices[0]
    remedy = "pass --label-column (which may be the column of right choices) or --label-file"
    if not named.choices:
        remedy += "; for minimal pairs, pass --choice-column GOOD --choice-column BAD"
    raise _missing(table, "label column", remedy)


def _choice_columns(table: Table) -> list[str]:
    """A column of lists; or else columns that count from the start, as A, B, C or option1, option2 do."""
    if column := _first(table, [name + inner for name in _CHOICE_LISTS for inner in ("", ".text")]):
        return [column]
    families: dict[str, dict[str, str]] = {}
    for column in table.columns:
        if match := _CHOICE_COLUMN.fullmatch(fold(column)):
            families.setdefault(match[1] or "", {})[match[2] or match[0]] = column
    numbers = [str(number) for number in range(len(table.columns) + 1)]
    runs = [
        [family[key] for key in takewhile(family.__contains__, keys)]
        for family in families.values()
        for keys in (numbers, numbers[1:], string.ascii_lowercase)
    ]
    return max((run for run in runs if len(run) > 1), key=len, default=[])


def _refuse_unplaced(table: Table, unused: list[str], layout: Layout) -> None:
    """Refuse to answer without a column that may be part of the question."""

    def bears_on_answer(column: str) -> bool:
        name = fold(column)
        if re.fullmatch(layout.unread, name) or _REMARK.search(name):
            return False
        values = (row.cells.get(column) for row in table.rows)
        texts = [as_text(value) for value in values if value and isinstance(value, str | list)]
        is_named_so = name.rpartition(".")[2] in _BEARING or _CHOICE_COLUMN.fullmatch(name)
        pattern = _HAS_LETTER if is_named_so else _SENTENCE
        return sum(1 for text in texts if pattern.match(text[:200])) > len(texts) / 2

    if unplaced := list(filter(bears_on_answer, unused)):
        usual = layout.prompt.replace("\n", "\\n")
        suggested = " ".join([*(f"{{{column}}}" for column in unplaced), usual]).strip()
        raise DataError(
            f"{table.name}: {quote_cells(unplaced)} may bear on the answer, and would not be used: "
            f"to show it to the model, pass --prompt '{suggested}'; to leave it out, --prompt '{usual}'; "
            "or if it is a choice, --choice-column for each"
        )


def _choices(table: Table, row: Row, columns: list[str]) -> list[str]:
    """A row may have fewer choices than there are columns, but no gap among them."""
    if len(columns) == 1:
        values = table.nested(row, columns[0])
        if not isinstance(values, list) or any(isinstance(value, list | dict) for value in values):
            raise table.error(row, f'{columns[0]!r} is not a list of texts: write it as ["one", "two"]')
        choices = list(map(as_text, values))
    else:
        choices = [table.text(row, column) for column in columns] or ["no", "yes"]
        while not choices[-1].strip():
            choices.pop()
    if len(choices) < 2 or not all(map(str.strip, choices)):
        raise table.error(row, "an item needs at least two choices, and none empty: correct or remove it")
    return choices


def _written_label(table: Table, row: Row, column: str, choice_names: str | None, is_yes_or_no: bool) -> str:
    """ARC names each item's choices, some from A and some from 1. Its labels all become letters."""
    label = table.text(row, column).strip()
    names = row.cells.get(choice_names or "")
    if isinstance(names, list) and label in names:
        return chr(ord("A") + names.index(label))
    return _TRUTH_VALUES.get(fold(label), fold(label)) if is_yes_or_no else label


def _index_of(label: str, choices: list[str], label_format: str) -> int | None:
    """The choice that a label names, if it is read in this format and names one."""
    if label_format == "text":
        names = [text.strip() for text in choices]
    elif label_format == "letter":
        label, names = label.strip("().").lower(), list(string.ascii_lowercase[: len(choices)])
    else:
        label = re.sub(r"\.0*$", "", label)  # a spreadsheet may have made it 2.0
        names = [str(int(label_format) + index) for index in range(len(choices))]
    return names.index(label) if label in names else None


def _read_labels(
    table: Table, rows: list[Row], labels: list[str], choices: list[list[str]], formats: list[str], usual: str
) -> list[int]:
    """The labels in the one format that fits every row, or in the `usual` one if that fits."""
    readings = {name: list(map(_index_of, labels, choices, repeat(name))) for name in formats}
    fitting = {name: cast(list[int], indexes) for name, indexes in readings.items() if None not in indexes}
    if not fitting:
        misfit = max(indexes.index(None) for indexes in readings.values())  # of the format that got furthest
        raise table.error(
            rows[misfit],
            f"the label {labels[misfit][:40]!r} names none of the {len(choices[misfit])} choices: "
            "correct it, or pass --label-format (0 or 1 for the first choice's number, letter or text)",
        )
    if usual in fitting:
        return fitting[usual]
    first, *others = fitting.values()
    if any(indexes != first for indexes in others):
        raise DataError(
            f"the labels of {table.name} can be read in more than one way: pass --label-format "
            f"{' or '.join(fitting)} (a number is that of the first choice)"
        )
    return first


@dataclass(frozen=True)
class Answer:
    """A model's answers to one item, as indexes from 0. Of equally likely choices it takes the first."""

    row: int
    label: int
    predicted: int  # by the choice's log-probability
    predicted_norm: int  # by that over its characters
    predicted_token_norm: int  # by that over its tokens
    logprobs: list[float]


def answer_each(scorer: Scorer, items: Sequence[Item], progress: Progress | None = None) -> Iterator[Answer]:
    """The model's answer to each item, in order. An item's context is computed once for all its choices.

    A choice follows its context after a space. With no context, it opens a document.
    """
    [document_start] = scorer.document_contexts([""])
    texts, contexts = [], []
    for item in items:
        for context, text in zip(item.contexts, item.texts, strict=True):
            stripped = context.rstrip()  # a token begins with its space, so spaces go with the text
            texts.append(f"{context[len(stripped) :]} {text}" if stripped else text)
            contexts.append(stripped or document_start)
    scores = scorer.score_each(scorer.passages(texts, contexts), progress=progress)
    for item in items:
        own = list(islice(scores, len(item.texts)))
        logprobs = np.array([score.logprob for score in own])
        n_tokens = [score.n_tokens for score in own]
        if not all(n_tokens):
            raise DataError(f"a choice in row {item.row} has no token for this model to score: lengthen it")
        yield Answer(
            row=item.row,
            label=item.label,
            predicted=int(logprobs.argmax()),
            predicted_norm=int((logprobs / [len(choice) or 1 for choice in item.texts]).argmax()),
            predicted_token_norm=int((logprobs / n_tokens).argmax()),
            logprobs=logprobs.tolist(),
        )


@dataclass(frozen=True)
class Lambada:
    """How well a model predicts the last words of passages, as the harness's `lambada_openai` asks it."""

    passages: int
    correct: int  # passages in which every token of the last word is the greedy choice
    accuracy: float
    perplexity: float  # per last word
    last_token_accuracy: float  # an easier task, which comes close to the GPT-2 paper's figures


def read_passages(table: Table, text_column: str | None = None) -> list[tuple[str, str]]:
    """Each passage's context, and its last word with the space before it."""
    column = table.text_column(text_column)
    pairs = []
    for row in table.complete_rows(column):
        text = table.text(row, column).strip()
        context = text.rpartition(" ")[0].rstrip()
        if not context:
            raise table.error(row, "a passage needs a context and a last word, with a space between them")
        pairs.append((context, text[len(context) :]))
    table.account_for([column])
    return pairs


def measure_lambada(
    scorer: Scorer, pairs: list[tuple[str, str]], progress: Progress | None = None
) -> Lambada:
    """Score what `read_passages` gave. `progress` counts the last words' tokens."""
    contexts, last_words = zip(*pairs, strict=True)
    passages = scorer.passages(last_words, contexts)
    results = predict(scorer.engine, passages, top=1, progress=progress)
    correct = last_correct = 0
    logprob = 0.0
    for passage, scores in zip(passages, results, strict=True):
        is_greedy = scores.top_ids[:, 0] == passage.tokens
        correct += bool(is_greedy.all())
        last_correct += bool(is_greedy[-1])
        logprob += float(scores.logprobs.sum())
    count = len(pairs)
    return Lambada(count, correct, correct / count, perplexity(logprob, count), last_correct / count)
