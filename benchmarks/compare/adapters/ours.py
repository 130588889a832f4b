"""gpt2kit, through its public interface, and the calls that `gpt2kit evaluate` makes."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name

import gpt2kit
from benchmarks.compare.adapters import TEMPERATURE, TOP_K, Adapter, Generated
from gpt2kit.data.tables import read_table
from gpt2kit.scoring.items import Columns, read_items
from gpt2kit.scoring.multiple_choice import Accuracy, answer_each

_SAMPLING: dict[str, Any] = {"temperature": TEMPERATURE, "top_k": TOP_K}


class Runtime(Adapter):
    def __init__(self, source: str, threads: int, precision: str) -> None:
        self.lm = gpt2kit.load(source, precision=precision, device="cpu", threads=threads)

    def describe(self) -> str:
        return f"gpt2kit {gpt2kit.__version__}, compiled for {numba.config.CPU_NAME or get_host_cpu_name()}"

    def generate(self, prompts: list[str], new_tokens: int, seed: int, **processors: Any) -> Generated:
        ignore_eos = "min_new_tokens" not in processors  # which would otherwise have nothing to do
        done = self.lm.generate(
            prompts, new_tokens, seed=seed, ignore_eos=ignore_eos, **_SAMPLING, **processors
        )
        return Generated([one.text for one in done], sum(len(one.tokens) for one in done))

    def after_prompt(self, prompt: str, new_tokens: int, seed: int) -> tuple[Generated, float]:
        # A stream's first step may bring several drafted tokens, which would go untimed. So a one-token
        # call is subtracted; it runs second, so that warmer caches count against gpt2kit.
        start = perf_counter()
        done = self.generate([prompt], new_tokens, seed)
        whole = perf_counter() - start
        self.lm.prefix_cache.clear()
        start = perf_counter()
        self.generate([prompt], 1, seed)
        return done, whole - (perf_counter() - start)

    def after_prefix(self, prefix: str, tails: list[str], new_tokens: int, seed: int) -> Generated:
        return self.generate(
            [prefix + tail for tail in tails], new_tokens, seed
        )  # it finds the prefix itself

    def score_options(self, context: str, options: list[str]) -> list[float]:
        return [logprob for score in self.lm.score(options, context) for logprob in score.logprobs]

    def beam_search(self, prompt: str, new_tokens: int, beams: int) -> Generated:
        done = self.lm.generate(prompt, new_tokens, num_beams=beams, ignore_eos=True)
        return Generated([done.text], len(done.tokens))

    def multiple_choice(self, path: str) -> Callable[[], tuple[int, int]]:
        def evaluate() -> tuple[int, int]:
            items = read_items(read_table(path), Columns())
            accuracy = Accuracy.of(list(answer_each(self.lm.scorer, items)))
            return accuracy.correct, accuracy.correct_norm

        return evaluate

    def score(self, text: str) -> Sequence[float] | np.ndarray:
        return self.lm.score(text).logprobs

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.lm.logits(tokens)
