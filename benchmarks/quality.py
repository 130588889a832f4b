"""The table of perplexities and LAMBADA accuracy in docs/performance.md.

    python -m benchmarks.quality --models 124M 355M --precisions float32 int16 int8

GPT2KIT_DATA names the folder that holds the-verdict.txt, wiki.test.raw and lambada_test.jsonl.
The exit status is 1 if 124M misses a reference figure, if int16 moves WikiText-2's perplexity by over
0.005, or if int8 moves a perplexity by over 1%.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import gpt2kit
from gpt2kit.cli.progress import progress_bar
from gpt2kit.data.tables import read_table
from gpt2kit.data.text import read_text
from gpt2kit.scoring.lambada import evaluate, read_passages


class Result(NamedTuple):
    count: int  # of tokens scored, or of passages
    perplexity: float
    correct: int | None = None

    def __str__(self):
        if self.correct is None:
            return f"{self.perplexity:.3f}"
        return f"{self.correct / self.count:.2%} ({self.correct:,}), {self.perplexity:.2f}"


# 124M in float32, from transformers; all of LAMBADA is from lm-evaluation-harness (32.56%).
REFERENCE = {
    "verdict": Result(5144, 34.510),
    "verdict-512": Result(5144, 32.196),
    "wikitext": Result(287_643, 29.944),
    "lambada-500": Result(500, 42.17, 160),
    "lambada": Result(5153, 40.06, 1678),
}


def wikitext(data):
    """As Hugging Face's guide to perplexity joins the rows of its data set."""
    lines = read_text(data / "wiki.test.raw").splitlines(keepends=True)
    return "\n\n".join(line if line.strip() else "" for line in lines)


def measure(lm, task, data, progress):
    if task.startswith("lambada"):
        pairs = read_passages(read_table(data / "lambada_test.jsonl"))[: REFERENCE[task].count]
        result = evaluate(lm.scorer, pairs, progress)
        return Result(result.passages, result.perplexity, result.correct)
    text = wikitext(data) if task == "wikitext" else read_text(data / "the-verdict.txt")
    score = lm.score(text, stride=512 if task == "verdict-512" else None, words=False, progress=progress)
    return Result(score.n_tokens, score.perplexity)


def misses(model, precision, results, exact):
    for task, result in results.items():
        if (model, precision) == ("124M", "float32"):
            if (result.count, str(result)) != (REFERENCE[task].count, str(REFERENCE[task])):
                yield f"{task} is {result!r}, not {REFERENCE[task]!r}"
        elif (precision, task) == ("int16", "wikitext") and task in exact:
            change = result.perplexity - exact[task].perplexity
            if abs(change) > 0.005:
                yield f"int16 moves {model}'s perplexity on {task} by {change:+.4f}"
        elif precision == "int8" and task in exact:
            change = result.perplexity / exact[task].perplexity - 1
            if abs(change) > 0.01:
                yield f"int8 moves {model}'s perplexity on {task} by {change:+.2%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["124M"])
    parser.add_argument("--precisions", nargs="+", default=["float32", "int16", "int8"])
    parser.add_argument("--tasks", nargs="+", default=list(REFERENCE), choices=REFERENCE)
    arguments = parser.parse_args()
    if "GPT2KIT_DATA" not in os.environ:
        parser.error("set GPT2KIT_DATA to the folder of test sets")
    data = Path(os.environ["GPT2KIT_DATA"])

    print("| model | precision |", " | ".join(arguments.tasks), "|")
    print("|---" * (2 + len(arguments.tasks)) + "|")
    exact, failures = {"124M": REFERENCE}, []
    for model, precision in itertools.product(arguments.models, arguments.precisions):
        lm, results = gpt2kit.load(model, precision), {}
        for task in arguments.tasks:
            with progress_bar(f"{model} {precision} {task}", "done") as report:
                results[task] = measure(lm, task, data, report)
        del lm
        print(f"| {model} | {precision} |", " | ".join(map(str, results.values())), "|", flush=True)
        failures += misses(model, precision, results, exact.get(model, {}))
        if precision == "float32":
            exact[model] = results
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
