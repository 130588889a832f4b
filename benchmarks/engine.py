"""The CPU engine by itself: its first run, the cost of sampling, and its speed on a shared machine."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import gpt2kit
from gpt2kit.engines.cpu.executor import Predict
from gpt2kit.engines.cpu.runner import Runner
from gpt2kit.generation.sequence import SequenceState

PROMPTS = [f"In {1900 + 7 * n}, the people of the town decided that they would" for n in range(16)]
MIXES = [
    {},
    {"temperature": 0.8, "top_k": 50},
    {"top_p": 0.9},
    {"top_k": 2000, "top_p": 0.9, "min_p": 0.001, "frequency_penalty": 0.3},
    {"top_k": 20_000, "top_p": 0.3, "frequency_penalty": 0.3},
]


def first_run(model: str) -> None:
    """A command with an empty disk cache, and again with the kernels but not the weights."""
    command = [sys.executable, "-m", "gpt2kit", "generate", "a", "-m", model]
    with tempfile.TemporaryDirectory() as cache:
        for name in ("compiling and preparing weights", "preparing weights"):
            started, settings = time.perf_counter(), os.environ | {"GPT2KIT_CACHE": cache}
            subprocess.run(command, env=settings, check=True, stdout=subprocess.DEVNULL)
            print(f"{name}: {time.perf_counter() - started:.1f} s")
            shutil.rmtree(Path(cache, "weights"))


def sampling_share(lm: gpt2kit.LanguageModel, prompts: list[str], options: dict) -> float:
    """The time spent on sampling parameters, and in the engine's step that shortlists and samples."""
    spent, run = [], Runner._run

    def timed(function):
        def call(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return call

    def run_in_groups(runner, program, current):
        last = len(program.operations) - 1
        if not isinstance(program.operations[last].arguments, Predict):
            return run(runner, program, current)
        run(runner, program, current, range(last))
        timed(run)(runner, program, current, range(last, last + 1))

    with (
        patch.object(SequenceState, "verify", timed(SequenceState.verify)),
        patch.object(Runner, "_run", run_in_groups),
    ):
        started = time.perf_counter()
        lm.generate(prompts, 48, ignore_eos=True, **options)
        return sum(spent) / (time.perf_counter() - started)


def rate_beside(lm: gpt2kit.LanguageModel, busy_processes: int, seed: int) -> float:
    with ExitStack() as stack:
        for _ in range(busy_processes):
            spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
            process = stack.enter_context(subprocess.Popen(spin, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        started = time.perf_counter()
        lm.generate(PROMPTS[seed], 128, temperature=0.8, top_k=50, ignore_eos=True, seed=seed)
        return 128 / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("--model", "-m", default="124M")
    model = parser.parse_args().model
    for precision in ("float32", "int16", "int8"):
        lm = gpt2kit.load(model, precision, "cpu", prefix_cache=False)
        lm.generate(PROMPTS, 8)
        for options in MIXES:
            alone, together = (sampling_share(lm, PROMPTS[:count], options) for count in (1, 16))
            print(f"{precision}, sampling {options}: {alone:.1%} alone, {together:.1%} in a batch of 16")
        rounds = [[rate_beside(lm, busy, seed) for busy in (0, 1, 2)] for seed in range(5)]
        for busy in (1, 2):
            share = statistics.median(rates[busy] / rates[0] for rates in rounds)
            print(f"{precision}, beside {busy} busy processes: {share:.0%} of its speed")
    first_run(model)


if __name__ == "__main__":
    main()
