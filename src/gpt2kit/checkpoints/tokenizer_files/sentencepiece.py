"""SentencePiece's .model files (sentencepiece_model.proto), as tokenizers of the tokenizers library.

Rebuilt there, such a tokenizer can be saved as a tokenizer.json, like any other.
"""

import re
import struct
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from gpt2kit.checkpoints.files import damaged, read_side_file
from gpt2kit.checkpoints.protobuf import FormatError, Message
from gpt2kit.errors import CheckpointError

_SPACE = "▁"
_PRIVATE_USE = 0x100000  # the last plane, which no real text uses
_RULES = (b"nfkc", b"nmt_nfkc", b"nfkc_cf", b"nmt_nfkc_cf")
# The numbers of the fields of ModelProto, of its TrainerSpec and of its NormalizerSpec
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_MODEL_TYPE, _WHITESPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_RULE_NAME, _CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACES = 1, 2, 3, 4
# The values of ModelType, and of a piece's Type
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4


class _Piece(NamedTuple):
    text: str
    score: float
    kind: int

    @classmethod
    def parse(cls, message: Message) -> "_Piece":
        (score,) = struct.unpack("<f", message.number(2).to_bytes(4, "little"))
        return cls(message.string(1).decode(), score, message.number(3, _NORMAL))


def read_sentencepiece(path: Path) -> tokenizers.Tokenizer:
    """A unigram or BPE model. Its control symbols, such as `</s>`, become special tokens."""
    try:
        content = Message(read_side_file(path))
        pieces = [_Piece.parse(message) for message in content.messages(_PIECES)]
        trainer = Message(content.string(_TRAINER))
        normalizer = Message(content.string(_NORMALIZER))
    except (FormatError, UnicodeDecodeError, OverflowError) as error:
        raise damaged(path, f"not a SentencePiece model: {error}") from None
    if _NORMALIZER not in content.nested or _UNKNOWN not in (piece.kind for piece in pieces):
        raise damaged(path, "not a whole SentencePiece model")
    if feature := _unsupported_feature(trainer, normalizer):
        raise CheckpointError(
            f"{path} is a SentencePiece model with {feature}, which gpt2kit cannot read: "
            "pass tokenizer (--tokenizer), as a tokenizer.json"
        )

    backend = tokenizers.Tokenizer(_model(pieces, trainer))
    symbols = [piece.text for piece in pieces if piece.kind == _USER_DEFINED]
    symbols.sort(key=len, reverse=True)  # the longest that matches is taken
    try:
        backend.normalizer = _normalizer(normalizer, symbols)
    except Exception as error:  # the library raises no narrower type
        raise damaged(path, error) from None
    if symbols:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer.number(_ADD_DUMMY_PREFIX, True):
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens([piece.text for piece in pieces if piece.kind in (_UNKNOWN, _CONTROL)])
    return backend


def _unsupported_feature(trainer: Message, normalizer: Message) -> str | None:
    if trainer.number(_MODEL_TYPE, _UNIGRAM) not in (_UNIGRAM, _BPE):
        return "whole words or characters for pieces"
    if trainer.number(_WHITESPACE_AS_SUFFIX):
        return "spaces at the end of its pieces"
    if normalizer.string(_CHARACTER_MAP) and normalizer.string(_RULE_NAME) not in _RULES:
        return "normalization rules of its own"
    return None


def _model(pieces: list[_Piece], trainer: Message) -> models.Model:
    unknown = [piece.kind for piece in pieces].index(_UNKNOWN)
    byte_fallback = bool(trainer.number(_BYTE_FALLBACK))
    if trainer.number(_MODEL_TYPE, _UNIGRAM) == _UNIGRAM:
        return models.Unigram([(piece.text, piece.score) for piece in pieces], unknown, byte_fallback)
    # SentencePiece lists no merges: it joins the two neighbours that make the piece with the best score.
    scores = {piece.text: piece.score for piece in pieces if piece.kind == _NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    return models.BPE(
        {piece.text: number for number, piece in enumerate(pieces)},
        merges,
        unk_token=pieces[unknown].text,
        fuse_unk=True,
        byte_fallback=byte_fallback,
        ignore_merges=any(piece.kind == _USER_DEFINED for piece in pieces),  # no merge makes those
    )


def _normalizer(settings: Message, symbols: list[str]) -> normalizers.Normalizer:
    steps = []
    if character_map := settings.string(_CHARACTER_MAP):
        steps += _map_characters(character_map, symbols)
    tidies_spaces = settings.number(_REMOVE_EXTRA_WHITESPACES, True)
    if tidies_spaces:
        steps.append(normalizers.Replace(Regex(r"\A +|(?<= ) +"), ""))
    if settings.number(_ADD_DUMMY_PREFIX, True):
        steps.append(normalizers.Prepend(_SPACE))
    steps.append(normalizers.Replace(" ", _SPACE))
    if tidies_spaces:
        steps.append(normalizers.Replace(Regex(rf"(?<!{_SPACE}){_SPACE}+\z"), ""))
    return normalizers.Sequence(steps)


def _map_characters(character_map: bytes, symbols: list[str]) -> list[normalizers.Normalizer]:
    """The steps that apply one of SentencePiece's own rules to all but the user-defined `symbols`."""
    # Precompiled neither joins a letter and its accents, as these rules do, nor keeps more than one accent.
    mapping = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Precompiled(character_map), normalizers.NFC()]
    )
    # A symbol that the map would change, such as a line end, passes it as a private-use character.
    changed = [symbol for symbol in symbols if mapping.normalize_str(symbol) != symbol]
    stand_ins = {symbol: chr(_PRIVATE_USE + number) for number, symbol in enumerate(changed)}
    hide = [normalizers.Replace(symbol, stand_in) for symbol, stand_in in stand_ins.items()]
    restore = [normalizers.Replace(stand_in, symbol) for symbol, stand_in in stand_ins.items()]
    return [*hide, mapping, *restore]
