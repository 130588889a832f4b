"""Finding a model's tokenizer in its files, and writing one for transformers."""

import io
import json
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from gpt2kit.checkpoints.files import damaged, first_bytes, read_json, read_side_file
from gpt2kit.checkpoints.hub import HubRepository
from gpt2kit.checkpoints.sources import REPOSITORIES, Folder, LocalFolder, Source, resolve
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.tokenizer import END_OF_TEXT, NO_TOKEN, Tokenizer

GPT2_VOCAB_SIZE = 50257
_HUB_PAIR, _OPENAI_PAIR = ("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe")
_WHOLE, _ADDED = "tokenizer.json", "added_tokens.json"
_UNREADABLE = ("vocab.txt", "spiece.model")
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")


class NoTokenizerError(ArgumentError):
    """The model has no tokenizer, and none was named. It can still be run on token ids."""


def gpt2_tokenizer() -> Tokenizer:
    """From whichever size is cached, since all have the same."""
    repositories = [HubRepository(name) for name in REPOSITORIES.values()]
    return open_tokenizer(next(filter(_has_tokenizer, repositories), repositories[0]))


def tokenizer_loader(
    name: str, vocab_size: int, folder: Folder | None = None, eos_id: object = None
) -> Callable[[], Tokenizer]:
    """Will load the tokenizer in a model's folder, or else GPT-2's if the vocabulary is that one."""
    has_own = folder is not None and any(map(folder.at_hand, (_WHOLE, _HUB_PAIR[0], _OPENAI_PAIR[0])))
    return partial(_model_tokenizer, name, vocab_size, folder, eos_id, has_own)


def _model_tokenizer(
    name: str, vocab_size: int, folder: Folder | None, eos_id: object, has_own: bool
) -> Tokenizer:
    if folder and (tokenizer := _read_folder(folder, eos_id)):
        return tokenizer
    if has_own:
        raise CheckpointError(
            f"{folder} no longer holds the model's tokenizer: put it back, or pass tokenizer"
        )
    # Trainers pad GPT-2's vocabulary to a round number.
    if GPT2_VOCAB_SIZE <= vocab_size <= 50304 or (50304 < vocab_size <= 51200 and vocab_size % 64 == 0):
        return gpt2_tokenizer()
    raise NoTokenizerError(
        f"{name} has no tokenizer, and its vocabulary of {vocab_size} is not GPT-2's: pass tokenizer "
        "(--tokenizer), as a tokenizer.json, nanoGPT's meta.pkl, a folder or a Hub id"
    )


def open_tokenizer(source: Source | HubRepository) -> Tokenizer:
    place = source if isinstance(source, HubRepository) else resolve(source)
    if isinstance(place, HubRepository):
        tokenizer = _read_folder(place)
    elif place.is_dir():
        tokenizer = _read_folder(LocalFolder(place))
    elif place.name in (*_HUB_PAIR, *_OPENAI_PAIR, *_SETTINGS_FILES, _WHOLE):
        tokenizer = _read_folder(LocalFolder(place.parent))
    else:
        is_pickle = first_bytes(place).startswith(b"\x80")
        tokenizer = Tokenizer(_read_characters(place) if is_pickle else _read_whole(place))
    if tokenizer is None:
        raise CheckpointError(
            f"{source} holds no tokenizer: it needs tokenizer.json, or vocab.json with merges.txt"
        )
    return tokenizer


def _is_stock(folder: Folder) -> bool:
    """These repositories hold GPT-2's own tokenizer, with no settings that matter."""
    return isinstance(folder, HubRepository) and folder.name in REPOSITORIES.values()


def _has_tokenizer(folder: Folder) -> bool:
    return bool(folder.at_hand(_WHOLE)) or all(map(folder.at_hand, _HUB_PAIR))


def fetch_tokenizer(folder: Folder) -> None:
    """Settings come first, so that a vocabulary in the cache means that nothing is left to ask for."""
    if _has_tokenizer(folder):
        return
    if not _is_stock(folder):
        for name in (*_SETTINGS_FILES, _ADDED):
            folder.find(name)
        if folder.find(_WHOLE):
            return
    if not all(map(folder.find, _HUB_PAIR)):
        folder.find(_UNREADABLE[0])


def _read_folder(folder: Folder, eos_id: object = None) -> Tokenizer | None:
    fetch_tokenizer(folder)
    whole = folder.at_hand(_WHOLE)
    if _is_stock(folder) and all(map(folder.at_hand, _HUB_PAIR)):
        whole = None  # the pair of files loads in two thirds of the time
    backend = (
        _read_whole(whole) if whole else _read_pair(folder, _HUB_PAIR) or _read_pair(folder, _OPENAI_PAIR)
    )
    if backend is None:
        if other := next(filter(None, map(folder.at_hand, _UNREADABLE)), None):
            raise NoTokenizerError(
                f"{other} is a kind of tokenizer that gpt2kit cannot read: "
                "save it as tokenizer.json with transformers, or pass tokenizer (--tokenizer)"
            )
        return None
    settings = read_json(folder.at_hand(_SETTINGS_FILES[1]))
    if "added_tokens_decoder" not in settings and not whole:
        settings |= read_json(folder.at_hand(_SETTINGS_FILES[0]))
    try:
        if not whole:
            _apply_settings(backend, settings, read_json(folder.at_hand(_ADDED)))
        return Tokenizer(backend, _end_of_text(backend, settings, eos_id))
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise damaged(Path(str(folder), _SETTINGS_FILES[1]), error) from None


