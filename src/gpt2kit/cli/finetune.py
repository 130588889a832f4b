import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gpt2kit.cli import file_options, options
from gpt2kit.cli.progress import progress_bar
from gpt2kit.errors import require_extra
from gpt2kit.system.terminal import escape

if TYPE_CHECKING:
    from gpt2kit.training import FinetuneResult

_WIDEST_MATRIX = 12


def _panel(title: str) -> Any:
    return lambda text, *names: Option(*names, help=text, rich_help_panel=title)


_data, _what, _loop = _panel("Data"), _panel("What is trained"), _panel("The loop")
_saving, _machine = _panel("Saving"), _panel("The machine")


def finetune(
    task: Annotated[str, Argument(help="text, classify or instruct.")],
    data: Annotated[
        str,
        Argument(
            help="A table (CSV, JSONL, workbook, ...); or a text file, a folder of them, or a token file."
        ),
    ],
    out: Annotated[str, Option("--out", "-o", help="The folder for the model and its run.")],
    model: Annotated[
        str | None,
        Option("--model", "-m", help="A size, Hub id, folder or file to start from. Default: 124M."),
    ] = None,
    eval_data: Annotated[str | None, _data("Held-out data, instead of a share of DATA.")] = None,
    eval_fraction: Annotated[
        float | None, _data("The share to hold out; 0 for none. Default: up to 0.1.")
    ] = None,
    text_column: Annotated[str | None, _data("The name or number of the column with the texts.")] = None,
    label_column: Annotated[str | None, _data("The name or number of the column with the labels.")] = None,
    encoding: file_options.Encoding = None,
    header: file_options.Header = None,
    sequence_length: Annotated[
        int | None, _data("The most tokens in an example. Default: 256 for text, else the model's window.")
    ] = None,
    train: Annotated[str | None, _what("all, last or lora. Default: last for classify, else all.")] = None,
    blocks: Annotated[
        int | None, _what("Train only the last N blocks. Default with --train last: 4.")
    ] = None,
    lora_rank: Annotated[
        int | None, _what("Train a LoRA of this rank. Default with --train lora: 16.")
    ] = None,
    from_scratch: Annotated[
        bool, _what("Start from random weights, in the shape of --model.", "--from-scratch")
    ] = False,
    n_layers: Annotated[int | None, _what("Blocks, with --from-scratch.")] = None,
    emb_dim: Annotated[int | None, _what("Width, with --from-scratch.")] = None,
    n_heads: Annotated[
        int | None, _what("Attention heads, with --from-scratch or for a file that does not say.")
    ] = None,
    context_length: Annotated[int | None, _what("The window, with --from-scratch.")] = None,
    tokenizer: Annotated[
        str | None, _what("Where to find a tokenizer; or with --from-scratch, char or bpe to train one.")
    ] = None,
    vocab_size: Annotated[
        int | None, _what("Tokens, with --tokenizer bpe (default: 4096), or a token file from scratch.")
    ] = None,
    activation: Annotated[str | None, _what("gelu_tanh, gelu or relu, for a file that does not say.")] = None,
    epochs: Annotated[
        float | None,
        _loop("Passes over the data. Default: text 1, classify 3, instruct 2; more for little data."),
    ] = None,
    max_steps: Annotated[int | None, _loop("Take exactly this many steps: no epochs, no early stop.")] = None,
    batch_size: Annotated[int | None, _loop("Examples a step, in all. Default: 4 for text, else 16.")] = None,
    learning_rate: Annotated[
        float | None, _loop("At its peak. Default: 1e-4 to 1e-3, by what is trained.")
    ] = None,
    warmup: Annotated[
        float | None, _loop("The share of steps over which the rate rises. Default: 0.1.")
    ] = None,
    weight_decay: Annotated[float | None, _loop("AdamW's, on matrices. Default: 0.1.")] = None,
    clip: Annotated[float | None, _loop("The greatest gradient norm; 0 for any. Default: 1.")] = None,
    dropout: Annotated[float | None, _loop("Default: 0.")] = None,
    seed: Annotated[int | None, _loop("Fixes the split, the order and dropout. Default: 0.")] = None,
    eval_every: Annotated[
        int | None, _loop("Steps between evaluations. Default: about a sixth of the run.")
    ] = None,
    patience: Annotated[
        float | None, _loop("Stop after this many epochs without gain; 0 never. Default: 2.")
    ] = None,
    sample_prompt: Annotated[
        str | None, _loop("The prompt of the sample at each evaluation. Default: from held-out data.")
    ] = None,
    sample_tokens: Annotated[
        int | None, _loop("The most tokens in a sample; 0 for none. Default: 40.")
    ] = None,
    keep: Annotated[str | None, _saving("Which model to keep: best (the default) or last.")] = None,
    save_every: Annotated[float | None, _saving("Seconds between saves of the run. Default: 300.")] = None,
    resume: Annotated[bool, _saving("Go on with the run in --out.", "--resume")] = False,
    overwrite: Annotated[bool, _saving("Replace the model and run in --out.", "--overwrite")] = False,
    device: Annotated[str | None, _machine("auto, cpu, cuda, cuda:1 or mps.")] = None,
    precision: Annotated[str | None, _machine("Of the products: auto, float32, bfloat16 or int16.")] = None,
    micro_batch_size: Annotated[
        int | None, _machine("Full-length examples at once. Default: what fits.")
    ] = None,
    threads: Annotated[int | None, _machine("CPU threads.")] = None,
    json: options.Json = False,
) -> None:
    """Train a model on your own text, labelled texts, instructions or conversations.

    gpt2kit finetune text letters/ --out letters-model

    gpt2kit finetune classify messages.csv --out spam-model

    gpt2kit finetune instruct questions.jsonl --out helper-model --resume
    """
    arguments = {name: value for name, value in locals().items() if name != "json"}
    require_extra("torch", "fine-tuning")
    from gpt2kit import training

    with progress_bar("Training", "steps") as report:
        result = training.finetune(**arguments, progress=report)
    if os.environ.get("RANK", "0") != "0" and "LOCAL_RANK" in os.environ:
        return  # under torchrun, the first process speaks for all
    if json:
        options.print_json(result)
    else:
        _print_result(result)


