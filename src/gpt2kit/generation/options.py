"""What can be asked of a generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from gpt2kit.errors import ArgumentError, check_integer, check_number

DEFAULT_NEW_TOKENS = 50
DEFAULT_REPLY_TOKENS = 200
MAX_LOGPROBS = 100
MAX_BEAMS = 64
MAX_SEQUENCES = 1024
MAX_STOPS = 256
MAX_CHOICES = 1024
MAX_BAD_WORDS = 4096

# The least and the most that each option may be.
_WHOLE_NUMBERS = {
    "max_new_tokens": (0, None),
    "min_new_tokens": (0, None),
    "top_k": (0, None),
    "seed": (-(2**63), 2**64 - 1),
    "no_repeat_ngram_size": (0, 1024),
    "num_return_sequences": (1, MAX_SEQUENCES),
    "num_beams": (1, MAX_BEAMS),
    "logprobs": (0, MAX_LOGPROBS),
    "already_generated": (0, None),
}
_NUMBERS = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-100, 100),
    "presence_penalty": (-100, 100),
    "length_penalty": (-10, 10),
}
# The most strings that each option may list, and the most characters in one.
_STRINGS = {"stop": (MAX_STOPS, 1000), "choices": (MAX_CHOICES, 1000), "bad_words": (MAX_BAD_WORDS, 100)}

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")

# What to say to those who bring an option from transformers or from OpenAI's API.
_ADVICE = {
    "do_sample": "use temperature, which is 1 to sample and 0 for greedy decoding",
    "max_length max_tokens": "use max_new_tokens, which does not count the prompt",
    "min_length": "use min_new_tokens, which does not count the prompt",
    "eos_token_id": "the model's own end tokens end the text; use stop for others, or ignore_eos to go on",
    "stop_strings stopping_criteria": "use stop",
    "pad_token_id attention_mask": "leave it out, as prompts are never padded",
    "bad_words_ids suppress_tokens": "use bad_words for strings, or logit_bias for token ids",
    "sequence_bias logits_processor": "use logit_bias, bad_words or choices",
    "prefix_allowed_tokens_fn force_words_ids constraints": "use choices",
    "output_scores output_logits return_dict_in_generate": "use logprobs",
    "early_stopping": "leave it out; num_beams searches as early_stopping=False does",
    "num_beam_groups diversity_penalty": "use num_return_sequences with a temperature for varied texts",
    "typical_p epsilon_cutoff eta_cutoff": "use top_p or min_p",
    "penalty_alpha": "use repetition_penalty or no_repeat_ngram_size",
    "use_cache assistant_model prompt_lookup_num_tokens": "leave it out, as that is done by default",
    "streamer": "use lm.stream",
    "n": "use num_return_sequences",
}
EQUIVALENTS = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


class OptionKeywords(TypedDict, total=False):
    """The options as keyword arguments, for editors. `LanguageModel.generate` describes each."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float
    no_repeat_ngram_size: int
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    bad_words: str | Sequence[str] | None
    choices: Sequence[str] | None
    num_beams: int
    length_penalty: float
    min_new_tokens: int
    stop: str | Sequence[str] | None
    ignore_eos: bool
    truncate: bool
    logprobs: int | None
    already_generated: int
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
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: str | Sequence[str] | None = None
    choices: Sequence[str] | None = None
    num_return_sequences: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    min_new_tokens: int = 0
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    truncate: bool = False
    logprobs: int | None = None
    already_generated: int = 0
    input: str = ""
    raw: bool = False

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            if (value := getattr(self, name)) is not default:
                object.__setattr__(self, name, _checked(name, value))
        if contradiction := self._contradiction():
            raise ArgumentError(contradiction)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """The options of a call in Python or of a command."""
        if unknown := keywords.keys() - _DEFAULTS.keys():
            name = min(unknown)
            advice = EQUIVALENTS.get(name, f"the options are {', '.join(_DEFAULTS)}")
            raise ArgumentError(f"unknown option {name!r}: {advice}")
        options = cls(**keywords)
        # OpenAI's API allows this, so the server does.
        if options.n_sequences > 1 and options.num_beams == 1 and not options.sampling_temperature:
            raise ArgumentError(
                "num_return_sequences with temperature 0 would repeat one text: "
                "raise the temperature, or give num_beams"
            )
        return options

    @property
    def stops(self) -> tuple[str, ...]:
        return _as_tuple(self.stop)

    @property
    def banned_strings(self) -> tuple[str, ...]:
        return _as_tuple(self.bad_words)

    @property
    def n_sequences(self) -> int:
        return self.num_return_sequences or 1

    @property
    def sampling_temperature(self) -> float:
        """0 is greedy. A sampling option on its own asks for sampling, so it is never ignored."""
        if self.temperature is not None:
            return self.temperature
        narrows = bool(self.top_k) or self.top_p is not None or self.min_p is not None
        varies = self.num_beams == 1 and (self.seed is not None or self.n_sequences > 1)
        return 1.0 if narrows or varies else 0.0

    def _contradiction(self) -> str | None:
        has_beams = self.num_beams > 1
        if self.min_new_tokens > self.already_generated + self.max_new_tokens:
            return (
                f"min_new_tokens ({self.min_new_tokens}) is more than "
                f"max_new_tokens ({self.max_new_tokens}): change one"
            )
        if has_beams and self.sampling_temperature:
            given = [name for name in _SAMPLING if getattr(self, name) is not None]
            return f"num_beams does not sample: leave out {' and '.join(given)}"
        if has_beams and self.n_sequences > self.num_beams:
            return (
                f"num_return_sequences ({self.n_sequences}) is more than "
                f"num_beams ({self.num_beams}): change one"
            )
        if has_beams and self.choices:
            return "choices are all scored, so num_beams has nothing to search: leave it out"
        if not has_beams and self.length_penalty != 1:
            return "length_penalty ranks the texts of a beam search: give num_beams too"
        if self.already_generated and (has_beams or self.choices):
            return "already_generated cannot go with num_beams or choices, which decide on a whole text"
        if self.choices and any(stop in choice for stop in self.stops for choice in self.choices):
            return "stop would cut one of the choices short: leave it out"
        return None


