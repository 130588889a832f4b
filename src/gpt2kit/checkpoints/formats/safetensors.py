"""The safetensors format: a header's length, the header in JSON, then each tensor's bytes."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from gpt2kit.checkpoints.files import damaged, first_bytes
from gpt2kit.checkpoints.tensors import Floats, InFile, StoredTensor, WeightsFile


def is_safetensors(path: Path) -> bool:
    """Whether the file starts as a safetensors file does, whatever its name."""
    return first_bytes(path)[8:9] == b"{"


def read_safetensors(file: WeightsFile) -> dict[str, StoredTensor]:
    """The file's tensors by name. Only the header is read now."""
    from safetensors import SafetensorError, safe_open

    path = file.path
    try:
        # The library checks the header against the file, but cannot give bfloat16 to NumPy.
        with safe_open(path, "numpy"), path.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except SafetensorError as error:
        raise damaged(path, error) from None
    return {
        name: InFile(file, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__"
    }


def write_safetensors(path: Path, shapes: Mapping[str, tuple[int, ...]], tensors: Iterable[Floats]) -> None:
    """Write float32 `tensors`, which come in the order of `shapes`.

    One is in memory at a time, where the library's writer wants them all at once.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.write(np.ascontiguousarray(tensor, "<f4").data)
