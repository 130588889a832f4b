from typing import Annotated

from typer import Argument, Option

import gpt2kit
from gpt2kit.cli import options
from gpt2kit.cli.progress import progress_bar


def lambada(
    file: Annotated[
        str, Argument(help='JSON Lines with a "text" for each passage, or - for standard input.')
    ],
    model: options.Model = "124M",
    limit: Annotated[int | None, Option(help="Use only the first N passages.")] = None,
    precision: options.Precision = "float32",
    device: options.Device = "auto",
    engine: options.EngineName = "auto",
    threads: options.Threads = None,
    n_heads: options.NHeads = None,
    tokenizer: options.TokenizerSource = None,
    json: options.Json = False,
) -> None:
    """Measure how often the model predicts a passage's last word.

    gpt2kit lambada lambada_test.jsonl --limit 500
    """
    from gpt2kit.scoring.lambada import evaluate, read_passages

    pairs = read_passages(file, limit)
    lm = gpt2kit.load(model, precision, device, engine, threads, n_heads=n_heads, tokenizer=tokenizer)
    with progress_bar("LAMBADA", "passages") as report:
        result = evaluate(lm.engine, lm.tokenizer, pairs, report)
    if json:
        options.print_json(result)
    else:
        print(f"accuracy    {result.accuracy:.2%} ({result.correct:,} of {result.passages:,} passages)")
        print(f"perplexity  {result.perplexity:.2f} per last word")
        print(f"last token  {result.last_token_accuracy:.2%} right, given the rest of its word")
