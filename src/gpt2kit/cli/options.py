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

Precision = Annotated[str, Option(help="float32 (exact), int8 (CPU) or bfloat16 (GPU).")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1 or mps.")]
EngineName = Annotated[str, Option("--engine", help="auto, numba or torch.")]
Threads = Annotated[int | None, Option(help="CPU threads. Default: the cores this process may use.")]
NHeads = Annotated[int | None, Option(help="Attention heads, for a file that does not say.")]
TokenizerSource = Annotated[str | None, Option(help="Where to find a tokenizer, for a file that has none.")]


@dataclass
class CheckpointGroup:
    """The keywords of `open_checkpoint`."""

    n_heads: NHeads = None
    tokenizer: TokenizerSource = None


@dataclass
class EngineGroup:
    """The keywords of `create_engine`."""

    precision: Precision = "float32"
    device: Device = "auto"
    engine: EngineName = "auto"
    threads: Threads = None


@dataclass
class LoadGroup(CheckpointGroup, EngineGroup):
    """The keywords of `gpt2kit.load` and `load_classifier`."""


@dataclass
class GenerationGroup:
    """The keywords of `LanguageModel.generate`."""

    max_new_tokens: Annotated[int, Option("--max-new-tokens", "-n", help="The most tokens to add.")] = (
        DEFAULT_NEW_TOKENS
    )
    temperature: Annotated[
        float | None, Option(help="0 is greedy; higher is more varied. Default: 0, or 1 when sampling.")
    ] = None
    top_k: Annotated[int | None, Option(help="Sample from the K likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that add up to P.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens under this share of the best's chance.")] = None
    frequency_penalty: Annotated[float, Option(help="Taken from a logit for each use of its token.")] = 0.0
    presence_penalty: Annotated[float, Option(help="Taken from a logit once its token is used.")] = 0.0
    seed: Annotated[int | None, Option(help="Fixes the sampled text.")] = None
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-text token.")] = False
    truncate: Annotated[bool, Option("--truncate", help="Keep the end of a prompt that is too long.")] = False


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
