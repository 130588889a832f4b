"""Choosing a token, as a pure function of the logits, the seed and the step.

Sampling uses the Gumbel-max trick: add Gumbel noise to each logit, and take the highest. The noise is a
hash of (seed, stream, step, token), so no random state is used up. The text therefore cannot depend on
batching or speculative decoding, and a draft model usually picks the same token as the real one.
"""

import hashlib
from functools import cache

import numpy as np

from gpt2kit.engines.protocol import KVCache, LogitEdits, MultiStepRun, SamplingParams
from gpt2kit.generation.options import Options
from gpt2kit.kernels.sampling import sample_token

_COLDEST = 1e-20  # any lower temperature picks the same tokens, and its inverse would overflow


@cache
def _compile() -> None:
    """Few requests need this kernel, but none of them should have to wait for it."""
    sample_token(SamplingParams(temperature=0, top_k=0, top_p=1, min_p=0, key=0), np.zeros(1, np.float32))


class Sampler:
    """One sequence's sampling rules. Each `stream` of one seed has noise of its own."""

    def __init__(self, options: Options, vocabulary: int, seed: int = 0, stream: int = 0) -> None:
        _compile()
        temperature = options.sampling_temperature
        self.temperature = max(temperature, _COLDEST) if temperature else 0.0
        self._top_k = min(options.top_k or 0, vocabulary)
        self._top_p = 1.0 if options.top_p is None else options.top_p
        self._min_p = options.min_p or 0.0
        self._seed = b"%d,%d," % (seed, stream)
        self.top_k = self._top_k if temperature else 1  # how many of the highest logits matter; 0 if all do

    def key(self, step: int) -> int:
        """Stands for the noise of the token that follows `step` generated ones."""
        return int.from_bytes(hashlib.blake2s(b"%s%d" % (self._seed, step), digest_size=4).digest())

    def params(self, step: int, edits: LogitEdits | None = None) -> SamplingParams:
        """All that decides that token, apart from the logits."""
        return SamplingParams(self.temperature, self._top_k, self._top_p, self._min_p, self.key(step), edits)

    def multi_step_run(self, cache: KVCache, token: int, steps: range) -> MultiStepRun:
        """Has an engine sample the tokens of these steps by the same rules."""
        keys = [self.key(step) for step in steps]
        return MultiStepRun(cache, token, keys, self.temperature, self._top_k, self._top_p, self._min_p)
