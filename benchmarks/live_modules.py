"""What it takes to load, check and inspect a live module of GPT-2 124M.

python -m benchmarks.live_modules
"""

import statistics
import time

import gpt2kit
from gpt2kit.inspection import inspect_last
from gpt2kit.modules import checkpoint_of, read_module

ROUNDS = 5


def generation_share(model):
    """A module's speed beside a file's, over each 125 of its first thousand tokens."""
    live, stored = gpt2kit.load(model), gpt2kit.load("124M")
    stored.generate("A file's draft model is ready at once", 40)
    seconds = {live: [], stored: []}
    for seed in range(8):
        for lm, spent in seconds.items():
            start = time.perf_counter()
            lm.generate(
                f"In {1900 + 7 * seed}, they", 125, temperature=0.8, top_k=50, ignore_eos=True, seed=seed
            )
            spent.append(time.perf_counter() - start)
    shares = ", ".join(f"{b / a:.0%}" for a, b in zip(seconds[live], seconds[stored], strict=True))
    print(f"share of a file's speed: {shares}; in all {sum(seconds[stored]) / sum(seconds[live]):.0%}")


def main():
    model = gpt2kit.GPTModel.from_pretrained("124M")
    tokens = list(range(1000, 1100))
    calls = {
        "reading the weights": lambda: read_module(model),
        "and comparing the module": lambda: checkpoint_of(model),
        "gpt2kit.load(model), in all": lambda: gpt2kit.load(model),
        "gpt2kit.check(model)": lambda: gpt2kit.check(model),
        'gpt2kit.check(model, "124M")': lambda: gpt2kit.check(model, "124M"),
        "gpt2kit.inspect, 100 tokens": lambda: gpt2kit.inspect(model, tokens),
        "inspect_last, 2 of 100 tokens": lambda: inspect_last(model, tokens, 2),
    }
    print(f"{'seconds':32} {'first':>6} {'median':>6}")
    for name, call in calls.items():
        seconds = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        print(f"{name:32} {seconds[0]:6.2f} {statistics.median(seconds):6.2f}")
    generation_share(model)


if __name__ == "__main__":
    main()
