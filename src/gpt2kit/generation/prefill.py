"""What every way of decoding starts with: a prompt, and a KV cache to fill with it."""

from array import array

from gpt2kit.engines.prefix_cache import Match, PrefixCache
from gpt2kit.engines.protocol import Engine, KVCache, Run
from gpt2kit.errors import Error
from gpt2kit.generation.logprobs import Logprob
from gpt2kit.generation.request import Output


class PromptState:
    """What the scheduler runs: one prompt, on its way to some of a request's outputs.

    It has a KV cache between `start` and `stop`. One that is stopped early can start again.
    """

    cache: KVCache
    rows = 1  # of a decoding step's batch

    def __init__(self, engine: Engine, outputs: list[Output]) -> None:
        self.engine = engine
        self.outputs = outputs
        self.request = outputs[0].request
        self.options = self.request.options
        self.tokens = array("i", outputs[0].prompt)
        self.prompt_length = len(self.tokens)
        self.window_start = 0  # the place in `tokens` of the cache's first token
        # The last new token is never run, so it needs no place.
        longest = self.prompt_length + max(0, self.options.max_new_tokens - 1)
        self.capacity = min(longest, engine.config.context_length)
        self.reserved_bytes = engine.cache_bytes(self.capacity)  # the most that its KV caches can take
        self.is_started = False
        self._prompt_logprobs: list[Logprob] = []
        self._top: int | None = None  # alternatives for each token of the prompt; None if it is not scored
        if self.request.score_prompt:
            self._top = min(self.options.logprobs or 0, engine.config.vocab_size)
            for output in outputs:
                output.prompt_logprobs = self._prompt_logprobs

    @property
    def is_finished(self) -> bool:
        return self.outputs[0].finish_reason is not None

    @property
    def unread(self) -> int:
        """Tokens that are not in the cache. The prefill leaves one, to predict the next from."""
        return len(self.tokens) - self.window_start - self.cache.length

    @property
    def needs_scoring(self) -> bool:
        return self._top is not None and len(self._prompt_logprobs) < self.prompt_length - 1

    def packed(self) -> bytes:
        """The tokens in the window, as the prefix cache takes them."""
        return self.tokens[self.window_start :].tobytes()

    def find_prefix(self, prefix_cache: PrefixCache) -> Match:
        return prefix_cache.match(
            self.packed(), self._top if self.needs_scoring else None, self.request.owner
        )

    def start(self, prefix_cache: PrefixCache, match: Match) -> None:
        # The last token of the match is run again, because what it predicts is not in the KV cache.
        cached = max(0, match.length - 1)
        self.cache = prefix_cache.fork(match, cached, self.capacity)
        self.is_started = True
        if self.needs_scoring:
            self._prompt_logprobs[:] = match.logprobs[:cached]
        for output in self.outputs:
            if not output.pieces:
                output.cached_tokens = cached

    def prefill(self, count: int, outputs: int = 0) -> Run:
        """The run that puts the next `count` tokens in the KV cache."""
        first = self.window_start + self.cache.length
        return Run(self.cache, self.tokens[first : first + count].tolist(), outputs)

    def prefill_and_score(self, count: int) -> None:
        """Runs the next `count` tokens, and notes the log-probability of the token after each."""
        first = self.cache.length + 1
        targets = self.tokens[first : first + count].tolist()
        scores = self.engine.score([self.prefill(count, outputs=count)], targets, self._top or 0)
        rows = zip(
            scores.logprobs.tolist(), scores.top_ids.tolist(), scores.top_logprobs.tolist(), strict=True
        )
        for token, (logprob, top_ids, top_logprobs) in zip(targets, rows, strict=True):
            self._prompt_logprobs.append(
                Logprob(token, logprob, list(zip(top_ids, top_logprobs, strict=True)))
            )

    def share(self, prefix_cache: PrefixCache) -> None:
        """Offers what has been computed so far to other prompts."""
        text = self.tokens[self.window_start : self.window_start + self.cache.length].tobytes()
        top = None if self.window_start else self._top  # the logprobs belong to the first window
        prefix_cache.store(text, self.cache, top, tuple(self._prompt_logprobs), self.request.owner)

    def stop(self, prefix_cache: PrefixCache) -> None:
        """Gives up the KV cache."""
        if self.is_started:
            self.is_started = False
            self.share(prefix_cache)
            del self.cache

    def fail(self, error: Error) -> None:
        for output in self.outputs:
            output.fail(error)
