"""Scoring as experiments need it: options that share a context, and a table with a word in each row.

    python -m benchmarks.stimuli options
    python -m benchmarks.stimuli rows --words 10000

GPT2KIT_DATA names the folder that holds wiki.test.raw. Commands are timed whole, start-up included.
"""

import argparse
import csv
import os
import tempfile
from itertools import count
from pathlib import Path

import gpt2kit
from benchmarks.checkpoints import take_turns
from benchmarks.scoring import command
from gpt2kit.data.text import read_text

CONTEXT_TOKENS, OPTIONS, OPTION_TOKENS = 400, 16, 6
GROUPS = 10


def options(corpus, arguments):
    lm = gpt2kit.load(arguments.model, arguments.precision)
    tokens = lm.tokenizer.encode(corpus[:400_000])
    starts = count(0, 500)

    def fresh(n_options):
        lm.prefix_cache.clear()  # so that each turn reuses the same pages, as it would once the cache is full
        start = next(starts)
        end = start + CONTEXT_TOKENS
        endings = [tokens[end + OPTION_TOKENS * n :][:OPTION_TOKENS] for n in range(n_options)]
        return list(map(lm.tokenizer.decode, endings)), lm.tokenizer.decode(tokens[start:end])

    def in_turn(endings, context):
        return [lm.score(ending, context) for ending in endings]

    contenders = {
        "one option": lambda: lm.score(*fresh(1)),
        f"{OPTIONS} options in one call": lambda: lm.score(*fresh(OPTIONS)),
        f"{OPTIONS} options, a call each": lambda: in_turn(*fresh(OPTIONS)),
    }
    seconds, _ = take_turns(contenders, arguments.rounds or 5, warm_up=1)
    for name, taken in seconds.items():
        print(f"{name:<28}{taken:7.3f} s {taken / seconds['one option']:6.2f}x")


def rows(corpus, arguments):
    words = corpus.split()[: arguments.words]
    size = len(words) // GROUPS
    groups = [words[n * size : (n + 1) * size] for n in range(GROUPS)]
    tables = {
        "whole": [(n, " ".join(group)) for n, group in enumerate(groups)],
        "grouped": [(n, word) for n, group in enumerate(groups) for word in group],
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, table in tables.items():
            with Path(folder, f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("item", "text"), *table])

        def score(name, *more):
            return command(arguments.precision, Path(folder, f"{name}.csv"), "-m", arguments.model, *more)

        command(arguments.precision, "--text", "Warm the disk cache.", "-m", arguments.model)()
        contenders = {"whole": score("whole"), "grouped": score("grouped", "--group-by", "item")}
        seconds, peaks = take_turns(contenders, arguments.rounds or 1, warm_up=0)
    for name, taken in seconds.items():
        print(f"{name:<10}{taken:7.2f} s {taken / seconds['whole']:6.2f}x, peak {peaks[name] / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["options", "rows"])
    parser.add_argument("--model", default="124M")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--words", type=int, default=10_000, help="rows of the table")
    parser.add_argument("--rounds", type=int, help="default: 5 for options, 1 for rows")
    arguments = parser.parse_args()
    if "GPT2KIT_DATA" not in os.environ:
        parser.error("set GPT2KIT_DATA to the folder of test sets")
    corpus = read_text(Path(os.environ["GPT2KIT_DATA"]) / "wiki.test.raw")
    (options if arguments.work == "options" else rows)(corpus, arguments)


if __name__ == "__main__":
    main()