_DEFAULTS = {option.name: option.default for option in fields(Options)}


def _checked(name: str, value: Any) -> Any:
    """The value as a plain Python one, which a NumPy number is not, and which its caller cannot change."""
    if name in _WHOLE_NUMBERS:
        check_integer(name, value, *_WHOLE_NUMBERS[name])
        return int(value)
    if name in _NUMBERS:
        check_number(name, value, *_NUMBERS[name])
        return float(value)
    if name in _STRINGS:
        return _checked_strings(name, value, *_STRINGS[name])
    if name == "logit_bias":
        return _checked_bias(value)
    if name == "input":
        if not isinstance(value, str):
            raise ArgumentError(f"input must be a string, not {type(value).__name__}")
        return value
    if value not in (True, False):
        raise ArgumentError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _checked_strings(name: str, value: Any, most: int, longest: int) -> tuple[str, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "choices" and (isinstance(value, str) or not value):
        raise ArgumentError('choices must be a list of one or more strings, such as [" yes", " no"]')
    if not isinstance(value, Sequence) or len(strings := _as_tuple(value)) > most:
        raise ArgumentError(f"{name} must be a list of at most {most:,} strings")
    if not all(isinstance(string, str) and 0 < len(string) <= longest for string in strings):
        raise ArgumentError(f"each item of {name} must be a string of 1 to {longest:,} characters")
    return tuple(dict.fromkeys(strings))


def _checked_bias(logit_bias: Any) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise ArgumentError("logit_bias must map token ids to numbers")
    for token, bias in logit_bias.items():
        check_integer("a token id in logit_bias", token, 0)
        check_number("a value in logit_bias", bias, -1e4, 1e4)
    return {int(token): float(bias) for token, bias in logit_bias.items()}


def _as_tuple(strings: str | Sequence[str] | None) -> tuple[str, ...]:
    return (strings,) if isinstance(strings, str) else tuple(strings or ())
