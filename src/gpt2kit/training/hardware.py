"""What a device can do: its arithmetic, and how many tokens fit in its memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.kernels import isa
from gpt2kit.system.cores import performance_cores
from gpt2kit.system.devices import free_memory, gpu_has_bfloat16
from gpt2kit.training.cpu_ops import has_attention_kernel, torch_parallel_for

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


def check_precision(precision: str, device: torch.device) -> None:
    """Refuses arithmetic that the device lacks."""
    supported = {
        "auto": True,
        "float32": True,
        "bfloat16": has_bfloat16(device),
        "int16": device.type == "cpu" and isa.HAS_INT16_DOT,
    }
    if not supported.get(precision):
        raise ArgumentError(f"this {device.type} device has no {precision} arithmetic: use --precision auto")


def arithmetic(precision: str, device: torch.device, config: GPTConfig) -> torch.dtype:
    """The type of the matrix products, for the `precision` option."""
    check_precision(precision, device)
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cpu" and _int16_is_fastest(config):
        return torch.int16
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def _int16_is_fastest(config: GPTConfig) -> bool:
    """By rule and not by timing, so that the same run on the same machine always gives the same weights."""
    # The first AVX-512 processors lack VNNI. They need two instructions for two products, as float32 does.
    has_fast_products = isa.HAS_INT16_DOT and ("avx512vnni" in isa.FEATURES or isa.REGISTER_BITS == 256)
    # In a narrow model, quantizing costs more than it saves.
    if not has_bfloat16(torch.device("cpu")):
        return has_fast_products and config.emb_dim >= 128
    if "amx-bf16" in isa.FEATURES:  # Intel's matrix unit multiplies bfloat16 several times faster
        return False
    # The products are only as fast as bfloat16's. The gain comes from the other kernels, and a second
    # thread pool would more than undo it.
    if not torch_parallel_for() or not has_attention_kernel(config.head_dim, config.drop_rate):
        return False
    return has_fast_products and config.emb_dim >= 256


def _processes_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_threads() -> int:
    """torch's own number, within this process's share of the cores."""
    share = max(1, performance_cores() // _processes_on_this_machine())
    # torchrun sets OMP_NUM_THREADS to 1 when it starts several processes, whatever the machine has.
    if _processes_on_this_machine() > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
        return share
    return min(torch.get_num_threads(), share)


def free_bytes(device: torch.device) -> int:
    """This process's share: under torchrun, those on one machine have their own GPUs but the same RAM."""
    return free_memory(device) // (_processes_on_this_machine() if device.type == "cpu" else 1)


@contextmanager
def tuned_cpu(threads: int | None = None) -> Iterator[None]:
    """Sets the number of threads, and has glibc keep freed memory for the next step.

    Left alone, it gives large blocks back to the system, and every step faults them in again.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(threads or default_threads())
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
    itemsize = 2 if dtype == torch.bfloat16 else 4  # int16 keeps its activations in float32
    block = 6 * 4 * config.emb_dim  # the residual stream and its norms, which are always float32
    block += itemsize * (5 * config.emb_dim + 2 * config.inner_dim)
    if device.type != "cuda" and (config.drop_rate or device.type == "mps" or dtype == torch.bfloat16):
        block += 3 * itemsize * config.n_heads * longest  # attention is not fused there
    head = config.n_outputs * (itemsize + (0 if device.type == "cpu" else 8))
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
