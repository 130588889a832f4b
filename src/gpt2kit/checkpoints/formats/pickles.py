"""Tensors from PyTorch: pickled files, and modules in memory."""

import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpt2kit.checkpoints.files import damaged, first_bytes
from gpt2kit.checkpoints.tensors import ALL_ROWS, Floats, StoredTensor, WeightsFile, not_floats
from gpt2kit.errors import CheckpointError, require_extra
from gpt2kit.system.memory import require_memory

if TYPE_CHECKING:
    import torch

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
# Where training scripts put the weights, beside an optimiser's state and counters.
_WEIGHTS_KEYS = ("model_state_dict", "model", "state_dict", "model_state")


@dataclass(frozen=True)
class InTorch:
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


def read_pickle(path: Path) -> tuple[dict[str, StoredTensor], Mapping[str, Any]]:
    """The weights, and whatever else was saved beside them. Nothing in the file is run."""
    require_extra("torch", f"Reading {path.name}")
    import torch

    file = WeightsFile(path)
    can_map = first_bytes(path).startswith(_ZIP)
    if not can_map:
        require_memory(path.stat().st_size, str(path))
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:  # damage surfaces as nearly any type
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise CheckpointError(
                f"{path} is refused, because loading it would run code ({code[1]}): "
                "save the weights alone, with torch.save(model.state_dict(), ...)"
            ) from None
        raise damaged(path, "torch cannot read it as weights alone") from None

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
        return from_state_dict(content, file), {}
    if isinstance(content, Mapping):
        for key in (*_WEIGHTS_KEYS, *content):
            if is_state_dict(content.get(key)):
                return from_state_dict(content[key], file), content
    raise CheckpointError(
        f"{path} holds no model's weights: save them with torch.save(model.state_dict(), ...)"
    )
