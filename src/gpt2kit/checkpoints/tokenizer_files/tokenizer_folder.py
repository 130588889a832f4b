"""A tokenizer as transformers keeps it in a folder: a vocabulary, and settings that change how it is used."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from gpt2kit.checkpoints.files import damaged, read_json, read_side_file, write_json
from gpt2kit.checkpoints.sources import Folder, is_stock
from gpt2kit.checkpoints.tokenizer_files import vocabularies
from gpt2kit.checkpoints.tokenizer_files.sentencepiece import read_sentencepiece
from gpt2kit.errors import ArgumentError
from gpt2kit.tokenizer import END_OF_TEXT, Tokenizer

# In the order in which they are preferred
VOCABULARY_READERS: dict[str, Callable[[Path], tokenizers.Tokenizer]] = {
    "tokenizer.json": vocabularies.read_tokenizer_json,
    "vocab.json": vocabularies.read_byte_level_bpe,
    "encoder.json": vocabularies.read_byte_level_bpe,
    "spiece.model": read_sentencepiece,
    "tokenizer.model": read_sentencepiece,
    "vocab.txt": vocabularies.read_wordpiece,
    "meta.pkl": vocabularies.read_characters,
}
SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# In the order in which transformers gives new ones their ids
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")  # of an added token
# The classes whose every step can be told from a vocabulary and settings, and the tokens that each assumes.
# Others run code of their own, such as a word segmenter. "" stands for transformers' generic classes.
_DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "BertTokenizer": {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    "T5Tokenizer": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "": {"eos_token": END_OF_TEXT},
}
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")


class NoTokenizerError(ArgumentError):
    """The model has no tokenizer, and none was named. It can still be run on token ids."""


def find_vocabulary(folder: Folder) -> Path | None:
    """The file from which the folder's tokenizer would be read. Makes no request."""
    if is_stock(folder):  # its pair of files loads in two thirds of the time
        pair = folder.at_hand("vocab.json") if folder.at_hand("merges.txt") else None
        return pair or folder.at_hand("tokenizer.json")
    return next(filter(None, map(folder.at_hand, VOCABULARY_READERS)), None)


def fetch(folder: Folder) -> None:
    """Download the files of a repository's tokenizer, unless they are cached."""
    vocabulary = find_vocabulary(folder)
    if vocabulary is None and is_stock(folder):
        vocabulary = folder.find("vocab.json")
    elif vocabulary is None:
        # Settings come first, so that a vocabulary in the cache means that nothing is left to ask for.
        for name in SETTINGS_FILES:
            folder.find(name)
        vocabulary = next(filter(None, map(folder.find, VOCABULARY_READERS)), None)
    if vocabulary and vocabulary.name in vocabularies.MERGES_FILES:
        folder.find(vocabularies.MERGES_FILES[vocabulary.name])


def read(folder: Folder, vocabulary: Path | None = None) -> Tokenizer | None:
    """The folder's tokenizer, or None if it has none. `vocabulary` chooses among several files."""
    fetch(folder)
    vocabulary = vocabulary or find_vocabulary(folder)
    if vocabulary is None:
        return None
    backend = VOCABULARY_READERS[vocabulary.name](vocabulary)
    try:
        return configure(backend, read_settings(folder), is_whole=vocabulary.name == "tokenizer.json")
    except NoTokenizerError as error:
        raise NoTokenizerError(f"{vocabulary} {error}") from None
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise damaged(vocabulary.with_name("tokenizer_config.json"), error) from None


def read_as_trained(folder: Folder, vocabulary: Path) -> Tokenizer:
    """The tokenizer that gpt2kit 0.1 saved. It put no tokens around a text, and let no setting add any."""
    backend = vocabularies.read_tokenizer_json(vocabulary)
    backend.post_processor = None
    settings = read_settings(folder)
    roles = {role: content_of(token) for role, token in named_tokens(settings).items() if role in _ROLES}
    return Tokenizer(backend, special_tokens=roles, chat_template=_chat_template(settings))


def read_settings(folder: Folder) -> dict[str, Any]:
    """tokenizer_config.json, with what other files hold of the same settings merged in."""
    if is_stock(folder):
        return {}
    settings = read_json(folder.at_hand("tokenizer_config.json"))
    if not isinstance(settings.get("added_tokens_decoder"), dict):
        settings |= read_json(folder.at_hand("special_tokens_map.json"))
        added = read_json(folder.at_hand("added_tokens.json"))
        settings["added_tokens_decoder"] = {str(number): {"content": text} for text, number in added.items()}
    if not settings.get("tokenizer_class"):
        settings["tokenizer_class"] = read_json(folder.at_hand("config.json")).get("tokenizer_class")
    template = folder.at_hand("chat_template.jinja")
    if template and template.stat().st_size:
        settings["chat_template"] = read_side_file(template).decode(errors="replace").replace("\r\n", "\n")
    return settings


