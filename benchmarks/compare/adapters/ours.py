"""gpt2kit, through its public interface alone."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name

import gpt2kit
from benchmarks.compare.adapters import TEMPERATURE, TOP_K, Adapter, Generated

_SAMPLING: dict[str, Any] = {"temperature": TEMPERATURE, "top_k": TOP_K, "ignore_eos": True}


class Runtime(Adapter):
    def __init__(self, source: str, threads: int, precision: str) -> None:
        self.lm = gpt2kit.load(source, precision=precision, device="cpu", threads=threads)

    def describe(self) -> str:
        return f"gpt2kit {gpt2kit.__version__}, compiled for {numba.config.CPU_NAME or get_host_cpu_name()}"

    def generate(self, prompts: list[str], new_tokens: int, seed: int) -> Generated:
        done = self.lm.generate(prompts, max_new_tokens=new_tokens, seed=seed, **_SAMPLING)
        return Generated([one.text for one in done], sum(len(one.tokens) for one in done))

    def after_prompt(self, prompt: str, new_tokens: int, seed: int) -> tuple[Generated, float]:
        # A stream's first step may bring several drafted tokens, which would go untimed. So a one-token
        # call is subtracted; it runs second, so that warmer caches count against gpt2kit.
        start = perf_counter()
        done = self.generate([prompt], new_tokens, seed)
        middle = perf_counter()
        self.generate([prompt], 1, seed)
        return done, (middle - start) - (perf_counter() - middle)

    def score(self, text: str) -> Sequence[float] | np.ndarray:
        return self.lm.score(text).logprobs

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.lm.logits(tokens)
