"""The index of a TensorFlow checkpoint, read without TensorFlow.

It is a LevelDB table from each tensor's name to a protobuf `BundleEntryProto` (TensorFlow's
tensor_bundle.proto), which says where in the data files the tensor lies and what its checksum is.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import google_crc32c

# Each limit is over ten times what 1558M needs with an optimiser's state.
LARGEST_INDEX = 2 << 20
_MOST_ENTRIES = 20_000
_LONGEST_NAME = 1024

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48


class BadIndexError(Exception):
    """The bytes are not a whole, undamaged index."""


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


def checksum(content: Any) -> int:
    """CRC-32C, masked as LevelDB does so that data holding its own sum is still checked well."""
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class _Cursor:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.position = 0

    def has_more(self) -> bool:
        return self.position < len(self.content)

    def take(self, count: int) -> bytes:
        if self.position + count > len(self.content):
            raise BadIndexError("a record runs past its end")
        self.position += count
        return self.content[self.position - count : self.position]

    def varint(self) -> int:
        """Seven bits a byte, lowest first; the top bit says that more follow."""
        number = 0
        for shift in range(0, 64, 7):
            (byte,) = self.take(1)
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise BadIndexError("a number is too long")


class _Message:
    """A protobuf message's fields, by number. An absent field is zero or empty."""

    def __init__(self, content: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.nested: dict[int, list[bytes]] = {}
        cursor = _Cursor(content)
        while cursor.has_more():
            field, wire_type = divmod(cursor.varint(), 8)
            if wire_type == 0:
                self.numbers[field] = cursor.varint()
            elif wire_type in (1, 5):
                self.numbers[field] = int.from_bytes(cursor.take(8 if wire_type == 1 else 4), "little")
            elif wire_type == 2:
                self.nested.setdefault(field, []).append(cursor.take(cursor.varint()))
            else:
                raise BadIndexError("a record is not protobuf")

    def number(self, field: int) -> int:
        return self.numbers.get(field, 0)

    def messages(self, field: int) -> Iterator["_Message"]:
        return map(_Message, self.nested.get(field, ()))


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. After it come a byte for its compression and the checksum of both."""
    if size < 4 or offset + size + 5 > len(table):
        raise BadIndexError("a block lies outside the file")
    compression, stored_sum = struct.unpack_from("<BI", table, offset + size)
    if checksum(table[offset : offset + size + 1]) != stored_sum:
        raise BadIndexError("a block fails its checksum")
    if compression:
        raise BadIndexError("a block is compressed, which TensorFlow never does")
    (n_restarts,) = struct.unpack_from("<I", table, offset + size - 4)  # seek points, which end the block
    if 4 * (n_restarts + 1) > size:
        raise BadIndexError("a block has more seek points than bytes")
    cursor = _Cursor(table[offset : offset + size - 4 * (n_restarts + 1)])
    key = b""
    while cursor.has_more():
        shared, fresh, value_size = cursor.varint(), cursor.varint(), cursor.varint()
        if shared > len(key) or shared + fresh > _LONGEST_NAME:
            raise BadIndexError("a name is malformed")
        key = key[:shared] + cursor.take(fresh)
        yield key, cursor.take(value_size)


def _records(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The footer points to a block of pointers, and those to the blocks of records."""
    if len(table) < _FOOTER_SIZE or not table.endswith(_MAGIC):
        raise BadIndexError("it does not end as a TensorFlow index does")
    footer = _Cursor(table[-_FOOTER_SIZE : -len(_MAGIC)])
    metadata, pointers = [(footer.varint(), footer.varint()) for _ in range(2)]
    if any(footer.content[footer.position :]) or next(_block(table, *metadata), None):
        raise BadIndexError("its footer is malformed")
    end = 0
    for _, pointer in _block(table, *pointers):
        cursor = _Cursor(pointer)
        offset, size = cursor.varint(), cursor.varint()
        if offset < end:  # or one block could be read over and over
            raise BadIndexError("its blocks overlap")
        end = offset + size
        yield from _block(table, offset, size)


def read_index(table: bytes) -> Index:
    """Parse the content of an .index file, or raise BadIndexError."""
    header = None
    entries = {}
    for count, (key, value) in enumerate(_records(table)):
        if count > _MOST_ENTRIES:
            raise BadIndexError(f"it lists over {_MOST_ENTRIES} tensors")
        message = _Message(value)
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
        raise BadIndexError("it has no header")
    if header.number(2):
        raise BadIndexError("it was written on a big-endian computer")
    return Index(header.number(1), entries)
