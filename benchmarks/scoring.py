"""What `lm.score` and `gpt2kit score` add to the engine's own time, on one long text and many short ones.

    python -m benchmarks.scoring --rounds 3

GPT2KIT_DATA names the folder that holds wiki.test.raw. Commands are timed whole, start-up included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gpt2kit
from benchmarks.checkpoints import take_turns
from gpt2kit.data.text import read_text
from gpt2kit.engines.protocol import Run

LONG_TOKENS, SHORT_TEXTS, SHORT_WORDS = 5 * 1024, 5000, 6


def bare_engine(lm, windows):
    """One call, with the tokenising done beforehand and nothing made of the results."""
    runs = [Run(None, window[:-1], len(window) - 1) for window in windows]
    targets = [token for window in windows for token in window[1:]]
    return lambda: lm.engine.score(runs, targets)


def command(precision, *arguments):
    """The function that runs it gives its peak memory."""
    stopwatch = [sys.executable, "-m", "benchmarks.compare.stopwatch"]
    line = [*stopwatch, sys.executable, "-m", "gpt2kit", "score", "--precision", precision, *arguments]
    return lambda: json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)["peak_bytes"]


def report(title, tokens, contenders, rounds):
    seconds, results = take_turns(contenders, rounds, warm_up=0)
    print(f"{title}, {tokens:,} tokens")
    for name, taken in seconds.items():
        peak = f", peak {results[name] / 1e6:.0f} MB" if name.startswith("gpt2kit") else ""
        print(f"  {name:<24}{taken:6.2f} s {tokens / taken:6.0f} tokens/s{peak}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=int, default=3, help="of the long text; the others run once")
    arguments = parser.parse_args()
    if "GPT2KIT_DATA" not in os.environ:
        parser.error("set GPT2KIT_DATA to the folder of test sets")
    corpus = read_text(Path(os.environ["GPT2KIT_DATA"]) / "wiki.test.raw")
    lm = gpt2kit.load("124M", arguments.precision)
    lm.score(corpus[:2000])
    tokens, words = lm.tokenizer.encode(corpus), corpus.split()

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "text.txt")
        text = lm.tokenizer.decode(tokens[: LONG_TOKENS + 1])
        file.write_text(text, encoding="utf-8")
        contenders = {
            "engine": bare_engine(lm, [tokens[s : s + 1025] for s in range(0, LONG_TOKENS, 1024)]),
            "lm.score": lambda: lm.score(text),
            "gpt2kit score": command(arguments.precision, file),
        }
        report("One long text", LONG_TOKENS, contenders, arguments.rounds)

        file.write_text(lm.tokenizer.decode(tokens[: 10 * LONG_TOKENS + 1]), encoding="utf-8")
        report("Ten times as long", 10 * LONG_TOKENS, {"gpt2kit score": contenders["gpt2kit score"]}, 1)

        texts = [" ".join(words[i * SHORT_WORDS : (i + 1) * SHORT_WORDS]) for i in range(SHORT_TEXTS)]
        file.write_text("\n".join(texts), encoding="utf-8")
        windows = [[lm.tokenizer.eos_id, *row] for row in lm.tokenizer.encode_batch(texts)]
        contenders = {
            "engine": bare_engine(lm, windows),
            "lm.score": lambda: lm.score(texts, "<|endoftext|>"),
            "gpt2kit score": command(arguments.precision, file, "--lines"),
        }
        report(f"{SHORT_TEXTS:,} short texts", sum(map(len, windows)) - SHORT_TEXTS, contenders, 1)


if __name__ == "__main__":
    main()
