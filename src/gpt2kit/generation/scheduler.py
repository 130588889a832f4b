"""The one generation loop, with continuous batching: sequences may join and leave between any two steps."""

from collections import deque
from functools import cached_property

from gpt2kit.generation.sequence import Logprob, SequenceState
from gpt2kit.generation.speculative import SpeculativeDecoder

_PREFILL_TOKENS = 1024


class Scheduler:
    """For one thread at a time. After a step raises, cancel the sequences that are `running`."""

    def __init__(self, decoder: SpeculativeDecoder, prefill_tokens: int = _PREFILL_TOKENS) -> None:
        """A step reads at most `prefill_tokens` tokens of prompts, or twice that if none is generating."""
        self._decoder, self._engine, self._prefill_tokens = decoder, decoder.engine, prefill_tokens
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []

    def __bool__(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: SequenceState) -> None:
        self.waiting.append(sequence)

    def cancel(self, sequence: SequenceState) -> None:
        for place in (self.running, self.waiting):
            if sequence in place:
                place.remove(sequence)
        sequence.release()

    def step(self) -> list[SequenceState]:
        """Reads prompts and draws tokens. Gives the sequences that have new pieces or have finished."""
        if self.waiting:
            self._admit()
        ready = self._prefill()
        for sequence in ready:
            if not sequence.options.max_new_tokens:
                sequence.finish_reason = "length"
        if drawing := [sequence for sequence in ready if not sequence.finish_reason]:
            self._decoder.advance(drawing)
        for sequence in drawing:
            sequence.publish()
        for sequence in ready:
            if sequence.finish_reason:
                self.running.remove(sequence)
                sequence.release()
        return ready

    @cached_property
    def _cache_budget(self) -> int:
        return self._engine.available_bytes() // 2

    def _admit(self) -> None:
        engine = self._engine
        if len(self.running) >= engine.max_batch:
            return
        used = sum(engine.cache_bytes(sequence.cache.capacity) for sequence in self.running)
        while self.waiting and len(self.running) < engine.max_batch:
            used += engine.cache_bytes(self.waiting[0].cache_capacity(engine))
            if self.running and used > self._cache_budget:
                break
            self.running.append(self.waiting.popleft())
            self.running[-1].start(engine, self._decoder.vocabulary)

    def _prefill(self) -> list[SequenceState]:
        """Gives the sequences that can draw a token now; the pass that does so reads their last tokens."""
        reading = [sequence for sequence in self.running if sequence.unread > 1]
        if not reading:
            return self.running.copy()
        ready = [sequence for sequence in self.running if sequence.unread == 1]
        rows = self._prefill_tokens * (1 if ready else 2)
        reading.sort(key=lambda sequence: sequence.unread > self._prefill_tokens)  # short prompts first
        for sequence in reading:
            if rows <= 0:
                break
            count = min(rows, sequence.unread - 1)
            is_whole, rows = count == sequence.unread - 1, rows - count
            if sequence.prompt_logprobs is not None and not sequence.pieces:
                sequence.prompt_logprobs += self._score(sequence, count)
            elif not is_whole:
                self._engine.logits([sequence.prefill(count)])
            if is_whole:
                ready.append(sequence)
        return ready

    def _score(self, sequence: SequenceState, count: int) -> list[Logprob]:
        first = sequence.cache.length + 1
        targets = sequence.tokens[first : first + count].tolist()
        top = min(sequence.options.logprobs or 0, self._engine.config.vocab_size)
        scores = self._engine.score([sequence.prefill(count, outputs=count)], targets, top)
        tops = zip(scores.top_ids.tolist(), scores.top_logprobs.tolist(), strict=True)
        rows = zip(targets, scores.logprobs.tolist(), tops, strict=True)
        return [Logprob(token, logprob, list(zip(*likely, strict=True))) for token, logprob, likely in rows]
