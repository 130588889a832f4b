"""Choosing a token, as a pure function of the logits, the seed and the step.

Sampling uses the Gumbel-max trick: add Gumbel noise to each logit, and take the highest. The noise is a
hash of (seed, sequence, step, token), so no random state is used up. The text therefore cannot depend on
batching or speculative decoding, and a draft model usually picks the same token as the real one.
"""

import hashlib
import math
import secrets
from collections import Counter
from functools import cache

import numpy as np

from gpt2kit.engines.protocol import Floats, Logits, SamplingParams
from gpt2kit.errors import CheckpointError
from gpt2kit.generation.options import Options
from gpt2kit.kernels.sampling import draw_alone

_COLDEST = 1e-20  # any lower temperature picks the same tokens, and its inverse would overflow


@cache
def _compile() -> None:
    """Few requests need this kernel, but none of them should have to wait for it."""
    draw_alone(SamplingParams(0, 0, 1, 0, 0, None), Logits(np.zeros(1, np.float32)))


class Sampler:
    """One sequence's rules. `vocabulary` is the length of a whole row of logits."""

    def __init__(self, options: Options, vocabulary: int, choice: int = 0) -> None:
        _compile()
        self._options = options
        temperature, top_k = options.sampling_temperature, min(int(options.top_k or 0), vocabulary)
        top_p = 1.0 if options.top_p is None else float(options.top_p)
        self._rules = (temperature and max(temperature, _COLDEST), top_k, top_p, float(options.min_p or 0))
        self._seed = b"%d,%d," % (secrets.randbits(64) if options.seed is None else options.seed, choice)

        self._counts: Counter[int] = Counter()
        self._penalises = bool(options.frequency_penalty or options.presence_penalty)
        self._adjustments: Floats | None = None
        if self._penalises or options.logit_bias:
            self._adjustments = np.zeros(vocabulary, np.float32)
            self._adjustments[list(options.logit_bias)] = list(options.logit_bias.values())
        # How many of the highest logits decide the token; 0 if any might.
        self.top_k = (top_k if temperature else 1) if self._adjustments is None else 0

    def params(self, step: int, count: int) -> list[SamplingParams]:
        """The rules for `count` steps, or for the first alone if each depends on the token before."""
        return [self._rule(later) for later in range(step, step + (1 if self._penalises else count))]

    def draw(self, logits: Logits, step: int) -> int:
        values, ids = logits
        if ids is not None and len(ids) == 1:  # the engine has drawn it, or left no choice
            token = ids.item() if math.isfinite(values.item()) else -1
        else:
            token = draw_alone(self._rule(step), logits)
        if token < 0:
            raise CheckpointError("the model's logits are NaN or infinite: its weights are damaged")
        return token

    def _rule(self, step: int) -> SamplingParams:
        key = int.from_bytes(hashlib.blake2s(b"%s%d" % (self._seed, step), digest_size=4).digest())
        return SamplingParams(*self._rules, key, self._adjustments)

    def count(self, token: int, change: int) -> None:
        """Notes that a token was generated (+1) or taken back (-1)."""
        if self._penalises and self._adjustments is not None:
            options = self._options
            count = self._counts[token] = self._counts[token] + change
            penalty = options.frequency_penalty * count + options.presence_penalty * (count > 0)
            self._adjustments[token] = options.logit_bias.get(token, 0) - penalty
