"""Finding the tokenizer that a user names, or the one that belongs to a model."""

import copy
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import tokenizers

from gpt2kit.checkpoints.files import first_bytes
from gpt2kit.checkpoints.hub import HubRepository
from gpt2kit.checkpoints.sources import REPOSITORIES, Folder, LocalFolder, Source, resolve
from gpt2kit.checkpoints.special_tokens import DEFAULT_ID, stated_ids
from gpt2kit.checkpoints.tokenizer_files import tokenizer_folder, vocabularies
from gpt2kit.checkpoints.tokenizer_files.sentencepiece import read_sentencepiece
from gpt2kit.checkpoints.tokenizer_files.tokenizer_folder import NoTokenizerError, find_vocabulary
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.tokenizer import END_OF_TEXT, Tokenizer

GPT2_VOCAB_SIZES = (50257, 50304)  # its own, and as nanoGPT and llm.c round it up


@runtime_checkable
class TransformersTokenizer(Protocol):
    """What gpt2kit needs of a tokenizer object from transformers."""

    def save_pretrained(self, save_directory: str) -> object: ...

    def get_vocab(self) -> dict[str, int]: ...


TokenizerLike = Source | Tokenizer | tokenizers.Tokenizer | TransformersTokenizer


def open_tokenizer(source: TokenizerLike) -> Tokenizer:
    """The tokenizer of a size, Hub id, folder or file, or a copy of another library's tokenizer."""
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, tokenizers.Tokenizer):
        return Tokenizer(copy.deepcopy(source))
    if isinstance(source, TransformersTokenizer):
        with tempfile.TemporaryDirectory() as folder:
            source.save_pretrained(folder)
            return open_tokenizer(folder)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"a tokenizer is a size, Hub id, path or transformers tokenizer, not {type(source).__name__}"
        )
    place = resolve(source)
    if isinstance(place, HubRepository):
        tokenizer = tokenizer_folder.read(place)
    elif place.is_dir():
        tokenizer = tokenizer_folder.read(LocalFolder(place))
    else:
        tokenizer = _read_file(place)
    if tokenizer is None:
        raise CheckpointError(
            f"{source} holds no tokenizer: it needs tokenizer.json, vocab.json with merges.txt, "
            "vocab.txt or spiece.model"
        )
    return tokenizer


def _read_file(path: Path) -> Tokenizer | None:
    """A file with one of transformers' names is read with the settings beside it; any other is read alone."""
    if path.name in tokenizer_folder.VOCABULARY_READERS:
        return tokenizer_folder.read(LocalFolder(path.parent), path)
    if path.name in (*tokenizer_folder.SETTINGS_FILES, "merges.txt", "vocab.bpe"):
        return tokenizer_folder.read(LocalFolder(path.parent))
    if path.suffix == ".model":
        return tokenizer_folder.configure(read_sentencepiece(path), {}, is_whole=False)
    if first_bytes(path).startswith(b"\x80"):  # a pickle
        return Tokenizer(vocabularies.read_characters(path))
    return Tokenizer(vocabularies.read_tokenizer_json(path))


def gpt2_tokenizer() -> Tokenizer:
    """GPT-2's tokenizer, from whichever size is cached, since all have the same."""
    repositories = [HubRepository(name) for name in REPOSITORIES.values()]
    repository = next(filter(find_vocabulary, repositories), repositories[0])
    if tokenizer := tokenizer_folder.read(repository):
        return tokenizer
    raise CheckpointError(f"the Hugging Face Hub has no tokenizer for {repository}: pass tokenizer")


def is_gpt2s(tokenizer: Tokenizer) -> bool:
    """Whether GPT-2's tokenizer could stand in for this one."""
    is_plain = tokenizer.is_byte_level and tokenizer.splits_like_gpt2 and not tokenizer.prefix_ids
    return is_plain and tokenizer.encode(f"Hello world{END_OF_TEXT}") == [15496, 995, DEFAULT_ID]


