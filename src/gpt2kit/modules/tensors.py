"""A live module's weights, in the form that a file's have."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt2kit.checkpoints.tensors import ALL_ROWS, Floats, Shape, StoredTensor, not_floats
from gpt2kit.errors import CheckpointError


@dataclass(frozen=True)
class InTorch:
    """A StoredTensor that is a torch tensor."""

    tensor: Tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    def read(self, rows: slice = ALL_ROWS) -> Floats:
        if not self.tensor.is_floating_point():
            raise not_floats("the module", self.tensor.dtype)
        if self.tensor.is_meta:
            raise CheckpointError("the model's tensors are on torch's meta device: load its weights first")
        return self.tensor.detach()[rows].to("cpu", torch.float32).numpy()


def from_state_dict(state: Mapping[str, Tensor]) -> dict[str, StoredTensor]:
    """Names for the same memory get the same object, so that a tied head is known without reading it."""
    distinct: dict[object, StoredTensor] = {}
    return {
        name: distinct.setdefault(
            name if tensor.is_meta else (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype),
            InTorch(tensor),
        )
        for name, tensor in state.items()
    }
