"""Protobuf's wire format, in which TensorFlow's indexes and SentencePiece's models are written."""

from collections.abc import Iterator


class FormatError(Exception):
    """The bytes are not what their format requires."""


class Cursor:
    """Reads bytes and variable-length numbers, from the start of `content` on."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.position = 0

    def has_more(self) -> bool:
        return self.position < len(self.content)

    def take(self, count: int) -> bytes:
        if self.position + count > len(self.content):
            raise FormatError("a record runs past its end")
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
        raise FormatError("a number is too long")


class Message:
    """A protobuf message's fields, by number. An absent field is zero or empty."""

    def __init__(self, content: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.nested: dict[int, list[bytes]] = {}
        cursor = Cursor(content)
        while cursor.has_more():
            field, wire_type = divmod(cursor.varint(), 8)
            if wire_type == 0:
                self.numbers[field] = cursor.varint()
            elif wire_type in (1, 5):
                self.numbers[field] = int.from_bytes(cursor.take(8 if wire_type == 1 else 4), "little")
            elif wire_type == 2:
                self.nested.setdefault(field, []).append(cursor.take(cursor.varint()))
            else:
                raise FormatError("a record is not protobuf")

    def number(self, field: int, default: int = 0) -> int:
        """An integer, a boolean or the bits of a float."""
        return self.numbers.get(field, default)

    def string(self, field: int) -> bytes:
        """A string or bytes field."""
        return self.nested.get(field, [b""])[-1]

    def messages(self, field: int) -> Iterator["Message"]:
        """Each message of a field that may be repeated."""
        return map(Message, self.nested.get(field, ()))
