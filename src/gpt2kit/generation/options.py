"""What can be asked of a generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from gpt2kit.errors import ArgumentError, check_integer, check_number

DEFAULT_NEW_TOKENS = 50
MAX_STOPS, MAX_STOP_LENGTH = 256, 1000
MAX_LOGPROBS = 100


class OptionKeywords(TypedDict, total=False):
    """The options as keyword arguments, for editors. `LanguageModel.generate` describes each."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    truncate: bool
    logprobs: int | None
    input: str
    raw: bool


@dataclass(frozen=True)
class Options:
    """The options of one request, with their defaults. They are checked when it is made."""

    max_new_tokens: int = DEFAULT_NEW_TOKENS
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    truncate: bool = False
    logprobs: int | None = None

    def __post_init__(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens, 0)
        whole = {"top_k": (1, None), "seed": (-(2**63), 2**64 - 1), "logprobs": (0, MAX_LOGPROBS)}
        for name, (least, most) in whole.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least, most)
        for name, limit in {"temperature": 1e6, "top_p": 1, "min_p": 1}.items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, limit)
        for name in ("frequency_penalty", "presence_penalty"):
            check_number(name, getattr(self, name), -100, 100)
        for name in ("ignore_eos", "truncate"):
            if getattr(self, name) not in (True, False):
                raise ArgumentError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not isinstance(self.logit_bias, Mapping):
            raise ArgumentError("logit_bias must map token ids to numbers")
        for token, bias in self.logit_bias.items():
            check_integer("a token id in logit_bias", token, 0)
            check_number("a value in logit_bias", bias, -1e4, 1e4)
        if not isinstance(self.stop, str | Sequence | None) or len(self.stops) > MAX_STOPS:
            raise ArgumentError(f"stop must be a string or a list of at most {MAX_STOPS}")
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stops):
            raise ArgumentError(f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        if unknown := keywords.keys() - _NAMES:
            raise ArgumentError(f"unknown option {min(unknown)!r}: the options are {', '.join(_NAMES)}")
        return cls(**keywords)

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def sampling_temperature(self) -> float:
        """0 is greedy. A sampling option on its own asks for sampling, so it is never ignored."""
        if self.temperature is not None:
            return float(self.temperature)
        return float(any(option is not None for option in (self.top_k, self.top_p, self.min_p, self.seed)))


_NAMES = [option.name for option in fields(Options)]
