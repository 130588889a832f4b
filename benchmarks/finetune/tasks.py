"""Instructions and running text, against the untuned model."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import gpt2kit
from benchmarks.finetune.command import run_finetune

LONGEST_ANSWER = 128
_FIGURES = ("steps", "n_held_out", "initial_loss", "eval_loss", "command_seconds", "peak_gb")


def instruct(data: Path, work: Path) -> Iterator[dict]:
    source, out = data / "instruction-data.json", work / "instruct"
    run = run_finetune("instruct", source, "--out", out)
    yield {name: run[name] for name in _FIGURES}

    from gpt2kit.chat import apply_template
    from gpt2kit.instruction_format import TEMPLATE
    from gpt2kit.training import settings
    from gpt2kit.training.tasks import rows

    _, held_out = rows.read(source, None, settings.new_settings("instruct", {}))
    prompts = [apply_template(TEMPLATE, row.text, row.input) for row in held_out.rows]
    for name, model in (("untuned", "124M"), ("tuned", out)):
        answers = gpt2kit.load(model, device="cpu").generate(prompts, LONGEST_ANSWER, raw=True)
        yield {"model": name, "ended_by_themselves": mean(done.finish_reason == "stop" for done in answers)}
    for row, done in list(zip(held_out.rows, answers, strict=True))[:8]:
        yield {"instruction": row.text, "input": row.input, "answer": done.text}


def text(data: Path, work: Path, max_steps: int | None) -> Iterator[dict]:
    source, tenfold = data / "tinyshakespeare.txt", work / "tenfold.txt"
    run = run_finetune(
        "text", source, "--out", work / "text", *(["--max-steps", max_steps] if max_steps else [])
    )
    yield {name: run[name] for name in _FIGURES}

    tenfold.write_bytes(10 * source.read_bytes())
    for corpus in (source, tenfold):
        # The heap's layout moves a peak by tens of megabytes, so one run of each would show only that.
        options = "--out", work / "memory", "--overwrite", "--max-steps", 2
        runs = [run_finetune("text", corpus, *options, "--seed", seed) for seed in range(3)]
        ids_gb = 2 * 256 * (runs[0]["n_train"] + runs[0]["n_held_out"]) / 1e9
        yield {
            "corpus": corpus.name,
            "token_ids_gb": round(ids_gb, 4),
            "peak_gb": [r["peak_gb"] for r in runs],
        }
