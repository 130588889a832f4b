"""Data-parallel training: the processes that share a run, several under `torchrun` and otherwise one."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from gpt2kit.errors import Error

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """This process's place among the others, and the collective operations between them."""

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
