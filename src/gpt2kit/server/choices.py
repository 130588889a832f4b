"""A choice's progress, in the shape of OpenAI's `choices`."""

from typing import Any, Protocol

from gpt2kit.generation.logprobs import Logprob
from gpt2kit.generation.text import TextStream
from gpt2kit.server.generation_thread import Delta
from gpt2kit.server.schema import ChatBody, CompletionBody
from gpt2kit.tokenizer import Tokenizer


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


class ChoiceFormatter(Protocol):
    def format(self, delta: Delta) -> dict[str, Any]:
        """The fields of the entry of `choices` that carries the choice's next delta."""


class TextFormatter:
    """A choice of `/v1/completions`. Its parts, in order, join to the whole choice."""

    def __init__(self, prompt: list[int], body: CompletionBody, names: TokenNames) -> None:
        self._prompt = prompt
        self._body = body
        self._names = names
        self._is_first = True
        self._text = TextStream(())
        self._offset = 0

    def format(self, delta: Delta) -> dict[str, Any]:
        echoed = self._names.tokenizer.decode(self._prompt) if self._body.echo and self._is_first else ""
        logprobs = None if self._body.logprobs is None else self._logprobs(delta)
        self._is_first = False
        return {"text": echoed + delta.text, "logprobs": logprobs}

    def _logprobs(self, delta: Delta) -> dict[str, list[Any]]:
        entries: list[Logprob | None] = list(delta.logprobs)
        tokens = [entry.token for entry in delta.logprobs]
        prompt_offsets = []
        if self._is_first:
            prompt_offsets = self._offsets(self._prompt)
            self._offset += len(self._text.feed(b"", final=True))
        offsets = self._offsets(tokens)
        if self._is_first and self._body.echo:
            entries = [None, *(delta.prompt_logprobs or ()), *entries]  # nothing predicts the first token
            tokens = self._prompt + tokens
            offsets = prompt_offsets + offsets

        names = self._names
        # The token itself comes last, so that it has the very number that `token_logprobs` has.
        tops = [[*entry.top, (entry.token, entry.logprob)] if entry else None for entry in entries]
        table: dict[str, list[Any]] = {
            "tokens": [names[token] for token in tokens],
            "token_logprobs": [entry.logprob if entry else None for entry in entries],
            "top_logprobs": [
                {names[token]: logprob for token, logprob in top} if top else None for top in tops
            ],
            "text_offset": offsets,
        }
        if self._body.return_token_ids:
            table["top_token_ids"] = [
                {names[token]: token for token, _ in top} if top else None for top in tops
            ]
        return table

    def _offsets(self, tokens: list[int]) -> list[int]:
        """How many whole characters of prompt and completion lie before each of the next tokens."""
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._text.feed(self._names.tokenizer.token_bytes(token)))
        return offsets


class MessageFormatter:
    """A choice of `/v1/chat/completions`: a whole `message` or, in a stream, a `delta` of one."""

    def __init__(self, body: ChatBody, names: TokenNames) -> None:
        self._body = body
        self._names = names
        self._opening: dict[str, Any] = {"role": "assistant", "refusal": None}  # for the first part alone

    def format(self, delta: Delta) -> dict[str, Any]:
        message = {**self._opening, "content": delta.text}
        self._opening = {}
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": list(map(self._entry, delta.logprobs)), "refusal": None}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _entry(self, entry: Logprob) -> dict[str, Any]:
        top = [self._token(token, logprob) for token, logprob in entry.top]
        return {**self._token(entry.token, entry.logprob), "top_logprobs": top}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        spelled = list(self._names.tokenizer.token_bytes(token))
        fields = {"token": self._names[token], "logprob": logprob, "bytes": spelled}
        return {**fields, "id": token} if self._body.return_token_ids else fields