def _print_result(result: "FinetuneResult") -> None:
    early = " (stopped early)" if result.stopped_early else ""
    print(f"saved          {result.out}, from step {result.best_step:,} of {result.steps:,}{early}")
    if result.eval_loss is not None and result.initial_loss is not None:
        is_better = result.eval_loss < result.initial_loss
        worse = "" if is_better else " (no better: try a lower --learning-rate, or more data)"
        print(f"held-out loss  {result.initial_loss:.3f} before, {result.eval_loss:.3f} after{worse}")
    if result.accuracy is None:
        return
    print(f"accuracy       {result.accuracy:.1%} of {result.n_held_out:,} held-out texts\n")
    names = [escape(label) for label in result.labels]
    _print_table(
        ["label", "precision", "recall", "texts"],
        *(
            [name, _percent(score.precision), _percent(score.recall), score.count]
            for name, score in zip(names, result.labels.values(), strict=True)
        ),
    )
    print()
    rows = list(zip(names, result.confusion, strict=True))
    if len(names) <= _WIDEST_MATRIX:
        _print_table(["true \\ predicted", *names], *([name, *counts] for name, counts in rows))
    else:  # the same matrix, as a list of its cells that are not 0
        cells = ([true, names[i], count] for true, counts in rows for i, count in enumerate(counts) if count)
        _print_table(["true", "predicted", "texts"], *cells)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _print_table(*rows: list[Any]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = (f"{cell:>{width}}" for cell, width in zip(others, widths[1:], strict=True))
        print(f"{first:{widths[0]}}", *cells, sep="  ")
