"""Log-probabilities from whole rows of logits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.engines.protocol import Floats


class Logprob(NamedTuple):
    """A token's natural-log probability under the model, before any sampling option."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, likeliest first

    @classmethod
    def from_row(cls, logprobs: Floats, token: int, top: int) -> "Logprob":
        return cls(
            token, float(logprobs[token]), [(i, float(logprobs[i])) for i in top_k(logprobs, top).tolist()]
        )


def log_softmax(logits: Floats) -> Floats:
    """All NaN if a logit is NaN or infinite."""
    with np.errstate(invalid="ignore", over="ignore"):
        shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def top_k(values: Floats, k: int) -> NDArray[np.intp]:
    """The places of the `k` highest values, highest first. Of equals, the first comes first."""
    k = min(k, len(values))
    if not k:
        return np.empty(0, np.intp)
    places = np.flatnonzero(values >= np.partition(values, -k)[-k])
    return places[np.argsort(-values[places], kind="stable")[:k]]
