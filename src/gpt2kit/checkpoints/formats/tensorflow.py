"""OpenAI's original TensorFlow checkpoints and gpt-2-simple's runs, read without TensorFlow.

A checkpoint is an .index file and one or more data files. The index is a LevelDB table from each tensor's
name to a protobuf `BundleEntryProto` (TensorFlow's tensor_bundle.proto), which says where in the data files
the tensor lies and what its checksum is.
"""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.files import damaged, first_bytes, parsing, read_json, read_side_file, require
from gpt2kit.checkpoints.formats.state_dicts import build_checkpoint
from gpt2kit.checkpoints.head_count import usual_head_count
from gpt2kit.checkpoints.settings import review_settings
from gpt2kit.checkpoints.sources import LocalFolder
from gpt2kit.checkpoints.tensors import Floats, InFile, WeightsFile, item_size, not_floats
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError

# hparams.json's names for GPTConfig's fields
HPARAMS = {
    "n_vocab": "vocab_size",
    "n_ctx": "context_length",
    "n_embd": "emb_dim",
    "n_head": "n_heads",
    "n_layer": "n_layers",
}
_DTYPES = {1: "F32", 2: "F64", 14: "BF16", 19: "F16"}  # from types.proto
_TRAINING_STATE = re.compile(r"adam|adafactor|momentum|_power(_\d+)?$|global_step", re.IGNORECASE)
_MOST_AXES = 8
# Each limit is over ten times what 1558M needs with an optimiser's state.
_LARGEST_INDEX = 2 << 20
_MOST_ENTRIES = 20_000
_LONGEST_NAME = 1024

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48


class Entry(NamedTuple):
    """One tensor: `size` bytes from `offset` on, in the data file numbered `shard`."""

    dtype: int  # TensorFlow's DataType
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    is_partitioned: bool


def latest_prefix(folder: Path) -> Path | None:
    """The checkpoint that the folder's `checkpoint` file names, or else the one with the highest step."""
    prefixes = {index.stem: index.with_suffix("") for index in folder.glob("[!.]*.index")}
    if (state := folder / "checkpoint").is_file():
        with state.open("rb") as file:
            text = file.read(8192).decode("utf-8-sig", errors="replace")
        # The path may be another computer's, so only its last part counts.
        named = re.search(r'^model_checkpoint_path:\s*"(?:.*[/\\])?(.*)"', text, re.MULTILINE)
        if named and named[1] in prefixes:
            return prefixes[named[1]]
    steps = {name: [int(number) for number in re.findall(r"\d+", name)] for name in sorted(prefixes)}
    return prefixes[max(steps, key=steps.__getitem__)] if prefixes else None


def openai_name(variable: str) -> str:
    """`model/h0/ln_1/g` becomes `h.0.ln_1.weight`."""
    parts = re.sub(r"^h(\d+)/", r"h/\1/", variable.removeprefix("model/")).split("/")
    leaf = parts.pop() if len(parts) > 1 else "w"
    return ".".join([*parts, {"w": "weight", "g": "weight", "b": "bias"}.get(leaf, leaf)])


def map_variables(prefix: Path, n_heads: int | None) -> tuple[GPTConfig, dict[str, Floats]]:
    """Every tensor at once, verified, under `openai_name`s: writable views of the mapped data file."""
    checkpoint, stored = read(str(prefix), prefix, {"n_heads": n_heads}, need_weights=True)
    for file in {tensor.file for tensor in stored.values()}:
        file.map()
    return checkpoint.config, {name: tensor.read() for name, tensor in stored.items()}


def read(
    name: str, path: Path, options: Mapping[str, Any], need_weights: bool
) -> tuple[Checkpoint, dict[str, InFile]]:
    """`path` is a folder, a prefix or one of a prefix's files. Each tensor's sum is checked as it is read."""
    prefix = (
        latest_prefix(path) if path.is_dir() else re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    )
    index_file = Path(f"{prefix}.index")
    stored = _list_variables(index_file)
    ends: dict[WeightsFile, int] = {}  # of the last tensor in each data file
    for tensor in stored.values():
        end = tensor.offset + math.prod(tensor.shape) * item_size(tensor.dtype)
        ends[tensor.file] = max(ends.get(tensor.file, 0), end)
    has_weights = need_weights or any(file.path.exists() for file in ends)
    for file, end in ends.items() if has_weights else ():
        first_bytes(file.path)
        if (size := file.path.stat().st_size) < end:
            raise damaged(file.path, f"it has {size:,} bytes of {end:,}")

    weights = Weights(stored, index_file)
    folder = LocalFolder(index_file.parent)
    hparams = read_json(folder.find("hparams.json"))
    try:  # a size that hparams.json gets wrong is then named as a misshapen weight
        stated = {ours: hparams[key] for key, ours in HPARAMS.items() if key in hparams}
        config, _ = weights.assemble(replace(weights.infer_config(), **stated))
    except ArgumentError as error:
        raise CheckpointError(f"{folder.find('hparams.json')} does not describe a model: {error}") from None
    if not (has_weights or "n_head" in hparams or options["n_heads"]):  # there is nothing to find it from
        options = {**options, "n_heads": usual_head_count(config)}
    files = [WeightsFile(index_file), *ends]
    checkpoint = build_checkpoint(name, "TensorFlow", weights, hparams, options, files, folders=[folder])
    checkpoint.unused_settings = review_settings(index_file, hparams, checkpoint.config, options)
    if not has_weights:
        checkpoint.tensors = {}
    return checkpoint, stored


