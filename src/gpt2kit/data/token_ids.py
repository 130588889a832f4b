"""Token ids, as users pass them: a list, an array or a tensor."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2kit.errors import ArgumentError

TokenIds = Sequence[int] | NDArray[np.integer]
Text = str | TokenIds


def is_token_ids(value: Any) -> bool:
    """Whether a value is the ids of one text, as against a string or a list of texts."""
    if getattr(value, "ndim", None) == 1:
        value = value[:1].tolist()
    return isinstance(value, list | tuple | range) and len(value) > 0 and isinstance(value[0], Number)


def is_one_text(value: Any) -> bool:
    """Whether a value is a string or one text's ids, as against a list of texts."""
    return isinstance(value, str) or is_token_ids(value)


def as_texts(name: str, value: Any) -> list[Text]:
    """One text or several, as a list. `name` is the argument's, for errors."""
    if is_one_text(value):
        return [value]
    wanted = f"{name} must be a string or token ids, or a list of those"
    if not isinstance(value, Iterable) or isinstance(value, bytes | bytearray | Mapping):
        raise ArgumentError(f"{wanted}, not {type(value).__name__}")
    items = list(value)
    for index, item in enumerate(items):
        if not is_one_text(item) and not (isinstance(item, list) and not item):
            raise ArgumentError(f"{wanted}, but item {index} is {type(item).__name__}")
    return items


def as_token_ids(ids: Any, vocab_size: int) -> NDArray[np.integer]:
    """Check one text's token ids.

    Args:
        ids: A flat list, array or tensor.
        vocab_size: Every id must be below this.

    Returns:
        The ids as an array. One that is already an array is not copied, so a mapped file stays on disk.
    """
    if not isinstance(ids, np.ndarray) or ids.dtype == object:
        items = ids.tolist() if hasattr(ids, "tolist") else ids
        for kind in set(map(type, items)):
            if kind is bool or not issubclass(kind, int | np.integer):
                raise ArgumentError(f"token ids must be whole numbers, not {kind.__name__}")
        ids = np.array(items, dtype=None if len(items) else np.int64)
    elif ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ArgumentError(f"token ids must be a flat list of whole numbers, not {ids.dtype} {ids.shape}")
    for extreme in (ids.min(initial=0), ids.max(initial=0)):
        if not 0 <= extreme < vocab_size:
            raise ArgumentError(
                f"token id {extreme} is outside the model's vocabulary of 0 to {vocab_size - 1}"
            )
    return ids
