"""Files of token ids: nanoGPT's and llm.c's `.bin`, and NumPy's `.npy`. They are mapped, not loaded."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt2kit.data.text import Source, unreadable
from gpt2kit.data.token_ids import as_token_ids
from gpt2kit.errors import ArgumentError, DataError

MAX_BYTES = 32 * 2**30  # nanoGPT's OpenWebText is 17 GB
_BLOCK_BYTES = 2**22

# llm.c starts a file with 256 int32s: a magic number, a version, and the number of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}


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
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise DataError(f"{path} is larger than {MAX_BYTES / 2**30:g} GiB: split it into parts")
        if size == 0:
            raise DataError(f"{path} is empty: check that it was written whole")
        ids = _map_npy(path) if path.suffix.lower() == ".npy" else _map_bin(path)
    except OSError as error:
        raise unreadable(path, error) from None
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids):
        raise DataError(f"{path} holds {ids.dtype} of shape {ids.shape}: save token ids as one flat array")
    if vocab_size is not None:
        _check_ids(path, ids, vocab_size)
    return ids


def _check_ids(path: Path, ids: NDArray, vocab_size: int) -> None:
    """Reads the file in blocks: to go through the map would make all of it count as the process's memory."""
    with path.open("rb") as file:
        file.seek(-ids.nbytes, os.SEEK_END)  # past any header
        while block := file.read(_BLOCK_BYTES):
            try:
                as_token_ids(np.frombuffer(block, ids.dtype), vocab_size)
            except ArgumentError as error:
                raise DataError(
                    f"{path}: {error}; check that it was made with this model's tokenizer"
                ) from None


def _map_npy(path: Path) -> NDArray:
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise DataError(f"{path} is not a whole NumPy array of token ids ({error}): save it again") from None
    if ids.offset + ids.nbytes != path.stat().st_size:
        raise DataError(f"{path} holds more than one array: save the token ids as one")
    return ids


def _map_bin(path: Path) -> NDArray:
    data = np.memmap(path, np.uint8, mode="r")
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
