"""Tensors from PyTorch: pickled files, and modules in memory."""

import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from gpt2kit.checkpoints.files import damaged, first_bytes
from gpt2kit.checkpoints.tensors import ALL_ROWS, Floats, StoredTensor, WeightsFile, not_floats
from gpt2kit.errors import CheckpointError, require_extra
from gpt2kit.system.memory import require_memory

if TYPE_CHECKING:
    import torch

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
# Where training scripts put the weights, beside an optimiser's state and counters.
_WEIGHTS_KEYS = ("model_state_dict", "model", "state_dict", "model_state")
# Functions through which pickles spell plain values. A call of any other is refused.
_DATA_FUNCTIONS = re.compile(
    r"numpy\.(dtype|_?core\.multiarray\.(scalar|_reconstruct))|collections\.(defaultdict|deque)|datetime\.\w+"
    r"|functools\.partial|builtins\.(dict|list|tuple|frozenset|range|slice|bytes|getattr)"
)
_MOST_CLASSES = 64
_SAVE_WEIGHTS = "save the weights alone, with torch.save(model.state_dict(), ...)"


@dataclass(frozen=True)
class InTorch:
    """A StoredTensor that is a torch tensor."""

    tensor: "torch.Tensor"
    file: WeightsFile | None = None  # that the tensor is mapped from

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def read(self, rows: slice = ALL_ROWS) -> Floats:
        import torch

        if not self.tensor.is_floating_point():
            raise not_floats(self.file.path if self.file else "the module", self.tensor.dtype)
        if self.tensor.is_meta:
            raise CheckpointError("the model's tensors are on torch's meta device: load its weights first")
        if self.file:
            self.file.check_unchanged()
        # Copied out of a file, because saving over a file takes its mapping away.
        return self.tensor.detach()[rows].to("cpu", torch.float32, copy=bool(self.file)).numpy()


def is_pickle(path: Path) -> bool:
    """Whether the file starts as those of torch.save do."""
    return first_bytes(path).startswith((_ZIP, _PICKLE))


def from_state_dict(
    state: Mapping[str, "torch.Tensor"], file: WeightsFile | None = None
) -> dict[str, StoredTensor]:
    """Names for the same memory get the same object, so that a tied head is known without reading it."""
    distinct: dict[object, StoredTensor] = {}
    return {
        name: distinct.setdefault(
            name if tensor.is_meta else (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype),
            InTorch(tensor, file),
        )
        for name, tensor in state.items()
    }


def read_pickle(file: WeightsFile) -> tuple[dict[str, StoredTensor], Mapping[str, Any]]:
    """The weights, and whatever else was saved beside them. Nothing in the file is run."""
    path = file.path
    require_extra("torch", f"Reading {path.name}")
    import torch

    content = _load_as_data(path)

    def is_state_dict(value: object) -> bool:
        return (
            isinstance(value, Mapping)
            and len(value) > 0
            and all(
                isinstance(name, str) and isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
                for name, tensor in value.items()
            )
        )

    if is_state_dict(content):
        # A state dict may carry a dict for each module, which is where gpt2kit notes a model's settings.
        return from_state_dict(content, file), {"config": getattr(content, "_metadata", {}).get("")}
    if isinstance(content, Mapping):
        for key in (*_WEIGHTS_KEYS, *content):
            if is_state_dict(content.get(key)):
                return from_state_dict(content[key], file), content
    raise CheckpointError(f"{path} holds no model's weights as a state dict: {_SAVE_WEIGHTS}")


def _load_as_data(path: Path) -> Any:
    """torch.load with `weights_only`, and with inert data in place of each class that it does not know."""
    import torch

    can_map = first_bytes(path).startswith(_ZIP)
    if not can_map:
        require_memory(path.stat().st_size, str(path))
    stand_ins: dict[str, Any] = {}
    for _ in range(_MOST_CLASSES):  # torch names them one at a time
        allowed: list[Any] = [(stand_in, name) for name, stand_in in stand_ins.items()]
        try:
            with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(allowed):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
        except CheckpointError:
            raise
        except Exception as error:  # damage surfaces as nearly any type
            complaint = str(error) if isinstance(error, pickle.UnpicklingError) else ""
        if unknown := re.search(r"GLOBAL (\S+)", complaint):
            name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
            if name in stand_ins:  # torch never allows the module os and its like
                _refuse(path, name)
            is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
            is_data = is_class or _DATA_FUNCTIONS.fullmatch(name)
            stand_ins[name] = type(name, (_StandIn,), {}) if is_data else partial(_refuse, path, name)
        elif filled := re.search(rf"Can only (\w+) .* got <class '{__name__}\.(\S+)'>", complaint):
            # The class is a kind of dict or list, and torch puts items only into the plain kinds.
            stand_ins[filled[2]].container = OrderedDict if filled[1].startswith("SETITEM") else list
        elif "not in the zipfile format" in complaint:
            raise CheckpointError(
                f"{path} is in torch's old format, which torch {torch.__version__} no longer opens safely: "
                "convert it once with gpt2kit convert, after pip install torch==2.13.0"
            )
        else:
            break
    raise damaged(path, "torch cannot read it as weights alone")


class _StandIn(dict[object, object]):
    """Stands in for a class that is never imported. An instance is a dict of its attributes."""

    container: type | None = None  # what to make in place of an instance

    def __new__(cls, *arguments: object) -> Any:
        return cls.container() if cls.container else super().__new__(cls)

    def __init__(self, *arguments: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        for part in state if isinstance(state, tuple) else [state]:  # a class with slots has two parts
            if isinstance(part, dict):
                self.update(part)


def _refuse(path: Path, function: str, *arguments: object) -> NoReturn:
    raise CheckpointError(
        f"{path} is refused, because loading it would run code ({function}): {_SAVE_WEIGHTS}"
    )
