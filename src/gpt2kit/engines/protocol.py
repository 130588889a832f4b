"""What generation, scoring and classifying ask of an engine."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.kernels.sampling_params import LogitEdits as LogitEdits
from gpt2kit.kernels.sampling_params import SamplingParams as SamplingParams

Floats = NDArray[np.float32]
Ids = NDArray[np.int32]


class KVCache(Protocol):
    """One sequence's keys and values. Its memory is given back when the last reference goes."""

    capacity: int
    length: int  # the engine raises it; a caller may lower it, to roll tokens back


class Run(NamedTuple):
    """New tokens for one sequence. They follow what its cache holds, and are added to it."""

    cache: KVCache | None  # None: the tokens start a sequence that will not be continued
    tokens: Sequence[int]
    outputs: int = 1  # how many of the last tokens need a prediction; 0 only fills the cache
    top_k: int = 0  # if not 0, only this many of each prediction's highest logits matter
    # For the first outputs, an engine may list just the sampled token (-1 if there is none). If it does
    # not, and there are logit edits, it gives whole rows that it has not edited.
    sampling: Sequence[SamplingParams] = ()
    # Only for a `TreeEngine`: the outputs are a tree, whose root is the first. Each of the others follows
    # the earlier output that is listed here, and sees only its own branch.
    parents: Sequence[int] = ()


class MultiStepRun(NamedTuple):
    """A sequence's last token, which its cache lacks, and how to sample those after it."""

    cache: KVCache
    token: int
    keys: Sequence[int]  # of the noise, for each token to sample
    temperature: float  # these are as in `SamplingParams`
    top_k: int
    top_p: float
    min_p: float

    def placeholder(self) -> Run:
        """A run of as many tokens as the steps will add to the cache."""
        return Run(self.cache, [self.token] * len(self.keys), outputs=0)


class Logits(NamedTuple):
    """One prediction. For a run with `top_k`, any superset of the best tokens, in any order."""

    values: Floats
    ids: Ids | None = None  # None: `values` has every token, in order


class Scores(NamedTuple):
    """Natural-log probabilities, a row per output of the runs, in order."""

    logprobs: Floats  # [rows], of the targets
    top_ids: Ids  # [rows, top], likeliest first; of equals, the lowest id
    top_logprobs: Floats  # [rows, top]
    group_logprobs: Floats  # [rows, groups], of all a group's tokens together
    entropies: Floats  # [rows], of the whole prediction


class Engine(Protocol):
    """Safe to call from several threads. Takes any number of runs, in bounded working memory."""

    config: GPTConfig
    precision: str
    device: str
    max_batch: int  # more sequences than this in one step gain nothing
    free_rows: int  # this many tokens in one step cost little more than one

    def new_cache(self, capacity: int) -> KVCache:
        """An empty KV cache, with room for `capacity` tokens."""

    def fork(self, cache: KVCache, length: int, capacity: int) -> KVCache:
        """A cache that starts with the first `length` tokens of `cache`, and shares their memory.

        It behaves as a copy: either may then grow, be rolled back or be dropped.
        """

    def cache_bytes(self, capacity: int) -> int:
        """The memory of a full cache that shares nothing."""

    def available_bytes(self) -> int:
        """Memory that is free for caches."""

    def logits(self, runs: Sequence[Run], vocabulary: int | None = None) -> list[Logits]:
        """A prediction per output of the runs, in order, over the first `vocabulary` ids (default: all)."""

    def score(
        self, runs: Sequence[Run], targets: Sequence[int], top: int = 0, groups: Floats | None = None
    ) -> Scores:
        """Reduce each prediction where it lies. A target per output; `groups` is 0 or 1, [groups, tokens]."""

    def hidden_states(self, runs: Sequence[Run], layer: int) -> Floats:
        """[outputs, emb_dim] for runs without a cache: 0 is the embeddings, `n_layers` the final norm."""

    def draft(self, tokens: int | None = None) -> "Engine | None":
        """A draft model for speculative decoding: faster, approximate, and on this engine's caches.

        Roll back what it adds to them. If told before each step how many `tokens` are still to be
        generated, an engine may wait until a draft model pays.
        """


@runtime_checkable
class TreeEngine(Protocol):
    """What an engine adds if it can verify a tree of draft tokens."""

    bigrams: NDArray  # a table of `kernels/bigrams.py`, which learns from runs with `top_k`

    def keep_branch(self, cache: KVCache, root: int, branch: Sequence[int]) -> None:
        """After a run with `parents`, keep only these outputs. `root` is the first output's position."""


@runtime_checkable
class MultiStepEngine(Protocol):
    """What an engine adds if it can feed itself the tokens that it samples."""

    max_steps: int  # that one call should take; if 1, do not call `decode`

    def decode(self, runs: Sequence[MultiStepRun], vocabulary: int) -> list[list[int]]:
        """A token for each key of each run, up to where there can be none. The cache grows by as many."""


def check_tokens(tokens: Sequence[int], vocab_size: int) -> None:
    if len(tokens) and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        bad = next(token for token in tokens if not 0 <= token < vocab_size)
        raise ArgumentError(f"token id {bad} is outside the model's vocabulary of 0 to {vocab_size - 1}")


def check_fork(cache: KVCache, length: int, capacity: int) -> None:
    check_integer("a fork's length", length, 0, cache.length)
    check_integer("a fork's capacity", capacity, length)


def check_layer(runs: Sequence[Run], layer: int, config: GPTConfig) -> None:
    check_integer("layer", layer, 0, config.n_layers)
    if any(run.cache is not None for run in runs):
        raise ArgumentError("hidden states are for runs without a cache")


def check_targets(runs: Sequence[Run], targets: Sequence[int], config: GPTConfig) -> None:
    outputs = sum(run.outputs for run in runs)
    if len(targets) != outputs:
        raise ArgumentError(f"{outputs} predictions need as many targets, not {len(targets)}")
    check_tokens(targets, config.n_outputs)


def _is_tree(parents: Sequence[int], outputs: int) -> bool:
    return len(parents) + 1 == outputs < 64 and all(0 <= parent <= i for i, parent in enumerate(parents))


def check_runs(runs: Sequence[Run], config: GPTConfig) -> None:
    """Every engine calls this first, so that no input can lead a kernel outside an array."""
    if len(runs) > 1:
        caches = [id(run.cache) for run in runs if run.cache is not None]
        if len(set(caches)) < len(caches):
            raise ArgumentError("two runs in one call cannot share a cache")
    for run in runs:
        count = len(run.tokens)
        start = run.cache.length if run.cache else 0
        room = min(run.cache.capacity, config.context_length) if run.cache else config.context_length
        if not 0 <= start < start + count <= room:
            raise ArgumentError(f"cannot run {count} tokens after {start} in a window of {room}")
        if not 0 <= run.outputs <= count:
            raise ArgumentError(f"cannot make {run.outputs} predictions from {count} tokens")
        if run.parents and not _is_tree(run.parents, run.outputs):
            raise ArgumentError("a tree has under 64 outputs, and each but the first has an earlier parent")
        check_tokens(run.tokens, config.vocab_size)
