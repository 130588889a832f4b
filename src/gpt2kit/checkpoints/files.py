"""Reading JSON and pickles as plain data, and saying what is wrong with a file that cannot be read."""

import json
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

from gpt2kit.errors import CheckpointError

_LARGEST_SIDE_FILE = 256 << 20  # the largest vocabularies in use take a tenth of this
# Pickles spell plain values as calls of these functions. They are not run either, but a call of any other
# function is refused. Old pickle protocols use Python 2's names, such as xrange.
_DATA_FUNCTIONS = re.compile(
    r"numpy\.(dtype|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))"
    r"|numpy\.random\.(_pickle\.__\w+_ctor|bit_generator\.__pyx_unpickle_\w+)"
    r"|collections\.(defaultdict|deque)|datetime\.\w+|functools\.partial|_codecs\.encode"
    r"|builtins\.(dict|list|tuple|set|frozenset|x?range|slice|bytes|bytearray|complex|getattr)"
    r"|copy_?reg\._reconstructor|re\._compile|time\.struct_time|itertools\.count"
    r"|torch\.(device|_utils\._rebuild_\w+|serialization\._get_layout)"
)


def first_bytes(path: Path) -> bytes:
    """The start of a file, unless it is one of the things that a failed download leaves behind."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing: copy or download it again")
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise CheckpointError(f"{path} is empty: download it again")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run 'git lfs pull' there")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", start, re.IGNORECASE):
        raise CheckpointError(f"{path} is an HTML or XML page saved in the file's place: download it again")
    return start


def damaged(path: Path, detail: object) -> CheckpointError:
    """The error for a file that cannot be parsed. `detail` says how, and may be an exception."""
    summary = str(detail).strip().partition("\n")[0][:120]
    is_cached = path.is_symlink() and "snapshots" in path.parts
    remedy = f"delete {path.resolve()} to have it fetched again" if is_cached else "download or copy it again"
    return CheckpointError(f"{path} is damaged or cut short ({summary}): {remedy}")


@contextmanager
def parsing(path: Path, summary: str) -> Iterator[None]:
    """Report any error inside this `with` as damage to the file. Damage surfaces as nearly any type."""
    first_bytes(path)
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise damaged(path, f"{summary}: {error}") from None


def require(condition: object, otherwise: str) -> None:
    """Inside `parsing`, state a rule of the file's format, and what to say if the file breaks it."""
    if not condition:
        raise ValueError(otherwise)


def read_side_file(path: Path, limit: int = _LARGEST_SIDE_FILE) -> bytes:
    """All of a file that is small beside the weights: settings, an index or a vocabulary."""
    first_bytes(path)
    if path.stat().st_size > limit:
        raise damaged(path, f"it is over {limit >> 20} MB, far more than any GPT-2 needs")
    return path.read_bytes()


def read_json(path: Path | None) -> dict[str, Any]:
    """A file's JSON object; an empty one for no file."""
    if path is None:
        return {}
    with parsing(path, "not JSON"):
        content = json.loads(read_side_file(path))
        require(isinstance(content, dict), "it holds no object")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write settings as transformers does."""
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")


# The base is the unpickler written in Python. The one in C allocates whatever a damaged file asks for.
class DataUnpickler(pickle._Unpickler):
    """Imports nothing that a pickle names, so nothing in it can run. An object becomes a dict of attributes.

    Args:
        stream: At the start of a pickle.
        origin: The file, for errors.
        known: By full name, what to give in place of a class or function. A function must be harmless.
    """

    # A bytearray is read as bytes: Python would first fill one of whatever length a damaged file states.
    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]
    }

    def __init__(self, stream: IO[bytes], origin: object, known: Mapping[str, Any]) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self._known = {"collections.OrderedDict": OrderedDict, **known}
        self._origin = origin

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if (known := self._known.get(full_name)) is not None:
            # A pickle can set attributes on what it is given, so it never gets a function itself.
            return partial(known) if callable(known) else known
        is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
        if is_class or _DATA_FUNCTIONS.fullmatch(full_name):
            return type(full_name, (_StandIn,), {})
        return partial(_refuse, self._origin, full_name)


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


def _refuse(origin: object, function: str, *arguments: object) -> NoReturn:
    raise CheckpointError(
        f"{origin} is refused, because loading it would run code ({function}): "
        "save only data in it, as torch.save(model.state_dict(), ...) does"
    )
