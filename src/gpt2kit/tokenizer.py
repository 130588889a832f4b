"""Text to token ids and back, through the tokenizers library."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice
from typing import Any

import tokenizers

from gpt2kit.errors import ArgumentError

END_OF_TEXT = "<|endoftext|>"
NO_TOKEN = -1  # the `eos_id` of a vocabulary that has no end-of-text token

# GPT-2 spells each byte as one printable character: itself if it has one, else the next from U+0100.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}

# The library holds a hundred bytes a character, so a long text is cut at places that no token can span.
_PIECE_LENGTH = 4096
_PIECES_AT_ONCE = 256
_END_OF_WORD = re.compile(r"(?<=[!-~\u00c0-\u167f\u3001-\ud7a3])[ \n]")


class Tokenizer:
    """Safe to share between threads. Never adds a token of its own, and never tidies decoded text."""

    def __init__(self, backend: tokenizers.Tokenizer, eos_id: int | None = None) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        eos_id = backend.token_to_id(END_OF_TEXT) if eos_id is None else eos_id
        self.eos_id: int = NO_TOKEN if eos_id is None else eos_id
        self.is_byte_level = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        self._added = backend.get_added_tokens_decoder()
        self.vocab_size: int = max(backend.get_vocab_size(False), max(self._added, default=0) + 1)
        self._bytes: dict[int, bytes] = {}
        self._lock = threading.Lock()  # how special tokens are read is a switch on the shared backend

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.backend, self.eos_id)

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With `special=False`, `<|endoftext|>` in the text is spelled out like any other characters."""
        text = _well_formed(text)
        if len(text) > 4 * _PIECE_LENGTH and self.splits_like_gpt2:
            return list(chain.from_iterable(self._encode_many(_pieces(text), special)))
        with self._reading(special):
            return self.backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str], special: bool = True) -> list[list[int]]:
        """`encode` for each text, on all cores when there are many."""
        short = [i for i, text in enumerate(texts) if isinstance(text, str) and len(text) <= _PIECE_LENGTH]
        together = self._encode_many((_well_formed(texts[i]) for i in short), special)
        done = dict(zip(short, together, strict=True)) if len(short) >= _PIECES_AT_ONCE else {}
        return [done[i] if i in done else self.encode(text, special) for i, text in enumerate(texts)]

    def _encode_many(self, texts: Iterator[str], special: bool) -> Iterator[list[int]]:
        while batch := list(islice(texts, _PIECES_AT_ONCE)):
            with self._reading(special):
                encodings = self.backend.encode_batch_fast(batch, add_special_tokens=False)
            yield from (encoding.ids for encoding in encodings)

    @contextmanager
    def _reading(self, special: bool) -> Iterator[None]:
        with self._lock:
            self.backend.encode_special_tokens = not special
            try:
                yield
            except Exception as error:  # the library raises no narrower type
                raise ArgumentError(
                    f"the text has a character that the model's tokenizer lacks ({error}): remove it"
                ) from None

    def decode(self, token_ids: Iterable[int]) -> str:
        """Bytes that do not make a whole character come out as U+FFFD."""
        token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What one token adds to a text's UTF-8, which may be part of a character."""
        try:
            return self._bytes[token_id]
        except (KeyError, TypeError):
            spelled = self._spell(token_id)
            self._bytes[int(token_id)] = spelled
            return spelled

    def _spell(self, token_id: int) -> bytes:
        if not hasattr(token_id, "__index__") or not 0 <= token_id < self.vocab_size:
            raise ArgumentError(
                f"token id {token_id!r} is outside the tokenizer's vocabulary of 0 to {self.vocab_size - 1}"
            )
        token_id = int(token_id)
        if token_id in self._added:
            return self._added[token_id].content.encode()
        token = self.backend.id_to_token(token_id) or ""
        if self.is_byte_level:
            spelled = token.translate(_BYTE_OF)
            return spelled.encode("latin-1") if max(spelled, default="") <= "\xff" else token.encode()
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):  # SentencePiece's spelling of a lone byte
            return bytes.fromhex(byte[1])
        # Other decoders treat a text's first token specially, so this one is decoded as a second.
        decoder = self.backend.decoder
        return (decoder.decode(["a", token])[1:] if decoder else f" {token}").encode()

    @cached_property
    def splits_like_gpt2(self) -> bool:
        """Whether text is cut into words by GPT-2's rule alone, so that a word's end always ends a token."""
        splitter = self.backend.pre_tokenizer
        return (
            self.backend.normalizer is None
            and isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)
            and splitter.use_regex
            and not splitter.add_prefix_space
            and not any(token.rstrip or re.search(r"\s", token.content) for token in self._added.values())
        )


def _well_formed(text: str) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"text must be a string, not {type(text).__name__}")
    # A lone surrogate, as from undecodable bytes on a command line, has no UTF-8.
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while cut := _END_OF_WORD.search(text, start + _PIECE_LENGTH):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]
