"""The three kinds of file that hold a model's tensors, read without torch.

- safetensors: the length of a header, the header in JSON, then each tensor's bytes.
- torch.save: a pickle, in which each tensor is a view of a storage, and then the storages' bytes. Since
  torch 1.6 these are the entries of an uncompressed zip archive. Before that, they follow one another.
- llm.c: a header of 256 numbers, then each kind of tensor for all the layers in turn.
"""

import json
import math
import os
import re
import struct
import zipfile
from collections.abc import Iterable, Mapping
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from gpt2kit.checkpoints.files import DataUnpickler, damaged, first_bytes, parsing, require
from gpt2kit.checkpoints.tensors import Floats, InFile, Shape, StoredTensor, WeightsFile, item_size
from gpt2kit.checkpoints.weights import OPENAI, export
from gpt2kit.config import GPTConfig
from gpt2kit.errors import CheckpointError

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_LLM_C = (20240326).to_bytes(4, "little")
_LLM_C_HEADER_BYTES = 1024
_LLM_C_TYPES = {1: "F32", 3: "F32", 5: "BF16"}  # by version. Version 1 does not pad the embedding.
_MOST_LAYERS = 10_000  # or a damaged header could ask for billions of tensors
_OLD_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and padding that follow it
# Where training scripts put the weights, beside an optimiser's state and counters.
_WEIGHTS_KEYS = ("model_state_dict", "model", "state_dict", "model_state")
# torch's name for a type of storage, and the type of its values as `item_size` reads it
_STORAGE_TYPES = {
    "Double": "F64",
    "Float": "F32",
    "Half": "F16",
    "BFloat16": "BF16",
    "Long": "I64",
    "Int": "I32",
    "Short": "I16",
    "Char": "I8",
    "Byte": "U8",
    "Bool": "BOOL8",
    "ComplexFloat": "C64",
    "ComplexDouble": "C128",
}


class _View(NamedTuple):
    """A tensor. Its offset and strides count values."""

    storage: str  # its key
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


def _view(storage: tuple[str, str], offset: int, shape: Shape, strides: Shape, *rest: object) -> _View:
    return _View(*storage, offset, tuple(shape), tuple(strides))


_TORCH_NAMES = {
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
    **{f"torch._utils._rebuild_tensor{version}": _view for version in ("", "_v2", "_v3")},
    **{
        f"torch._utils._rebuild_{wrapper}": lambda tensor, *rest: tensor
        for wrapper in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
    },
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, subclass, arguments, state: rebuild(*arguments),
}

Places = dict[str, range]  # the bytes of each storage in the file, by its key


def read_tensors(file: WeightsFile) -> tuple[dict[str, StoredTensor], Mapping[str, Any]]:
    """A file's weights, and what was saved beside them. Its first bytes tell its kind, whatever its name."""
    start = first_bytes(file.path)
    if start.startswith(_LLM_C):
        return _read_llm_c(file)
    if start[8:9] == b"{":
        return read_safetensors(file), {}
    if start.startswith((_ZIP, _PICKLE)):
        return read_pickle(file)
    if start.startswith(b"GGUF"):
        raise CheckpointError(
            f"{file.path} is GGUF, which gpt2kit only writes: give the model it was made from"
        )
    raise CheckpointError(
        f"{file.path} is not a safetensors, PyTorch or TensorFlow checkpoint: "
        "check the path, or download it again"
    )


def read_pickle(file: WeightsFile) -> tuple[dict[str, StoredTensor], Mapping[str, Any]]:
    """The weights, and whatever else was saved beside them. Nothing in the file is run."""
    path = file.path
    read = _read_archive if first_bytes(path).startswith(_ZIP) else _read_old_format
    with parsing(path, "not as torch.save writes it"), path.open("rb") as stream:
        content, places = read(stream)
        views, beside = _find_weights(content, path)
        # Names for the same memory get the same object, so that a tied head is known without reading it.
        stored = cache(partial(_stored, file, places))
        return {name: stored(view) for name, view in views.items()}, beside


def _read_archive(stream: IO[bytes]) -> tuple[Any, Places]:
    places = {}
    for entry in zipfile.ZipFile(stream).infolist():
        if entry.compress_type == zipfile.ZIP_STORED:
            stream.seek(entry.header_offset)
            skipped = sum(_ZIP_ENTRY_HEADER.unpack(stream.read(_ZIP_ENTRY_HEADER.size)))
            start = stream.tell() + skipped
            name = entry.filename.partition("/")[2].removeprefix("data/")
            places[name] = range(start, start + entry.file_size)
    if "byteorder" in places:
        stream.seek(places["byteorder"].start)
        require(stream.read(len(places["byteorder"])) == b"little", "it is big-endian")
    require("data.pkl" in places, "it has no uncompressed data.pkl")
    stream.seek(places["data.pkl"].start)
    return _unpickle(stream, {}), places


