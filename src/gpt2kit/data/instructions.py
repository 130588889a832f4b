"""Tables of instructions and conversations, as `finetune instruct`, `generate --file` and `score` read them.

The usual formats all have the same few parts under other names. A row is read in this order:

    system prompt, earlier turns, instruction (with its input), answer

and it needs only the last two, or a list of messages that stands for them.
"""

import re
from typing import Any, NamedTuple

from gpt2kit.data.tables import Row, Table, as_text, fold
from gpt2kit.errors import DataError

# The names that each part goes by. If a row has several, the first is used.
_NAMES = {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt"),
    "history": ("history", "chat_history", "conversation_history", "dialog_history", "previous_turns"),
    "messages": ("messages", "conversations", "conversation"),
    "instruction": ("instruction", "prompt", "question", "query", "problem"),
    "input": ("input", "inputs", "context", "passage", "article", "document"),
    "output": ("output", "response", "answer", "completion", "solution", "target", "targets"),
}
COLUMNS = [name for names in _NAMES.values() for name in names]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai"), "assistant"
    ),
}
# CSV spells a list of messages as text. Other text that is JSON, such as an answer, must stay text.
_SPELLED_MESSAGES = re.compile(
    rf"""\s*\[\s*\{{.*?["'](role|from)["']: *["']({"|".join(_ROLES)})["']""", re.DOTALL
)
_REFUSED = {
    **dict.fromkeys(("choices", "options"), "write the choices into the instruction or its input"),
    **dict.fromkeys(("tools", "functions"), "the model cannot call tools, so remove it"),
    **dict.fromkeys(("image", "images", "videos", "audios"), "the model reads only text, so remove it"),
}

# How files say whether an answer is one to learn from. A verdict says it whatever its column is called.
# What yes and no mean depends on the column, and a number may also be a class.
_GOOD_VERDICTS = {"good", "desirable", "chosen", "correct", "accepted", "approved", "pass", "thumbs_up", "👍"}
_BAD_VERDICTS = {"bad", "undesirable", "rejected", "incorrect", "wrong", "fail", "thumbs_down", "👎"}
_YES = {"true", "yes", "1", "1.0"}
_NO = {"false", "no", "0", "0.0", "-1"}
_GOOD = _GOOD_VERDICTS | _YES
_BAD = _BAD_VERDICTS | _NO
_MESSAGE_MARKS = ("weight", "loss", "train", "training")  # OpenAI's, ms-swift's and Axolotl's
_ROW_MARKS = ("kto_tag", "weight", "is_correct", "is_good", "is_safe", "desirable", "thumbs_up")
# Columns with these names are marks only if their cells look like it.
_POSSIBLE_MARKS = ("label", "correct", "rating", "score", "reward", "feedback", "quality")
# A field with one of these words in its name may mark an answer as bad: the first by yes, the second by no.
_FAULT = re.compile(
    "bad|wrong|incorrect|invalid|unsafe|reject|flag|toxic|harmful|halluc|delet|skip|exclu|ignor"
)
_MERIT = re.compile(
    "good|correct|valid|verif|accept|approv|prefer|chosen|helpful|liked|thumb|keep|passed|verdict|status|"
    + "|".join(_POSSIBLE_MARKS)
)
_REJECTED = ("rejected", "rejected_response")  # the worse answer of a preference pair


class Turn(NamedTuple):
    """One message of a conversation."""

    role: str
    content: str
    is_learned: bool


class Record(NamedTuple):
    """What one row asks, and the answer to learn."""

    row: Row
    text: str  # the instruction; or all that is said to the assistant; or a text to classify
    answer: str  # the output; or all that the assistant says; or a label
    input: str = ""
    turns: tuple[Turn, ...] = ()  # only if the row is a conversation

    def messages(self) -> list[dict[str, str]]:
        """The row as a chat template takes it."""
        said = [("user", f"{self.text}\n{self.input}".strip()), ("assistant", self.answer)]
        return [{"role": role, "content": content} for role, content, *_ in self.turns or said if content]

    def key(self) -> bytes:
        """Texts count as equal whatever their letter case and spacing."""
        return " ".join([*self.text.split(), "\0", *self.input.split()]).casefold().encode(errors="replace")


def has_instructions(table: Table) -> bool:
    """Whether the table has conversations, or both instructions and answers."""
    columns = _Reader(table).columns
    return bool(columns["messages"] or (columns["instruction"] and columns["output"]))


