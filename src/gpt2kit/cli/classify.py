import sys
from collections.abc import Collection
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import gpt2kit
from gpt2kit.cli import options
from gpt2kit.cli.progress import progress_bar
from gpt2kit.errors import ArgumentError, DataError
from gpt2kit.system.terminal import escape

if TYPE_CHECKING:
    from gpt2kit.classifier import Classifier, Prediction
    from gpt2kit.data.tables import Table

_LABELS_SHOWN = 10


def classify(
    model: Annotated[str, Option("--model", "-m", help="The folder that 'finetune classify' wrote.")],
    text: Annotated[str | None, Argument(help="The text to label, or - for standard input.")] = None,
    file: Annotated[
        str | None, Option(help="Label each row of a table (CSV, TSV, JSON) or each line of a text file.")
    ] = None,
    text_column: Annotated[
        str | None, Option(help="The name or number of the column with the texts.")
    ] = None,
    precision: options.Precision = "float32",
    device: options.Device = "auto",
    engine: options.EngineName = "auto",
    threads: options.Threads = None,
    n_heads: options.NHeads = None,
    tokenizer: options.TokenizerSource = None,
    json: options.Json = False,
) -> None:
    """Label a text, or every text in a file, with a fine-tuned classifier.

    gpt2kit classify "You have won a prize!" -m spam-model

    gpt2kit classify --file inbox.csv -m spam-model > labelled.csv
    """
    from gpt2kit.data.tables import is_table, read_lines, read_table
    from gpt2kit.data.text import read_text

    if (text is None) == (file is None) or (text_column and file is None):
        raise ArgumentError("give either a text, or --file (with --text-column if it needs one)")
    table = None
    if file is not None:
        has_columns = text_column or is_table(file)
        table = read_table(file, [text_column or "text", "label"]) if has_columns else read_lines(file)
    elif text == "-":
        text = read_text("-")
    classifier = gpt2kit.load_classifier(
        model, precision, device, engine, threads, n_heads=n_heads, tokenizer=tokenizer
    )
    if table:
        column = table.text_column(text_column, exclude=_label_columns(table, classifier.labels))
        _label_rows(table, column, classifier, json)
        return
    prediction = classifier.predict(text or "")
    if json:
        options.print_json(prediction)
    else:
        _print_prediction(prediction)
    if prediction.truncated:
        print(f"Only the first {classifier.config.context_length} tokens were read.", file=sys.stderr)


def _label_columns(table: "Table", labels: Collection[str]) -> list[str]:
    """The column called `label`, and any whose first rows hold only the classifier's labels."""
    return [
        column
        for column in table.columns
        if column == table.find("label") or all(table.text(row, column) in labels for row in table.rows[:20])
    ]


def _print_prediction(prediction: "Prediction") -> None:
    print(escape(prediction.label))
    likeliest = sorted(prediction.probabilities.items(), key=lambda pair: -pair[1])[:_LABELS_SHOWN]
    for label, probability in likeliest:
        print(f"{probability:8.1%}  {escape(label)}")


def _label_rows(table: "Table", column: str, classifier: "Classifier", json: bool) -> None:
    """A record for every row, so that the output lines up with the input. One without text has no label."""
    from gpt2kit.data.tables import CsvWriter

    texts = [table.text(row, column).strip() for row in table.rows]
    if not any(texts):
        raise DataError(f"nothing to classify: {table.name} has no text in {column!r}")
    predictions = classifier.predict_each(filter(None, texts))
    header = [*table.columns, "predicted", *(f"p({label})" for label in classifier.labels)]
    writer = None if json else CsvWriter(sys.stdout, header)
    truncated = 0
    with progress_bar("Classifying", "texts", beside_output=True) as report:
        for row, text in zip(table.rows, texts, strict=True):
            result = (
                asdict(next(predictions))
                if text
                else {"label": None, "probabilities": {}, "truncated": False}
            )
            truncated += result["truncated"]
            if writer:
                shares = [round(share, 6) for share in result["probabilities"].values()] or [None] * len(
                    classifier.labels
                )
                writer.write([[*map(row.cells.get, table.columns), result["label"], *shares]])
            else:
                options.print_json({"row": row.number, "text": text, **result})
            report(row.number, len(texts))
    counts = {
        "Lines read as a title or header": len(table.skipped_lines),
        "Rows without text, left unlabelled": texts.count(""),
        f"Texts cut to their first {classifier.config.context_length} tokens": truncated,
    }
    sys.stderr.writelines(f"{what}: {count:,}\n" for what, count in counts.items() if count)
