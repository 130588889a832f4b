"""What can be asked of a generation. Python, the command and the server all take their options from here."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from gpt2kit.errors import ArgumentError, check_integer, check_number
from gpt2kit.options import Option, checked

DEFAULT_NEW_TOKENS = 50
DEFAULT_REPLY_TOKENS = 200
MAX_LOGPROBS = 100
MAX_BEAMS = 64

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


def _strings(name: str, value: Any, most: int, longest: int) -> tuple[str, ...]:
    """One string or a list of them, as a tuple without repeats."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "choices" and (isinstance(value, str) or not value):
        raise ArgumentError('choices must be a list of one or more strings, such as [" yes", " no"]')
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or len(strings) > most:
        raise ArgumentError(f"{name} must be a list of at most {most:,} strings")
    if not all(isinstance(string, str) and 0 < len(string) <= longest for string in strings):
        raise ArgumentError(f"each item of {name} must be a string of 1 to {longest:,} characters")
    return tuple(dict.fromkeys(strings))


def _bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must map token ids to numbers")
    for token, bias in value.items():
        check_integer(f"a token id in {name}", token, 0)
        check_number(f"a value in {name}", bias, -1e4, 1e4)
    return {int(token): float(bias) for token, bias in value.items()}


def _inputs(name: str, value: Any) -> str | tuple[str, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return value
    if not isinstance(value, Sequence) or not all(isinstance(item, str) for item in value):
        raise ArgumentError(f'{name} must be a string, or a list with a string for each prompt ("" for none)')
    return tuple(value)


_option = partial(Option, heading="Generating")


def _strings_option(help: str, most: int, longest: int) -> Option:
    check = partial(_strings, most=most, longest=longest)
    return _option(help, default=(), check=check, command=list[str] | None)


class GenerationOptions(TypedDict, total=False):
    """The keyword options of `generate`, `stream` and `chat`."""

    temperature: Annotated[
        float | None,
        _option(
            "0 is greedy, and higher is more varied. Default: 0, or 1 if another option asks for sampling.",
            low=0,
            high=1e6,
        ),
    ]
    top_k: Annotated[int | None, _option("Sample from this many of the likeliest tokens. 0 is off.", low=0)]
    top_p: Annotated[
        float | None,
        _option("Sample from the fewest tokens whose probabilities add up to this.", low=0, high=1),
    ]
    min_p: Annotated[
        float | None,
        _option("Drop tokens that are less than this share as likely as the best.", low=0, high=1),
    ]
    seed: Annotated[
        int | None,
        _option("Fixes the sampled text, alone, streamed or in a batch.", low=-(2**63), high=2**64 - 1),
    ]
    repetition_penalty: Annotated[
        float,
        _option("Above 1, makes the tokens of the prompt and the text so far less likely.", 1.0, 0.01, 100),
    ]
    no_repeat_ngram_size: Annotated[
        int, _option("No run of this many tokens comes twice, the prompt included.", 0, low=0, high=1024)
    ]
    frequency_penalty: Annotated[
        float, _option("Taken from a token's logit each time that it is generated.", 0.0, low=-100, high=100)
    ]
    presence_penalty: Annotated[
        float, _option("Taken from a token's logit once it has been generated.", 0.0, low=-100, high=100)
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        _option("Amounts to add to the logits, by token id.", check=_bias, command=False),
    ]
    bad_words: Annotated[
        str | Sequence[str] | None,
        _strings_option("Strings that never appear, however they are split into tokens.", 4096, longest=100),
    ]
    choices: Annotated[
        Sequence[str] | None,
        _strings_option("Write one of these strings: the likeliest, or a sampled one.", 1024, longest=1000),
    ]
    num_beams: Annotated[
        int, _option("Above 1, search for the likeliest text with this many beams.", 1, low=1, high=MAX_BEAMS)
    ]
    length_penalty: Annotated[
        float, _option("Beams are ranked by log-probability over length to this power.", 1.0, -10, 10)
    ]
    min_new_tokens: Annotated[int, _option("No end token comes before this many tokens.", 0, low=0)]
    stop: Annotated[
        str | Sequence[str] | None,
        _strings_option("The text ends before the first of these strings.", 256, longest=1000),
    ]
    ignore_eos: Annotated[bool, _option("Go on past an end token.", False)]
    truncate: Annotated[bool, _option("Keep the end of a prompt that is longer than the window.", False)]
    logprobs: Annotated[
        int | None,
        _option(
            "Report each token's log-probability, with this many alternatives.",
            low=0,
            high=MAX_LOGPROBS,
            command=False,
        ),
    ]
    already_generated: Annotated[
        int,
        _option(
            "This many of the prompt's last ids came from an earlier call. With its seed, the text goes on "
            "as if that call had never ended.",
            default=0,
            low=0,
            command=False,
        ),
    ]
    input: Annotated[
        str | Sequence[str],
        _option(
            "The second field of an instruction model's template: one for all the prompts, or one for each.",
            default="",
            check=_inputs,
            command=False,
        ),
    ]
    raw: Annotated[bool, _option("Skip an instruction model's template.", False, command=False)]


class RequestOptions(GenerationOptions, total=False):
    """All of a request's options. The methods name these two in their signatures."""

    max_new_tokens: Annotated[
        int,
        _option(
            "The most tokens to add. A full window restarts from its last three quarters.",
            default=DEFAULT_NEW_TOKENS,
            low=0,
            flags=("--max-new-tokens", "-n"),
        ),
    ]
    num_return_sequences: Annotated[
        int | None,
        _option(
            "Give a list of this many samples, or of the best beams, for each prompt.",
            low=1,
            high=1024,
            command=False,
        ),
    ]


class Options:
    """The checked options of one request. It has an attribute for each of `RequestOptions`."""

    def __init__(self, max_new_tokens: int = DEFAULT_NEW_TOKENS, **given: Any) -> None:
        self._given = {"max_new_tokens": max_new_tokens, **given}
        vars(self).update(checked(RequestOptions, self._given, EQUIVALENTS))
        if contradiction := self._contradiction():
            raise ArgumentError(contradiction)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """The options of a call in Python or of a command."""
        options = cls(**keywords)
        # OpenAI's API allows this, so the server does.
        if options.n_sequences > 1 and options.num_beams == 1 and not options.sampling_temperature:
            raise ArgumentError(
                "num_return_sequences with temperature 0 would repeat one text: "
                "raise the temperature, or give num_beams"
            )
        return options

    def replace(self, **changes: Any) -> "Options":
        """A copy in which some options have other values."""
        return Options(**self._given | changes)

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
        if self.choices and any(stop in choice for stop in self.stop for choice in self.choices):
            return "stop would cut one of the choices short: leave it out"
        return None
