"""The machine that a run has: its arithmetic, its threads, its memory and its other processes."""

import ctypes
import gc
import os
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError, Error
from gpt2kit.kernels import isa
from gpt2kit.system.devices import free_memory, gpu_has_bfloat16
from gpt2kit.system.resources import performance_cores
from gpt2kit.training.cpu_ops import has_attention_kernel, torch_function, torch_parallel_for

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from <malloc.h>
_ENOUGH_FOR_A_CPU = 1024  # more tokens at once cost memory and gain no speed
Value = TypeVar("Value")


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. PyTorch also emulates it, on a T4 or an older processor, far slower than float32."""
    if device.type == "cuda":
        return gpu_has_bfloat16(device)
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
    )


def _has_float16(device: torch.device) -> bool:
    """On tensor cores, as NVIDIA's cards have from Volta on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7


def check_precision(precision: str, device: torch.device) -> None:
    """Refuses arithmetic that the device lacks."""
    supported = {
        "auto": True,
        "float32": True,
        "bfloat16": has_bfloat16(device),
        "float16": _has_float16(device),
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
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if _has_float16(device) else torch.float32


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


class SpinControl:
    """Stops PyTorch's threads from spinning while other programs need the cores.

    Between two operations an OpenMP thread spins, so that it starts the next at once. On an idle machine
    that nearly halves a small model's time. On a busy one, the spinning thread takes the core from the
    thread that it waits for. So the work is timed: if the spinning threads were kept from their cores, they
    sleep between operations for a while, and then try spinning again. No result depends on this.
    """

    def __init__(self) -> None:
        self._asleep = ExitStack()
        self._seconds = self._cpu_seconds = 0.0
        self._sleep_for(0.01)  # until the first step, nothing is known of the machine

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Times some work that should keep all the threads busy."""
        started, cpu_started = time.perf_counter(), time.process_time()
        yield
        self._seconds += time.perf_counter() - started
        self._cpu_seconds += time.process_time() - cpu_started
        if self._seconds < (self._seconds_to_sleep or 0.2):
            return
        threads = torch.get_num_threads()
        if self._seconds_to_sleep:
            self.close()
        elif threads > 1 and self._cpu_seconds < 0.85 * threads * self._seconds:
            self._sleep_for(30 * self._seconds)  # so that trying again costs little
        self._seconds = self._cpu_seconds = 0.0

    def close(self) -> None:
        """Lets the threads spin again."""
        self._asleep.close()
        self._seconds_to_sleep = 0.0

    def _sleep_for(self, seconds: float) -> None:
        self._asleep.enter_context(_openmp_without_spinning())
        self._seconds_to_sleep = seconds


@contextmanager
def _openmp_without_spinning() -> Iterator[None]:
    """OpenMP read its environment variables when torch was imported, so it is too late to set those."""
    if set_blocktime := torch_function("kmp_set_blocktime"):  # LLVM's and Intel's OpenMP
        before = torch_function("kmp_get_blocktime")()
        set_blocktime(0)
        try:
            yield
        finally:
            set_blocktime(before)
        return
    # GNU's has no such call, but it hardly spins while it has more threads than the machine has cores. So
    # another Python thread starts that many. They stay asleep, and end when it does.
    with ThreadPoolExecutor(1) as owner:
        if (parallel := torch_function("GOMP_parallel")) and (count := torch_function("omp_get_num_procs")):
            owner.submit(parallel, count, None, count() + 1, 0).result()  # any harmless function will do
        yield


def bytes_per_token(
    config: GPTConfig, n_frozen_blocks: int, longest: int, dtype: torch.dtype, device: torch.device
) -> int:
    """What the backward pass needs kept, in the head and the blocks above the frozen ones."""
    itemsize = 4 if dtype == torch.int16 else dtype.itemsize  # int16 keeps its activations in float32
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


@dataclass(frozen=True)
class World:
    """The processes that share a run: several under `torchrun`, and otherwise one."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """The main process alone touches the output folder, so machines need no shared disk."""
        return self.rank == 0

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum of every process's `values`."""
        if self.size > 1:
            values = values.to(self.device)
            distributed.all_reduce(values)
        return values

    def run_on_main(self, action: Callable[[], Value]) -> Value:
        """Runs in the main process only. Every process gets its result, or its error."""
        if self.size == 1:
            return action()
        try:
            outcome = (action() if self.is_main else None, None)
        except Error as error:
            self.all_gather((None, error))
            raise
        result, failure = self.all_gather(outcome)[0]
        if failure:
            raise failure
        return result

    def all_gather(self, value: Any) -> list[Any]:
        """Every process's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, tensor: Tensor) -> None:
        """Fills `tensor` with the main process's."""
        if self.size > 1:
            distributed.broadcast(tensor, 0)


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    """Joins the process group that torchrun's environment describes, if there is one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield World(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")  # DDP does not run on Apple's GPUs
    if not distributed.is_available():
        raise Error("this build of torch cannot train in several processes: run gpt2kit without torchrun")
    # DDP would import this later, and then its functions' default arguments would keep the group alive.
    import_module("torch.distributed.nn")
    already_joined = distributed.is_initialized()
    if not already_joined:
        use_nccl = device.type == "cuda" and distributed.is_nccl_available()
        distributed.init_process_group("nccl" if use_nccl else "gloo")
    try:
        yield World(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if not already_joined:
            # The group's threads need the GIL to finish. They abort the process if they outlive Python,
            # and deadlock if DDP is the last to let go of the group, so it must end here and after DDP.
            gc.collect()
            distributed.destroy_process_group()
