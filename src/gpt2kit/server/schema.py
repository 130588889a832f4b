"""What a request's body may hold. The defaults are OpenAI's; a field's description is its error message."""

import codecs
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from gpt2kit.generation.options import Options
from gpt2kit.server.errors import ApiError, quoted

_Item = TypeVar("_Item")
_NonEmpty = Annotated[list[_Item], Field(min_length=1, fail_fast=True)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_SAME_AS_OPTIONS = {
    *("temperature", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty"),
    *("seed", "stop", "ignore_eos", "truncate", "logprobs"),
}


def _number(default: float | None, low: int, high: int) -> Any:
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


class Body(_Strict):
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
            if value is not None or name == "prompt"
        }
        if unknown := given.keys() - cls.model_fields.keys():
            name, known = min(unknown), ", ".join(sorted(cls.model_fields))
            message = f"{quoted(name)} is not supported: leave it out (the fields are {known})"
            raise ApiError(400, message, name[:80], "unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors(include_url=False)[0]["loc"][0])
            fault = "must be" if name in given else "is missing: give"
            raise ApiError(400, f"{name} {fault} {cls.model_fields[name].description}", name) from None


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # changes no answer


class CompletionBody(Body):
    prompt: str | _NonEmpty[str] | _NonEmpty[int] | _NonEmpty[_NonEmpty[int]] | None = Field(
        description="a string, or a non-empty list of strings, of token ids or of lists of token ids"
    )
    max_tokens: int = _integer(16, 0)
    n: int = _integer(1, 1)
    temperature: float = _number(1, 0, 2)
    top_p: float = _number(1, 0, 1)
    frequency_penalty: float = _number(0, -2, 2)
    presence_penalty: float = _number(0, -2, 2)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, description="an object from token ids to numbers from -100 to 100"
    )
    seed: int | None = _integer(None, -(2**63), 2**63 - 1)
    stop: str | Annotated[list[str], Field(max_length=16)] | None = Field(
        None, description="a string or a list of at most 16"
    )
    echo: bool = _boolean()
    logprobs: int | None = _integer(None, 0, 20)
    stream: bool = _boolean()
    stream_options: StreamOptions | None = Field(
        None, description='an object such as {"include_usage": true}'
    )
    best_of: int = _integer(1, 0)
    suffix: str = _string()

    # gpt2kit's own
    top_k: int | None = _integer(None, 1)
    min_p: float | None = _number(None, 0, 1)
    ignore_eos: bool = _boolean()
    truncate: bool = _boolean()
    raw: bool = _boolean()
    input: str = _string()
    return_token_ids: bool = _boolean()

    def prompts(self) -> list[Any]:
        prompt = self.prompt or ""
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    def options(self) -> Options:
        if self.best_of not in (1, self.n):
            message = "best_of is not supported: ask for that many choices with n and logprobs, and pick one"
            raise ApiError(400, message, "best_of", "unsupported_parameter")
        if self.suffix:
            message = "suffix is not supported, as GPT-2 cannot fill in a gap: leave it out"
            raise ApiError(400, message, "suffix", "unsupported_parameter")
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        bias = {int(token): value for token, value in self.logit_bias.items()}
        return Options(self.max_tokens, logit_bias=bias, **self.model_dump(include=_SAME_AS_OPTIONS))


class ClassifyBody(Body):
    input: str | _NonEmpty[str] = Field(description="a string or a list of one or more")
