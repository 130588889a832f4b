"""Winograd's inner product (1968), which trades half of the multiplications for additions.

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms depend on the row alone and on the column alone, so they are summed once and taken off
afterwards. In integers the result is exactly the same, even if the sums wrap round on the way.

It pays on a processor that can add while it multiplies. There the int16 micro-kernel takes the first two
of every four lines this way, which keeps both kinds of unit busy.
"""

import numpy as np

from gpt2kit.kernels.compiler import kernel
from gpt2kit.kernels.intrinsics import Pointer

GROUP = 4  # lines
LARGEST = 2**14 - 1  # so that the sum of two values still fits 16 bits


@kernel
def own_term(words: Pointer, lines: int, stride: int) -> np.int32:
    """sum(x0 * x1) for a row or a column, whose words of two int16 lie `stride` words apart."""
    total = 0
    for group in range(lines // GROUP):
        first = words[GROUP * group * stride]
        second = words[(GROUP * group + 1) * stride]
        total += np.int16(first) * np.int16(second) + (first >> 16) * (second >> 16)
    return np.int32(total)
