"""Sequence packing: examples lie end to end in one row, so that nothing is computed for padding.

Only attention must keep the examples apart. It runs on a grid that has a line for each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt2kit.model import Attend
from gpt2kit.training.examples import NO_TARGET, Example


class PackedBatch(NamedTuple):
    inputs: Tensor  # [rows] token ids, or [rows, emb_dim] where the frozen blocks have already run
    positions: Tensor  # [rows]
    grid: tuple[int, int]  # lines, and cells in a line
    to_grid: Tensor | None  # the row in each cell of that grid; None if the rows already fill it
    from_grid: Tensor  # [rows], the cell of each row
    outputs: Tensor  # the rows that have a target
    targets: Tensor
    weights: Tensor  # of each output's loss; 0 for one that only rounds the number up


def padded_size(size: int, device: torch.device) -> int:
    """oneDNN and MPS compile and keep a kernel for each new shape, so sizes are rounded up.

    MPS never lets one go. There, only four sizes lie between one power of two and the next.
    """
    multiple = max(16, 2 ** size.bit_length() // 8) if device.type == "mps" else 16
    return size + -size % multiple


def pack_examples(
    examples: Sequence[Example], device: torch.device, prefix_share: float = 0.0
) -> PackedBatch:
    """`prefix_share` of a label's weight is spread over every position of its text, more towards the end."""
    lengths = [len(example.tokens) for example in examples]
    width = padded_size(max(lengths), device) if device.type == "mps" else max(lengths)
    is_padded = min(lengths) < width or device.type == "mps"
    cells, outputs, targets, weights = [], [], [], []
    start = 0
    for length, (_, wanted) in zip(lengths, examples, strict=True):
        # Cells past an example's end repeat its last row. Attention is causal, so no real row sees them.
        cells.append(start + np.arange(width).clip(max=length - 1))
        wanted = wanted.repeat(length) if prefix_share else wanted
        places = np.flatnonzero(wanted != NO_TARGET)
        outputs.append(start + length - len(wanted) + places)
        targets.append(wanted[places])
        weights.append(_prefix_weights(length, prefix_share) if prefix_share else np.ones(len(places)))
        start += length

    def join(parts: list[NDArray], pad: bool = is_padded) -> Tensor:
        values = np.concatenate(parts)
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)
        if pad:
            extra = padded_size(len(values), device) - len(values)
            values = np.concatenate([values, np.zeros((extra, *values.shape[1:]), values.dtype)])
        return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")

    return PackedBatch(
        inputs=join([example.tokens for example in examples]),
        positions=join([np.arange(length) for length in lengths]),
        grid=(len(examples), width),
        to_grid=join(cells, pad=False) if is_padded else None,
        from_grid=join([line * width + np.arange(length) for line, length in enumerate(lengths)]),
        outputs=join(outputs),
        targets=join(targets),
        weights=join(weights),
    )


def _prefix_weights(length: int, share: float) -> NDArray:
    ramp = np.arange(1, length + 1)
    weights = share * ramp / ramp.sum()
    weights[-1] += 1 - share
    return weights


def attend_packed(attend: Attend, batch: PackedBatch, *queries_keys_values: Tensor) -> Tensor:
    """Runs `attend` on the grid. In and out: [1, heads, rows, head_dim]."""

    def spread(x: Tensor) -> Tensor:  # [examples, heads, width, head_dim]
        rows = x.squeeze(0).transpose(0, 1)
        if batch.to_grid is not None:
            rows = rows.index_select(0, batch.to_grid)
        return rows.unflatten(0, batch.grid).transpose(1, 2)

    rows = attend(*map(spread, queries_keys_values)).transpose(1, 2).flatten(0, 1)
    if batch.to_grid is not None:
        rows = rows.index_select(0, batch.from_grid)
    return rows.transpose(0, 1)[None]