def _list_variables(index_file: Path) -> dict[str, InFile]:
    """Where each weight lies, under its `openai_name`. An optimiser's state is left out."""
    with parsing(index_file, "not a TensorFlow index"):
        n_shards, entries = read_index(read_side_file(index_file, _LARGEST_INDEX))
        files = {
            shard: WeightsFile(index_file.with_suffix(f".data-{shard:05}-of-{n_shards:05}"))
            for shard in {entry.shard for entry in entries.values()}
        }
        return {
            openai_name(variable): _stored(variable, entry, files[entry.shard], index_file)
            for variable, entry in entries.items()
            if not _TRAINING_STATE.search(variable)
        }


def _stored(variable: str, entry: Entry, file: WeightsFile, index_file: Path) -> InFile:
    if entry.is_partitioned:
        raise CheckpointError(f"{index_file} splits {variable!r} across devices: save it from one device")
    if entry.dtype not in _DTYPES:
        raise not_floats(index_file, f"{entry.dtype} ({variable!r})")
    dtype = _DTYPES[entry.dtype]
    fits = len(entry.shape) <= _MOST_AXES and math.prod(entry.shape) * item_size(dtype) == entry.size
    require(fits, f"the shape and size of {variable!r} disagree")

    def verify(raw: np.ndarray) -> None:
        if checksum(raw) != entry.checksum:
            raise damaged(file.path, f"{variable} fails its checksum")

    # OpenAI's matrices are convolutions of width one: [1, in, out].
    shape = entry.shape[1:] if len(entry.shape) == 3 and entry.shape[0] == 1 else entry.shape
    return InFile(file, entry.offset, dtype, shape, verify=verify)


def _take(stream: BytesIO, count: int) -> bytes:
    content = stream.read(count)
    require(len(content) == count, "a record runs past its end")
    return content


def _varint(stream: BytesIO) -> int:
    """A number of variable length: seven bits a byte, lowest first; the top bit says that more follow."""
    number = 0
    for shift in range(0, 64, 7):
        (byte,) = _take(stream, 1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number is too long")


class Message:
    """A protobuf message's fields, by number. An absent field is zero or empty."""

    def __init__(self, content: bytes) -> None:
        self.numbers: dict[int, int] = defaultdict(int)  # integers and booleans
        self.nested: dict[int, list[bytes]] = {}
        stream = BytesIO(content)
        while stream.tell() < len(content):
            field, wire_type = divmod(_varint(stream), 8)
            if wire_type == 0:
                self.numbers[field] = _varint(stream)
            elif wire_type in (1, 5):
                self.numbers[field] = int.from_bytes(_take(stream, 8 if wire_type == 1 else 4), "little")
            else:
                require(wire_type == 2, "a record is not protobuf")
                self.nested.setdefault(field, []).append(_take(stream, _varint(stream)))

    def messages(self, field: int) -> Iterator["Message"]:
        """Each message of a field that may be repeated."""
        return map(Message, self.nested.get(field, ()))


def checksum(content: bytes | NDArray[np.generic]) -> int:
    """CRC-32C, masked as LevelDB does so that data holding its own sum is still checked well."""
    if not isinstance(content, bytes) and google_crc32c.implementation != "c":
        content = content.tobytes()  # the library's pure-Python fallback takes no array
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. After it come a byte for its compression and the checksum of both."""
    require(size >= 4 and offset + size + 5 <= len(table), "a block lies outside the file")
    compression, stored_sum = struct.unpack_from("<BI", table, offset + size)
    require(checksum(table[offset : offset + size + 1]) == stored_sum, "a block fails its checksum")
    require(not compression, "a block is compressed, which TensorFlow never does")
    (n_restarts,) = struct.unpack_from("<I", table, offset + size - 4)  # seek points, which end the block
    length = size - 4 * (n_restarts + 1)
    require(length >= 0, "a block has more seek points than bytes")
    stream = BytesIO(table[offset : offset + length])
    key = b""
    while stream.tell() < length:
        shared, fresh, value_size = _varint(stream), _varint(stream), _varint(stream)
        require(shared <= len(key) and shared + fresh <= _LONGEST_NAME, "a name is malformed")
        key = key[:shared] + _take(stream, fresh)
        yield key, _take(stream, value_size)


def _records(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The footer points to a block of pointers, and those to the blocks of records."""
    require(len(table) >= _FOOTER_SIZE and table.endswith(_MAGIC), "it has no footer")
    footer = BytesIO(table[-_FOOTER_SIZE : -len(_MAGIC)])
    metadata, pointers = [(_varint(footer), _varint(footer)) for _ in range(2)]
    require(not any(footer.read()) and not any(_block(table, *metadata)), "its footer is malformed")
    end = 0
    for _, pointer in _block(table, *pointers):
        stream = BytesIO(pointer)
        offset, size = _varint(stream), _varint(stream)
        require(offset >= end, "its blocks overlap")  # or one block could be read over and over
        end = offset + size
        yield from _block(table, offset, size)


def read_index(table: bytes) -> tuple[int, dict[str, Entry]]:
    """The number of data files, and each variable's entry, from the content of an .index file."""
    n_shards = 0
    entries = {}
    for count, (key, value) in enumerate(_records(table)):
        require(count <= _MOST_ENTRIES, f"it lists over {_MOST_ENTRIES} tensors")
        message = Message(value)
        if not key:  # the header
            n_shards = message.numbers[1]
            require(not message.numbers[2], "it was written on a big-endian computer")
            continue
        entries[key.decode(errors="replace")] = Entry(
            dtype=message.numbers[1],
            shape=tuple(axis.numbers[1] for shape in message.messages(2) for axis in shape.messages(2)),
            shard=message.numbers[3],
            offset=message.numbers[4],
            size=message.numbers[5],
            checksum=message.numbers[6],
            is_partitioned=7 in message.nested,
        )
    require(n_shards, "it has no header")
    return n_shards, entries
