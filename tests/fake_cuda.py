"""What it takes to run on torch's fake CUDA tensors, inside `FakeTensorMode`, on a build without CUDA."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

CUDA = "cuda:0"
# Without CUDA in the build, these fail before they reach a fake tensor. Real ones take CPU arguments too.
NEED_THE_DRIVER = {"__getitem__", "__setitem__", "copy_", "contiguous"}

needs_fake_cuda = pytest.mark.skipif(
    bool(torch.version.cuda) and torch.__version__ < "2.13" and not torch.cuda.is_available(),
    reason="an older CUDA build of torch calls the driver even for fake tensors",
)


def pretend_a_card(monkeypatch):
    """Answers for the driver, as a card with bfloat16 would. Triton's kernels cannot take fake tensors."""
    monkeypatch.setenv("GPT2KIT_CUDA_STEP", "plain")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)


class MadeUpValues(TorchFunctionMode):
    """Gives values to what is copied back to the host, and does what a build without CUDA cannot."""

    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)
        self.copies_back = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, tensor = kwargs or {}, args[0] if args else None
        if not isinstance(tensor, FakeTensor):
            return function(*args, **kwargs)
        if function.__name__ == "numpy":
            assert tensor.fake_device.type == "cpu", "a CUDA tensor cannot become an array"
            assert tensor.dtype == torch.float32
            self.copies_back += 1
            return self.random.uniform(0, 200, tensor.shape).astype(np.float32)
        if function.__name__ not in NEED_THE_DRIVER or tensor.fake_device.type == "cpu":
            return function(*args, **kwargs)
        device, tensor.fake_device = tensor.fake_device, torch.device("cpu")
        result = function(*args, **kwargs)
        tensor.fake_device = device
        if result is not None:
            result.fake_device = device
        return result
