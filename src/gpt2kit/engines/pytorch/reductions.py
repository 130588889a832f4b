"""From rows of logits on the device to the little that is wanted of them on the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt2kit.engines.protocol import Floats, Ids, Logits, Scores


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """`array` as a tensor on `device`."""
    # CUDA takes its own copy of an unpinned array before it returns, and need not wait. MPS does not.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def select_rows(rows: Tensor, wanted: NDArray[np.int64]) -> Tensor:
    """The rows with these indices, which are in order."""
    return rows if len(wanted) == len(rows) else rows.index_select(0, to_device(wanted, rows.device))


def predictions(logits: Tensor, top_k: NDArray[np.int64]) -> list[Logits]:
    """A prediction for each row of `logits`: at least its `top_k` highest, or all of it where that is 0."""
    is_whole = (top_k == 0) | (top_k >= logits.shape[1])
    found: dict[int, Logits] = {}
    if len(rows := np.flatnonzero(is_whole)):
        values = select_rows(logits, rows).cpu().numpy()
        found.update(zip(rows.tolist(), map(Logits, values), strict=True))
    if len(rows := np.flatnonzero(~is_whole)):
        values, ids = _top_k(select_rows(logits, rows), int(top_k[rows].max()))
        found.update(zip(rows.tolist(), map(Logits, values, ids), strict=True))
    return [found[row] for row in range(len(logits))]


def scores(logits: Tensor, targets: NDArray[np.int64], top: int, outside_groups: Tensor) -> Scores:
    """`Engine.score` for rows of logits. `outside_groups` is True for each token that a group lacks."""
    logprobs = logits.log_softmax(-1)
    finite = logprobs.clamp(min=torch.finfo(logprobs.dtype).min)  # so that 0 * log 0 is 0
    columns = [
        logprobs.gather(1, to_device(targets[:, None], logits.device))[:, 0],
        -torch.linalg.vecdot(logprobs.exp(), finite),
        *(logprobs.masked_fill(outside, -torch.inf).logsumexp(1) for outside in outside_groups),
    ]
    figures = torch.stack(columns, 1).cpu().numpy()  # one copy, so one wait
    values, ids = _top_k(logprobs, top)
    order = np.lexsort((ids, -values))
    return Scores(
        logprobs=figures[:, 0],
        top_ids=np.take_along_axis(ids, order, 1),
        top_logprobs=np.take_along_axis(values, order, 1),
        group_logprobs=figures[:, 2:],
        entropies=figures[:, 1],
    )


def _top_k(rows: Tensor, count: int) -> tuple[Floats, Ids]:
    """Each row's `count` highest values and their ids, on the host. Of equals, the lowest ids are kept."""
    if count == 0:
        return np.empty((len(rows), 0), np.float32), np.empty((len(rows), 0), np.int32)
    taken = min(count + 1, rows.shape[1])  # one more, to see a tie at the edge
    top = rows.topk(taken)
    values, ids = torch.stack((top.values, top.indices.float())).cpu().numpy()  # one copy, so one wait
    ids = ids.astype(np.int32)
    if taken > count:
        for row in np.flatnonzero(values[:, -1] == values[:, -2]):
            whole = rows[int(row)].cpu().numpy()
            ids[row] = np.argsort(-whole, kind="stable")[:taken]
            values[row] = whole[ids[row]]
    return values[:, :count], ids[:, :count]
