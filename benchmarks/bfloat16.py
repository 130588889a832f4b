"""How close bfloat16 stays to float32 on real weights: python -m benchmarks.bfloat16 124M 355M"""

import argparse
import sys

import numpy as np

from benchmarks.compare.adapters.probabilities import compare_logits
from benchmarks.compare.workloads import Corpus, find_prose
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.engines.protocol import Run
from gpt2kit.engines.pytorch import TorchEngine
from gpt2kit.system.devices import inference_device

MOST_KL, LEAST_SAME_TOP = 0.005, 0.96
STEPPED = 64  # the last tokens of each window take the next-token step, and the rest are a prompt


def window_logits(engine: TorchEngine, tokens: list[int]) -> np.ndarray:
    cache, first = engine.new_cache(len(tokens)), len(tokens) - STEPPED
    rows = engine.logits([Run(cache, tokens[:first], first)])
    for start in range(first, len(tokens), 8):
        rows += engine.logits([Run(cache, tokens[start : start + 8], 8)])
    return np.array([row.values for row in rows])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    device, (prose_name, prose) = inference_device(arguments.device, "torch"), find_prose()
    print(
        f"On {device}; the prose is {prose_name}.\n\n| model | text | mean KL | same top |\n|---|---|---|---|"
    )
    within_limits = True
    for source in arguments.models:
        checkpoint = open_checkpoint(source)
        exact, close = (TorchEngine(checkpoint, precision, device) for precision in ("float32", "bfloat16"))
        for name, tokens in Corpus(checkpoint.tokenizer.backend, prose, seed=0).quality_windows().items():
            found = compare_logits(window_logits(close, tokens), window_logits(exact, tokens), tokens)
            print(f"| {source} | {name} | {found['kl']:.5f} | {found['same_top']:.1%} |", flush=True)
            within_limits &= found["kl"] <= MOST_KL and found["same_top"] >= LEAST_SAME_TOP
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
