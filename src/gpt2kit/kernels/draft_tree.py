"""Drafting without a model: a small tree of likely next tokens, for one pass to verify together.

Candidates come from prompt lookup (what followed the last tokens earlier in the text) and from a bigram
table. The sampler's noise is known in advance, so it is added to them too. A candidate's chance of
being accepted is taken to be

    score = weight**0.6 * exp(0.55 * noise),    chance = score / (sum of all scores + 1.8)

and the tree has every path whose chances multiply to enough. The constants were fitted to GPT-2's own
text. They change only the speed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.kernels import bigrams, simd
from gpt2kit.kernels.compiler import entry_point, kernel
from gpt2kit.kernels.intrinsics import Address

_WEIGHT_POWER = 0.6
_NOISE_POWER = 0.55
_UNLISTED = 1.8  # the score of all the tokens that are not candidates
_MATCH_WEIGHT = 0.75  # of an earlier occurrence of the last token, beside a bigram's probability
_MATCH_GROWTH = 3.0  # for each further token that matches
_LONGEST_MATCH = 6
_OCCURRENCES = 32  # only the latest count, and each less than the one after it
_CANDIDATES = bigrams.SUCCESSORS + _OCCURRENCES
_MEAN_NOISE = np.euler_gamma
_LONGEST_TEXT = 1024
MOST_TOKENS = 15

_SEARCH = np.dtype(
    [
        ("text", np.int32, _LONGEST_TEXT + MOST_TOKENS),  # followed by the path to the present node
        ("keys", np.int64, MOST_TOKENS),
        ("tokens", np.int32, MOST_TOKENS),
        ("parents", np.int32, MOST_TOKENS),
        # For each depth on that path: the node's number, and its candidates that are not in the tree yet.
        ("nodes", np.int32, MOST_TOKENS),
        ("counts", np.int32, MOST_TOKENS),
        ("ids", np.int32, (MOST_TOKENS, _CANDIDATES)),
        ("chances", np.float32, (MOST_TOKENS, _CANDIDATES)),
    ],
    align=True,
)


class DraftTree:
    """Draft tokens. Node 0 is the end of the text, and node `i + 1` is `tokens[i]`.

    `parents` has an earlier node for each token. The likeliest branch comes first.
    """

    def __init__(self, tokens: list[int], parents: list[int]) -> None:
        self.tokens = tokens
        self.parents = parents
        self.has_branches = parents != list(range(len(parents)))
        self.paths: list[tuple[int, ...]] = [()]  # for each node, the draft tokens that lead to it
        self.children: dict[tuple[int, int], int] = {}  # from a node and a token, the next node
        for token, parent in zip(tokens, parents, strict=True):
            self.children[parent, token] = len(self.paths)
            self.paths.append((*self.paths[parent], token))


class TreeLimits(NamedTuple):
    vocabulary: int
    tokens: int  # at most MOST_TOKENS
    least_chance: float  # a token that is less likely to be accepted is not worth its row
    branches: bool  # if not, each token has at most one child


@kernel
def _weigh_candidates(text: NDArray, length: int, table: Address, ids: NDArray, weights: NDArray) -> int:
    """List the tokens that may follow text[:length], with their weights. Gives how many there are."""
    count = 0
    if table:
        known, probabilities = bigrams.successors(table, text[length - 1])
        for place in range(bigrams.SUCCESSORS):
            if probabilities[place] > 0:
                ids[count] = known[place]
                weights[count] = probabilities[place]
                count += 1
    occurrences = 0
    for end in range(length - 2, -1, -1):
        match = 0
        while match < min(_LONGEST_MATCH, end + 1) and text[end - match] == text[length - 1 - match]:
            match += 1
        if match and occurrences < _OCCURRENCES:
            occurrences += 1
            place = 0
            while place < count and ids[place] != text[end + 1]:
                place += 1
            if place == count:
                ids[place] = text[end + 1]
                weights[place] = 0
                count += 1
            weights[place] += _MATCH_WEIGHT * _MATCH_GROWTH ** (match - 1) / occurrences ** (1 / 3)
    return count


@kernel
def _to_chances(ids: NDArray, weights: NDArray, count: int, key: int, temperature: float) -> None:
    noise_power = _NOISE_POWER * min(temperature / bigrams.TEMPERATURE, 2)
    total = _UNLISTED
    for i in range(count):
        uniform = simd.first_lane(simd.uniform(simd.ids_from(ids[i]), key))
        noise = -math.log(-math.log1p(-uniform)) - _MEAN_NOISE
        weights[i] = math.exp(_WEIGHT_POWER * math.log(weights[i]) + noise_power * noise)
        total += weights[i]
    for i in range(count):
        weights[i] /= total


@entry_point
def _grow(search: NDArray, length: int, table: Address, temperature: float, *settings: Any) -> int:
    """A depth-first search, which fills in `tokens` and `parents`. Gives how many there are."""
    state = search[0]
    limits = TreeLimits(*settings)
    size = depth = 0
    chance = 1.0  # of the node at the end of the path
    is_new = True
    while depth >= 0 and size < limits.tokens:
        ids, chances = state.ids[depth], state.chances[depth]
        if is_new:
            state.nodes[depth] = size
            state.counts[depth] = _weigh_candidates(state.text, length + depth, table, ids, chances)
            _to_chances(ids, chances, state.counts[depth], state.keys[depth], temperature)
            for i in range(state.counts[depth]):
                chances[i] *= chance if ids[i] < limits.vocabulary else 0
        best = 0
        for i in range(state.counts[depth]):
            best = i if chances[i] > chances[best] else best
        chance = chances[best] if state.counts[depth] else 0
        is_new = chance > limits.least_chance
        if is_new:
            state.tokens[size] = state.text[length + depth] = ids[best]
            state.parents[size] = state.nodes[depth]
            chances[best] = 0
            size += 1
            depth += 1
        elif limits.branches:
            depth -= 1
        else:
            break
    return size


def draft_tree(
    text: Sequence[int], keys: Sequence[int], temperature: float, table: NDArray | None, limits: TreeLimits
) -> DraftTree:
    """Draft tokens to follow a text.

    Args:
        text: The tokens so far: at least one, and all within `table`.
        keys: The sampler's noise for each of the next `limits.tokens` steps.
        temperature: The sampler's; 0 is greedy.
        table: From `bigrams.empty_table`, or None for prompt lookup alone.
        limits: On the tree.
    """
    text = text[-_LONGEST_TEXT:]
    search = np.empty(1, _SEARCH)
    search["text"][0, : len(text)] = text
    search["keys"][0, : len(keys)] = keys
    address = 0 if table is None else table.ctypes.data
    size = _grow(search, len(text), address, float(temperature), *limits)
    return DraftTree(search["tokens"][0, :size].tolist(), search["parents"][0, :size].tolist())
