"""The `instruct` task: instructions in a template, with the loss on their answers."""

from pathlib import Path

import numpy as np

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.tables import read_table
from gpt2kit.data.tables.table import line_error
from gpt2kit.data.text import Source
from gpt2kit.errors import CheckpointError
from gpt2kit.generation.templates import apply_template
from gpt2kit.tokenizer import NO_TOKEN
from gpt2kit.training.examples import Dataset, Example
from gpt2kit.training.settings import Settings
from gpt2kit.training.tasks.rows import Record, Records, skipped_lines_note, split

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


def read(data: Source, eval_data: Source | None, settings: Settings, out: Path) -> tuple[Records, Records]:
    """The training rows and the held-out rows."""
    return split(_read_rows(data), None if eval_data is None else _read_rows(eval_data), settings)


def _read_rows(source: Source) -> Records:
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


def tokenize(train: Records, held_out: Records, base: Checkpoint, settings: Settings) -> Dataset:
    """An example for each row, in the model's own template if it has one."""
    tokenizer = base.tokenizer
    if tokenizer.eos_id == NO_TOKEN:
        raise CheckpointError(
            "the model has no end-of-text token, so it cannot learn to stop: choose another"
        )
    template = base.template or TEMPLATE
    longest = settings.max_length(base.config.context_length, base.config.context_length)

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
