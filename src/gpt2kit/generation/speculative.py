"""Speculative decoding: draft several tokens cheaply, and verify them all in one pass over the weights.

A draft token is accepted only if it is the very token that the engine samples there, so drafts change
the speed and never the text. They come from the engine's draft model, if it has one. Any other pass, the
draft model's own too, fills its spare rows from prompt lookup and a bigram table (`kernels/draft_tree.py`).
"""

import math
from time import perf_counter

from gpt2kit.engines.protocol import Engine, TreeEngine
from gpt2kit.generation.sequence import NO_DRAFT, SequenceState
from gpt2kit.kernels.draft_tree import MOST_TOKENS, DraftTree

_LONGEST_DRAFT = 23
_ROWS_COST = 0.3  # what an engine's `free_rows` add to a pass of one row
# What is assumed of a new model and machine, until they have been measured.
_PRIOR_DRAFT_COST = 0.2  # of a draft token, beside a pass of the engine
_PRIOR_ACCEPTANCE = 0.97
_PRIOR_TOKENS = 10  # how many observed tokens that acceptance rate is worth
# How much of what was seen still counts after a step. It decays without drafts too, so they get another try.
_DECAY = 0.98
_IDLE_DECAY = 0.999
_TIMING_WEIGHT = 0.1  # of the latest step, in the draft model's cost


class _Verifier:
    """Makes one engine's passes."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._trees = engine if isinstance(engine, TreeEngine) else None

    def look_up_and_verify(self, sequences: list[SequenceState]) -> None:
        """One pass, with drafts in the rows that cost it little."""
        free_rows = self.engine.free_rows
        spare = min(MOST_TOKENS, free_rows * 4 // 3 // len(sequences) - 1)
        drafts = [NO_DRAFT] * len(sequences)
        if spare > 0:
            bigrams = self._trees.bigrams if self._trees else None
            least_chance = _ROWS_COST / free_rows * len(sequences)
            drafts = [sequence.look_up_draft(bigrams, spare, least_chance) for sequence in sequences]
        self.verify(sequences, drafts)

    def verify(self, sequences: list[SequenceState], drafts: list[DraftTree]) -> list[int]:
        """One pass, which adds a token or more to each sequence. Gives how much of each draft it accepted."""
        runs = [sequence.verify(draft) for sequence, draft in zip(sequences, drafts, strict=True)]
        predictions = self.engine.logits(runs, sequences[0].request.vocabulary)
        accepted = []
        for sequence, draft, run in zip(sequences, drafts, runs, strict=True):
            branch = sequence.accept(predictions[: run.outputs], draft)
            del predictions[: run.outputs]
            root = sequence.cache.length - run.outputs
            if self._trees and run.parents and branch:
                self._trees.keep_branch(sequence.cache, root, branch)
            sequence.cache.length = root + len(branch)
            accepted.append(max(0, len(branch) - 1))
        return accepted


class SpeculativeDecoder:
    """Advances sequences as fast as drafting allows. It measures the draft model's cost and acceptance."""

    def __init__(self, engine: Engine, enabled: bool = True) -> None:
        self.engine = engine
        self._enabled = enabled
        self._target = _Verifier(engine)
        self._drafter: _Verifier | None = None
        self._weight_bytes = engine.config.n_parameters * (2 if "16" in engine.precision else 4)
        self._accepted = self._rejected = 0.0
        self._log_cost = 0.0  # of the draft model's measured cost over the assumed one

    def advance(self, sequences: list[SequenceState]) -> None:
        """Adds one token or more to each sequence."""
        if not self._enabled:
            self._target.verify(sequences, [NO_DRAFT] * len(sequences))
            return
        drafter = self._drafter_for(sequences)
        length = self._best_length(drafter, sequences) if drafter else 0
        if not (drafter and length):
            self._target.look_up_and_verify(sequences)
            self._decay(_IDLE_DECAY)
            return

        started = perf_counter()
        drafts = self._draft(drafter, sequences, length)
        drafted = perf_counter()
        accepted = self._target.verify(sequences, drafts)
        measured = (drafted - started) / max(perf_counter() - drafted, 1e-9)

        self._decay(_DECAY)
        lengths = [len(draft.tokens) for draft in drafts]
        self._accepted += sum(accepted)
        self._rejected += sum(count < whole for count, whole in zip(accepted, lengths, strict=True))
        drafting, verifying = self._costs(drafter, sequences, max(1, *lengths))
        error = math.log(max(measured, 1e-9) * verifying / drafting)
        self._log_cost += _TIMING_WEIGHT * min(max(error, -1), 1)  # bounded, as a pause says nothing of cost

    def _drafter_for(self, sequences: list[SequenceState]) -> _Verifier | None:
        """The draft model, if there is one and the sequences are ready for it."""
        if any(sequence.unread > 1 for sequence in sequences) or not any(s.room for s in sequences):
            return None
        if self._drafter is None and (model := self.engine.draft(max(s.remaining for s in sequences))):
            self._drafter = _Verifier(model)
        return self._drafter

    def _decay(self, factor: float) -> None:
        self._accepted *= factor
        self._rejected *= factor
        self._log_cost *= factor

    def _draft(self, drafter: _Verifier, sequences: list[SequenceState], length: int) -> list[DraftTree]:
        """The draft model reads the engine's own KV caches; what it adds to them is rolled back."""
        starts = [len(sequence.tokens) for sequence in sequences]
        ends = [start + min(length, sequence.room) for sequence, start in zip(sequences, starts, strict=True)]
        for _ in range(length):  # a pass adds a token or more, unless every token is banned
            if not (behind := [s for s, end in zip(sequences, ends, strict=True) if len(s.tokens) < end]):
                break
            drafter.look_up_and_verify(behind)
        drafts = [
            sequence.rollback(start)[: sequence.room]
            for sequence, start in zip(sequences, starts, strict=True)
        ]
        return [DraftTree(tokens, list(range(len(tokens)))) for tokens in drafts]

    def _best_length(self, drafter: _Verifier, sequences: list[SequenceState]) -> int:
        """The draft length that gives most tokens for the time; 0 where drafting does not pay."""
        observed = self._accepted + self._rejected
        acceptance = (self._accepted + _PRIOR_ACCEPTANCE * _PRIOR_TOKENS) / (observed + _PRIOR_TOKENS)
        best = 0
        best_rate = expected_tokens = 0.0
        for length in range(min(_LONGEST_DRAFT, max(sequence.room for sequence in sequences)) + 1):
            expected_tokens += acceptance**length
            rate = expected_tokens / sum(self._costs(drafter, sequences, length))
            if rate < best_rate:
                break
            best, best_rate = length, rate
        return best

    def _costs(self, drafter: _Verifier, sequences: list[SequenceState], length: int) -> tuple[float, float]:
        """The time to draft `length` tokens a sequence, and to verify them, in readings of the weights."""
        count = len(sequences)
        caches = sum(self.engine.cache_bytes(s.cache.length + 1) for s in sequences) / self._weight_bytes
        per_token = _PRIOR_DRAFT_COST * _pass_cost(count, drafter.engine.free_rows) + caches / 2
        verifying = _pass_cost(count * (length + 1), self.engine.free_rows) + caches
        return length * per_token * math.exp(self._log_cost), verifying


def _pass_cost(rows: int, free_rows: int) -> float:
    """Level while memory is the limit, then in proportion to the rows."""
    return (1 + (rows / free_rows) ** 5) ** (1 / 5)
