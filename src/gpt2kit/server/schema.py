"""What a request's body may hold. The defaults are OpenAI's, and so are the ranges of OpenAI's fields."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from gpt2kit.engine.options import EQUIVALENTS, GenerationOptions, Options
from gpt2kit.options import declared
from gpt2kit.server.responses import ApiError, check_limit, quoted

_Item = TypeVar("_Item")
_NonEmpty = Annotated[list[_Item], Field(min_length=1, fail_fast=True)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Stops = Annotated[list[str], Field(max_length=16)]
_NO_TOOLS = dict.fromkeys(("tool_choice", "function_call"), 'GPT-2 cannot call tools, so use "auto"')
_EQUIVALENTS = {**EQUIVALENTS, **_NO_TOOLS, "num_return_sequences": "use n"}
# In a message or a part of one, these change no answer. Besides OpenAI's, they are what clients add.
_IGNORED_IN_MESSAGES = {
    "name",
    "type",
    "provider_specific_fields",
    "cache_control",
    "prompt_cache_breakpoint",
}
_MAX_TEXTS = 2048  # to embed or classify in one request, as with OpenAI
_MAX_BAD_WORD_CHARACTERS = 2**15  # in all the words together; a step may have to look at each
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TYPE_NAMES = {bool: "true or false", str: "a string", int: "a whole number", float: "a number"}


def _expected(field: FieldInfo) -> str:
    """What a field must hold, for an error message: its description, or else its type and its range."""
    kind: Any = (get_args(field.annotation) or [field.annotation])[0]  # of `int | None`, int
    words = "a list of strings" if field.annotation == list[str] else _TYPE_NAMES.get(kind, f"a {kind}")
    ends = {key: getattr(rule, key) for rule in field.metadata for key in ("ge", "le") if hasattr(rule, key)}
    if "ge" in ends:
        words += (" from {ge} to {le}" if "le" in ends else " of at least {ge}").format(**ends)
    return field.description or words


def _unsupported(name: str, remedy: str = "leave it out") -> ApiError:
    return ApiError(400, f"{quoted(name)} is not supported: {remedy}", name[:80], "unsupported_parameter")


class Body(BaseModel, strict=True, extra="forbid"):
    # OpenAI's fields for features that we lack. These values ask for nothing, so they pass.
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {}
    IGNORED: ClassVar[set[str]] = set()  # OpenAI's fields that change no answer, whatever their value

    model: str = ""
    user: str = ""  # changes no answer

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
            if not cls._asks_for_nothing(name, value)
        }
        if unknown := given.keys() - cls.model_fields.keys():
            name = min(unknown)
            known = ", ".join(sorted(cls.model_fields))
            raise _unsupported(name, _EQUIVALENTS.get(name, f"leave it out (the fields are {known})"))
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors(include_url=False)[0]["loc"][0])
            fault = "must be" if name in given else "is missing: give"
            raise ApiError(400, f"{name} {fault} {_expected(cls.model_fields[name])}", name) from None

    @classmethod
    def _asks_for_nothing(cls, name: str, value: Any) -> bool:
        if name == "tool_choice" and isinstance(value, dict) and isinstance(value.get("allowed_tools"), dict):
            value = value["allowed_tools"].get("mode")
        return name in cls.IGNORED or (
            name != "prompt" and value in (None, *cls.NEUTRAL_VALUES.get(name, ()))
        )


class StreamOptions(BaseModel, strict=True, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # changes no answer


# Each of the library's generation options is a field too, unless it is declared with `command=False`.
_OPTION_FIELDS: dict[str, Any] = {
    name: (list[str] if Sequence[str] in get_args(hint) else hint, Field(it.default, ge=it.low, le=it.high))
    for name, (hint, it) in declared(GenerationOptions).items()
    if it.command
}
_BodyWithOptions: Any = create_model("BodyWithOptions", __base__=Body, **_OPTION_FIELDS)


class GenerationBody(_BodyWithOptions):
    """What completions and chat share."""

    DEFAULT_TOKENS: ClassVar[int]
    # If several are sent, the first counts. lm-evaluation-harness sends both of these.
    LENGTH_FIELDS: ClassVar[tuple[str, ...]] = ("max_new_tokens", "max_tokens")

    # These options of the library's have narrower ranges here.
    temperature: float | None = Field(None, ge=0, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), le=2**63 - 1)
    stop: str | _Stops | None = Field(None, description="a string or a list of at most 16")

    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, description="an object from token ids to numbers from -100 to 100"
    )
    stream: bool = False
    stream_options: StreamOptions | None = Field(None, description='an object like {"include_usage": true}')
    prompt_cache_key: str = ""  # requests share the prefix cache only if they have the same one

    # gpt2kit's own
    max_new_tokens: int | None = Field(None, ge=0)
    generated_token_ids: list[int] = Field([], fail_fast=True, description="a list of token ids")
    choices: _NonEmpty[str] | None = Field(None, description="a list of one or more strings")
    return_token_ids: bool = False

    def _options(self, max_tokens: int, **own: Any) -> Options:
        """The library's options for this request, on a server whose limit is `max_tokens`."""
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        characters = sum(map(len, self.bad_words or ()))
        check_limit(
            characters, _MAX_BAD_WORD_CHARACTERS, "the number of characters in bad_words", "bad_words"
        )
        length = min(self.DEFAULT_TOKENS, max_tokens)
        if name := next((name for name in self.LENGTH_FIELDS if name in self.model_fields_set), None):
            length = getattr(self, name)
            check_limit(length, max_tokens, name, name)
        fields = self.model_dump(include=set(_OPTION_FIELDS), exclude_unset=True)
        if self.temperature is None and self.num_beams == 1:  # beam search does not sample
            fields["temperature"] = 1
        if self.top_p == 1:  # OpenAI's default, which many clients send
            fields["top_p"] = None
        bias = {int(token): value for token, value in self.logit_bias.items()}
        return Options(length, num_return_sequences=self.n, logit_bias=bias, **fields, **own)


