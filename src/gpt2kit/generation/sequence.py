"""One prompt on its way to a completion."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpt2kit.engines.protocol import Engine, KVCache, Logits, Run
from gpt2kit.errors import ArgumentError
from gpt2kit.generation.options import Options
from gpt2kit.generation.sampling import Sampler
from gpt2kit.generation.text import TextStream
from gpt2kit.tokenizer import Tokenizer

Prompt = str | Sequence[int]


class Logprob(NamedTuple):
    """A token's natural-log probability under the model, before any sampling option."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, likeliest first


@dataclass(frozen=True)
class Completion:
    text: str  # without the prompt, an end-of-text token that ended it, or a stop string
    tokens: list[int]
    finish_reason: str  # "length" or "stop"
    logprobs: list[Logprob] | None = None  # if asked for; the end-of-text token has one too


def _logprob(logits: Logits, token: int, top: int) -> Logprob:
    shifted = logits.values - logits.values.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = min(top, len(logprobs))
    likely = np.flatnonzero(logprobs >= np.partition(logprobs, -top)[-top]) if top else np.empty(0, int)
    likely = likely[np.argsort(-logprobs[likely], kind="stable")[:top]]
    return Logprob(token, float(logprobs[token]), [(int(i), float(logprobs[i])) for i in likely])


class SequenceState:
    """`tokens` may run ahead while a step is under way; `publish` decides which of them count."""

    sampler: Sampler
    cache: KVCache

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        tokenizer: Tokenizer,
        choice: int = 0,
        score_prompt: bool = False,
    ) -> None:
        """`prompt` is from `LanguageModel.prompt_tokens`. Each `choice` of one seed has its own text."""
        self.options, self.choice, self._tokenizer = options, choice, tokenizer
        self.tokens, self.prompt_length = array("i", prompt), len(prompt)
        self.pieces: list[str] = []  # the text so far: a piece, perhaps empty, for each token drawn
        self.logprobs: list[Logprob] = []  # one for each piece, if the options ask
        self.prompt_logprobs: list[Logprob] | None = [] if score_prompt else None  # all but the first token's
        self.finish_reason: str | None = None
        self.window_start = 0  # the place in `tokens` of the cache's first token
        self._text = TextStream(options.stops)

    def cache_capacity(self, engine: Engine) -> int:
        return min(self.prompt_length + max(0, self.options.max_new_tokens - 1), engine.config.context_length)

    def start(self, engine: Engine, vocabulary: int) -> None:
        self.sampler = Sampler(self.options, vocabulary, self.choice)
        self.cache = engine.new_cache(self.cache_capacity(engine))

    def release(self) -> None:
        for name in ("cache", "sampler"):
            vars(self).pop(name, None)

    @property
    def unread(self) -> int:
        """Tokens that are not in the cache: one, once the prompt has been read."""
        return len(self.tokens) - self.window_start - self.cache.length

    @property
    def room(self) -> int:
        """How many draft tokens could be of use, within the window and `max_new_tokens`."""
        wanted = self.prompt_length + self.options.max_new_tokens - 1
        return min(wanted, self.window_start + self.cache.capacity) - len(self.tokens)

    def prefill(self, count: int, outputs: int = 0) -> Run:
        """The run that puts the next `count` tokens of the prompt in the KV cache."""
        first = self.window_start + self.cache.length
        return Run(self.cache, self.tokens[first : first + count].tolist(), outputs)

    def verify(self, draft: list[int]) -> Run:
        """The run that predicts the next token, and the one after each draft token."""
        unread = self.tokens[self.window_start + self.cache.length :].tolist()
        sampler, outputs = self.sampler, len(draft) + 1
        if self.options.logprobs is not None:  # these need every logit
            return Run(self.cache, unread + draft, outputs)
        draws = sampler.params(len(self.tokens) - self.prompt_length, outputs)
        return Run(self.cache, unread + draft, outputs, sampler.top_k, draws)

    def accept(self, predictions: list[Logits], draft: list[int]) -> int:
        """Adds the tokens that `verify(draft)` led to. Gives how many draft tokens were accepted."""
        accepted = 0
        for logits in predictions:
            token = self.sampler.draw(logits, len(self.tokens) - self.prompt_length)
            self.tokens.append(token)
            self.sampler.count(token, 1)
            if self.options.logprobs is not None:
                self.logprobs.append(_logprob(logits, token, self.options.logprobs))
            if accepted == len(draft) or token != draft[accepted]:
                break
            accepted += 1
        self.cache.length = len(self.tokens) - 1 - self.window_start
        return accepted

    def rollback(self, length: int) -> list[int]:
        """Cuts `tokens` to `length`, and gives what was cut."""
        cut = self.tokens[length:].tolist()
        del self.tokens[length:], self.logprobs[length - self.prompt_length :]
        for token in cut:
            self.sampler.count(token, -1)
        self.cache.length = min(self.cache.length, length - 1 - self.window_start)
        return cut

    def publish(self) -> None:
        """Turns the new tokens into text, up to the first that ends the sequence."""
        options, tokenizer = self.options, self._tokenizer
        for token in self.tokens[self.prompt_length + len(self.pieces) :]:
            is_end = token == tokenizer.eos_id and not options.ignore_eos
            is_last = is_end or len(self.pieces) + 1 == options.max_new_tokens
            self.pieces.append(self._text.feed(b"" if is_end else tokenizer.token_bytes(token), is_last))
            if is_last or self._text.stopped:
                del self.tokens[self.prompt_length + len(self.pieces) - is_end :]
                del self.logprobs[len(self.pieces) :]
                self.finish_reason = "stop" if is_end or self._text.stopped else "length"
                return
        if len(self.tokens) - self.window_start > self.cache.capacity:
            # Positions are absolute, so a window cannot slide. Rare restarts keep the cost flat.
            self.window_start = len(self.tokens) - max(1, self.cache.capacity * 3 // 4)
            self.cache.length = 0

    def completion(self) -> Completion:
        if self.finish_reason is None:
            raise ArgumentError("the sequence has not finished")
        logprobs = None if self.options.logprobs is None else self.logprobs
        tokens = self.tokens[self.prompt_length :].tolist()
        return Completion("".join(self.pieces), tokens, self.finish_reason, logprobs)