def read_instructions(table: Table) -> list[Record]:
    """The rows that have an answer to learn from. The table's notes count the others."""
    reader = _Reader(table)
    if table.find("chosen") and not reader.columns["output"]:
        reader.refused["chosen"] = "to learn it, rename it to output (or messages, for whole conversations)"
    if not has_instructions(table):
        table.account_for([], refused=reader.refused)
        missing = "output" if reader.columns["instruction"] else "instruction"
        remedy = "name them instruction, input and output, or give conversations as messages"
        raise table.error(table.rows[0], f"no {missing!r} field ({table.describe_columns()}): {remedy}")

    marks, rejected = _mark_columns(table), _find(table, _REJECTED)
    kept, bad, empty = [], [], []
    for row in table.rows:
        record = reader.record(row, with_answer=True)
        if not all(_is_good(table, row, name, row.cells.get(name)) for name in marks):
            bad.append(row)
        elif not record.text or not record.answer:
            empty.append(row)
        elif any(_is_rejected(table, record, column) for column in rejected):
            bad.append(row)
        else:
            kept.append(record)
    table.note(f"left out {{rows}} marked as bad in {' or '.join(map(repr, marks + rejected))}", bad)
    table.note("left out {rows} with an empty instruction, turn or answer", empty)
    if kept and all(record.answer.isalpha() and table.find(record.answer) for record in kept):
        reader.refused[kept[0].answer] = _REFUSED["choices"]  # as the answer B names the column B
    _refuse_doubtful_fields(table, table.account_for([*reader.used, *marks], refused=reader.refused))
    if not kept:
        lack = "lack an instruction or a good answer" if bad else "lack an instruction or an answer"
        raise table.error((empty or bad)[0], f"this row and every other {lack}: add rows to learn from")
    return kept


def read_questions(table: Table, text_column: str | None = None) -> list[Record]:
    """What the rows ask, without their answers. A row that asks nothing is counted in the table's notes."""
    reader = _Reader(table)
    if text_column or not (reader.columns["instruction"] or reader.columns["messages"]):
        column = table.text_column(text_column)
        others = {part: [name for name in names if name != column] for part, names in reader.columns.items()}
        reader.columns = others | {"instruction": [column], "messages": []}
    records = [reader.record(row, with_answer=False) for row in table.rows]
    table.account_for(reader.used, refused=reader.refused)
    empty = [record.row for record in records if not record.text]
    if len(empty) == len(records):
        raise table.error(empty[0], "this row and every other lack an instruction: fill them in")
    table.note("left out {rows} with an empty instruction or turn", empty)
    return [record for record in records if record.text]


