"""`POST /v1/completions`: from a checked body to sequences, and from their deltas to an answer."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from gpt2kit.engines.protocol import check_tokens
from gpt2kit.errors import ArgumentError
from gpt2kit.generation.options import Options
from gpt2kit.generation.sequence import SequenceState
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.choices import ChoiceFormatter, TokenNames
from gpt2kit.server.encoding import event
from gpt2kit.server.errors import ApiError
from gpt2kit.server.generation_thread import Delta, GenerationRequest, GenerationThread
from gpt2kit.server.limits import AdmissionControl, Limits, check_limit
from gpt2kit.server.responder import Responder
from gpt2kit.server.schema import CompletionBody

# Between them they take every path that compiles a kernel or touches a weight for the first time.
_WARM_UP = (Options(8, top_k=50, ignore_eos=True), Options(4, top_p=0.9, logprobs=1, ignore_eos=True))


class CompletionsEndpoint:
    path = "/v1/completions"
    schema = CompletionBody

    def __init__(self, lm: LanguageModel, name: str, limits: Limits, admission: AdmissionControl) -> None:
        self._lm = lm
        self._name = name
        self._limits = limits
        self._admission = admission
        self._names = TokenNames(lm.tokenizer)
        self.thread = GenerationThread(lm.decoder)
        lm.engine.draft()
        prompt = [0, 0][: lm.config.context_length]
        self.thread.warm_up(
            SequenceState(prompt, options, lm.tokenizer, score_prompt=bool(options.logprobs))
            for options in _WARM_UP
        )

    async def answer(self, body: CompletionBody, responder: Responder) -> None:
        check_limit(body.max_tokens, self._limits.max_tokens, "max_tokens", "max_tokens")
        count = len(body.prompts()) * body.n
        with self._admission.admit(count, "the number of prompts times n", "n" if body.n > 1 else "prompt"):
            prompts, request = await asyncio.to_thread(self._prepare, body)
            builder = _ResponseBuilder(self._name, prompts, body, self._names)
            with self.thread.running(request):
                if body.stream:
                    async for deltas in builder.deltas(request):
                        await responder.send_events(builder.events(deltas), is_last=not builder.unfinished)
                else:
                    finished = [delta async for deltas in builder.deltas(request) for delta in deltas]
                    is_large = body.logprobs is not None
                    await responder.send_json(partial(builder.whole, finished), is_large)

    def _prepare(self, body: CompletionBody) -> tuple[list[list[int]], GenerationRequest]:
        lm = self._lm
        options = body.options()
        if body.seed is None:  # the scheduler must be able to repeat a sequence
            options = dataclasses.replace(options, seed=secrets.randbits(63))
        given = body.prompts()
        prompts = []
        for number, prompt in enumerate(given, 1):
            try:
                prompts.append(lm.prompt_tokens(prompt, options, body.input, body.raw))
                check_tokens(prompts[-1], lm.decoder.vocabulary)  # padding ids stand for no text
            except ArgumentError as error:
                raise ApiError(400, f"prompt {number}: {error}" if len(given) > 1 else str(error)) from None
        if body.logprobs is not None:
            echoed = sum(map(len, prompts)) if body.echo else 0
            entries = body.n * (echoed + body.max_tokens * len(prompts))
            what = "the number of log-probabilities in the answer"
            check_limit(entries * (body.logprobs + 1), self._limits.max_logprobs, what, "logprobs")

        scored = body.echo and body.logprobs is not None
        request = GenerationRequest([], body.stream)
        for index in range(len(prompts) * body.n):
            # With a seed, each prompt gets what it gets alone. Without, even equal prompts must differ.
            choice = index if body.seed is None else index % body.n
            prompt = prompts[index // body.n]
            request.factories.append(partial(SequenceState, prompt, options, lm.tokenizer, choice, scored))
        return prompts, request


class _ResponseBuilder:
    def __init__(self, model: str, prompts: list[list[int]], body: CompletionBody, names: TokenNames) -> None:
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._formatters = [ChoiceFormatter(prompt, body, names) for prompt in prompts for _ in range(body.n)]
        self._prompt_tokens = sum(map(len, prompts))
        self._completion_tokens = 0
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.unfinished = len(self._formatters)

    async def deltas(self, request: GenerationRequest) -> AsyncIterator[list[Delta]]:
        while self.unfinished:
            if isinstance(output := await request.outputs.get(), Exception):
                raise output
            self.unfinished -= len([delta for delta in output if delta.finish_reason])
            self._completion_tokens += sum(len(delta.tokens) for delta in output)
            yield output

    def whole(self, finished: list[Delta]) -> dict[str, Any]:
        return {**self._head, "choices": list(map(self._choice, sorted(finished))), "usage": self._usage()}

    def events(self, deltas: list[Delta]) -> bytes:
        head = {**self._head, "usage": None} if self._streams_usage else self._head
        events = [event({**head, "choices": [self._choice(delta)]}) for delta in deltas]
        if not self.unfinished:
            if self._streams_usage:
                events.append(event({**head, "choices": [], "usage": self._usage()}))
            events.append(b"data: [DONE]\n\n")
        return b"".join(events)

    def _choice(self, delta: Delta) -> dict[str, Any]:
        return self._formatters[delta.choice].format(delta)

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
