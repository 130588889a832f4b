"""Runs a step as a CUDA graph: one launch in place of a hundred.

A graph replays fixed kernels on fixed addresses. So each shape of step has a graph of its own, with a buffer
that its inputs are copied into.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

Replay = Callable[[], Tensor]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, because torch reuses freed memory only on the stream that took it."""
    return torch.cuda.Stream(device)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing another model's graphs or pages calls CUDA, which would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphs:
    """Graphs that share their working memory, so a result lasts until the next replay of any of them.

    A step must not call cuBLAS. Its graph would hold the address of a workspace that torch frees whenever
    `torch.compile` records a graph.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, tuple[Tensor, Replay]] = {}
        self._memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def run(self, step: Callable[[Tensor], Tensor], inputs: Tensor, shape: Hashable) -> Tensor:
        """`step(inputs)`, from the graph for this shape. It must do no harm to run a step twice."""
        if shape not in self._graphs:
            buffer = inputs.clone()
            self._graphs[shape] = buffer, self._capture(partial(step, buffer))
        buffer, replay = self._graphs[shape]
        buffer.copy_(inputs)
        return replay()

    def _capture(self, step: Replay) -> Replay:
        """A function that replays the kernels of `step` and gives its result. Off CUDA, `step` itself."""
        if self._device.type != "cuda":
            return step
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Triton compiles outside the capture
            with _no_garbage_collection():
                # Not `torch.cuda.graph`, which first collects garbage and empties torch's cache of memory.
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    result = step()
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
