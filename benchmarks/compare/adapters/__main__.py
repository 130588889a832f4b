"""A worker: loads one runtime, then answers requests, a line of JSON each, until its input closes.

A request names one of this module's functions, and has its arguments.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.compare.adapters import Adapter, Generated
from benchmarks.compare.adapters.probabilities import compare_logits

Reply = dict[str, Any]


def _time_generation(work: Callable[[], Generated]) -> Reply:
    start = perf_counter()
    done = work()
    return {"seconds": perf_counter() - start, "tokens": done.tokens, "text": done.texts[0]}


def _time_scoring(work: Callable[[], Sequence[float] | np.ndarray]) -> Reply:
    start = perf_counter()
    logprobs = work()
    seconds = perf_counter() - start
    return {"seconds": seconds, "tokens": len(logprobs), "mean_logprob": float(np.mean(logprobs))}


def generate(adapter: Adapter, texts: list[str], new_tokens: int, seed: int, **processors: Any) -> Reply:
    return _time_generation(lambda: adapter.generate(texts, new_tokens, seed, **processors))


def after_prompt(adapter: Adapter, texts: list[str], new_tokens: int, seed: int) -> Reply:
    done, seconds = adapter.after_prompt(texts[0], new_tokens, seed)
    return {"seconds": seconds, "tokens": done.tokens, "text": done.texts[0]}


def after_prefix(
    adapter: Adapter, prefix: str, texts: list[str], new_tokens: int, seed: int, read_before: bool = False
) -> Reply:
    if read_before:
        adapter.after_prefix(prefix, [" and so on"], 1, seed)
    return _time_generation(lambda: adapter.after_prefix(prefix, texts, new_tokens, seed))


def beam_search(adapter: Adapter, texts: list[str], new_tokens: int, seed: int, beams: int) -> Reply:
    return _time_generation(lambda: adapter.beam_search(texts[0], new_tokens, beams))


def score(adapter: Adapter, texts: list[str], new_tokens: int, seed: int) -> Reply:
    return _time_scoring(lambda: adapter.score(texts[0]))


def score_options(adapter: Adapter, prefix: str, texts: list[str], new_tokens: int, seed: int) -> Reply:
    return _time_scoring(lambda: adapter.score_options(prefix, texts))


def multiple_choice(adapter: Adapter, items: list[dict[str, Any]]) -> Reply:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "items.jsonl")
        path.write_text("".join(json.dumps(item) + "\n" for item in items), encoding="utf-8")
        evaluate = adapter.multiple_choice(str(path))
        start = perf_counter()
        right = evaluate()
        return {"seconds": perf_counter() - start, "right": right}


def _bigrams(adapter: Any) -> np.ndarray:
    engine = adapter.lm.engine
    return (engine.draft() or engine).bigrams


def save_state(adapter: Any) -> None:
    """For gpt2kit alone, before work that has a control."""
    adapter.saved_bigrams = _bigrams(adapter).copy()


def restore_state(adapter: Any) -> None:
    """Before the control. It has the same input, so it must not gain from what the work left behind."""
    adapter.lm.prefix_cache.clear()
    _bigrams(adapter)[:] = adapter.saved_bigrams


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
    adapter = import_module(f"{__package__}.{sys.argv[1]}").Runtime(**json.loads(sys.argv[2]))
    for line in sys.stdin:
        action, arguments = json.loads(line)
        print(json.dumps(globals()[action](adapter, **arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
