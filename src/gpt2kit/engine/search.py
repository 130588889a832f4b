"""Beam search and `choices`, which weigh several continuations of one prompt before they give any text."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from gpt2kit.backends.protocol import Chunk, Floats, Ids
from gpt2kit.engine.block_manager import KVCache, Prefix, PrefixCache
from gpt2kit.engine.decoding import Generation, Sampler
from gpt2kit.engine.outputs import Logprob, Output, log_softmax, top_k
from gpt2kit.engine.request import Request
from gpt2kit.engine.scheduler import Engine
from gpt2kit.errors import ArgumentError
from gpt2kit.kernels.sampling import sample_token

_TOKENS_AT_ONCE = 64  # of choices, in one step


class Search(Generation):
    """Its continuations are forks of the prompt's KV cache. Its outputs get all their tokens at the end."""

    def chunks(self) -> list[Chunk]:
        """What to run in this step. The first step's chunk ends the prefill."""
        raise NotImplementedError

    def accept(self, logprobs: list[Floats]) -> None:
        """Takes a row of log-probabilities for each output of those chunks."""
        raise NotImplementedError

    @classmethod
    def advance(cls, sequences: "list[Search]") -> None:
        """The searches share one pass. The scheduler limits their rows, and so their logits' memory."""
        engine = sequences[0].engine
        chunks = {search: search.chunks() for search in sequences}
        batch = [chunk for own in chunks.values() for chunk in own]
        with engine.blocks.appending(batch):
            rows = iter(engine.backend.logits(batch))
        for search, own in chunks.items():
            count, vocabulary = sum(chunk.outputs for chunk in own), search.request.vocabulary
            logprobs = [log_softmax(next(rows)[:vocabulary]) for _ in range(count)]
            if any(np.isnan(row[0]) for row in logprobs):
                search.fail(search.request.processors.failure(all_banned=False))
            else:
                search.accept(logprobs)


@dataclass
class _Beam:
    tokens: Ids  # the prompt's and the new ones
    score: np.float32  # the sum of the new tokens' log-probabilities
    text: bytes  # of the new tokens
    logprobs: list[Logprob]  # if the options ask


class BeamSearch(Search):
    """Keeps the `num_beams` likeliest texts, extends each by every token, and keeps the best again.

    Each step runs the last token of every beam, in a KV cache of its own. It ranks and stops as transformers
    does with `early_stopping=False`, and so finds the same texts.
    """

    def __init__(self, engine: Engine, request: Request, outputs: list[Output]) -> None:
        super().__init__(engine, request, outputs)
        self.rows = self.options.num_beams
        self.reserved_bytes += self.rows * engine.blocks.bytes_for(self.options.max_new_tokens)
        self._stops = [stop.encode(errors="replace") for stop in self.options.stop]
        self._running: list[tuple[_Beam, KVCache]] = []  # likeliest first

    def start(self, prefix: Prefix | None, length: int) -> None:
        super().start(prefix, length)
        self._running = [(_Beam(np.array(self.tokens), np.float32(0), b"", []), self.cache)]
        self._finished: list[_Beam] = []  # best first

    def stop(self, prefix_cache: PrefixCache) -> None:
        self._running = []
        super().stop(prefix_cache)

    def chunks(self) -> list[Chunk]:
        return [Chunk(cache, beam.tokens[cache.length :].tolist()) for beam, cache in self._running]

    def accept(self, logprobs: list[Floats]) -> None:
        width = self.options.num_beams
        extended: list[tuple[_Beam, int]] = []
        for place, (beam, parent) in enumerate(self._candidates(logprobs)):
            if not self._has_ended(beam):
                extended.append((beam, parent))
            elif place < width:
                self._finished.append(beam)
            if len(extended) == width:
                break
        self._finished = sorted(self._finished, key=self._rank, reverse=True)[:width]
        rank_to_beat = self._rank(self._finished[-1]) if len(self._finished) == width else -np.inf
        if extended and self._rank(extended[0][0]) > rank_to_beat:
            self._continue(extended)
        else:
            self._publish()

    def _candidates(self, logprobs: list[Floats]) -> list[tuple[_Beam, int]]:
        """The likeliest ways to add a token to a beam, each with the place of that beam."""
        request = self.request
        scores = np.empty((len(logprobs), request.vocabulary), np.float32)
        for (beam, _), row, totals in zip(self._running, logprobs, scores, strict=True):
            edited = request.processors.apply(row, beam.tokens, len(beam.tokens) - self.prompt_length)
            np.add(edited, beam.score, out=totals)
        # Enough that `num_beams` go on even if every end token is among them.
        count = self.options.num_beams * max(2, 1 + len(request.end_ids))
        candidates = []
        for place in top_k(scores.ravel(), count).tolist():
            parent, token = divmod(place, request.vocabulary)
            if scores[parent, token] > -np.inf:
                beam = self._extend(self._running[parent][0], token, scores[parent, token], logprobs[parent])
                candidates.append((beam, parent))
        return candidates

    def _extend(self, beam: _Beam, token: int, score: np.float32, row: Floats) -> _Beam:
        top = self.options.logprobs
        logprobs = [] if top is None else [*beam.logprobs, Logprob.from_row(row, token, top)]
        text = beam.text + self.request.token_bytes(token)
        return _Beam(np.append(beam.tokens, np.int32(token)), score, text, logprobs)

    def _has_ended(self, beam: _Beam) -> bool:
        return (
            len(beam.tokens) == self.prompt_length + self.options.max_new_tokens
            or beam.tokens[-1] in self.request.end_ids
            or any(stop in beam.text for stop in self._stops)
        )

    def _rank(self, beam: _Beam) -> float:
        """Every token lowers the score, so it is divided by a power of the length."""
        return float(beam.score) / (len(beam.tokens) - self.prompt_length) ** self.options.length_penalty

    def _continue(self, extended: list[tuple[_Beam, int]]) -> None:
        """A beam's first child takes over its KV cache, and the others fork it."""
        running = []
        taken = set()
        for beam, parent in extended:
            _, cache = self._running[parent]
            if parent in taken:
                cache = self.engine.blocks.fork(cache, cache.length)
            running.append((beam, cache))
            taken.add(parent)
        self._running = running

    def _publish(self) -> None:
        if not self._finished:
            self.fail(self.request.processors.failure(all_banned=True))
        elif len(self._finished) < len(self.outputs):
            self.fail(
                ArgumentError(f"the beams found {len(self._finished)} texts: lower num_return_sequences")
            )
        else:
            for output, beam in zip(self.outputs, self._finished, strict=False):
                for place, token in enumerate(beam.tokens[self.prompt_length :].tolist()):
                    output.append(token, beam.logprobs[place] if beam.logprobs else None)


