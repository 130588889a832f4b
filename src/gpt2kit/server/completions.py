"""`POST /v1/completions` and `/v1/chat/completions`: from a checked body to OpenAI's answer."""

import hashlib
import secrets
import time
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from functools import partial
from itertools import takewhile
from typing import Any

from gpt2kit.data.token_ids import check_token_ids
from gpt2kit.engine.block_manager import BLOCK, block_hashes
from gpt2kit.engine.options import Options
from gpt2kit.engine.outputs import Logprob
from gpt2kit.engine.request import Request
from gpt2kit.kernels.sampling import compile_for_python
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.access import AdmissionControl
from gpt2kit.server.deltas import Delta, Deltas, StopRemover, TextOffsets
from gpt2kit.server.engine_thread import EngineThread
from gpt2kit.server.responses import Responder, check_limit, event, json_list
from gpt2kit.server.schema import ChatBody, CompletionBody
from gpt2kit.server.workers import run, run_json
from gpt2kit.tokenizer import Tokenizer

_Body = CompletionBody | ChatBody
_MAX_CHOICE_TOKENS = 128  # each string in `choices` is scored in one step, which other clients wait for
_HISTORY_SECONDS = 300


class GenerationEndpoint:
    """Checks a request against the limits, runs it on the engine's thread, and sends its answer."""

    def __init__(self, lm: LanguageModel, name: str, admission: AdmissionControl, thread: EngineThread):
        self._lm, self._name, self._admission, self._thread = lm, name, admission, thread
        self._limits = admission.limits
        self._names = TokenNames(lm.tokenizer)
        self._history = _History()
        _warm_up(lm)

    async def answer(self, body: _Body, responder: Responder) -> None:
        count, size = self._count_and_size(body)
        with self._admission.admit(count):
            request, answer = await run(responder.body_size + size, self._prepare, body)
            request.owner = object()  # which equals no other request's
            if body.prompt_cache_key:  # the prefix cache gets a hash, as the names may be long
                client = repr((responder.client_address, body.user, body.prompt_cache_key))
                request.owner = hashlib.sha256(client.encode()).digest()
                answer.cached_tokens = self._history.count(request.owner, request.prompts[0][:-1])
            job = Deltas(self._lm, request, body.stream)
            with self._thread.running(job):
                async for deltas, is_last in job:
                    if is_last and body.prompt_cache_key and isinstance(body, ChatBody):
                        self._history.add(request.owner, request.prompts[0] + job.tokens(0))
                    if body.stream:
                        events = await run_json(answer.size(deltas), answer.events, deltas, is_last)
                        await responder.send_events(events, is_last)
                    else:
                        await responder.send_json(partial(answer.whole, deltas), answer.size(deltas))

    def _count_and_size(self, body: _Body) -> tuple[int, int]:
        """How many places a request takes in the queue, and how much work it is beyond reading its body."""
        limits, is_chat = self._limits, isinstance(body, ChatBody)
        check_limit(len(body.choices or ()), limits.max_choices, "the number of choices", "choices")
        # Each prompt takes a place in the queue for each of its samples, or for each of its beams.
        field = "num_beams" if body.num_beams > body.n else "n"
        prompts, sequences = 1 if is_chat else len(body.prompts()), getattr(body, field)
        count, param = prompts * sequences, field if sequences > 1 else "prompt"
        check_limit(count, self._admission.most_per_request, f"the number of prompts times {field}", param)
        # These two are sent once, but each prompt or choice gets its own copy.
        ids, characters = count * len(body.generated_token_ids), 0 if is_chat else prompts * len(body.input)
        check_limit(ids, limits.max_generated_ids, "generated_token_ids times choices", "generated_token_ids")
        check_limit(characters, limits.max_body_bytes, "the length of input times prompts", "input")
        # Each bad word is looked for in the whole vocabulary, which can take as long as pages of text.
        return count, 16 * ids + characters + 8192 * len(body.bad_words or ())

    def _prepare(self, body: _Body) -> tuple[Request, "_Answer"]:
        """Tokenizes and checks the prompts. That can be slow, so it does not run on the event loop."""
        options = body.options(self._limits.max_tokens)
        if isinstance(body, ChatBody):
            request = self._lm.chat_request(body.plain_messages(), options)
        else:
            request = self._lm.request(body.prompts(), options, body.echo and body.logprobs is not None)
        template_stops = [stop for stop in request.options.stop if stop not in options.stop]
        answer = _Answer(self._name, body, request, self._names, template_stops)
        if generated := body.generated_token_ids:  # go on as if this request had generated them itself
            resumed = request.options.replace(already_generated=len(generated), input="")
            prompts = [prompt + generated for prompt in request.prompts]
            request = self._lm.request(prompts, resumed, request.score_prompt)
        for prompt in request.prompts:  # an answer could not spell an id that only pads the embedding
            check_token_ids(prompt, self._lm.vocabulary)
        longest = max(map(len, request.choices.values()), default=0)
        check_limit(longest, _MAX_CHOICE_TOKENS, "the number of tokens in one of the choices", "choices")
        if options.logprobs is not None:
            tokens = options.max_new_tokens * len(request.outputs)
            if request.score_prompt:
                tokens += sum(len(output.prompt) for output in request.outputs)
            what = "the number of log-probabilities in the answer"
            check_limit(tokens * (options.logprobs + 1), self._limits.max_logprobs, what, "logprobs")
        return request, answer


