"""The decode step as CUDA graphs: one launch in place of hundreds.

A graph replays fixed kernels on fixed addresses. So a step is padded to one of a few shapes, its
inputs are copied into that shape's buffer, and all graphs are dropped when the pool of pages moves.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from gpt2kit.engines.pytorch.network import Network
from gpt2kit.engines.pytorch.passes import ForwardPass, PassShape

Replay = Callable[[], Tensor]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, because cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream(device)


class GraphRecorder:
    """Captures graphs that share their working memory, so a result lasts until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self.stream = _capture_stream(device)
            self.memory = torch.cuda.graph_pool_handle()

    def capture(self, step: Replay) -> Replay:
        """A function that replays the kernels of `step` and gives its result. Off CUDA, `step` itself."""
        if self.device.type != "cuda":
            return step
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            step()  # libraries set themselves up, and Triton compiles, outside the capture
            # Not `torch.cuda.graph`, which first collects garbage and empties torch's cache of memory.
            graph.capture_begin(self.memory, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class DecodeGraphs:
    """A CUDA graph for each shape of decode step that `network` meets."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._graphs: dict[PassShape, tuple[Tensor, Replay]] = {}
        self._recorder = GraphRecorder(self.network.device)
        self._version = self.network.pool.version

    def forward(self, step: ForwardPass) -> Tensor:
        """As `Network.forward` through every block. Use the result before the next call."""
        shape = self.network.padded_shape(step.shape)
        return self.replay(torch.from_numpy(step.packed(shape)), shape)[: step.shape.rows]

    def replay(self, packed: Tensor, shape: PassShape) -> Tensor:
        """As `Network.decode`, from inputs on the host or the device."""
        if self._version != self.network.pool.version:
            self._drop_graphs()
        if shape not in self._graphs:
            # Running a step twice does no harm: it writes the same keys to the same places.
            inputs = packed.to(self.network.device, copy=True)
            self._graphs[shape] = inputs, self._recorder.capture(partial(self.network.decode, inputs, shape))
        inputs, replay = self._graphs[shape]
        inputs.copy_(packed, non_blocking=True)
        return replay()
