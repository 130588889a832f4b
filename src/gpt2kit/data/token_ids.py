"""Token ids as users give them: in a list, an array or a tensor, or in a `.bin` or `.npy` file."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpt2kit.data.files import Source, open_bytes
from gpt2kit.errors import ArgumentError, DataError

TokenIds = Sequence[int] | NDArray[np.integer]
Text = str | TokenIds

MAX_BYTES = 32 * 2**30  # nanoGPT's OpenWebText is 17 GB
_BLOCK_BYTES = 2**22

# llm.c starts a file with 256 int32s: a magic number, a version, and the number of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_ZIP_GZIP_OR_PICKLE = re.compile(rb"PK\x03\x04|\x1f\x8b\x08|\x80[\x04\x05]\x95")


def is_token_ids(value: Any) -> bool:
    """Whether a value is the ids of one text, as against a string or a list of texts."""
    if getattr(value, "ndim", None) == 1:
        value = value[:1].tolist()
    return isinstance(value, list | tuple | range) and len(value) > 0 and isinstance(value[0], Number)


def is_one_text(value: Any) -> bool:
    """Whether a value is a string or one text's ids, as against a list of texts."""
    return isinstance(value, str) or is_token_ids(value)


def is_empty_ids(value: Any) -> bool:
    """Whether a value is a list, tuple, array or tensor with nothing in it."""
    return not value if isinstance(value, list | tuple) else getattr(value, "shape", None) == (0,)


def refuse_data_frame(name: str, value: Any) -> None:
    """Looping over a DataFrame or a dict gives its columns' names, which would be taken for the texts."""
    if hasattr(value, "columns") or isinstance(value, Mapping):
        raise ArgumentError(f'{name} is a whole {type(value).__name__}: give one column, as df["text"]')


def as_texts(name: str, value: Any) -> list[Text]:
    """One text or several, as a list. `name` is the argument's, for errors."""
    if is_one_text(value):
        return [value]
    refuse_data_frame(name, value)
    wanted = f"{name} must be a string or token ids, or a list of those"
    if not isinstance(value, Iterable) or isinstance(value, bytes | bytearray):
        raise ArgumentError(f"{wanted}, not {type(value).__name__}")
    items = list(value)
    for index, item in enumerate(items):
        if not is_one_text(item) and not is_empty_ids(item):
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
    if not isinstance(ids, np.ndarray) or ids.dtype == object or is_empty_ids(ids):
        items = ids.tolist() if hasattr(ids, "tolist") else ids
        for kind in set(map(type, items)):
            if kind is bool or not issubclass(kind, int | np.integer):
                raise ArgumentError(f"token ids must be whole numbers, not {kind.__name__}")
        ids = np.array(items, dtype=None if len(items) else np.int64)
    elif ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ArgumentError(f"token ids must be a flat list of whole numbers, not {ids.dtype} {ids.shape}")
    check_token_ids(ids, vocab_size)
    return ids


def check_token_ids(ids: TokenIds, vocab_size: int) -> None:
    """Refuse an id that the model has no embedding for. For ids that are known to be whole numbers."""
    if len(ids):
        low, high = (ids.min(), ids.max()) if isinstance(ids, np.ndarray) else (min(ids), max(ids))
        if low < 0 or high >= vocab_size:
            bad = low if low < 0 else high
            raise ArgumentError(f"token id {bad} is outside the model's vocabulary of 0 to {vocab_size - 1}")


def is_token_file(source: Source) -> bool:
    """Whether a file's name says that it holds token ids."""
    return Path(source).suffix.lower() in (".bin", ".npy")


def read_token_file(source: Source, vocab_size: int | None = None) -> NDArray[np.integer]:
    """Map a file of token ids into memory.

    Args:
        source: A `.npy` array, an llm.c `.bin`, or a `.bin` of bare 16-bit ids, as nanoGPT writes.
        vocab_size: If given, every id must be below this. The check reads the file through once.

    Returns:
        A flat, read-only array with at least one id.
    """
    path = Path(source)
    with open_bytes(source, MAX_BYTES) as file:
        if not (start := file.read(len(np.lib.format.MAGIC_PREFIX))):
            raise DataError(f"{path} is empty: check that it was written whole")
        # np.save writes its header into an open file of any name.
        is_npy = start == np.lib.format.MAGIC_PREFIX or path.suffix.lower() == ".npy"
        ids = _map_npy(path) if is_npy else _map_bin(path)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids):
            problem = f"{path} holds {ids.dtype} of shape {ids.shape}"
            raise DataError(f"{problem}: save token ids as one flat array")
        if vocab_size is not None:
            _check_file_ids(path, file, ids, vocab_size)
    return ids


def _check_file_ids(path: Path, file: BinaryIO, ids: NDArray, vocab_size: int) -> None:
    """Reads the file in blocks: to go through the map would make all of it count as the process's memory."""
    file.seek(-ids.nbytes, os.SEEK_END)  # past any header
    try:
        while block := file.read(_BLOCK_BYTES):
            check_token_ids(np.frombuffer(block, ids.dtype), vocab_size)
    except ArgumentError as error:
        raise DataError(f"{path}: {error}; check that it was made with this model's tokenizer") from None


def _map_npy(path: Path) -> NDArray:
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy reads the header as Python source, which can fail in many ways
        reason = f"{error!s:.80}"
        raise DataError(f"{path} is not a whole NumPy array of token ids ({reason}): save it again") from None
    if ids.offset + ids.nbytes != path.stat().st_size:
        raise DataError(f"{path} holds more than one array: save the token ids as one")
    return ids


def _map_bin(path: Path) -> NDArray:
    data = np.memmap(path, np.uint8, mode="r")
    if _ZIP_GZIP_OR_PICKLE.match(bytes(data[:4])):
        raise DataError(f"{path} is an archive or a pickle, as torch.save writes: save the ids with np.save")
    magic = int.from_bytes(data[:4], "little")
    if magic in _LLMC_TYPES:
        count = int.from_bytes(data[8:12], "little")
        kind = np.dtype(_LLMC_TYPES[magic])
        if len(data) != _LLMC_HEADER_BYTES + count * kind.itemsize:
            raise DataError(
                f"{path} does not have the {count:,} tokens that its header states: copy it again"
            )
        return data[_LLMC_HEADER_BYTES:].view(kind)
    if len(data) % 2:
        raise DataError(f"{path} has an odd number of bytes, so it is not 16-bit token ids: check the file")
    ids = data.view("<u2")
    # A bare file does not state its type. Read as 16 bits, wider ids would alternate with zeros.
    if len(ids) >= 8 and not ids[1:4096:2].any():
        raise DataError(f"{path} seems to hold ids of more than 16 bits: save them as uint16, or as .npy")
    return ids
