"""Times `lm.embed` beside transformers on short texts, and checks that the vectors agree.

    python -m benchmarks.embeddings

transformers runs GPT2Model in batches of 32 that are sorted by length. Both sides tokenize and take the
mean of the last layer. The runtimes take turns, on fresh texts in each round.
"""

import argparse
import random
import re
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers

import gpt2kit
from benchmarks.compare.results import typical
from benchmarks.compare.timing import take_turns
from benchmarks.compare.workloads import find_prose
from gpt2kit.checkpoints.sources import REPOSITORIES
from gpt2kit.system.cores import performance_cores

BATCH_SIZE = 32
TARGET = 2.5
PEER = "transformers"


@torch.inference_mode()
def their_vectors(model: Any, tokenizer: Any, texts: list[str]) -> np.ndarray:
    encoded = tokenizer(texts).input_ids
    order = sorted(range(len(texts)), key=lambda index: len(encoded[index]))
    vectors = np.empty((len(texts), model.config.n_embd), np.float32)
    for first in range(0, len(order), BATCH_SIZE):
        rows = order[first : first + BATCH_SIZE]
        batch = tokenizer.pad({"input_ids": [encoded[row] for row in rows]}, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        vectors[rows] = (
            (model(**batch, use_cache=False).last_hidden_state * mask).sum(1) / mask.sum(1)
        ).numpy()
    return vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", "-m", default="124M", choices=["124M", "355M", "distilgpt2"])
    parser.add_argument("--precisions", nargs="+", default=["float32", "int16", "int8"])
    parser.add_argument("--texts", type=int, default=200, help="sentences a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    threads, repository = performance_cores(), REPOSITORIES[arguments.model.lower()]
    torch.set_num_threads(threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, pad_token="<|endoftext|>")
    works = {PEER: partial(their_vectors, transformers.GPT2Model.from_pretrained(repository), tokenizer)}
    for precision in arguments.precisions:
        works[f"gpt2kit-{precision}"] = gpt2kit.load(arguments.model, precision, "cpu", threads=threads).embed
    source, prose = find_prose()
    sentences = sorted(set(re.findall(r"[A-Z][^.\n]{20,200}\.", prose)))
    random.Random(0).shuffle(sentences)

    def turn(texts: list[str], name: str) -> dict[str, Any]:
        tokens = sum(map(len, tokenizer(texts).input_ids))
        start = perf_counter()
        vectors = works[name](texts)
        seconds = perf_counter() - start
        return {"seconds": seconds, "rate": tokens / seconds, "vectors": vectors}

    counts = [BATCH_SIZE, *[arguments.texts] * arguments.rounds]  # the first round is a warm-up
    turns = (partial(turn, [sentences.pop() for _ in range(count)]) for count in counts)
    runs = take_turns(list(works), turns, arguments.rounds, None)

    print(f"{arguments.model}, {threads} threads, {arguments.texts} sentences of {source} a round\n")
    print(f"| runtime | tokens a second | ratio (target {TARGET}x) | largest relative error |")
    print("|---|---|---|---|")
    expected = runs[PEER][-1]["vectors"]
    for name, done in runs.items():
        rate = typical(done, "rate")
        errors = np.linalg.norm(done[-1]["vectors"] - expected, axis=1) / np.linalg.norm(expected, axis=1)
        print(f"| {name} | {rate:,.0f} | {rate / typical(runs[PEER], 'rate'):.2f}x | {errors.max():.1e} |")


if __name__ == "__main__":
    main()
