"""A worker: loads one runtime, then answers requests, a line of JSON each, until its input closes."""

import json
import os
import sys
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.compare.adapters import Adapter
from benchmarks.compare.adapters.probabilities import compare_logits


def generate(adapter: Adapter, texts: list[str], new_tokens: int, seed: int) -> dict[str, Any]:
    start = perf_counter()
    done = adapter.generate(texts, new_tokens, seed)
    return {"seconds": perf_counter() - start, "tokens": done.tokens, "text": done.texts[0]}


def after_prompt(adapter: Adapter, texts: list[str], new_tokens: int, seed: int) -> dict[str, Any]:
    done, seconds = adapter.after_prompt(texts[0], new_tokens, seed)
    return {"seconds": seconds, "tokens": done.tokens, "text": done.texts[0]}


def score(adapter: Adapter, texts: list[str], new_tokens: int, seed: int) -> dict[str, Any]:
    start = perf_counter()
    logprobs = adapter.score(texts[0])
    seconds = perf_counter() - start
    return {"seconds": seconds, "tokens": len(logprobs), "mean_logprob": float(np.mean(logprobs))}


def save_logits(adapter: Adapter, tokens: list[int], path: str) -> None:
    np.save(path, adapter.logits(tokens))


def quality(adapter: Adapter, tokens: list[int], reference: str) -> dict[str, float]:
    return compare_logits(adapter.logits(tokens), np.load(reference, mmap_mode="r"), tokens)


def describe(adapter: Adapter) -> str:
    return adapter.describe()


def main() -> None:
    # Libraries print to standard output, from C too, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    actions: dict[str, Any] = {
        action.__name__: action for action in (generate, after_prompt, score, save_logits, quality, describe)
    }
    adapter = import_module(f"{__package__}.{sys.argv[1]}").Runtime(**json.loads(sys.argv[2]))
    for line in sys.stdin:
        action, arguments = json.loads(line)
        print(json.dumps(actions[action](adapter, **arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
