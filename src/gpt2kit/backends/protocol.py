"""All that the engine asks of a backend.

A backend does arithmetic and makes no decisions. It is given a batch of chunks, each some new tokens of one
sequence, and has one method for each kind of result. It owns the memory of the KV cache's pages, but which
sequence has which page is up to the engine's block manager.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2kit.config import GPTConfig
from gpt2kit.kernels.draft_tree import History
from gpt2kit.kernels.sampling import LogitEdits, SamplingParams

Floats = NDArray[np.float32]
Ids = NDArray[np.int32]


@dataclass(eq=False)
class BlockTable:
    """Where one sequence's keys and values are: position `i` lies in page `pages[i // page_size]`."""

    pages: list[int]
    length: int = 0  # how many positions are filled


class Chunk(NamedTuple):
    """New tokens for one sequence. Their keys and values are written after those in its cache."""

    cache: BlockTable | None  # None: the tokens are a whole sequence, whose keys and values are not kept
    tokens: Sequence[int]
    outputs: int = 1  # how many of the last tokens need a result; 0 only fills the cache
    # Makes the outputs a tree of draft tokens, whose root is the first. Each of the others follows the
    # earlier output that is listed here, and sees only its own branch.
    parents: Sequence[int] = ()


class Sampling(NamedTuple):
    """How to choose the token after one output."""

    params: SamplingParams
    edits: LogitEdits | None = None
    wants_logits: bool = False
    history: History = History()  # where a backend may note its prediction, to guide this text's drafts


class Sample(NamedTuple):
    token: int  # -1 if there can be none: the logits are all banned, or are not numbers
    logits: Floats | None = None  # if they were wanted: the model's own, before any edit


class Scores(NamedTuple):
    """Natural-log probabilities, with a row for each output."""

    logprobs: Floats  # [rows], of the targets
    top_ids: Ids  # [rows, top], likeliest first; of equals, the lowest id
    top_logprobs: Floats  # [rows, top]
    group_logprobs: Floats  # [rows, groups], of all a group's tokens together
    entropies: Floats  # [rows], of the whole prediction


class PageCopy(NamedTuple):
    source: int
    target: int
    positions: int  # only this many of the first are needed


class Backend(Protocol):
    """Takes any number of chunks, in bounded working memory, and gives results in their outputs' order.

    It checks nothing and is for one thread at a time: call it inside `BlockManager.appending`.
    """

    config: GPTConfig
    precision: str
    device: str
    weight_bytes: int  # that one pass reads
    max_batch: int  # more sequences than this in one step gain nothing
    memory_bound_rows: int  # a pass of up to this many tokens takes about as long as a pass of one
    prefill_tokens: int  # this many tokens of prompts in one step are enough for full speed
    page_size: int  # positions
    page_bytes: int
    spare_bytes: int  # of free pages that are worth keeping, since new memory is slow to get

    # The model.

    def sample(self, chunks: Sequence[Chunk], sampling: Sequence[Sampling], vocabulary: int) -> list[Sample]:
        """The token that follows each output, from among the first `vocabulary` ids."""

    def logits(self, chunks: Sequence[Chunk]) -> Floats:
        """[outputs, vocab_size], or for a classifier [outputs, labels]."""

    def logprobs(self, chunks: Sequence[Chunk], targets: Sequence[int], top: int, groups: Floats) -> Scores:
        """A few log-probabilities of each output. `groups` is [groups, vocab_size], with 1 for a member."""

    def hidden_states(self, chunks: Sequence[Chunk], layers: Sequence[int]) -> Floats:
        """[outputs, layers, emb_dim], for chunks with no cache. Layer `n_layers` is after the final norm."""

    has_single_blocks: bool = False  # whether `next_hidden_states` may be called

    def next_hidden_states(self, states: Floats, layer: int) -> Floats:
        """One block: from a whole text's hidden states [tokens, emb_dim] at a layer, those at the next."""
        raise TypeError("this backend runs all its blocks at once")

    # The pages.

    def resize(self, pages: int) -> None:
        """Make the pool of pages this large. The pages that it keeps are unchanged."""

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        """Copy keys and values from some pages to others."""

    def available_bytes(self) -> int:
        """How much more memory the pool could take."""

    # Ways to get several tokens from one step. A backend need have none of them.

    bigrams: NDArray | None = None  # a fixed table for `kernels/draft_tree.py`. With one, chunks may be trees
    is_first_run: bool = False  # what `draft` gives has yet to be made and stored, which takes seconds
    max_steps: int = 1  # that `sample_steps` should be asked for. If it is 1, that must not be called

    def draft(self, tokens: int | None = None) -> "Backend | None":
        """A draft model for speculative decoding: faster, approximate, and on this backend's pages.

        Roll back what it adds to a cache. If it is told how many `tokens` each new text is to have, a backend
        may wait until a draft model is worth the time to make.
        """
        return None

    def move_position(self, cache: BlockTable, source: int, target: int) -> None:
        """Copy one position's keys and values to another, to close the gaps in a tree's accepted branch."""
        raise TypeError("a backend without `bigrams` takes no trees")

    def sample_steps(
        self, chunks: Sequence[Chunk], params: Sequence[Sequence[SamplingParams]], vocabulary: int
    ) -> list[list[int]]:
        """Several decoding steps in a row, each fed the token that the one before sampled.

        A chunk has as many tokens and `params` as it takes steps, but only its first token is read.
        """
        raise TypeError("this backend takes one step at a time")
