"""`POST /v1/completions` and `/v1/chat/completions`: from a checked body to a request and its answer."""

import asyncio
import dataclasses
import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpt2kit.engines.prefix_cache import Owner
from gpt2kit.engines.protocol import check_tokens
from gpt2kit.generation.options import Options
from gpt2kit.generation.request import Request
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.choices import ChoiceFormatter, MessageFormatter, TextFormatter, TokenNames
from gpt2kit.server.encoding import event
from gpt2kit.server.generation_thread import Delta, GenerationThread
from gpt2kit.server.limits import AdmissionControl, Limits, check_limit
from gpt2kit.server.messages import plain_messages
from gpt2kit.server.responder import Responder
from gpt2kit.server.schema import ChatBody, CompletionBody, GenerationBody


class GenerationEndpoints:
    """Checks requests against the limits, runs them on the generation thread, and sends their answers."""

    def __init__(
        self,
        lm: LanguageModel,
        name: str,
        limits: Limits,
        admission: AdmissionControl,
        thread: GenerationThread,
    ) -> None:
        self._lm = lm
        self._name = name
        self._limits = limits
        self._admission = admission
        self._thread = thread
        self._names = TokenNames(lm.tokenizer)

    async def complete(self, body: CompletionBody, responder: Responder) -> None:
        score_prompt = body.echo and body.logprobs is not None

        def prepare(options: Options) -> tuple[Request, _ResponseBuilder]:
            request = self._lm.request(body.prompts(), options, score_prompt)
            request = self._resumed(request, body.generated_token_ids, score_prompt)
            self._check(request, options, score_prompt)
            formatters = [TextFormatter(output.prompt, body, self._names) for output in request.outputs]
            return request, _ResponseBuilder(self._head("cmpl", "text_completion"), body, request, formatters)

        await self._generate(body, prepare, responder)

    async def chat(self, body: ChatBody, responder: Responder) -> None:
        def prepare(options: Options) -> tuple[Request, _ResponseBuilder]:
            request = self._lm.chat_request(plain_messages(body.messages), options)
            head = self._head("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
            if dropped := request.outputs[0].dropped_turns:
                head["dropped_turns"] = dropped
            request = self._resumed(request, body.generated_token_ids, score_prompt=False)
            self._check(request, options, score_prompt=False)
            formatters = [MessageFormatter(body, self._names) for _ in request.outputs]
            return request, _ResponseBuilder(head, body, request, formatters)

        await self._generate(body, prepare, responder)

    async def _generate(
        self,
        body: GenerationBody,
        prepare: Callable[[Options], tuple[Request, "_ResponseBuilder"]],
        responder: Responder,
    ) -> None:
        """`prepare` tokenizes and checks, so it runs in a thread."""
        check_limit(len(body.choices or ()), self._limits.max_choices, "the number of choices", "choices")
        width = "num_beams" if body.num_beams > body.n else "n"
        count = body.prompt_count() * getattr(body, width)
        param = width if getattr(body, width) > 1 else "prompt"
        with self._admission.admit(count, f"the number of prompts times {width}", param):
            request, builder = await asyncio.to_thread(prepare, body.options(self._limits.max_tokens))
            request.owner = _owner(responder.client_address, body)
            with self._thread.running(request, body.stream) as stream:
                if body.stream:
                    async for deltas in stream:
                        is_last = not stream.unfinished
                        await responder.send_events(builder.events(deltas, is_last), is_last)
                else:
                    finished = [delta async for deltas in stream for delta in deltas]
                    is_large = request.options.logprobs is not None
                    await responder.send_json(partial(builder.whole, finished), is_large)

    def _resumed(self, request: Request, generated: list[int], score_prompt: bool) -> Request:
        """The request as it stands after it has generated those tokens."""
        if not generated:
            return request
        options = dataclasses.replace(request.options, already_generated=len(generated), input="")
        return self._lm.request([prompt + generated for prompt in request.prompts], options, score_prompt)

    def _check(self, request: Request, options: Options, score_prompt: bool) -> None:
        for prompt in request.prompts:
            check_tokens(prompt, self._lm.vocabulary)  # padding ids stand for no text
        if options.logprobs is not None:
            tokens = options.max_new_tokens * len(request.outputs)
            if score_prompt:
                tokens += sum(len(output.prompt) for output in request.outputs)
            what = "the number of log-probabilities in the answer"
            check_limit(tokens * (options.logprobs + 1), self._limits.max_logprobs, what, "logprobs")

    def _head(self, id_prefix: str, kind: str) -> dict[str, Any]:
        identifier = f"{id_prefix}-{secrets.token_hex(12)}"
        return {"id": identifier, "object": kind, "created": int(time.time()), "model": self._name}


def _owner(address: str | None, body: GenerationBody) -> Owner:
    """A new request's. The prefix cache keeps it, so it has only a hash of names that may be long."""
    client = hashlib.sha256(repr((address, body.user, body.prompt_cache_key)).encode()).digest()
    return Owner(client, request=object())


class _ResponseBuilder:
    """Puts deltas into OpenAI's response object, or into a stream of them. Each starts with `head`."""

    def __init__(
        self,
        head: dict[str, Any],
        body: GenerationBody,
        request: Request,
        formatters: Sequence[ChoiceFormatter],
    ) -> None:
        self._head = head
        self._body = body
        self._formatters = formatters
        self._unsent_prompts = {output.index: output.prompt for output in request.outputs}
        self._prompt_tokens = sum(map(len, request.prompts))
        self._completion_tokens = 0
        self._cached_tokens = 0

    def whole(self, finished: list[Delta]) -> dict[str, Any]:
        return {**self._head, "choices": list(map(self._choice, sorted(finished))), "usage": self._usage()}

    def events(self, deltas: list[Delta], is_last: bool) -> bytes:
        streams_usage = self._body.stream_options and self._body.stream_options.include_usage
        head = {**self._head, "usage": None} if streams_usage else self._head
        events = [event({**head, "choices": [self._choice(delta)]}) for delta in deltas]
        if is_last and streams_usage:
            events.append(event({**head, "choices": [], "usage": self._usage()}))
        if is_last:
            events.append(b"data: [DONE]\n\n")
        return b"".join(events)

    def _choice(self, delta: Delta) -> dict[str, Any]:
        self._completion_tokens += len(delta.tokens)
        if delta.choice == 0:
            self._cached_tokens = delta.cached_tokens
        fields = self._formatters[delta.choice].format(delta)
        choice = {"index": delta.choice, **fields, "finish_reason": delta.finish_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = delta.tokens
            if prompt := self._unsent_prompts.pop(delta.choice, None):
                choice["prompt_token_ids"] = prompt
        return choice

    def _usage(self) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        if isinstance(self._body, ChatBody):
            usage["prompt_tokens_details"] = {"cached_tokens": self._cached_tokens}
        return usage
