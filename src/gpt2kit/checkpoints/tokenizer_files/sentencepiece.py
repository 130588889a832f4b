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
# The numbers of the fields of ModelProto, of its TrainerSpec and of its NormalizerSpec
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_MODEL_TYPE, _WHITESPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACES = 2, 3, 4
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
    if trainer.number(_MODEL_TYPE, _UNIGRAM) not in (_UNIGRAM, _BPE) or trainer.number(_WHITESPACE_AS_SUFFIX):
        raise CheckpointError(
            f"{path} is a kind of SentencePiece model that gpt2kit cannot read: "
            "pass tokenizer (--tokenizer), as a tokenizer.json"
        )

    backend = tokenizers.Tokenizer(_model(pieces, trainer))
    try:
        backend.normalizer = _normalizer(normalizer)
    except Exception as error:  # the library raises no narrower type
        raise damaged(path, error) from None
    if symbols := [re.escape(piece.text) for piece in pieces if piece.kind == _USER_DEFINED]:
        longest_first = sorted(symbols, key=len, reverse=True)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(longest_first)), "isolated")
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer.number(_ADD_DUMMY_PREFIX, True):
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens([piece.text for piece in pieces if piece.kind in (_UNKNOWN, _CONTROL)])
    return backend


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


def _normalizer(settings: Message) -> normalizers.Normalizer:
    steps = []
    if character_map := settings.string(_CHARACTER_MAP):
        # The library maps a kana and its voicing mark one by one, where SentencePiece also joins them.
        steps += [normalizers.Precompiled(character_map), normalizers.NFC()]
    if settings.number(_REMOVE_EXTRA_WHITESPACES, True):
        steps += [normalizers.Replace(Regex(" +"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    if settings.number(_ADD_DUMMY_PREFIX, True):
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
