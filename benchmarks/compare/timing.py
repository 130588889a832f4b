"""Rounds in which the runtimes take turns on the same fresh input."""

import json
import sys
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any
from weakref import WeakSet

from benchmarks.compare.adapters import TEMPERATURE, TOP_K
from benchmarks.compare.environments import BenchmarkError, run, say
from benchmarks.compare.results import Runs, contenders
from benchmarks.compare.runtimes import OURS, REFERENCE, Runtime
from benchmarks.compare.workers import Pool, Worker
from benchmarks.compare.workloads import HELLASWAG_ITEMS, Corpus, Row, find_hellaswag

# The share of its class leader's speed that keeps a peer in: after the warm-up, where first-time costs
# may hide its real speed, and after the first round.
STAY_IN = (0.75, 0.85)
COMMAND_TOKENS = 20
COMMAND_RUNTIMES = (*OURS, REFERENCE, "llama-F32")

Turn = Callable[[str], dict[str, Any]]


def take_turns(
    names: list[str], turns: Iterator[Turn], rounds: int, classes: dict[str, str] | None
) -> dict[str, Runs]:
    """A warm-up, then `rounds` rounds. Given `classes`, peers that are far behind drop out."""
    runs: dict[str, Runs] = {name: [] for name in names}
    for number, turn in zip(range(rounds + 1), turns, strict=False):
        # Going back and forth cancels drift, and reloads the fewest workers when memory is short.
        for name in names[:: -1 if number % 2 else 1]:
            runs[name].append(turn(name))
            stage = f"round {number}" if number else "warm-up"
            say(f"  {stage:8} {name:22} {runs[name][-1]['seconds']:7.3f} s")
        if classes is not None and number < len(STAY_IN):
            best = {name: min(one["seconds"] for one in runs[name]) for name in names}
            names = [name for name in names if name in contenders(best, classes, STAY_IN[number])]
    return {name: done for name, done in runs.items() if done}


def row_turns(row: Row, runtimes: dict[str, Runtime], pool: Pool, corpus: Corpus) -> Iterator[Turn]:
    primed: WeakSet[Worker] = WeakSet()

    def fresh_input(prompt_tokens: int, new_tokens: int, seed: int) -> dict[str, Any]:
        texts = [corpus.fresh(prompt_tokens) for _ in range(row.prompts)]
        prefix = {"prefix": corpus.fresh(row.prefix_tokens)} if row.prefix_tokens else {}
        return {"texts": texts, "new_tokens": new_tokens, "seed": seed, **prefix}

    # Where reading is the timed work, buffers must have grown to its full size.
    primer_tokens = min(16, row.prompt_tokens) if row.new_tokens > 1 else row.prompt_tokens
    primer = fresh_input(primer_tokens, row.options.get("min_new_tokens", min(row.new_tokens, 4)), seed=0)

    def turn(name: str) -> dict[str, Any]:
        worker = pool.get(runtimes[name])
        if worker not in primed:  # loading and compiling belong to no run, not even the warm-up
            worker.ask(row.action, **primer, **row.options)
            primed.add(worker)
        has_control = row.control and name in OURS
        if has_control:
            worker.ask("save_state")
        done = worker.ask(row.action, **work, **row.options)
        # The first token of a text that has no prefix is not scored.
        expected = row.prompts * (row.new_tokens or row.prompt_tokens - (0 if row.prefix_tokens else 1))
        if done["tokens"] != expected:
            raise BenchmarkError(f"{name} gave {done['tokens']} tokens instead of {expected}")
        if has_control:
            worker.ask("restore_state")
            done["control_seconds"] = worker.ask(row.action, **work | {"texts": work["texts"][:1]})["seconds"]
        return done

    for seed in count(1):
        work = fresh_input(row.prompt_tokens, row.new_tokens, seed)
        yield turn


def hellaswag_turns(runtimes: dict[str, Runtime], pool: Pool) -> Iterator[Turn]:
    """One turn each: the items are fixed, and no prompt may be used twice."""
    if (source := find_hellaswag()) is None:
        say("  left out: it needs hellaswag_val.jsonl in the folder that GPT2KIT_DATA names")
        return
    lines = source.read_text(encoding="utf-8").splitlines()
    items = [json.loads(line) for line in lines[: HELLASWAG_ITEMS + 4]]

    def turn(name: str) -> dict[str, Any]:
        worker = pool.get(runtimes[name])
        worker.ask("multiple_choice", items=items[HELLASWAG_ITEMS:])  # loads and compiles
        return worker.ask("multiple_choice", items=items[:HELLASWAG_ITEMS])

    yield turn


def command_turns(runtimes: dict[str, Runtime], pool: Pool, corpus: Corpus) -> Iterator[Turn]:
    def turn(name: str) -> dict[str, Any]:
        runtime = runtimes[name]
        python, source = pool.prepare(runtime)
        if name in OURS:
            words = ["gpt2kit", "generate", prompt, "-m", source, "-n", COMMAND_TOKENS, "--ignore-eos"]
            words += ["--temperature", TEMPERATURE, "--top-k", TOP_K, "--threads", pool.threads]
            words += ["--precision", runtime.settings["precision"], "--device", "cpu"]
        else:
            words = ["benchmarks.compare.one_shot", runtime.adapter, source, prompt, COMMAND_TOKENS]
            words += [TEMPERATURE, TOP_K, pool.threads]
        stopwatch = [sys.executable, "-m", "benchmarks.compare.stopwatch"]
        return json.loads(run(*stopwatch, python, "-m", *map(str, words), variables=pool.variables(runtime)))

    while True:
        prompt = corpus.fresh(16)
        yield turn
