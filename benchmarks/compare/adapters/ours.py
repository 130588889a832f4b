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

    def stream(self, prompt: str, new_tokens: int, seed: int) -> Generated:
        pieces = iter(self.lm.stream(prompt, max_new_tokens=new_tokens, seed=seed, **_SAMPLING))
        first = next(pieces, "")
        first_token_at = perf_counter()
        return Generated([first + "".join(pieces)], None, first_token_at)

    def score(self, text: str) -> Sequence[float] | np.ndarray:
        return self.lm.score(text).logprobs

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.lm.logits(tokens)