@dataclass
class _Choice:
    text: str
    tokens: list[int]
    score: float = 0.0  # the sum of the log-probabilities of its tokens so far
    logprobs: list[Logprob] = field(default_factory=list)  # if the options ask


class ChoiceSearch(Search):
    """Makes the text one of a few strings.

    To choose a token at a time would favour a choice that starts well and ends badly. So each whole choice is
    scored after the prompt, and the scores are treated as logits: greedy decoding takes the likeliest choice,
    and sampling draws one in proportion to its probability.

    The first step scores every choice's first token. Each later one scores the rest of a few choices.
    """

    def __init__(self, engine: Engine, request: Request, outputs: list[Output]) -> None:
        super().__init__(engine, request, outputs)
        later_tokens = [len(tokens) - 1 for tokens in self.request.choices.values() if len(tokens) > 1]
        self.rows = max(1, min(sum(later_tokens), _TOKENS_AT_ONCE))
        forks = min(len(later_tokens), _TOKENS_AT_ONCE)
        self.reserved_bytes += forks * engine.blocks.bytes_for(max(later_tokens, default=0))

    def start(self, prefix: Prefix | None, length: int) -> None:
        super().start(prefix, length)
        self._choices = [_Choice(text, tokens) for text, tokens in self.request.choices.items()]
        self._waiting = deque(choice for choice in self._choices if len(choice.tokens) > 1)
        self._running: list[_Choice] = []  # the choices that this step scores, once they have left `_waiting`

    def chunks(self) -> list[Chunk]:
        if self.unread:
            return [self.chunk(self.unread, outputs=1)]
        self._running = []
        chunks: list[Chunk] = []
        while self._waiting and sum(chunk.outputs for chunk in chunks) < _TOKENS_AT_ONCE:
            self._running.append(self._waiting.popleft())
            tokens = self._running[-1].tokens[:-1]
            cache = self.engine.blocks.fork(self.cache, self.prompt_length)
            chunks.append(Chunk(cache, tokens, len(tokens)))
        return chunks

    def accept(self, logprobs: list[Floats]) -> None:
        rows = iter(logprobs)
        if not self._running:
            self._score(self._choices, 0, next(rows))
        for choice in self._running:
            for place in range(1, len(choice.tokens)):
                self._score([choice], place, next(rows))
        if not self._waiting:
            self._publish()

    def _score(self, choices: list[_Choice], place: int, row: Floats) -> None:
        """Adds the token at `place` to the score of choices that are alike up to there."""
        before = np.array([*self.tokens, *choices[0].tokens[:place]], np.int32)
        edited = self.request.processors.apply(row, before, place)
        likeliest = Logprob.from_row(row, 0, self.options.logprobs or 0).top
        for choice in choices:
            token = choice.tokens[place]
            choice.score += float(edited[token])
            if self.options.logprobs is not None:
                choice.logprobs.append(Logprob(token, float(row[token]), likeliest))

    def _publish(self) -> None:
        least = self.options.min_new_tokens
        allowed = [
            choice for choice in self._choices if choice.score > -np.inf and len(choice.tokens) >= least
        ]
        if not allowed:
            self.fail(self.request.processors.failure(all_banned=True))
            return
        scores = np.array([choice.score for choice in allowed], np.float32)
        for output in self.outputs:
            choice = allowed[sample_token(Sampler(self.request, output).params(0), scores)]
            output.finish_with(choice.text, choice.tokens, choice.logprobs)