def _read_whole(path: Path) -> tokenizers.Tokenizer:
    first_bytes(path)
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower type
        raise damaged(path, f"not a tokenizer: {error}") from None


def _read_pair(folder: Folder, names: tuple[str, str]) -> tokenizers.Tokenizer | None:
    if not (vocabulary := folder.at_hand(names[0])):
        return None
    merges = vocabulary.with_name(names[1])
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
    if backend.token_to_id(END_OF_TEXT) is not None:
        backend.add_special_tokens([END_OF_TEXT])
    return backend


def _lacks_merges(backend: tokenizers.Tokenizer, merges: bytes) -> bool:
    """A file cut between lines would load, and split words wrongly.

    Trainers number tokens in the order of their merges, so the token after the last merge's is no merge.
    """
    lines = (merges.partition(b"\n")[2] if merges.startswith(b"#version") else merges).strip()
    count = lines.count(b"\n") + bool(lines)
    ends = (lines.partition(b"\n")[0], *lines.rsplit(b"\n", 2)[-2:-1])
    first, *second_last = (backend.token_to_id(b"".join(line.split()).decode()) for line in ends)
    first = 256 if first is None else first
    if second_last not in ([], [first + count - 2]):
        return False  # numbered some other way
    token = backend.id_to_token(first + count) or ""
    halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
    return any(None not in map(backend.token_to_id, pair) for pair in halves)


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _apply_settings(backend: tokenizers.Tokenizer, settings: dict[str, Any], added: dict[str, Any]) -> None:
    """What transformers keeps beside vocab.json and merges.txt. tokenizer.json has it all inside."""
    backend.pre_tokenizer.add_prefix_space = bool(settings.get("add_prefix_space"))
    named = [
        token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str | dict)
    ]
    special = {_content(token) for token in (*named, *(settings.get("additional_special_tokens") or ()))}
    tokens: dict[int, dict[str, Any]] = {
        number: {"content": text, "special": text in special} for text, number in added.items()
    }
    for text in special:
        if (number := backend.token_to_id(text)) is not None:
            tokens[number] = {"content": text, "special": True}
    tokens |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    for number, token in sorted(tokens.items()):
        flags = {key: token[key] for key in ("special", "lstrip", "rstrip", "single_word") if key in token}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        if backend.token_to_id(token["content"]) != number:
            raise ValueError(f"the added token {token['content']!r} cannot have id {number}")


def _end_of_text(backend: tokenizers.Tokenizer, settings: dict[str, Any], configured: object) -> int | None:
    """config.json says 50256 for any vocabulary unless it was changed, so only another id there counts."""
    configured = configured[0] if isinstance(configured, list) and configured else configured
    if isinstance(configured, int) and configured != 50256 and 0 <= configured < backend.get_vocab_size():
        return configured
    names = (_content(settings.get("eos_token") or END_OF_TEXT), END_OF_TEXT, "</s>", "[SEP]")
    return next((number for number in map(backend.token_to_id, names) if number is not None), None)


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"loading it would run {module}.{name}")


def _read_characters(path: Path) -> tokenizers.Tokenizer:
    """nanoGPT's meta.pkl, which gives each character an id."""
    content = read_side_file(path)
    try:
        characters = _DataOnly(io.BytesIO(content)).load()["stoi"]
        # Naming an unknown-token that does not exist makes a strange character an error, not a gap.
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(characters, [], unk_token="<unknown>"))
    except Exception as error:  # damage surfaces as nearly any type
        raise CheckpointError(f"{path} is not nanoGPT's meta.pkl ({error}): name another tokenizer") from None
    backend.decoder = tokenizers.decoders.Fuse()
    return backend


def write_tokenizer(tokenizer: Tokenizer, folder: Path, context_length: int) -> None:
    tokenizer.backend.save(str(folder / _WHOLE), pretty=False)
    # transformers rebuilds a GPT2Tokenizer from the vocabulary alone, but takes the generic class as saved.
    is_gpt2 = tokenizer.splits_like_gpt2 and tokenizer.backend.token_to_id(END_OF_TEXT) is not None
    settings: dict[str, Any] = {
        "tokenizer_class": "GPT2Tokenizer" if is_gpt2 else "PreTrainedTokenizerFast",
        "model_max_length": context_length,
        "clean_up_tokenization_spaces": False,
    }
    if tokenizer.eos_id != NO_TOKEN:
        end = tokenizer.backend.id_to_token(tokenizer.eos_id)
        settings |= dict.fromkeys(("bos_token", "eos_token", "pad_token"), end)
    (folder / _SETTINGS_FILES[1]).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
