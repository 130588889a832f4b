"""Running a chat template. It comes with a model and is not trusted, so it runs in Jinja's sandbox.

The settings, tags and functions are those that transformers gives a template.
"""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from gpt2kit.errors import ArgumentError, CheckpointError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to be understood."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own attribute

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Refuses names like `__html__`, which libraries would call from outside the sandbox."""

    def __init__(self, *pairs: Any, **named: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe")
        Namespace.__setitem__(self, name, value)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML."""
    known = {name: layout[name] for name in ("indent", "separators", "sort_keys") if name in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, **known)


def _raise_exception(message: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses these messages: {message}")


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["namespace"] = _Namespace
_ENVIRONMENT.globals["dict"] = lambda *pairs, **named: dict(*pairs, **named)  # not the class itself
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
_compile = lru_cache(maxsize=8)(_ENVIRONMENT.from_string)


def render(source: str, variables: dict[str, Any]) -> str:
    """A template's text. If it refuses the messages, that is an `ArgumentError`."""
    try:
        return _compile(source).render(tools=None, documents=None, **variables)
    except ArgumentError:
        raise
    except Exception as error:
        raise broken_template(str(error) or type(error).__name__) from None


def broken_template(cause: str) -> CheckpointError:
    return CheckpointError(f"the model's chat template does not run ({cause}): mend it in the model's folder")
