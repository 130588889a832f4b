"""Reads a pickle as plain data. Nothing that it names is imported, so nothing in it can run."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import IO, Any, NoReturn

# Functions through which pickles spell plain values. A call of any other is refused.
_DATA_FUNCTIONS = re.compile(
    r"numpy\.(dtype|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))"
    r"|collections\.(defaultdict|deque)|datetime\.\w+|functools\.partial|_codecs\.encode"
    r"|builtins\.(dict|list|tuple|set|frozenset|range|slice|bytes|bytearray|complex|getattr)"
    r"|torch\.(device|_utils\._rebuild_\w+|serialization\._get_layout)"
)


class WouldRunCode(Exception):
    """The pickle calls the function that is this error's message."""


# Python's own unpickler in Python. The one in C allocates whatever a damaged index asks for.
class DataUnpickler(pickle._Unpickler):
    """Gives each instance of a class as a dict of its attributes.

    Args:
        stream: At the start of a pickle.
        known: By full name, what to give in place of a class or function. A function must be harmless.
        persistent_load: Gives what the pickle refers to outside itself.
    """

    # A bytearray is read as bytes: Python would first fill one of whatever length a damaged file states.
    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]
    }

    def __init__(
        self, stream: IO[bytes], known: Mapping[str, Any], persistent_load: Callable[[Any], Any]
    ) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self._known = {"collections.OrderedDict": OrderedDict, **known}
        self.persistent_load = persistent_load  # type: ignore[assignment, method-assign]

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if (known := self._known.get(full_name)) is not None:
            # A pickle can set attributes on what it is given, so it never gets a function itself.
            return partial(known) if callable(known) else known
        is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
        if is_class or _DATA_FUNCTIONS.fullmatch(full_name):
            return type(full_name, (_StandIn,), {})
        return partial(_refuse, full_name)


class _StandIn(dict[object, object]):
    """Stands in for a class that is never imported. An instance is a dict of its attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # it may be a key, as an enum's member is

    def __init__(self, *arguments: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        for part in state if isinstance(state, tuple) else [state]:  # a class with slots has two parts
            if isinstance(part, dict):
                self.update(part)

    def extend(self, items: Iterable[object]) -> None:
        """The class is a kind of list. No setting is kept in one."""

    append = extend


def _refuse(function: str, *arguments: object) -> NoReturn:
    raise WouldRunCode(function)
