"""What `sampling.py` is asked. It stands apart so that it can be imported without Numba."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class SamplingParams(NamedTuple):
    """All that decides a token, apart from the logits."""

    temperature: float  # 0: greedy
    top_k: int  # 0: all
    top_p: float
    min_p: float
    key: int  # of the noise
    adjustments: NDArray[np.float32] | None  # added to the logits, so they cannot go with a run's `top_k`
