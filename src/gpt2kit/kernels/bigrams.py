"""A bigram table: for each token, the tokens that a model has lately found likely after it.

It is filled from predictions that were made anyway (token recycling, Luo et al., 2024). It only guides
drafts, so threads may race on it: whatever they leave is still a list of tokens.
"""

import numpy as np
from numpy.typing import NDArray

from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.intrinsics import Address, Pointer, floats, ints
from gpt2kit.kernels.softmax import exponentiate
from gpt2kit.kernels.top_k import largest

SUCCESSORS = 48  # kept for each token
TEMPERATURE = 0.8  # of the stored probabilities
ENTRY = np.dtype([("ids", np.int32, SUCCESSORS), ("probabilities", np.float32, SUCCESSORS)])
_ENTRY_BYTES = ENTRY.itemsize
_NEW_SHARE = 0.5  # how much the latest prediction counts against all earlier ones
_LEAST_PROBABILITY = 0.003  # a rarer token is never drafted


def empty_table(vocabulary: int) -> NDArray:
    return np.zeros(vocabulary, ENTRY)


@kernel
def successors(table: Address, token: int) -> tuple[Pointer, Pointer]:
    """A token's entry: ids, and their probabilities. An unused place has a probability of 0."""
    entry = table + token * _ENTRY_BYTES
    return ints(entry), floats(entry) + SUCCESSORS


@kernel
def recycle(table: Address, token: int, logits: Pointer, ids: Pointer, count: int, scratch: Pointer) -> None:
    """entry = (1 - share) * entry + share * softmax(logits / TEMPERATURE), for a shortlist of logits."""
    known, probabilities = successors(table, token)
    share = np.float32(_NEW_SHARE if largest(probabilities, SUCCESSORS) > 0 else 1)
    for place in range(SUCCESSORS):
        probabilities[place] *= 1 - share
    total = exponentiate(logits, count, largest(logits, count), np.float32(1 / TEMPERATURE), scratch)
    for i in range(count):
        if scratch[i] > _LEAST_PROBABILITY * total:
            _add(known, probabilities, ids[i], share * scratch[i] / total)


@kernel
def _add(known: Pointer, probabilities: Pointer, token: int, probability: float) -> None:
    """Add to the token's place, or else give it the place of a less likely token."""
    least = 0
    for place in range(SUCCESSORS):
        if known[place] == token:
            probabilities[place] += probability
            return
        if probabilities[place] < probabilities[least]:
            least = place
    if probability > probabilities[least]:
        known[least] = token
        probabilities[least] = probability