class CompletionBody(GenerationBody):
    DEFAULT_TOKENS = 16

    prompt: str | _NonEmpty[str] | _NonEmpty[int] | _NonEmpty[_NonEmpty[int]] | None = Field(
        description="a string, or a non-empty list of strings, of token ids or of lists of token ids"
    )
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int = Field(1, ge=0)
    suffix: str = ""

    # gpt2kit's own
    raw: bool = False
    input: str = ""

    def prompts(self) -> list[Any]:
        prompt = self.prompt or ""
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    def options(self, max_tokens: int) -> Options:
        if self.best_of not in (1, self.n):
            raise _unsupported("best_of", "ask for that many choices with n and logprobs, and pick one")
        if self.suffix:
            raise _unsupported("suffix", "leave it out, as GPT-2 cannot fill in a gap")
        return self._options(max_tokens, logprobs=self.logprobs, raw=self.raw, input=self.input)


class ChatBody(GenerationBody):
    DEFAULT_TOKENS = 256
    LENGTH_FIELDS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
    }
    # Tools are only an offer, which a model may decline, unless `tool_choice` demands a call.
    IGNORED: ClassVar[set[str]] = {
        *("tools", "functions", "parallel_tool_calls", "store", "metadata", "safety_identifier", "verbosity"),
        *("prediction", "service_tier", "prompt_cache_options", "prompt_cache_retention"),
    }

    messages: _NonEmpty[dict[str, Any]] = Field(description="a non-empty list of role and content objects")
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def options(self, max_tokens: int) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self._options(max_tokens, logprobs=self.top_logprobs if self.logprobs else None)

    def plain_messages(self) -> list[dict[str, str]]:
        """Each message as the role and text that a chat template takes. Images and tools are refused."""
        return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(self.messages)]


class InspectBody(Body):
    prompt: str | _NonEmpty[int] = Field(description="a string or a non-empty list of token ids")


class ClassifyBody(Body):
    input: str | _NonEmpty[str] = Field(description="a string or a list of one or more")

    def texts(self) -> list[Any]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        check_limit(len(texts), _MAX_TEXTS, "the number of texts", "input")
        return texts


class EmbeddingBody(ClassifyBody):
    # Token ids are read only so that their refusal can say what to do.
    input: str | _NonEmpty[str] | _NonEmpty[int] | _NonEmpty[list] = Field(  # type: ignore[assignment]
        description="a string or a list of one or more"
    )
    encoding_format: Literal["float", "base64"] = Field("float", description='"float" or "base64"')
    dimensions: int | None = None


def _plain_message(message: dict[str, Any], place: str) -> dict[str, str]:
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        fault = f"{place}.role must be one of {', '.join(_ROLES)}, not {quoted(str(role))}"
        raise ApiError(400, fault, f"{place}.role")
    _refuse_other_fields(message, {"role", "content"}, place)
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_text_of(part, f"{place}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        raise ApiError(400, f"{place}.content must be a string or a list of text parts", f"{place}.content")
    return {"role": _ROLES[role], "content": content}


def _text_of(part: Any, place: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind != "text":
        raise _unsupported(f"{place}.{kind}", "GPT-2 reads text alone")
    if kind != "text" or not isinstance(part.get("text"), str):
        raise ApiError(400, f'{place} must be an object such as {{"type": "text", "text": "Hello"}}', place)
    _refuse_other_fields(part, {"type", "text"}, place)
    return part["text"]


def _refuse_other_fields(fields: dict[str, Any], known: set[str], place: str) -> None:
    """Empty ones pass, as clients send an earlier answer back with its null `refusal` and `tool_calls`."""
    for name in sorted(fields.keys() - known - _IGNORED_IN_MESSAGES):
        if fields[name]:
            raise _unsupported(f"{place}.{name}")
