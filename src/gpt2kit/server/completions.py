"""`POST /v1/completions`: from a checked body to sequences, and from their updates to an answer."""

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
from gpt2kit.generation.sequence import Sequence
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.choices import ChoiceWriter, TokenNames
from gpt2kit.server.encoding import event
from gpt2kit.server.errors import ApiError
from gpt2kit.server.exchange import Exchange
from gpt2kit.server.generation_thread import GenerationThread, Job, Update
from gpt2kit.server.limits import Limits, Places, check_limit
from gpt2kit.server.schema import CompletionBody

# Between them they take every path that compiles a kernel or touches a weight for the first time.
_REHEARSALS = (Options(8, top_k=50, ignore_eos=True), Options(4, top_p=0.9, logprobs=1, ignore_eos=True))


class Completions:
    def __init__(self, lm: LanguageModel, name: str, limits: Limits, places: Places) -> None:
        self._lm, self._name, self._limits, self._places = lm, name, limits, places
        self._names = TokenNames(lm.tokenizer)
        self.scheduler = GenerationThread(lm.decoder)
        lm.engine.draft()
        prompt = [0, 0][: lm.config.context_length]
        self.scheduler.rehearse(
            Sequence(prompt, options, lm.tokenizer, score_prompt=bool(options.logprobs))
            for options in _REHEARSALS
        )

    async def answer(self, body: CompletionBody, exchange: Exchange) -> None:
        check_limit(body.max_tokens, self._limits.max_tokens, "max_tokens", "max_tokens")
        count = len(body.prompts()) * body.n
        with self._places.hold(count, "the number of prompts times n", "n" if body.n > 1 else "prompt"):
            prompts, job = await asyncio.to_thread(self._prepare, body)
            reply = _Reply(self._name, prompts, body, self._names)
            with self.scheduler.running(job):
                if body.stream:
                    async for updates in reply.updates(job):
                        await exchange.send_events(reply.events(updates), is_last=not reply.unfinished)
                else:
                    finished = [update async for updates in reply.updates(job) for update in updates]
                    await exchange.send_json(
                        partial(reply.whole, finished), is_large=body.logprobs is not None
                    )

    def _prepare(self, body: CompletionBody) -> tuple[list[list[int]], Job]:
        lm, options = self._lm, body.options()
        if body.seed is None:  # the scheduler must be able to repeat a sequence
            options = dataclasses.replace(options, seed=secrets.randbits(63))
        prompts, given = [], body.prompts()
        for number, prompt in enumerate(given, 1):
            try:
                prompts.append(lm.prompt_tokens(prompt, options, body.input, body.raw))
                check_tokens(prompts[-1], lm.decoder.vocabulary)  # padding ids stand for no text
            except ArgumentError as error:
                raise ApiError(400, f"prompt {number}: {error}" if len(given) > 1 else str(error)) from None
        if body.logprobs is not None:
            entries = body.n * sum(body.max_tokens + body.echo * len(prompt) for prompt in prompts)
            what = "the number of log-probabilities in the answer"
            check_limit(entries * (body.logprobs + 1), self._limits.max_logprobs, what, "logprobs")

        scored = body.echo and body.logprobs is not None
        job = Job([], body.stream)
        for index in range(len(prompts) * body.n):
            # With a seed, each prompt gets what it gets alone. Without, even equal prompts must differ.
            choice = index if body.seed is None else index % body.n
            job.starts.append(
                partial(Sequence, prompts[index // body.n], options, lm.tokenizer, choice, scored)
            )
        return prompts, job


class _Reply:
    def __init__(self, model: str, prompts: list[list[int]], body: CompletionBody, names: TokenNames) -> None:
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._writers = [ChoiceWriter(prompt, body, names) for prompt in prompts for _ in range(body.n)]
        self._prompt_tokens, self._completion_tokens = sum(map(len, prompts)), 0
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.unfinished = len(self._writers)

    async def updates(self, job: Job) -> AsyncIterator[list[Update]]:
        while self.unfinished:
            if isinstance(news := await job.news.get(), Exception):
                raise news
            for update in news:
                self.unfinished -= update.finish_reason is not None
                self._completion_tokens += len(update.tokens)
            yield news

    def whole(self, finished: list[Update]) -> dict[str, Any]:
        choices = [self._writers[update.choice].write(update) for update in sorted(finished)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def events(self, updates: list[Update]) -> bytes:
        head = {**self._head, "usage": None} if self._streams_usage else self._head
        events = [
            event({**head, "choices": [self._writers[update.choice].write(update)]}) for update in updates
        ]
        if not self.unfinished:
            if self._streams_usage:
                events.append(event({**head, "choices": [], "usage": self._usage()}))
            events.append(b"data: [DONE]\n\n")
        return b"".join(events)

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
