"""How the CPU engine's passes speed up with more threads, beside transformers on as many.

Weights are random, so nothing is downloaded. Drafts would seldom be right, so passes are timed, not texts.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from benchmarks.gpu import quieten_transformers
from benchmarks.random_weights import random_checkpoint
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.checkpoints.formats import huggingface
from gpt2kit.config import SIZES
from gpt2kit.engines import create_engine
from gpt2kit.engines.protocol import Engine, Run
from gpt2kit.system.cores import usable_cores

CACHED_TOKENS = 128
ROUND_SECONDS = 0.1
SETTLING_SECONDS = 0.03  # for the threads of the runtime before to stop spinning

Work = Callable[[], Any]


class Shape(NamedTuple):
    sequences: int
    tokens: int  # new ones, in each
    is_scored: bool = False


SHAPES = {
    "one token": Shape(1, 1),
    "16 sequences": Shape(16, 1),
    "prompt of 512": Shape(1, 512),
    "score of 512": Shape(1, 512, is_scored=True),
}


def our_pass(engine: Engine, shape: Shape, tokens: np.ndarray) -> Work:
    new = tokens[: shape.tokens].tolist()
    if shape.is_scored:
        return partial(engine.score, [Run(None, new, len(new))], new)
    cached = CACHED_TOKENS if shape.tokens == 1 else 0
    caches = [engine.new_cache(cached + shape.tokens) for _ in range(shape.sequences)]
    if cached:
        engine.logits([Run(cache, tokens[:cached].tolist(), 0) for cache in caches])

    def work() -> None:
        for cache in caches:
            cache.length = cached
        engine.logits([Run(cache, new, top_k=50) for cache in caches])

    return work


def their_pass(model: Any, shape: Shape, tokens: np.ndarray) -> Work:
    rows = torch.from_numpy(tokens).repeat(shape.sequences, 1)
    new = rows[:, : shape.tokens]
    if shape.is_scored:
        return partial(model, new, labels=new, use_cache=False)
    if shape.tokens > 1:
        return partial(model, new, logits_to_keep=1)
    cache = model(rows[:, :CACHED_TOKENS], logits_to_keep=1).past_key_values

    def work() -> None:
        model(new, past_key_values=cache)
        cache.crop(-1)

    return work


def milliseconds(work: Work, threads: int) -> float:
    """The mean time of a pass, over one round."""
    torch.set_num_threads(threads)
    sleep(SETTLING_SECONDS)
    started = perf_counter()
    count = 0
    while (elapsed := perf_counter() - started) < ROUND_SECONDS:
        work()
        count += 1
    return 1000 * elapsed / count


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="124M")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    quieten_transformers()
    counts = [count for count in arguments.threads if count <= usable_cores()]
    checkpoint = random_checkpoint(arguments.size, torch.device("cpu"))
    tokens = np.random.default_rng(0).integers(checkpoint.config.vocab_size, size=512)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPT2KIT_CACHE"] = folder  # so that the weights are quantized once, and not kept
        huggingface.write(checkpoint, folder)
        checkpoint = open_checkpoint(folder)
        peer = transformers.GPT2LMHeadModel.from_pretrained(folder, activation_function="gelu_pytorch_tanh")
        runtimes = {("transformers", count): partial(their_pass, peer) for count in counts}
        for precision in ("float32", "int16", "int8"):
            for count in reversed(counts):
                engine = create_engine(checkpoint, precision, "cpu", threads=count)
                runtimes[precision, count] = partial(our_pass, engine)

        print("| milliseconds | runtime |", *(f"{count} |" for count in counts))
        print("|---" * (2 + len(counts)) + "|")
        for title, shape in SHAPES.items():
            works = {key: prepare(shape, tokens) for key, prepare in runtimes.items()}
            rounds = [
                {key: milliseconds(work, threads=key[1]) for key, work in works.items()}
                for _ in range(arguments.rounds)
            ]
            for name in dict.fromkeys(name for name, _ in runtimes):
                medians = [statistics.median(times[name, count] for times in rounds) for count in counts]
                print(f"| {title} | {name} |", *(f"{median:,.2f} |" for median in medians), flush=True)


if __name__ == "__main__":
    main()
