"""The decode step as CUDA graphs: one launch in place of hundreds.

A graph replays fixed kernels on fixed addresses. So a step is padded to one of a few shapes, its
inputs are copied into that shape's buffer, and all graphs are dropped when the pool of pages moves.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from gpt2kit.engines.pytorch.network import Network
from gpt2kit.engines.pytorch.passes import ForwardPass, PassShape, power_of_two
from gpt2kit.errors import ArgumentError

SETTING = "GPT2KIT_CUDA_STEP"
STEPS = ("plain", "graphs", "fused")
FUSE_AFTER = 2000  # steps; a short command is over before the compiler would have paid for itself
FEWEST_ROWS = 8  # in a graph for more than one
FEWEST_PAGES = 4

Replay = Callable[[], Tensor]


def chosen_step(device: torch.device, step: str | None) -> str:
    """Which of `STEPS` to take: `step`, or else what the environment variable asks of a CUDA device."""
    if step is None:
        step = (os.environ.get(SETTING, "").strip().lower() if device.type == "cuda" else "") or "plain"
    if step not in STEPS:
        raise ArgumentError(f"{SETTING} must be one of {', '.join(STEPS)}, not {step!r}")
    if step == "fused" and device.type == "cuda" and find_spec("triton") is None:
        raise ArgumentError(f"{SETTING}=fused needs Triton: install it, or set {SETTING}=graphs")
    return step


def padded_shape(shape: PassShape) -> PassShape:
    """The shape of the graph that serves a decode step of this shape."""
    rows = 1 if shape.rows == 1 else max(FEWEST_ROWS, power_of_two(shape.rows))
    return PassShape(rows, 1, max(FEWEST_PAGES, power_of_two(shape.pages)))


class GraphRecorder:
    """Captures graphs that share their working memory, so a result lasts until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self.stream = torch.cuda.Stream(device)
            self.memory = torch.cuda.graph_pool_handle()

    def capture(self, step: Replay) -> Replay:
        """A function that replays the kernels of `step` and gives its result. Off CUDA, `step` itself."""
        if self.device.type != "cuda":
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                step()  # libraries set themselves up, and the compiler runs, outside the capture
            torch.cuda.current_stream().wait_stream(self.stream)
            with torch.cuda.graph(graph, self.memory, self.stream, capture_error_mode="thread_local"):
                result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class FusedBlock(nn.Module):
    """A block through `torch.compile`. One compilation serves every layer, batch size and span."""

    def __init__(self, block: Any, backend: str) -> None:
        super().__init__()
        self.block = block
        self.compiled = torch.compile(type(block).forward, fullgraph=True, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        attend = self.block.att.attend_override  # `LayerCache.attend`, given the pass's metadata
        cache = attend.func.__self__
        (metadata,) = attend.args
        for tensor in (x, metadata.slots, metadata.pages, metadata.mask, cache.keys, cache.values):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        torch._dynamo.maybe_mark_dynamic(metadata.mask, 3)
        # Each model and precision in the process adds two versions, and torch's own limit is eight.
        with torch._dynamo.config.patch(cache_size_limit=256):
            return self.compiled(self.block, x)


class DecodeGraphs:
    """A CUDA graph for each shape of decode step that `network` meets. With `fuse`, of compiled blocks."""

    def __init__(self, network: Network, fuse: bool) -> None:
        self.network = network
        self._steps_until_fused = FUSE_AFTER if fuse else None
        self._blocks = network.model.trf_blocks
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._graphs: dict[PassShape, tuple[Tensor, Replay]] = {}
        self._recorder = GraphRecorder(self.network.device)
        self._version = self.network.pool.version

    def fuse(self, backend: str = "inductor") -> None:
        """From now on, graphs are captured from blocks that this `torch.compile` backend has compiled."""
        self._blocks = nn.Sequential(*(FusedBlock(block, backend) for block in self.network.model.trf_blocks))
        self._steps_until_fused = None
        self._drop_graphs()

    def forward(self, step: ForwardPass) -> Tensor:
        """As `Network.forward` through every block. Use the result before the next call."""
        if self._steps_until_fused == 0:
            self.fuse()
        elif self._steps_until_fused:
            self._steps_until_fused -= 1
        if self._version != self.network.pool.version:
            self._drop_graphs()

        shape = padded_shape(step.shape)
        packed = torch.from_numpy(step.packed(shape))
        if shape not in self._graphs:
            # Running a step twice does no harm: it writes the same keys to the same places.
            inputs = packed.to(self.network.device, copy=True)
            forward = partial(self.network.forward, inputs, shape, self._blocks)
            self._graphs[shape] = inputs, self._recorder.capture(forward)
        inputs, replay = self._graphs[shape]
        inputs.copy_(packed, non_blocking=True)
        return replay()[: step.shape.rows]