class _Reader:
    """Reads a table's rows, and keeps the names of the columns and fields that it has used."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.columns = {part: _find(table, names) for part, names in _NAMES.items()}
        self._text = table.find("text")
        if not (self.columns["instruction"] or self.columns["messages"] or self._text):
            # With nothing else to ask, the input is the instruction.
            self.columns |= {"instruction": self.columns["input"], "input": []}
        self.used: set[str] = set()
        self.refused = dict(_REFUSED)

    def record(self, row: Row, with_answer: bool) -> Record:
        """A plain instruction; or, if the row has anything more, a conversation."""
        messages = self._turns(row, "messages")
        earlier = [*self._turns(row, "history"), *messages]
        if not _repeats(system := self._turns(row, "system"), earlier):
            earlier = system + earlier
        # Many files repeat a conversation's opening in a `prompt` column, and its end in a `response`.
        # Only a new instruction that has an answer's column is a further turn after the messages.
        asked = [] if messages and not self.columns["output"] else self._turns(row, "instruction")
        if _repeats(asked, messages):
            asked = []
        answered = self._turns(row, "output") if with_answer else []
        if answered and messages and not asked and messages[-1].role == "assistant":
            if not _repeats(answered, messages):
                raise self.table.error(row, "its answer differs from its last message: remove one of them")
            answered = []
        if not (asked or messages) or (asked and with_answer and not answered):
            return Record(row, "", "")

        given = self._turns(row, "input") if asked else []
        if len(given) > 1:  # a `context` that is a list of messages holds earlier turns
            earlier, given = earlier + given, []
        input = given[0].content if given else ""
        # Many files repeat the whole example in a `text`. If it lacks the instruction, it may be the input.
        text = as_text(row.cells.get(self._text)) if self._text and with_answer else ""
        if text and asked and not self.columns["input"] and asked[-1].content not in text:
            self.refused["text"] = "rename it to input if the instruction is about it, or else remove it"
        if not earlier and len(asked) == 1 and len(answered) <= 1:
            answer = answered[0].content if answered and answered[0].is_learned else ""
            return Record(row, asked[0].content, answer, input)
        # As TRL has it, the assistant's turns inside a `prompt` are context, and are not learned.
        asked = [turn._replace(is_learned=False) for turn in asked]
        if input:  # a chat has no place for it, so it follows the instruction, as in LLaMA-Factory
            asked[-1] = asked[-1]._replace(content=f"{asked[-1].content}\n{input}")
        turns = [*earlier, *asked, *answered]
        if turns[-1].role == "assistant":
            self.refused.pop("chosen", None)  # the conversation has an answer of its own
        return _conversation(row, turns, with_answer)

    def _column(self, row: Row, part: str) -> str | None:
        """The column that holds this part of the row, if it is not empty."""
        names = [name for name in self.columns[part] if row.cells.get(name) is not None]
        names = names[:1] if part == "output" else names  # a second answer is only named as unused
        empty: tuple[Any, ...] = ([], "[]") if part in ("history", "messages") else ([],)
        texts = {name: as_text(row.cells[name]).strip() for name in names if row.cells[name] not in empty}
        first, *others = [name for name, text in texts.items() if text] or [""]
        for other in others:
            if texts[first] not in texts[other] and texts[other] not in texts[first]:
                remedy = "join them, or name them instruction and input"
                raise self.table.error(row, f"only one of {first!r} and {other!r} can be used: {remedy}")
        return first or None

    def _turns(self, row: Row, part: str) -> list[Turn]:
        """One part of a row. Its cell holds a text, a list of messages, or a list of pairs."""
        if (column := self._column(row, part)) is None:
            return []
        value = row.cells[column]
        is_list = part in ("history", "messages")
        if isinstance(value, str) and (is_list or _SPELLED_MESSAGES.match(value)):
            value = self.table.nested(row, column)
        value = [value] if isinstance(value, dict) else value
        if isinstance(value, list) and all(map(_is_message, value)):
            turns = [self._message(row, column, number, message) for number, message in enumerate(value, 1)]
            return [turn for turn in turns if turn.content or turn.role != "system"]
        self.used.add(column)
        if not is_list:
            role = {"system": "system", "output": "assistant"}.get(part, "user")
            return [Turn(role, self.table.text(row, column).strip(), role == "assistant")]
        if not isinstance(value, list) or not all(map(_is_pair, value)):
            forms = '[{"role": "user", "content": "Hello"}, ...] or [["Hello", "Hi!"], ...]'
            raise self.table.error(row, f"{column!r} must be a list like {forms}; or rename it to input")
        return [
            Turn(role, as_text(content).strip(), role == "assistant")
            for pair in value
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]

    def _message(self, row: Row, column: str, number: int, message: dict[str, Any]) -> Turn:
        """A message in OpenAI's spelling (role and content) or ShareGPT's (from and value)."""
        fields = {fold(str(name)): value for name, value in message.items() if value is not None}
        role_field = "role" if "role" in fields else "from"
        content_field = next(filter(fields.__contains__, ("content", "value", "text", "message")), "content")
        self.used.update(f"{column}.{name}" for name in (role_field, content_field, *_MESSAGE_MARKS))
        role, content = _ROLES.get(fold(str(fields.get(role_field)))), fields.get(content_field, "")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(as_text(part["text"]) for part in content)

        problem = None
        if role is None:
            problem = f"role must be system, user or assistant, not {fields.get(role_field)!r}"
        elif name := next(filter(fields.get, ("tool_calls", "function_call", "train_detail")), None):
            problem = f"{name!r} is not supported: give only role and content"
        elif isinstance(content, list | dict):
            problem = "content must be a string, as the model reads only text"
        if problem or role is None:
            raise self.table.error(row, f"message {number}: {problem}")
        is_good = (_is_good(self.table, row, name, fields.get(name)) for name in _MESSAGE_MARKS)
        return Turn(role, as_text(content).strip(), role == "assistant" and all(is_good))


def _find(table: Table, names: tuple[str, ...]) -> list[str]:
    """The columns with these names, however their words are joined: "kto_tag", "KTO tag" or "ktoTag"."""
    joined = [(re.sub(r"[\W_]", "", fold(column)), column) for column in table.columns]
    return [column for name in names for letters, column in joined if letters == name.replace("_", "")]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(fold(str(name)) in ("role", "from") for name in value)


def _is_pair(value: Any) -> bool:
    """A question and its answer, as LLaMA-Factory's `history` has them."""
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(v, str) for v in value)