def _warm_up(lm: LanguageModel) -> None:
    """Takes every path that compiles a kernel or touches a weight for the first time."""
    lm.engine.backend.draft()
    prompt = [0, 0][: lm.config.context_length]
    sampled = Options(8, top_k=50, ignore_eos=True)
    scored = Options(4, top_p=0.9, repetition_penalty=1.1, logprobs=1, ignore_eos=True)
    list(lm.complete(lm.request([prompt], sampled)))
    list(lm.complete(lm.request([prompt], scored, score_prompt=True)))
    compile_for_python()


class _History:
    """The hashes of each client's recent conversations, from which `cached_tokens` is counted.

    The prefix cache cannot be asked. It drops one client's texts to make room for another's, so its count
    would tell a client how long the others' prompts are.
    """

    def __init__(self) -> None:
        self._times: OrderedDict[int, float] = OrderedDict()  # when each was last used, oldest first

    def add(self, owner: Hashable, tokens: list[int]) -> None:
        for hashed in block_hashes(array("i", tokens), owner):
            self._times[hashed] = time.monotonic()
            self._times.move_to_end(hashed)

    def count(self, owner: Hashable, tokens: list[int]) -> int:
        """How many of the first tokens this owner has sent or received lately, in whole blocks."""
        while self._times and next(iter(self._times.values())) < time.monotonic() - _HISTORY_SECONDS:
            self._times.popitem(last=False)
        return BLOCK * len(list(takewhile(self._times.__contains__, block_hashes(array("i", tokens), owner))))