def _read_old_format(stream: IO[bytes]) -> tuple[Any, Places]:
    dtypes: dict[str, str] = {}
    require(_unpickle(stream, dtypes) == _OLD_MAGIC_NUMBER, "it is some other pickle")
    _version, _system, content, keys = (_unpickle(stream, dtypes) for _ in range(4))
    places = {}
    for key in keys:
        (count,) = struct.unpack("<Q", stream.read(8))
        start = stream.tell()
        places[key] = range(start, stream.seek(start + count * item_size(dtypes[key])))
    require(stream.tell() <= os.fstat(stream.fileno()).st_size, "its end is missing")
    return content, places


def _unpickle(stream: IO[bytes], dtypes: dict[str, str]) -> Any:
    """The next pickle in the stream. `dtypes` gains the key and type of each storage that it refers to."""

    def persistent_load(reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":  # the old format keeps a pickled module's source code beside its class
            return reference[1]
        _, dtype, key, _device, _count, *view_of_another = reference
        require(not any(view_of_another), "it is from before torch 0.4")
        # torch stores its newer types, such as float8, as bytes.
        return key, dtypes.setdefault(key, dtype if dtype in _STORAGE_TYPES.values() else "U8")

    unpickler: Any = DataUnpickler(stream, stream.name, _TORCH_NAMES)
    unpickler.persistent_load = persistent_load  # it gives what the pickle refers to outside itself
    return unpickler.load()


def _find_weights(content: Any, path: Path) -> tuple[Mapping[str, _View], Mapping[str, Any]]:
    if _is_state_dict(content):
        # A state dict may carry a dict for each module, which is where gpt2kit notes a model's settings.
        noted = getattr(content, "_metadata", {}).get("", {})
        return content, {"config": noted if "n_head" in noted else None}
    if isinstance(content, Mapping):
        for key in (*_WEIGHTS_KEYS, *content):
            if _is_state_dict(content.get(key)):
                return content[key], {other: value for other, value in content.items() if other != key}
    remedy = "save the weights alone, with torch.save(model.state_dict(), ...)"
    raise CheckpointError(f"{path} holds no model's weights as a state dict: {remedy}")


def _is_state_dict(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(isinstance(name, str) and isinstance(view, _View) for name, view in value.items())
    )


def _stored(file: WeightsFile, places: Places, view: _View) -> StoredTensor:
    key, dtype, offset, shape, strides = view
    numbers = (offset, *shape, *strides)
    require(all(isinstance(number, int) and number >= 0 for number in numbers), "a shape is not valid")
    place, itemsize = places[key], item_size(dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    require(0 in shape or (last + 1) * itemsize <= len(place), "a tensor reaches past its storage")
    # In a tensor that lies row by row, a step along one axis passes over all the later axes' values.
    is_row_by_row = all(size <= 1 or strides[i] == math.prod(shape[i + 1 :]) for i, size in enumerate(shape))
    return InFile(file, place.start + offset * itemsize, dtype, shape, None if is_row_by_row else strides)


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


def is_llm_c(path: Path) -> bool:
    """Whether the file starts as llm.c's models do."""
    return first_bytes(path).startswith(_LLM_C)


def _read_llm_c(file: WeightsFile) -> tuple[dict[str, StoredTensor], Mapping[str, Any]]:
    """The weights, without the rows that pad the embedding, and the settings that no shape shows."""
    path = file.path
    size = path.stat().st_size
    with parsing(path, "not as llm.c writes it"):
        header = struct.unpack_from("<7i", first_bytes(path), len(_LLM_C))
        version, context_length, vocab_size, n_layers, n_heads, width, padded_vocab_size = header
        if version not in _LLM_C_TYPES:
            raise CheckpointError(
                f"{path} is in version {version} of llm.c's format: export it as version 3 or 5"
            )
        config = GPTConfig(vocab_size, context_length, width, n_heads, n_layers)
        require(n_layers <= _MOST_LAYERS, f"its header gives {n_layers:,} layers")

        shapes = export(config, {}, OPENAI, in_by_out=False).shapes
        by_kind: dict[str, list[str]] = {}  # a kind of tensor is a name, less its layer's number
        for name in shapes:
            by_kind.setdefault(re.sub(r"^h\.\d+", "", name), []).append(name)
        dtype = _LLM_C_TYPES[version]
        offset = _LLM_C_HEADER_BYTES
        stored: dict[str, StoredTensor] = {}
        for name in chain(*by_kind.values()):
            stored[name] = InFile(file, offset, dtype, shapes[name])
            offset += item_size(dtype) * math.prod(shapes[name])
            if name == "wte.weight":
                offset += item_size(dtype) * width * max(0, padded_vocab_size - vocab_size)
        require(offset == size, f"its {size:,} bytes are not what its header describes")
    return stored, {"n_head": n_heads, "activation": "gelu_tanh"}
