"""The `instruct` task: instructions and conversations in a template, with the loss on the answers."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.tables import Row, Table
from gpt2kit.data.text import Source
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.generation.chat import ChatTemplate, instruction_chat_template
from gpt2kit.generation.templates import apply_template
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer
from gpt2kit.training.examples import NO_TARGET, Dataset, Example
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks import conversations
from gpt2kit.training.tasks.rows import Record, Records, Turn, notes_of, open_table, split

# Alpaca's headings, without its preamble, which would double the tokens of a short example.
TEMPLATE = {
    "prompt": "### Instruction:\n{instruction}\n\n### Response:\n",
    "prompt_with_input": "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
}
TEMPLATE_TEXTS = (apply_template(TEMPLATE, " ", " "),)  # what a new tokenizer must also be able to spell
_FIELDS = {
    "instruction": ("instruction", "prompt", "question"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer", "completion"),
    "messages": conversations.COLUMNS,
}

Labelled = tuple[list[int], list[bool]]  # token ids, and whether each is to be learned


def read(
    data: Source | Table, eval_data: Source | Table | None, settings: Settings, out: Path
) -> tuple[Records, Records]:
    """The training rows and the held-out rows."""
    records = _read_rows(data, settings)
    return split(records, None if eval_data is None else _read_rows(eval_data, settings), settings)


def _read_rows(data: Source | Table, settings: Settings) -> Records:
    table = open_table(data, [name for names in _FIELDS.values() for name in names], settings)
    found = {field: list(filter(None, map(table.find, names))) for field, names in _FIELDS.items()}
    for field in ("instruction", "output"):
        if not found[field] and not found["messages"]:
            raise table.error(
                table.rows[0],
                f"no {field!r} field ({table.describe_columns()}): "
                "name them instruction, input and output, or give conversations as messages",
            )

    def text(row: Row, field: str) -> str:
        return table.text(row, found[field][0]).strip() if found[field] else ""

    kept, empty = [], []
    for row in table.rows:
        record = Record(row, text(row, "instruction"), text(row, "output"), text(row, "input"))
        if not record.answer and (column := next(filter(row.cells.get, found["messages"]), None)):
            record = conversations.read_conversation(table, row, column)
        if record.text and record.answer:
            kept.append(record)
        else:
            empty.append(row)
    if not kept:
        raise table.error(empty[0], "this row and every other lack an instruction or an answer: fill them in")
    table.note("left out {rows} with an empty instruction, turn or answer", empty)
    return Records(table, kept)


def tokenize(train: Records, held_out: Records, base: Checkpoint, settings: Settings) -> Dataset:
    """An example for each row, in the model's own template if it has one."""
    tokenizer = base.tokenizer
    if tokenizer.eos_id == NO_TOKEN:
        raise CheckpointError("the model has no end-of-text token to stop with: choose another")
    window = base.config.context_length
    longest = settings.max_length(window, window)
    template = base.template or TEMPLATE
    # A chat template has no place for an instruction's input, so it serves only conversations.
    keeps_chat_template = base.chat_template and all(record.turns for record in train.rows + held_out.rows)
    chat_template = base.chat_template if keeps_chat_template else None
    chat_template = chat_template or instruction_chat_template(template, tokenizer)
    chat = ChatTemplate(chat_template, tokenizer)

    def examples(records: Records) -> list[Example]:
        kept, cut, left_out = [], [], []
        for record in records.rows:
            try:
                if record.turns:
                    ids, is_learned = _encode_conversation(record.turns, chat, longest + 2)
                else:
                    ids, is_learned = _encode_instruction(record, template, tokenizer)
            except ArgumentError as error:
                raise records.table.error(record.row, str(error)) from None
            # An answer that is cut loses its end token, which would teach stopping in mid-answer.
            example = _example(ids[: longest + 1], is_learned[: longest + 1])
            if example is None:
                left_out.append(record.row)
                continue
            if len(ids) > longest + 1:
                cut.append(record.row)
            kept.append(example)
        if left_out and not kept:
            problem = f"no instruction leaves room for an answer in {longest} tokens"
            raise records.table.error(left_out[0], f"{problem}: shorten them, or raise --sequence-length")
        records.table.note(f"left out {{rows}} with no room for an answer in {longest} tokens", left_out)
        records.table.note(f"cut the answer of {{rows}} to fit {longest} tokens", cut)
        return kept

    parts = examples(train), examples(held_out)
    saved_template = base.template if keeps_chat_template else template
    return Dataset(*parts, notes_of(train, held_out), template=saved_template, chat_template=chat_template)


def _encode_instruction(record: Record, template: Mapping[str, str], tokenizer: Tokenizer) -> Labelled:
    # Encoded apart, because generation will see the prompt alone and no token may span the join.
    prompt = tokenizer.encode_prompt(apply_template(template, record.text, record.input))
    answer = [*tokenizer.encode(record.answer, continues=True), tokenizer.eos_id]
    return prompt + answer, [False] * len(prompt) + [True] * len(answer)


def _encode_conversation(turns: tuple[Turn, ...], chat: ChatTemplate, max_tokens: int) -> Labelled:
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    ids, is_learned = chat.encode_for_training(messages, max_tokens)
    for number, turn in enumerate(turns):
        if turn.role == "assistant" and not turn.is_learned:
            start = len(chat.encode_for_training(messages[:number], max_tokens)[0]) if number else 0
            end = len(chat.encode_for_training(messages[: number + 1], max_tokens)[0])
            is_learned[start:end] = [False] * (end - start)
    return ids, is_learned


def _example(ids: list[int], is_learned: list[bool]) -> Example | None:
    """The tokens up to the last that is learned, or None if none is. Nothing predicts the very first."""
    learned = 1 + np.flatnonzero(is_learned[1:])
    if not len(learned):
        return None
    targets = np.where(is_learned, ids, NO_TARGET).astype(np.int32)
    return Example(np.array(ids[: learned[-1]], np.int32), targets[learned[0] : learned[-1] + 1])
