"""Options are declared once, and everything else about them is derived from that declaration.

A declaration is a `TypedDict`, so that editors complete its names in `**options: Unpack[Declaration]`. Each
type is annotated with an `Option`:

    class SamplingOptions(TypedDict, total=False):
        top_p: Annotated[float, Option("Sample from the likeliest tokens.", default=1.0, low=0, high=1)]

From this come the checks and defaults (`checked`), the function's signature and docstring (`takes`), the
command's flags (`cli/options.py`) and the server's request fields (`server/schema.py`).
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from gpt2kit.errors import ArgumentError, check_integer, check_number

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    """All that there is to know about an option, apart from its name and type.

    Attributes:
        help: What it does, in a sentence or two.
        default: Its value when it is not given.
        low: The least that a number may be.
        high: The most that a number may be.
        check: For a value that is no number, flag, string or `Literal`. It takes the option's name and the
            value, and returns the value to use or raises an `ArgumentError`.
        flags: Its spellings in a command, if they are more than its name with dashes.
        command: Whether commands take it; or its type there, if Python's type cannot be typed in a shell.
            The server takes the generation options that commands take.
        heading: The section of `--help` that lists it.
    """

    help: str
    default: Any = None
    low: Any = None
    high: Any = None
    check: Callable[[str, Any], Any] | None = None
    flags: tuple[str, ...] = ()
    command: Any = True
    heading: str | None = None


@cache
def declared(declaration: type) -> dict[str, tuple[Any, Option]]:
    """Each option's type and `Option`, by name."""
    hints = get_type_hints(declaration, include_extras=True)
    return {name: get_args(hint) for name, hint in hints.items()}


def checked(
    declaration: type, given: Mapping[str, Any], advice: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """A value for every declared option: the one given, once it has been checked, or else the default.

    Args:
        declaration: The options that may be given.
        given: The caller's keyword arguments.
        advice: What to say about names that are not options here, but that people know from elsewhere.
    """
    options = declared(declaration)
    if unknown := given.keys() - options.keys():
        name = min(unknown)
        nearest = get_close_matches(name, options, n=1)
        remedy = f"did you mean {nearest[0]!r}?" if nearest else f"the options are {', '.join(options)}"
        raise ArgumentError(f"unknown option {name!r}: {(advice or {}).get(name, remedy)}")
    values = {name: option.default for name, (_, option) in options.items()}
    return values | {name: _checked_value(name, value, *options[name]) for name, value in given.items()}


def _checked_value(name: str, value: Any, hint: Any, option: Option) -> Any:
    """The value as a plain Python one, which a NumPy number is not."""
    types = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if value is None and NoneType in types:
        return option.default
    if option.check:
        return option.check(name, value)
    kind, *other_kinds = (kind for kind in types if kind is not NoneType)
    if other_kinds:  # such as a column's name or its number: the code that uses it tells them apart
        return value
    if kind is int:
        check_integer(name, value, option.low, option.high)
    elif kind is float:
        check_number(name, value, option.low, option.high)
    elif kind is bool and value not in (True, False):
        raise ArgumentError(f"{name} must be True or False, not {value!r}")
    elif kind is str and not isinstance(value, str):
        raise ArgumentError(f"{name} must be a string, not {type(value).__name__}")
    elif get_origin(kind) is Literal and value not in get_args(kind):
        *first, last = get_args(kind)
        raise ArgumentError(f"{name} must be {', '.join(first)} or {last}, not {value!r}")
    return kind(value) if kind in (int, float, bool) else value


def takes(declaration: type) -> Callable[[_Function], _Function]:
    """Spells out a function's `**options` in its signature and its docstring, for `help` and notebooks.

    The docstring's `Args` must have a one-line entry for `options`, which their descriptions replace.
    """

    def spell_out(function: _Function) -> _Function:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        entries = []
        for name, (hint, option) in declared(declaration).items():
            if name not in signature.parameters:
                keyword = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(name, keyword, default=option.default, annotation=hint))
            entries.append(f"{name}: {option.help}")
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        before, found, after = inspect.cleandoc(function.__doc__ or "").partition("    options: ")
        if found:
            _, _, after = after.partition("\n")
            function.__doc__ = before + textwrap.indent("\n".join(entries), "    ") + "\n" + after
        return function

    return spell_out
