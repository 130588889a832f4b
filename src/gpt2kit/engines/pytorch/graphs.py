"""The next-token step as CUDA graphs: one launch in place of hundreds.

A graph replays fixed kernels on fixed addresses. So a step is padded to one of a few shapes, its
inputs are copied into that shape's buffer, and all graphs are dropped when the pool of pages moves.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from gpt2kit.engines.pytorch.batches import Batch, Shape, power_of_two
from gpt2kit.engines.pytorch.network import BlockRunner, CachedAttention, Network, run_block
from gpt2kit.errors import ArgumentError

SETTING = "GPT2KIT_CUDA_STEP"
STEPS = ("plain", "graphs", "fused")
FUSE_AFTER = 2000  # steps; a short command is over before the compiler would have paid for itself
FEWEST_ROWS = 8  # in a graph for more than one
FEWEST_PAGES = 4

Replay = Callable[[], Tensor]


def chosen_step(device: torch.device, step: str | None) -> str:
    """`step`, or else what the setting asks of a CUDA device."""
    if step is None:
        step = (os.environ.get(SETTING, "").strip().lower() if device.type == "cuda" else "") or "plain"
    if step not in STEPS:
        raise ArgumentError(f"{SETTING} must be one of {', '.join(STEPS)}, not {step!r}")
    if step == "fused" and device.type == "cuda" and find_spec("triton") is None:
        raise ArgumentError(f"{SETTING}=fused needs Triton: install it, or set {SETTING}=graphs")
    return step


def padded_shape(shape: Shape) -> Shape:
    rows = 1 if shape.rows == 1 else max(FEWEST_ROWS, power_of_two(shape.rows))
    return Shape(rows, 1, max(FEWEST_PAGES, power_of_two(shape.pages)))


class Recorder:
    """Captures graphs that share their working memory, so a result lasts until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self.stream = torch.cuda.Stream(device)
            self.memory = torch.cuda.graph_pool_handle()

    def capture(self, step: Replay) -> Replay:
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


def fused_blocks(backend: str) -> BlockRunner:
    """Compiles one block, which serves every layer, batch size and span."""
    compiled = torch.compile(run_block, fullgraph=True, backend=backend)

    def run(block: nn.Module, x: Tensor) -> Tensor:
        attend: CachedAttention = block.get_submodule("att").attend  # type: ignore[assignment]
        place, pages = attend.placement, attend.pages
        for tensor in (x, place.writes, place.reads, place.mask, pages.keys, pages.values):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        torch._dynamo.maybe_mark_dynamic(place.reads, 1)
        torch._dynamo.maybe_mark_dynamic(place.mask, 3)
        # Each model and precision in the process adds two versions, and torch's own limit is eight.
        with torch._dynamo.config.patch(cache_size_limit=256):
            return compiled(block, x)

    return run


class GraphedSteps:
    def __init__(self, network: Network, fuse: bool) -> None:
        self.network = network
        self._steps_until_fused = FUSE_AFTER if fuse else None
        self._run: BlockRunner = run_block
        self._forget()

    def _forget(self) -> None:
        self._graphs: dict[Shape, tuple[Tensor, Replay]] = {}
        self._recorder = Recorder(self.network.device)
        self._version = self.network.pool.version

    def fuse(self, backend: str = "inductor") -> None:
        """From now on, graphs are captured from compiled blocks."""
        self._run, self._steps_until_fused = fused_blocks(backend), None
        self._forget()

    def hidden(self, batch: Batch) -> Tensor:
        """As `Network.hidden`, for a batch of single tokens. Use the result before the next call."""
        if self._steps_until_fused == 0:
            self.fuse()
        elif self._steps_until_fused:
            self._steps_until_fused -= 1
        if self._version != self.network.pool.version:
            self._forget()

        shape = padded_shape(batch.shape)
        packed = torch.from_numpy(batch.packed(shape))
        if shape not in self._graphs:
            # Running a step twice does no harm: it writes the same keys to the same places.
            inputs = packed.to(self.network.device, copy=True)
            step = partial(self.network.hidden, inputs, shape, self._run)
            self._graphs[shape] = inputs, self._recorder.capture(step)
        inputs, replay = self._graphs[shape]
        inputs.copy_(packed, non_blocking=True)
        return replay()[: len(batch.tokens)]