class TokenNames(dict[int, str]):
    """Each token's text. Part of a character is spelled as OpenAI spells it: `bytes:\\xf0\\x9f`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def __missing__(self, token: int) -> str:
        if token >= self.tokenizer.vocab_size:  # a padded vocabulary's, among a prompt token's alternatives
            return f"token_id:{token}"
        spelled = self.tokenizer.token_bytes(token)
        try:
            self[token] = spelled.decode()
        except UnicodeDecodeError:
            self[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
        return self[token]


class _Answer:
    """Puts deltas into OpenAI's response object, or into a stream of them."""

    def __init__(
        self, model: str, body: _Body, request: Request, names: TokenNames, stops: list[str]
    ) -> None:
        """`request` is without any `generated_token_ids`, and `stops` are those of its chat template."""
        self._body, self._request, self._names = body, request, names
        id_prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            id_prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        identifier = f"{id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "object": kind, "created": int(time.time()), "model": model}
        if request.dropped_turns:
            self._head["dropped_turns"] = request.dropped_turns
        self._offsets = [TextOffsets(names.tokenizer) for _ in request.outputs]
        self._removers = [
            StopRemover(names.tokenizer, stops, body.generated_token_ids) for _ in request.outputs
        ]
        self._prompt_tokens = self._completion_tokens = self.cached_tokens = 0
        top = request.options.logprobs
        self._token_bytes = 8 if top is None else 80 * (top + 1)

    def size(self, deltas: list[Delta]) -> int:
        """About how many bytes these deltas will take."""
        per_prompt_token = self._token_bytes if getattr(self._body, "echo", False) else 8
        prompts = sum(len(delta.output.prompt) for delta in deltas if delta.is_first)
        return per_prompt_token * prompts + sum(200 + self._token_bytes * len(it.tokens) for it in deltas)

    def whole(self, finished: list[Delta]) -> dict[str, Any]:
        return {**self._head, "choices": json_list(map(self._choice, finished)), "usage": self._usage()}

    def events(self, deltas: list[Delta], is_last: bool) -> bytes:
        streams_usage = self._body.stream_options and self._body.stream_options.include_usage
        head = {**self._head, "usage": None} if streams_usage else self._head
        events = [event({**head, "choices": [self._choice(delta)]}) for delta in deltas]
        if is_last and streams_usage:
            events.append(event({**head, "choices": [], "usage": self._usage()}))
        if is_last:
            events.append(b"data: [DONE]\n\n")
        return b"".join(events)

    def _usage(self) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        if isinstance(self._body, ChatBody):
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        return usage

    def _choice(self, delta: Delta) -> dict[str, Any]:
        """An entry of `choices`. In a stream, a choice's entries join to the whole choice."""
        body, index, prompt, is_first = self._body, delta.output.index, delta.output.prompt, delta.is_first
        delta = self._removers[index].without_stop(delta)
        self._completion_tokens += len(delta.tokens)
        if is_first and index % body.n == 0:  # each prompt counts once
            self._prompt_tokens += len(prompt)

        choice: dict[str, Any] = {"index": index}
        if isinstance(body, ChatBody):
            opening = {"role": "assistant", "refusal": None} if is_first else {}
            choice["delta" if body.stream else "message"] = {**opening, "content": delta.text}
            choice["logprobs"] = self._chat_logprobs(delta) if body.logprobs else None
        else:
            echoes = body.echo and is_first
            choice["text"] = (self._names.tokenizer.decode(prompt) if echoes else "") + delta.text
            has_logprobs = body.logprobs is not None
            choice["logprobs"] = self._text_logprobs(delta, echoes) if has_logprobs else None
        choice["finish_reason"] = delta.finish_reason
        if delta.finish_reason and (delta.output.truncated or self._request.outputs[index].truncated):
            choice["truncated"] = True
        if body.return_token_ids:
            choice["token_ids"] = delta.tokens
            if is_first:
                choice["prompt_token_ids"] = prompt
                if choice["logprobs"] is not None:
                    choice["prompt_token_names"] = [self._names[token] for token in prompt]
        return choice

    def _text_logprobs(self, delta: Delta, echoes: bool) -> dict[str, list[Any]]:
        """The form of `/v1/completions`: several lists, each with an item for each token."""
        names, prompt, counter = self._names, delta.output.prompt, self._offsets[delta.output.index]
        entries: list[Logprob | None] = list(delta.logprobs)
        tokens = [entry.token for entry in delta.logprobs]
        prompt_offsets = counter.read(prompt, final=True) if delta.is_first else []
        offsets = counter.read(tokens)
        if echoes:
            entries = [None, *delta.output.prompt_logprobs, *entries]  # nothing predicts the first
            tokens, offsets = prompt + tokens, prompt_offsets + offsets

        # Two tokens can have one name. The chosen token comes last, so that its own number is the one kept.
        tops = [[*entry.top, (entry.token, entry.logprob)] if entry else None for entry in entries]
        table: dict[str, list[Any]] = {
            "tokens": [names[token] for token in tokens],
            "token_logprobs": [entry.logprob if entry else None for entry in entries],
            "top_logprobs": [top and {names[token]: logprob for token, logprob in top} for top in tops],
            "text_offset": offsets,
        }
        if self._body.return_token_ids:
            table["top_token_ids"] = [top and {names[token]: token for token, _ in top} for top in tops]
        return table

    def _chat_logprobs(self, delta: Delta) -> dict[str, Any]:
        """The form of `/v1/chat/completions`: one list, with an object for each token."""

        def described(token: int, logprob: float) -> dict[str, Any]:
            spelled = list(self._names.tokenizer.token_bytes(token))
            fields = {"token": self._names[token], "logprob": logprob, "bytes": spelled}
            return {**fields, "id": token} if self._body.return_token_ids else fields

        content = [
            {**described(token, logprob), "top_logprobs": [described(*other) for other in top]}
            for token, logprob, top in delta.logprobs
        ]
        return {"content": content, "refusal": None}