def tokenizer_loader(
    name: str,
    vocab_size: int,
    folders: Sequence[Folder] = (),
    generation_config: Mapping[str, Any] | None = None,
    nearby: Folder | None = None,
    tokenizer_class: object = None,
) -> Callable[[], Tokenizer]:
    """A function that will load a model's tokenizer, or raise NoTokenizerError.

    That is the first tokenizer in `folders`, or else GPT-2's if nothing in the files speaks against it.

    Args:
        name: What to call the model in errors.
        vocab_size: The model's.
        folders: Those that belong to the model: its own, then a training run's or an adapter's base's.
        generation_config: The ids that the model's config files give its special tokens.
        nearby: The folder of a lone file. A tokenizer there may be another model's, so its size must fit.
        tokenizer_class: The class of tokenizer that a lone file's settings name.
    """
    owner = next(filter(find_vocabulary, folders), None)
    return partial(_load, name, vocab_size, folders, generation_config or {}, nearby, owner, tokenizer_class)


def _load(
    name: str,
    vocab_size: int,
    folders: Sequence[Folder],
    generation_config: Mapping[str, Any],
    nearby: Folder | None,
    owner: Folder | None,
    tokenizer_class: object,
) -> Tokenizer:
    if owner and not find_vocabulary(owner):
        raise CheckpointError(
            f"{owner} no longer holds the model's tokenizer: put it back, or pass tokenizer"
        )
    for folder in [owner] if owner else folders:
        if tokenizer := tokenizer_folder.read(folder):
            return tokenizer
    settings = [*map(tokenizer_folder.read_settings, folders), {"tokenizer_class": tokenizer_class}]
    objection = _objection_to_gpt2s(vocab_size, generation_config, settings)
    if unread := next(_unread_vocabularies(folders), None):
        raise NoTokenizerError(
            f"{name} has no tokenizer under a usual name, but {unread} may be one: "
            "pass tokenizer (--tokenizer), as its path or as gpt2"
        )
    with suppress(NoTokenizerError):  # a vocab.txt that is no tokenizer at all says nothing
        if nearby and (tokenizer := tokenizer_folder.read(nearby)):
            if _fits(tokenizer, vocab_size):
                return tokenizer
            if tokenizer.backend.id_to_token(DEFAULT_ID) != END_OF_TEXT:
                objection = objection or "the one beside it, which has another size,"
    if objection:
        raise NoTokenizerError(
            f"{name} has no tokenizer, and {objection} is not GPT-2's: pass tokenizer "
            "(--tokenizer), as a tokenizer.json, nanoGPT's meta.pkl, a folder or a Hub id"
        )
    return gpt2_tokenizer()


def _unread_vocabularies(folders: Sequence[Folder]) -> Iterator[Path]:
    """What looks like a model's own tokenizer, but lies under a name that is not read."""
    for folder in folders:
        if isinstance(folder, LocalFolder):
            for pattern in ("tokenizer", "*[-_]tokenizer.json", "*-vocab.json", "*.model"):
                yield from folder.path.glob(pattern)


def _fits(tokenizer: Tokenizer, vocab_size: int) -> bool:
    """Trainers round a vocabulary up, and people add a padding token without giving the model a row."""
    rounded_up = (math.ceil(tokenizer.vocab_size / step) * step for step in (8, 16, 32, 64, 128))
    return vocab_size in (tokenizer.vocab_size, tokenizer.vocab_size - 1, *rounded_up)


def _objection_to_gpt2s(
    vocab_size: int, generation_config: Mapping[str, Any], tokenizer_settings: Sequence[Mapping[str, Any]]
) -> str | None:
    """What shows that a model was trained with another tokenizer than GPT-2's."""
    if vocab_size not in GPT2_VOCAB_SIZES:
        return f"its vocabulary of {vocab_size}"
    for key in ("eos_token_id", "bos_token_id"):
        ids = stated_ids(generation_config, key, vocab_size)
        if ids and ids[0] != DEFAULT_ID:
            return f"its {key} of {ids[0]}"
    for settings in tokenizer_settings:
        if (kind := settings.get("tokenizer_class")) not in (None, "GPT2Tokenizer", "GPT2TokenizerFast"):
            return f"its tokenizer_class {kind}"
        for switch in ("add_prefix_space", "add_bos_token"):
            if settings.get(switch):
                return f"its setting {switch}"
        named = tokenizer_folder.named_tokens(settings) | settings.get("added_tokens_decoder", {})
        for token in map(tokenizer_folder.content_of, named.values()):
            if token != END_OF_TEXT:
                return f"its token {token!r}"
    return None
