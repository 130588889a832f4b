"""What shared prefixes and beams cost. Run: python -m benchmarks.decoding [PART...]

The cases of a part take turns, and each figure is the median of the rounds. No round reuses a prompt, so the
prefix cache answers only where a row says that it does.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import gpt2kit
from gpt2kit.generation.options import Options

SAMPLED = {"temperature": 0.8, "top_k": 50, "ignore_eos": True}
random = np.random.default_rng(0)


def tokens(count: int) -> list[int]:
    return random.integers(300, 20_000, count).tolist()


def opening(number: int) -> str:
    return f"In {1900 + 7 * number}, the people of the town decided that they would"


def medians(cases: dict[str, Callable[[int], Callable[[], object]]], rounds: int) -> dict[str, float]:
    """Each case prepares a round's call, and that call is timed. A first round warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for number in range(rounds + 1):
        for name, prepare in cases.items():
            call = prepare(number)
            started = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def report(seconds: dict[str, float]) -> None:
    first = next(iter(seconds.values()))
    for name, value in seconds.items():
        print(f"{name:<58}{1000 * value:8.1f} ms {value / first:6.2f}x the time", flush=True)
    print()


def prefixes(lm: gpt2kit.LanguageModel, rounds: int) -> None:
    def scoring(count: int, _: int) -> Callable[[], object]:
        return partial(lm.score, [tokens(6) for _ in range(count)], context=tokens(400), words=False)

    def generating(count: int, number: int) -> Callable[[], object]:
        prefix = tokens(400)
        return partial(lm.generate, [prefix + tokens(6) for _ in range(count)], 8, seed=number, **SAMPLED)

    def first_token(is_read: bool, _: int) -> Callable[[], object]:
        prefix = tokens(400)
        if is_read:
            lm.generate(prefix + tokens(6), 1)
        return partial(lm.generate, prefix + tokens(6), 1)

    for label, case in (("options scored", scoring), ("prompts, 8 new tokens each,", generating)):
        report(medians({f"{n} {label} after 400 shared tokens": partial(case, n) for n in (1, 16)}, rounds))
    cases = {"first token after 400 cached tokens": True, "first token after 400 new tokens": False}
    report(medians({name: partial(first_token, is_read) for name, is_read in cases.items()}, rounds))


def beams(lm: gpt2kit.LanguageModel, rounds: int) -> None:
    def case(number: int) -> Callable[[], object]:
        return partial(lm.generate, opening(number), 64, num_beams=5, ignore_eos=True)

    report(medians({"5 beams of 64 tokens": case}, rounds))


def fairness(lm: gpt2kit.LanguageModel, rounds: int) -> None:
    scheduler = lm.scheduler(prefill_tokens=128)
    scheduler.add(lm.request([opening(0)], Options(4096, num_return_sequences=128, ignore_eos=True)))

    def small(_: int) -> Callable[[], object]:
        for _ in range(3):
            scheduler.step()
        scheduler.add(request := lm.request([tokens(12)], Options(1)))

        def wait() -> None:
            while not request.outputs[0].finish_reason:
                scheduler.step()

        return wait

    report(medians({"1 token beside 128 sequences of 4,096": small}, rounds))


def main() -> None:
    parts = {part.__name__: part for part in (prefixes, beams, fairness)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--model", default="124M")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    lm = gpt2kit.load(arguments.model, arguments.precision)
    for name in arguments.parts or parts:
        parts[name](lm, arguments.rounds)


if __name__ == "__main__":
    main()
