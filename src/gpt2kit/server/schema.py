"""What a request's body may hold. The defaults are OpenAI's; a field's description is its error message."""

import codecs
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from gpt2kit.generation.options import EQUIVALENTS, MAX_BEAMS, Options
from gpt2kit.server.errors import ApiError, quoted
from gpt2kit.server.limits import check_limit

_Item = TypeVar("_Item")
_NonEmpty = Annotated[list[_Item], Field(min_length=1, fail_fast=True)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_MAX_STOPS = 16
_EQUIVALENTS = {**EQUIVALENTS, "num_return_sequences": "use n"}


def _number(default: float | None, low: float, high: float) -> Any:
    return Field(default, ge=low, le=high, description=f"a number from {low} to {high}")


def _integer(default: int | None, low: int, high: int | None = None) -> Any:
    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    return Field(default, ge=low, le=high, description=f"a whole number {span}")


def _boolean() -> Any:
    return Field(False, description="true or false")


def _string() -> Any:
    return Field("", description="a string")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


def unsupported(name: str, remedy: str = "leave it out") -> ApiError:
    """The refusal of a field that is OpenAI's, or nobody's."""
    return ApiError(400, f"{quoted(name)} is not supported: {remedy}", name[:80], "unsupported_parameter")


class Body(_Strict):
    # OpenAI's fields for what this server lacks, each with the values that ask for nothing.
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str = _string()
    user: str = _string()  # changes no answer

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
        except ValueError as error:  # lone surrogates and deep nesting too
            raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        # Null asks for the default, and JSON does not tell 16.0 from 16.
        given = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value not in (None, *cls.NEUTRAL_VALUES.get(name, ())) or name == "prompt"
        }
        if unknown := given.keys() - cls.model_fields.keys():
            name = min(unknown)
            known = ", ".join(sorted(cls.model_fields))
            raise unsupported(name, _EQUIVALENTS.get(name, f"leave it out (the fields are {known})"))
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors(include_url=False)[0]["loc"][0])
            fault = "must be" if name in given else "is missing: give"
            raise ApiError(400, f"{name} {fault} {cls.model_fields[name].description}", name) from None


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # changes no answer


class _SamplingFields(_Strict):
    """Those that `Options` has too, with the same meaning."""

    temperature: float | None = _number(None, 0, 2)
    top_p: float | None = _number(None, 0, 1)
    frequency_penalty: float = _number(0, -2, 2)
    presence_penalty: float = _number(0, -2, 2)
    seed: int | None = _integer(None, -(2**63), 2**63 - 1)
    stop: str | Annotated[list[str], Field(max_length=_MAX_STOPS)] | None = Field(
        None, description=f"a string or a list of at most {_MAX_STOPS}"
    )

    # gpt2kit's own
    top_k: int | None = _integer(None, 0)
    min_p: float | None = _number(None, 0, 1)
    repetition_penalty: float = _number(1, 0.01, 100)
    no_repeat_ngram_size: int = _integer(0, 0)
    min_new_tokens: int = _integer(0, 0)
    bad_words: list[str] | None = Field(None, description="a list of strings")
    choices: _NonEmpty[str] | None = Field(None, description="a list of one or more strings")
    num_beams: int = _integer(1, 1, MAX_BEAMS)
    length_penalty: float = _number(1, -10, 10)
    ignore_eos: bool = _boolean()
    truncate: bool = _boolean()


class GenerationBody(Body, _SamplingFields):
    """What completions and chat share."""

    DEFAULT_TOKENS: ClassVar[int]
    # Of several the first counts, as lm-evaluation-harness sends max_new_tokens beside its own max_tokens.
    LENGTH_FIELDS: ClassVar[tuple[str, ...]] = ("max_new_tokens", "max_tokens")

    max_tokens: int | None = _integer(None, 0)
    n: int = _integer(1, 1)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, description="an object from token ids to numbers from -100 to 100"
    )
    stream: bool = _boolean()
    stream_options: StreamOptions | None = Field(
        None, description='an object such as {"include_usage": true}'
    )
    prompt_cache_key: str = _string()  # with `user`, it tells clients apart in the prefix cache

    # gpt2kit's own
    max_new_tokens: int | None = _integer(None, 0)
    generated_token_ids: Annotated[list[int], Field(fail_fast=True)] = Field(
        [], description="a list of token ids"
    )
    return_token_ids: bool = _boolean()

    def prompt_count(self) -> int:
        return 1

    def options(self, max_tokens: int) -> Options:
        """The library's options for this request, on a server whose limit is `max_tokens`."""
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        length = min(self.DEFAULT_TOKENS, max_tokens)
        if name := next((name for name in self.LENGTH_FIELDS if name in self.model_fields_set), None):
            length = getattr(self, name)
            check_limit(length, max_tokens, name, name)
        fields = self.model_dump(include=set(_SamplingFields.model_fields))
        if self.temperature is None and self.num_beams == 1:  # beam search does not sample
            fields["temperature"] = 1
        if self.top_p == 1:  # OpenAI's default, which many clients send
            fields["top_p"] = None
        bias = {int(token): value for token, value in self.logit_bias.items()}
        return Options(length, num_return_sequences=self.n, logit_bias=bias, **fields, **self._own_options())

    def _own_options(self) -> dict[str, Any]:
        raise NotImplementedError


class CompletionBody(GenerationBody):
    DEFAULT_TOKENS = 16

    prompt: str | _NonEmpty[str] | _NonEmpty[int] | _NonEmpty[_NonEmpty[int]] | None = Field(
        description="a string, or a non-empty list of strings, of token ids or of lists of token ids"
    )
    echo: bool = _boolean()
    logprobs: int | None = _integer(None, 0, 20)
    best_of: int = _integer(1, 0)
    suffix: str = _string()

    # gpt2kit's own
    raw: bool = _boolean()
    input: str = _string()

    def prompts(self) -> list[Any]:
        prompt = self.prompt or ""
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    def prompt_count(self) -> int:
        return len(self.prompts())

    def _own_options(self) -> dict[str, Any]:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "ask for that many choices with n and logprobs, and pick one")
        if self.suffix:
            raise unsupported("suffix", "leave it out, as GPT-2 cannot fill in a gap")
        return {"logprobs": self.logprobs, "raw": self.raw, "input": self.input}


class ChatBody(GenerationBody):
    DEFAULT_TOKENS = 256
    LENGTH_FIELDS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }

    messages: _NonEmpty[dict[str, Any]] = Field(
        description="a non-empty list of objects with role and content"
    )
    max_completion_tokens: int | None = _integer(None, 0)
    logprobs: bool = _boolean()
    top_logprobs: int = _integer(0, 0, 20)
    # These change no answer.
    metadata: dict[str, str] = Field({}, description="an object of strings")
    safety_identifier: str = _string()

    def _own_options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}


class InspectBody(Body):
    prompt: str | _NonEmpty[int] = Field(description="a string or a non-empty list of token ids")


class ClassifyBody(Body):
    input: str | _NonEmpty[str] = Field(description="a string or a list of one or more")