def _repeats(turns: list[Turn], conversation: list[Turn]) -> bool:
    return all(any(turn[:2] == other[:2] for other in conversation) for turn in turns)


def _conversation(row: Row, turns: list[Turn], with_answer: bool) -> Record:
    """Up to the last answer to learn, or else the last question. With an empty turn, the record is empty."""
    while turns and not (turns[-1].is_learned if with_answer else turns[-1].role == "user"):
        turns = turns[:-1]
    turns = turns if all(turn.content for turn in turns) else []
    asked = " ".join(turn.content for turn in turns if turn.role != "assistant")
    answered = " ".join(turn.content for turn in turns if turn.role == "assistant")
    return Record(row, asked, answered, turns=tuple(turns))


def _values(table: Table, column: str) -> set[str]:
    """The different values of a column's cells, or of the lists in them, in lower case."""
    cells = (row.cells.get(column) for row in table.rows)
    values = (value for cell in cells for value in (cell if isinstance(cell, list) else [cell]))
    return {fold(as_text(value)) for value in values} - {""}


def _mark_columns(table: Table) -> list[str]:
    """The columns that plainly say whether each row's answer is good."""
    marks = _find(table, _ROW_MARKS)
    for column in _find(table, _POSSIBLE_MARKS):
        is_trl = fold(column) == "label" and table.find("completion")  # its "unpaired preference" layout
        plainly_bad = _BAD if is_trl else {*_BAD_VERDICTS, "false"}
        if (values := _values(table, column)) <= _GOOD | _BAD and values & plainly_bad:
            marks.append(column)
    return marks


def _refuse_doubtful_fields(table: Table, unused: list[str]) -> None:
    """Refuse an unused field that may mark answers as bad, or hold earlier turns, under a name of its own."""
    has_messages = _find(table, _NAMES["messages"])
    table = table.flattened() if unused else table
    for field in table.columns:
        if not any(f"{field}.".startswith(f"{name}.") for name in unused):
            continue
        outer, _, name = fold(field).rpartition(".")
        values = _values(table, field)
        is_two_way = values <= _GOOD | _BAD
        if _FAULT.search(name):
            bad = _YES if is_two_way else set()
        elif _MERIT.search(name):  # among other values, as in a rating from 0 to 5, a number is no mark
            bad = _BAD if is_two_way else {*_BAD_VERDICTS, "false"}
        else:
            bad = _BAD_VERDICTS if is_two_way else set()
        if values & bad:
            raise DataError(
                f"{table.name}: cannot tell whether {field!r} marks some answers as bad: if it does, remove "
                "their rows, or rename it to is_good and give them false; if not, remove it"
            )
        is_pair = outer in ("chosen", *_REJECTED)
        if name in ("role", "from") and outer and values & _ROLES.keys() and not (is_pair or has_messages):
            remedy = "rename it to history if they come before the instruction, or else remove it"
            raise DataError(f"{table.name}: {outer!r} has messages that would not be used: {remedy}")


def _is_good(table: Table, row: Row, name: str, value: Any) -> bool:
    """An answer with no mark is good."""
    mark = fold(as_text(value))
    if mark and mark not in _GOOD | _BAD:
        remedy = "write true for an answer to learn and false for a bad one, or rename the field"
        raise table.error(row, f"{name!r} is {mark[:40]!r}: {remedy}")
    return mark not in _BAD


def _is_rejected(table: Table, record: Record, column: str) -> bool:
    """Whether the row's answer is the very one that it gives as the worse of a pair."""
    worse = table.nested(record.row, column) if record.turns else record.row.cells.get(column)
    worse = worse[-1] if isinstance(worse, list) and worse else worse
    worse = worse.get("content", worse.get("value")) if isinstance(worse, dict) else worse
    answer = record.turns[-1].content if record.turns else record.answer
    return as_text(worse).strip() == answer