def configure(backend: tokenizers.Tokenizer, settings: Mapping[str, Any], is_whole: bool) -> Tokenizer:
    """Apply `settings` as transformers does. A backend that `is_whole` came with its own rules."""
    stated_class = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    kind = stated_class or _class_for(backend, is_whole)
    if kind in _GENERIC_CLASSES and not is_whole:
        kind = _class_for(backend, is_whole)  # the generic classes have no rules of their own
    if kind not in _DEFAULT_TOKENS:
        if not is_whole:
            raise NoTokenizerError(
                f"is for transformers' {kind}, whose rules gpt2kit does not have: "
                "save it as tokenizer.json with transformers, or pass tokenizer (--tokenizer)"
            )
        kind = ""
    roles = _add_tokens(backend, settings, _DEFAULT_TOKENS[kind], is_whole)

    splitter = backend.pre_tokenizer
    is_taken_as_saved = is_whole and stated_class in _GENERIC_CLASSES
    if isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel) and not is_taken_as_saved:
        # A tokenizer.json keeps its own choice only where no class says otherwise.
        default = splitter.add_prefix_space and stated_class != "GPT2Tokenizer"
        splitter.add_prefix_space = bool(settings.get("add_prefix_space", default))
    if kind == "BertTokenizer":
        _configure_wordpiece(backend, settings, roles)
    elif not is_whole:  # beside a tokenizer.json, transformers ignores these two
        before = roles.get("bos_token") if settings.get("add_bos_token") else None
        after = roles.get("eos_token") if settings.get("add_eos_token", kind == "T5Tokenizer") else None
        _put_around_texts(backend, before, after)
    tokenizer = Tokenizer(backend, special_tokens=roles, chat_template=_chat_template(settings))
    _refuse_unfollowed(settings, tokenizer, is_whole)
    inputs = settings.get("model_input_names")
    tokenizer.gives_token_types = kind == "BertTokenizer" if inputs is None else "token_type_ids" in inputs
    return tokenizer


def _refuse_unfollowed(settings: Mapping[str, Any], tokenizer: Tokenizer, is_whole: bool) -> None:
    if settings.get("split_special_tokens"):
        raise NoTokenizerError("has split_special_tokens set, which gpt2kit does not follow: turn it off")
    if settings.get("add_prefix_space") is False and tokenizer.adds_prefix_space and not is_whole:
        raise NoTokenizerError(
            "adds a prefix space, against its settings: save it as tokenizer.json with transformers"
        )


def named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The special tokens that settings name, by role. Each is a string, or a dict of its `content`."""
    roles = dict.fromkeys([*_ROLES, *(key for key in settings if key.endswith("_token"))])
    named = {role: settings.get(role) for role in roles}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or {}
        named |= extra if isinstance(extra, dict) else {f"{key}.{i}": token for i, token in enumerate(extra)}
    return {role: token for role, token in named.items() if token and isinstance(token, str | dict)}


def content_of(token: str | Mapping[str, Any]) -> str:
    """The text of a token that settings name."""
    return token if isinstance(token, str) else token["content"]


def _class_for(backend: tokenizers.Tokenizer, is_whole: bool) -> str:
    """The class that a vocabulary calls for, where no setting names one."""
    if isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
        return "GPT2Tokenizer"
    if is_whole:
        return ""
    return "BertTokenizer" if isinstance(backend.model, tokenizers.models.WordPiece) else "LlamaTokenizer"


def _add_tokens(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], defaults: Mapping[str, str], is_whole: bool
) -> dict[str, str]:
    """Have added and special tokens read whole wherever a text has them. Returns the latter by role."""
    named = {
        role: token
        for role, token in defaults.items()
        if role not in settings and backend.token_to_id(token) is not None
    }
    named |= named_tokens(settings)
    special = set(map(content_of, named.values()))

    numbered = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    new: dict[str, tokenizers.AddedToken] = {}
    for token in (*(numbered[number] for number in sorted(numbered)), *named.values()):
        text = content_of(token)
        flags = {} if isinstance(token, str) else {key: token[key] for key in _FLAGS if key in token}
        if text in special:
            flags["special"] = True
        if text not in known:
            new.setdefault(text, tokenizers.AddedToken(text, **flags))
    backend.add_tokens(list(new.values()))
    for number, token in numbered.items():
        if not is_whole and backend.token_to_id(token["content"]) != number:
            raise ValueError(f"the added token {token['content']!r} cannot have id {number}")
    return {role: content_of(token) for role, token in named.items() if role.endswith("_token")}


def _configure_wordpiece(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], roles: Mapping[str, str]
) -> None:
    if "unk_token" not in roles:
        raise NoTokenizerError(
            "has no [UNK], so it is not a WordPiece vocabulary: pass tokenizer (--tokenizer)"
        )
    backend.model.unk_token = roles["unk_token"]
    backend.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    _put_around_texts(backend, roles.get("cls_token"), roles.get("sep_token"))


def _put_around_texts(backend: tokenizers.Tokenizer, before: str | None, after: str | None) -> None:
    if tokens := [token for token in (before, after) if token]:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[part for part in (before, "$A", after) if part],
            special_tokens=[(token, backend.token_to_id(token)) for token in tokens],
        )


def _chat_template(settings: Mapping[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str | None):
        raise TypeError("chat_template is not a text")
    return template


def write(tokenizer: Tokenizer, folder: Path, context_length: int) -> None:
    """Write the files from which gpt2kit and transformers both read this same tokenizer."""
    (folder / "tokenizer.json").write_bytes(tokenizer.backend.to_str().encode())
    if tokenizer.chat_template is not None:
        (folder / "chat_template.jinja").write_bytes(tokenizer.chat_template.encode())
    # Naming an ordinary token would make it special, and so change how texts are split.
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    roles = {role: token for role, token in tokenizer.special_tokens.items() if token in added}
    if "eos_token" in roles:
        roles.setdefault("pad_token", roles["eos_token"])  # transformers cannot batch without one
    # transformers rebuilds a GPT2Tokenizer from the vocabulary alone, but takes the generic class as saved.
    is_gpt2 = tokenizer.is_byte_level and tokenizer.splits_like_gpt2 and END_OF_TEXT in added
    settings = {
        "tokenizer_class": "GPT2Tokenizer" if is_gpt2 else "PreTrainedTokenizerFast",
        "model_max_length": context_length,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],  # so no token types
    }
    write_json(folder / "tokenizer_config.json", settings | roles)
