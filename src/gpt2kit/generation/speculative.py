"""Speculative decoding: draft several tokens cheaply, and verify them all in one pass over the weights.

A draft token is accepted only if it is the very token that the engine samples there, so drafts change
the speed and never the text. They come from the engine's draft model, if it has one, and from prompt
lookup, which copies what followed the last few tokens earlier in the text.
"""

import math

from gpt2kit.engines.protocol import Engine
from gpt2kit.generation.sequence import SequenceState

# Tokens to draft for each length of n-gram: the longer the text has repeated itself, the likelier it goes on.
_LOOKUP_LENGTHS = {4: 7, 2: 3, 1: 1}
_LONGEST_DRAFT = 23
_DRAFT_COST = 0.22  # of a step, for its weights
_PRIOR_ACCEPTANCE = 0.97  # the acceptance rate assumed of a new model
_PRIOR_TOKENS = 10  # and how many observed tokens that is worth
# How much of what was seen still counts after a step. It decays without drafts too, so they get another try.
_DECAY = 0.98
_IDLE_DECAY = 0.999


def prompt_lookup(sequence: SequenceState, limit: int) -> list[int]:
    """At most `limit` tokens that followed the last n-gram when it last stood in the window."""
    if limit > 0:
        window = sequence.tokens[sequence.window_start :]
        size, spelled = window.itemsize, window.tobytes()
        for ngram, count in _LOOKUP_LENGTHS.items():
            at = spelled.rfind(spelled[-ngram * size :], 0, -size)
            if at >= 0 and at % size == 0:
                return window[at // size + ngram :][: min(count, limit)].tolist()
    return []


def _lookup_drafts(engine: Engine, sequences: list[SequenceState]) -> list[list[int]]:
    """Drafts by prompt lookup, in the rows that a pass has to spare."""
    spare = engine.free_rows // len(sequences) - 1
    return [prompt_lookup(sequence, min(spare, sequence.room)) if spare > 0 else [] for sequence in sequences]


class SpeculativeDecoder:
    """Advances sequences as fast as drafting allows. It learns the draft model's acceptance rate."""

    def __init__(self, engine: Engine, enabled: bool = True) -> None:
        self.engine = engine
        self._enabled = enabled
        self._weight_bytes = 4 * engine.config.n_parameters
        self._accepted = self._rejected = 0.0

    def advance(self, sequences: list[SequenceState]) -> None:
        """Adds one token or more to each sequence."""
        if not self._enabled:
            self._verify(self.engine, sequences, [[] for _ in sequences])
            return
        room = max(sequence.room for sequence in sequences)
        is_ready = room > 0 and all(sequence.unread == 1 for sequence in sequences)
        draft_model = self.engine.draft(room) if is_ready else None
        if draft_model is None or not (length := self._best_length(draft_model, sequences)):
            self._verify(self.engine, sequences, _lookup_drafts(self.engine, sequences))
            self._decay(_IDLE_DECAY)
            return
        self._decay(_DECAY)
        drafts = self._draft(draft_model, sequences, length)
        accepted = self._verify(self.engine, sequences, drafts)
        self._accepted += sum(accepted)
        self._rejected += sum(count < len(draft) for count, draft in zip(accepted, drafts, strict=True))

    def _verify(self, engine: Engine, sequences: list[SequenceState], drafts: list[list[int]]) -> list[int]:
        """One pass, which adds a token or more to each sequence. Gives how much of each draft it accepted."""
        runs = [sequence.verify(draft) for sequence, draft in zip(sequences, drafts, strict=True)]
        predictions = engine.logits(runs, sequences[0].request.vocabulary)
        first, accepted = 0, []
        for sequence, draft in zip(sequences, drafts, strict=True):
            accepted.append(sequence.accept(predictions[first : first + len(draft) + 1], draft))
            first += len(draft) + 1
        return accepted

    def _decay(self, factor: float) -> None:
        self._accepted *= factor
        self._rejected *= factor

    def _draft(self, draft_model: Engine, sequences: list[SequenceState], length: int) -> list[list[int]]:
        """The draft model reads the engine's own KV caches; what it adds to them is rolled back."""
        starts = [len(sequence.tokens) for sequence in sequences]
        ends = [start + min(length, sequence.room) for sequence, start in zip(sequences, starts, strict=True)]
        for _ in range(length):  # a pass adds a token or more, unless every token is banned
            if not (behind := [s for s, end in zip(sequences, ends, strict=True) if len(s.tokens) < end]):
                break
            self._verify(draft_model, behind, _lookup_drafts(draft_model, behind))
        drafts = [sequence.rollback(start) for sequence, start in zip(sequences, starts, strict=True)]
        return [tokens[: sequence.room] for sequence, tokens in zip(sequences, drafts, strict=True)]

    def _best_length(self, draft_model: Engine, sequences: list[SequenceState]) -> int:
        """The draft length that gives most tokens for the time; 0 where drafting does not pay."""
        observed = self._accepted + self._rejected
        acceptance = (self._accepted + _PRIOR_ACCEPTANCE * _PRIOR_TOKENS) / (observed + _PRIOR_TOKENS)
        # Time is counted in readings of the weights. Every pass also reads the caches, a draft at half size.
        count = len(sequences)
        attention = sum(self.engine.cache_bytes(s.cache.length + 1) for s in sequences) / self._weight_bytes
        per_draft_token = _DRAFT_COST * _pass_cost(count, draft_model.free_rows) + attention / 2
        best = 0
        best_rate = expected_tokens = 0.0
        for length in range(min(_LONGEST_DRAFT, max(sequence.room for sequence in sequences)) + 1):
            expected_tokens += acceptance**length
            verification = _pass_cost(count * (length + 1), self.engine.free_rows) + attention
            rate = expected_tokens / (length * per_draft_token + verification)
            if rate < best_rate:
                break
            best, best_rate = length, rate
        return best


def _pass_cost(rows: int, free_rows: int) -> float:
    """Level while memory is the limit, then in proportion to the rows."""
    return math.cbrt(1 + (rows / (1.2 * free_rows)) ** 3)
