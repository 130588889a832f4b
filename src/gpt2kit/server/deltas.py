"""Cutting a request's outputs into deltas, the pieces that a stream sends.

How many tokens a step gives, and to which choices, depends on what other clients are doing. No delta may show
that. So a streamed delta holds exactly one token, and the choices take turns in a fixed order.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import NamedTuple

from gpt2kit.engine.decoding import Generation
from gpt2kit.engine.outputs import Logprob, Output, TextStream
from gpt2kit.engine.request import Request
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.engine_thread import Job
from gpt2kit.tokenizer import Tokenizer

# The choices that take turns all hold their KV caches at once, even in a full batch, so they are limited.
_MOST_INTERLEAVED = 32
_MOST_INTERLEAVED_BYTES = 2**29
_DELTAS_AT_ONCE = 256  # after this many, other clients get a turn on the event loop


class Delta(NamedTuple):
    """A part of one choice's output, or all of it."""

    output: Output
    text: str
    tokens: list[int]
    logprobs: list[Logprob]
    is_first: bool
    finish_reason: str | None


class Deltas(Job):
    """Runs a generation request. Iterating gives lists of deltas, each with whether it is the last.

    Unless `is_streamed`, there is one list, with a delta for each choice.
    """

    def __init__(self, lm: LanguageModel, request: Request, is_streamed: bool) -> None:
        super().__init__()
        self._lm, self._request, self.is_streamed = lm, request, is_streamed
        # For each choice, its output, with the length and the finish reason that it had after the last step.
        # The engine's thread goes on appending to the output, so the event loop reads only that far.
        self._progress: list[tuple[Output, int, str | None]] = [(it, 0, None) for it in request.outputs]
        options = request.options
        if is_streamed and options.num_beams == 1 and not options.choices:  # a search gives whole texts
            longest = min(max(map(len, request.prompts)) + options.max_new_tokens, lm.config.context_length)
            affordable = max(1, _MOST_INTERLEAVED_BYTES // lm.engine.blocks.bytes_for(longest))
            self.interleaved = min(_MOST_INTERLEAVED, affordable)

    def sequences(self) -> Iterator[Generation]:
        return self._lm.sequences(self._request.restarted())

    def record(self, sequence: Generation) -> bool:
        """A choice's first and last tokens go at once."""
        is_urgent = False
        for output in sequence.outputs:
            _, length, finish_reason = self._progress[output.index]
            if not finish_reason and len(output.pieces) >= length:  # a restarted one must first catch up
                self._progress[output.index] = output, len(output.pieces), output.finish_reason
                is_urgent |= bool(output.finish_reason) or (self.is_streamed and not length)
        return is_urgent

    def tokens(self, choice: int) -> list[int]:
        """Of a choice that has finished."""
        return self._progress[choice][0].tokens

    async def __aiter__(self) -> AsyncIterator[tuple[list[Delta], bool]]:
        later = ((choice, 0) for choice in range(len(self._progress)))
        turns = deque(islice(later, self.interleaved))  # each is a choice, and where its next delta starts
        deltas: list[Delta] = []
        while turns:
            choice, start = turns[0]
            output, length, finish_reason = self._progress[choice]
            end = start + 1 if self.is_streamed else length
            is_ready = (self.is_streamed and start < length) or (finish_reason and not output.error)
            if self.is_streamed and deltas and (not is_ready or len(deltas) == _DELTAS_AT_ONCE):
                yield deltas, False
                deltas = []
                await asyncio.sleep(0)
            elif is_ready:
                finish_reason = finish_reason if end >= length and not output.error else None
                text, logprobs = "".join(output.pieces[start:end]), output.logprobs[start:end]
                deltas.append(
                    Delta(output, text, output.tokens[start:end], logprobs, not start, finish_reason)
                )
                turns.popleft()
                turns.extend(islice(later, 1) if finish_reason else [(choice, end)])
            elif finish_reason and output.error:  # an error too waits for its turn
                raise output.error
            else:
                await self.wait()
        yield deltas, True


class TextOffsets:
    """Counts the characters of one choice's prompt and completion, as their tokens come."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._text, self._count = tokenizer, TextStream(()), 0

    def read(self, tokens: list[int], final: bool = False) -> list[int]:
        """How many whole characters lie before each token. `final` counts an unfinished one afterwards."""
        offsets = []
        for token in tokens:
            offsets.append(self._count)
            self._count += len(self._text.feed(self._tokenizer.token_bytes(token)))
        if final:
            self._count += len(self._text.feed(b"", final=True))
        return offsets


class StopRemover:
    """Leaves out of one choice's deltas the tokens that only spell a chat template's stop string.

    The client never asked for that string, so it is no part of the reply. A token that might belong to it is
    held back until a later delta.
    """

    def __init__(self, tokenizer: Tokenizer, stops: list[str], earlier_tokens: list[int]) -> None:
        self._tokenizer, self._has_stops = tokenizer, bool(stops)
        self._text, self._offsets = TextStream(stops), TextOffsets(tokenizer)
        self._text.resume(b"".join(map(tokenizer.token_bytes, earlier_tokens if stops else ())))
        self._safe = 0  # how many characters are known to come before any stop string
        self._starts: list[int] = []  # where the text of each held token starts
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []

    def without_stop(self, delta: Delta) -> Delta:
        if not self._has_stops:
            return delta
        self._starts += self._offsets.read(delta.tokens)
        self._safe += sum(len(self._text.feed(self._tokenizer.token_bytes(token))) for token in delta.tokens)
        tokens, logprobs = self._tokens + delta.tokens, self._logprobs + delta.logprobs
        if delta.finish_reason and not self._text.stopped:
            return delta._replace(tokens=tokens, logprobs=logprobs)
        count = sum(start < self._safe for start in self._starts)
        self._starts, self._tokens, self._logprobs = self._starts[count:], tokens[count:], logprobs[count:]
        return delta._replace(tokens=tokens[:count], logprobs=logprobs[:count])
