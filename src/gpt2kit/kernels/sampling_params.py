"""What `sampling.py` is asked. It stands apart so that it can be imported without Numba."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class LogitEdits(NamedTuple):
    """What logits processors ask, as sparse changes. They are made in this order, before top-k."""

    penalised: NDArray[np.int32]  # distinct tokens: a positive logit is divided by `penalty`, else multiplied
    penalty: float
    bias_ids: NDArray[np.int32]  # a repeated token's biases add up
    bias_values: NDArray[np.float32]  # -inf bans a token


class SamplingParams(NamedTuple):
    """All that decides a token, apart from the logits."""

    temperature: float  # 0: greedy
    top_k: int  # 0: all
    top_p: float
    min_p: float
    key: int  # of the noise
    edits: LogitEdits | None = None
