import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import gpt2kit
from gpt2kit.cli import options
from gpt2kit.cli.progress import progress_bar
from gpt2kit.errors import ArgumentError, DataError

if TYPE_CHECKING:
    from gpt2kit.data.tables import Table
    from gpt2kit.tokenizer import Tokenizer


def score(
    file: Annotated[str, Argument(help="A text file, a table (CSV, TSV, JSON), or - for standard input.")],
    model: options.Model = "124M",
    context: Annotated[str, Option(help="Text that comes first and is not scored.")] = "",
    stride: Annotated[
        int | None, Option(help="Tokens between the starts of windows. Default: the model's window.")
    ] = None,
    text_column: Annotated[
        str | None, Option(help="Score each row of a table: the name or number of the column with the text.")
    ] = None,
    lines: Annotated[bool, Option("--lines", help="Score each line of a text file on its own.")] = False,
    words: Annotated[bool, Option("--words", help="Write each word's surprisal, as CSV.")] = False,
    tokens: Annotated[
        bool, Option("--tokens", help="Show each token's surprisal: in colour at a terminal, else as CSV.")
    ] = False,
    precision: options.Precision = "float32",
    device: options.Device = "auto",
    engine: options.EngineName = "auto",
    threads: options.Threads = None,
    n_heads: options.NHeads = None,
    tokenizer: options.TokenizerSource = None,
    json: options.Json = False,
) -> None:
    """Measure how surprising a text is: as a whole, by token or by word.

    gpt2kit score story.txt --stride 512

    gpt2kit score story.txt --tokens

    gpt2kit score sentences.csv --text-column sentence --words > surprisal.csv
    """
    from gpt2kit.cli import score_output as output
    from gpt2kit.data.tables import is_table, read_lines, read_table
    from gpt2kit.data.text import name_of, read_text
    from gpt2kit.scoring import score_each

    if words and tokens:
        raise ArgumentError("--words and --tokens are different outputs: choose one")
    if lines and text_column:
        raise ArgumentError("--lines is for a text file and --text-column for a table: choose one")
    table, column = None, ""
    if lines or text_column or is_table(file):
        if context:
            raise ArgumentError("rows are scored each on its own: put --context's text in the rows instead")
        table = read_lines(file) if lines else read_table(file, [text_column or "text"])
        column = table.text_column(text_column)
        if table.has_header and column != table.find("text") and (text_column or "1").isdigit():
            print(f"The first row is taken as a header: {table.describe_columns()}", file=sys.stderr)
        texts = [table.text(row, column).strip() for row in table.rows]
    else:
        texts = [read_text(file)]
    filled = [text for text in texts if text.strip()]
    if not filled:
        where = f" in {column!r}" if table else ""
        raise DataError(f"nothing to score: {name_of(file)} has no text{where}")
    if count := sum(text.count("\xa0") for text in filled):
        # They look like spaces, but are other tokens and far more surprising.
        print(f"No-break spaces ({count:,}) are scored as they are, not as plain spaces", file=sys.stderr)

    lm = gpt2kit.load(model, precision, device, engine, threads, n_heads=n_heads, tokenizer=tokenizer)
    if table:
        context = _document_start(lm.tokenizer)
    with progress_bar("Scoring", "tokens", beside_output=bool(table)) as report:
        scores = score_each(lm.engine, lm.tokenizer, filled, context, stride, words=words, progress=report)
        if table:
            in_rows = (next(scores) if text else None for text in texts)
            output.write_table(table, column, in_rows, lm.tokenizer, words=words, tokens=tokens, json=json)
        else:
            [whole] = scores
    if table:
        _report_skipped(table, [row.line for row, text in zip(table.rows, texts, strict=True) if not text])
    else:
        output.write_text(texts[0], whole, lm.tokenizer, words=words, tokens=tokens, json=json)


def _document_start(tokenizer: "Tokenizer") -> str:
    """A vocabulary without an end-of-text token, such as a character model's, starts after a newline."""
    return tokenizer.decode([tokenizer.eos_id]) if tokenizer.eos_id >= 0 else "\n"


def _report_skipped(table: "Table", empty: list[int]) -> None:
    for lines, what in ((table.skipped_lines, "a title or header"), (empty, "no text")):
        if lines:
            listed = ", ".join(map(str, lines[:5])) + (f" and {len(lines) - 5:,} more" if lines[5:] else "")
            print(f"Not scored ({what}): line{'s' * (len(lines) > 1)} {listed}", file=sys.stderr)
