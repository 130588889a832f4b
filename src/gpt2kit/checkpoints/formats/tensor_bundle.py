"""The index of a TensorFlow checkpoint, read without TensorFlow.

It is a LevelDB table from each tensor's name to a protobuf `BundleEntryProto` (TensorFlow's
tensor_bundle.proto), which says where in the data files the tensor lies and what its checksum is.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints.protobuf import Cursor, FormatError, Message

# Each limit is over ten times what 1558M needs with an optimiser's state.
LARGEST_INDEX = 2 << 20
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


class Index(NamedTuple):
    n_shards: int
    entries: dict[str, Entry]


def checksum(content: bytes | NDArray[np.generic]) -> int:
    """CRC-32C, masked as LevelDB does so that data holding its own sum is still checked well."""
    if not isinstance(content, bytes) and google_crc32c.implementation != "c":
        content = content.tobytes()  # the library's pure-Python fallback takes no array
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. After it come a byte for its compression and the checksum of both."""
    if size < 4 or offset + size + 5 > len(table):
        raise FormatError("a block lies outside the file")
    compression, stored_sum = struct.unpack_from("<BI", table, offset + size)
    if checksum(table[offset : offset + size + 1]) != stored_sum:
        raise FormatError("a block fails its checksum")
    if compression:
        raise FormatError("a block is compressed, which TensorFlow never does")
    (n_restarts,) = struct.unpack_from("<I", table, offset + size - 4)  # seek points, which end the block
    if 4 * (n_restarts + 1) > size:
        raise FormatError("a block has more seek points than bytes")
    cursor = Cursor(table[offset : offset + size - 4 * (n_restarts + 1)])
    key = b""
    while cursor.has_more():
        shared, fresh, value_size = cursor.varint(), cursor.varint(), cursor.varint()
        if shared > len(key) or shared + fresh > _LONGEST_NAME:
            raise FormatError("a name is malformed")
        key = key[:shared] + cursor.take(fresh)
        yield key, cursor.take(value_size)


def _records(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The footer points to a block of pointers, and those to the blocks of records."""
    if len(table) < _FOOTER_SIZE or not table.endswith(_MAGIC):
        raise FormatError("it does not end as a TensorFlow index does")
    footer = Cursor(table[-_FOOTER_SIZE : -len(_MAGIC)])
    metadata, pointers = [(footer.varint(), footer.varint()) for _ in range(2)]
    if any(footer.content[footer.position :]) or next(_block(table, *metadata), None):
        raise FormatError("its footer is malformed")
    end = 0
    for _, pointer in _block(table, *pointers):
        cursor = Cursor(pointer)
        offset, size = cursor.varint(), cursor.varint()
        if offset < end:  # or one block could be read over and over
            raise FormatError("its blocks overlap")
        end = offset + size
        yield from _block(table, offset, size)


def read_index(table: bytes) -> Index:
    """Parse the content of an .index file, or raise FormatError."""
    header = None
    entries = {}
    for count, (key, value) in enumerate(_records(table)):
        if count > _MOST_ENTRIES:
            raise FormatError(f"it lists over {_MOST_ENTRIES} tensors")
        message = Message(value)
        if not key:
            header = message
            continue
        entries[key.decode(errors="replace")] = Entry(
            dtype=message.number(1),
            shape=tuple(axis.number(1) for shape in message.messages(2) for axis in shape.messages(2)),
            shard=message.number(3),
            offset=message.number(4),
            size=message.number(5),
            checksum=message.number(6),
            is_partitioned=7 in message.nested,
        )
    if header is None:
        raise FormatError("it has no header")
    if header.number(2):
        raise FormatError("it was written on a big-endian computer")
    return Index(header.number(1), entries)
