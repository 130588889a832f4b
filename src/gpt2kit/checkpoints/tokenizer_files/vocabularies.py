"""Files that hold a vocabulary. Each is read into a tokenizer of the tokenizers library."""

import io
import pickle
from pathlib import Path
from typing import NoReturn

import tokenizers

from gpt2kit.checkpoints.files import damaged, first_bytes, read_side_file
from gpt2kit.errors import CheckpointError
from gpt2kit.tokenizer import character_backend

MERGES_FILES = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}  # transformers' names, then OpenAI's


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    """The library's own format, which holds the rules that split text as well."""
    first_bytes(path)
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower type
        raise damaged(path, f"not a tokenizer: {error}") from None


def read_byte_level_bpe(vocabulary: Path) -> tokenizers.Tokenizer:
    """GPT-2's pair of files: the tokens' ids, and beside them the merges."""
    merges = vocabulary.with_name(MERGES_FILES[vocabulary.name])
    first_bytes(vocabulary)
    first_bytes(merges)
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:  # the library raises no narrower type
        raise damaged(vocabulary if " column " in str(error) else merges, error) from None
    if _lacks_merges(backend, read_side_file(merges)):
        raise damaged(merges, f"{vocabulary.name} has tokens that none of its lines makes")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _lacks_merges(backend: tokenizers.Tokenizer, merges: bytes) -> bool:
    """A file cut between lines would load, and split words wrongly.

    Trainers number tokens in the order of their merges, so the token after the last merge's is no merge.
    """

    def merged_id(line: bytes) -> int | None:
        return backend.token_to_id(b"".join(line.split()).decode())

    lines = merges.strip().split(b"\n")
    if not lines[0] or lines[0].startswith(b"#version"):
        del lines[0]
    first_id = (merged_id(lines[0]) if lines else None) or 256  # the single bytes come first
    if len(lines) > 1 and merged_id(lines[-2]) != first_id + len(lines) - 2:
        return False  # numbered some other way
    token = backend.id_to_token(first_id + len(lines)) or ""
    halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
    return any(None not in map(backend.token_to_id, pair) for pair in halves)


def read_wordpiece(path: Path) -> tokenizers.Tokenizer:
    """BERT's vocab.txt: a token on each line."""
    first_bytes(path)
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece.from_file(str(path)))
    except Exception as error:  # the library raises no narrower type
        raise damaged(path, error) from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    return backend


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"loading it would run {module}.{name}")


def read_characters(path: Path) -> tokenizers.Tokenizer:
    """nanoGPT's meta.pkl, which gives each character an id."""
    content = read_side_file(path)
    try:
        return character_backend(_DataOnly(io.BytesIO(content)).load()["stoi"])
    except Exception as error:  # damage surfaces as nearly any type
        raise CheckpointError(f"{path} is not nanoGPT's meta.pkl ({error}): name another tokenizer") from None
