"""Options that several commands share, and how commands print."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Annotated, Any

from typer import Option

from gpt2kit.generation.options import DEFAULT_NEW_TOKENS

Model = Annotated[str, Option("--model", "-m", help="A size (124M, 355M, ...), Hub id, folder or file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]


_reading = functools.partial(Option, rich_help_panel="Reading the model")
_running = functools.partial(Option, rich_help_panel="Running the model")
_generating = functools.partial(Option, rich_help_panel="Generating")

MaxNewTokens = Annotated[int, _generating("--max-new-tokens", "-n", help="The most tokens to add.")]


@dataclass
class CheckpointGroup:
    """The keywords of `open_checkpoint`."""

    n_heads: Annotated[int | None, _reading(help="Attention heads, for a file that does not say.")] = None
    activation: Annotated[
        str | None, _reading(help="gelu_tanh, gelu or relu, for a file that does not say.")
    ] = None
    tokenizer: Annotated[str | None, _reading(help="Where to find one, for a file that has none.")] = None


@dataclass
class EngineGroup:
    """The keywords of `create_engine`."""

    precision: Annotated[str, _running(help="float32 (exact), int16 or int8 (CPU), or bfloat16 (GPU).")] = (
        "float32"
    )
    device: Annotated[str, _running(help="auto, cpu, cuda, cuda:1 or mps.")] = "auto"
    engine: Annotated[str, _running(help="auto, numba or torch.")] = "auto"
    threads: Annotated[int | None, _running(help="CPU threads. Default: the cores it may use.")] = None


@dataclass
class LoadGroup(CheckpointGroup, EngineGroup):
    """The keywords of `gpt2kit.load` and `load_classifier`."""


@dataclass
class GenerationGroup:
    """The keywords of `LanguageModel.generate`."""

    max_new_tokens: MaxNewTokens = DEFAULT_NEW_TOKENS
    min_new_tokens: Annotated[int, _generating(help="Do not end the text before this many tokens.")] = 0
    temperature: Annotated[
        float | None, _generating(help="0 is greedy; higher is more varied. Default: 0, or 1 when sampling.")
    ] = None
    top_k: Annotated[int | None, _generating(help="Sample from the K likeliest tokens. 0 is off.")] = None
    top_p: Annotated[float | None, _generating(help="Sample from the likeliest that add up to P.")] = None
    min_p: Annotated[float | None, _generating(help="Drop tokens under P times the best's chance.")] = None
    seed: Annotated[int | None, _generating(help="Fixes the sampled text.")] = None
    repetition_penalty: Annotated[float, _generating(help="Above 1, used tokens become less likely.")] = 1.0
    no_repeat_ngram_size: Annotated[int, _generating(help="No run of this many tokens comes twice.")] = 0
    frequency_penalty: Annotated[float, _generating(help="Taken from a token's logit for each use.")] = 0.0
    presence_penalty: Annotated[float, _generating(help="Taken from a token's logit once it is used.")] = 0.0
    bad_words: Annotated[list[str] | None, _generating(help="Never write this. May be repeated.")] = None
    choices: Annotated[list[str] | None, _generating(help="Write one of these. Give it for each.")] = None
    num_beams: Annotated[int, _generating(help="Beam search: how many texts to keep in the running.")] = 1
    length_penalty: Annotated[float, _generating(help="Higher makes beam search favour longer texts.")] = 1.0
    stop: Annotated[list[str] | None, _generating(help="End before this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, _generating("--ignore-eos", help="Go on past an end token.")] = False
    truncate: Annotated[bool, _generating("--truncate", help="Keep the end of too long a prompt.")] = False


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a group as one parameter. Typer sees an option for each of the group's fields."""
    declared = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in declared if is_dataclass(p.annotation)}
    expanded: list[inspect.Parameter] = []
    for p in declared:
        expanded += inspect.signature(p.annotation).parameters.values() if p.name in groups else [p]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in expanded])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in expanded}
    return run


def print_json(record: Any) -> None:
    """A dict or dataclass, on one line."""
    print(json.dumps(record, default=asdict), flush=True)


_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """At a terminal, control characters in a model's text are shown, not obeyed."""
    return text.translate(_CONTROLS) if sys.stdout.isatty() else text
