"""What a device can do: its arithmetic, and how many tokens fit in its memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.system.cores import usable_cores
from gpt2kit.system.devices import free_memory, gpu_has_bfloat16

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from <malloc.h>
_ENOUGH_FOR_A_CPU = 1024  # more tokens at once cost memory and gain no speed


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. PyTorch also emulates it, on a T4 or an older processor, far slower than float32."""
    if device.type == "cuda":
        return gpu_has_bfloat16(device)
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
    )


def arithmetic(precision: str, device: torch.device) -> torch.dtype:
    """The type of the matrix products, for the `precision` option."""
    if precision == "bfloat16" and not has_bfloat16(device):
        raise ArgumentError(f"this {device.type} device has no bfloat16 arithmetic: use --precision float32")
    return torch.bfloat16 if precision != "float32" and has_bfloat16(device) else torch.float32


def free_bytes(device: torch.device) -> int:
    """This process's share: under torchrun, those on one machine have their own GPUs but the same RAM."""
    return free_memory(device) // (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1)


@contextmanager
def tuned_cpu(threads: int | None = None) -> Iterator[None]:
    """Sets the number of threads, and has glibc keep freed memory for the next step.

    Left alone, it gives large blocks back to the system, and every step faults them in again.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(threads or min(before, usable_cores()))
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.malloc_trim(0)  # what tokenising left behind
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        if libc:  # back to where glibc's own adjustments end up
            libc.mallopt(_M_MMAP_MAX, 65536)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
            libc.malloc_trim(0)


def bytes_per_token(
    config: GPTConfig, n_frozen_blocks: int, longest: int, dtype: torch.dtype, device: torch.device
) -> int:
    """What the backward pass needs kept, in the head and the blocks above the frozen ones."""
    block = 6 * 4 * config.emb_dim  # the residual stream and its norms, which are always float32
    block += dtype.itemsize * (5 * config.emb_dim + 2 * config.inner_dim)
    if device.type != "cuda" and (config.drop_rate or device.type == "mps" or dtype == torch.bfloat16):
        block += 3 * dtype.itemsize * config.n_heads * longest  # attention is not fused there
    head = config.n_outputs * (dtype.itemsize + (0 if device.type == "cpu" else 8))
    return (config.n_layers - n_frozen_blocks + 1) * block + head


def tokens_that_fit(per_token: int, longest: int, n_trained: int, device: torch.device) -> int:
    """The size of a micro-batch, once the weights are on the device."""
    fixed = 14 * n_trained  # a gradient, two moments and a bfloat16 copy
    free = free_bytes(device)
    if fixed + longest * per_token > free:
        raise CheckpointError(
            f"training needs another {(fixed + longest * per_token) / 1e9:.1f} GB of memory and "
            f"{free / 1e9:.1f} GB is available: "
            "use --train lora, a shorter --sequence-length or a smaller model"
        )
    fitting = int(0.7 * (free - fixed) / per_token)
    return max(longest, min(fitting, _ENOUGH_FOR_A_CPU) if device.type == "cpu" else fitting)
