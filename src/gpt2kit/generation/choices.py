"""`choices`: the text is one of a few strings.

To choose a token at a time would favour a choice that starts well and ends badly. So each whole choice is
scored after the prompt, and the scores are treated as logits: greedy decoding takes the likeliest choice,
and sampling draws one in proportion to its probability.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from gpt2kit.engines.prefix_cache import Match, PrefixCache
from gpt2kit.engines.protocol import Engine, Floats, Run
from gpt2kit.generation.logprobs import Logprob
from gpt2kit.generation.request import Output
from gpt2kit.generation.search import Search
from gpt2kit.kernels.sampling import sample_token

_TOKENS_AT_ONCE = 64  # of choices, in one step


@dataclass
class _Choice:
    text: str
    tokens: list[int]
    score: float = 0.0  # the sum of the log-probabilities of its tokens so far
    logprobs: list[Logprob] = field(default_factory=list)  # if the options ask


class ChoiceSearch(Search):
    """The first step scores every choice's first token. Each later one scores the rest of a few choices."""

    def __init__(self, engine: Engine, outputs: list[Output]) -> None:
        super().__init__(engine, outputs)
        later_tokens = [len(tokens) - 1 for tokens in self.request.choices.values() if len(tokens) > 1]
        self.rows = max(1, min(sum(later_tokens), _TOKENS_AT_ONCE))
        forks = min(len(later_tokens), _TOKENS_AT_ONCE)
        self.reserved_bytes += forks * engine.cache_bytes(max(later_tokens, default=0))
        self._choices: list[_Choice] = []
        self._waiting: deque[_Choice] = deque()  # have more than one token
        self._running: list[_Choice] = []

    def start(self, prefix_cache: PrefixCache, match: Match) -> None:
        super().start(prefix_cache, match)
        self._choices = [_Choice(text, tokens) for text, tokens in self.request.choices.items()]
        self._waiting = deque(choice for choice in self._choices if len(choice.tokens) > 1)
        self._running = []

    def runs(self) -> list[Run]:
        if self.unread:
            return [self.prefill(self.unread, outputs=1)]
        self._running = []
        runs: list[Run] = []
        while self._waiting and sum(run.outputs for run in runs) < _TOKENS_AT_ONCE:
            self._running.append(self._waiting.popleft())
            tokens = self._running[-1].tokens[:-1]
            cache = self.engine.fork(self.cache, self.prompt_length, self.prompt_length + len(tokens))
            runs.append(Run(cache, tokens, len(tokens)))
        return runs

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
        for choice in choices:
            choice.score += float(edited[choice.tokens[place]])
            if self.options.logprobs is not None:
                choice.logprobs.append(Logprob.from_row(row, choice.tokens[place], self.options.logprobs))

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
            choice = allowed[sample_token(self.request.sampler(output.index).params(0), scores)]
            output.finish_with(choice.text, choice.tokens, choice.logprobs)
