"""Reading and writing a tokenizer's files, and finding the tokenizer that belongs to a model.

Three kinds are read here: tokenizer.json, GPT-2's pair of files and nanoGPT's characters. The others, such
as SentencePiece's and BERT's, are handed to transformers.
"""

import copy
import inspect
import io
import json
import math
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from gpt2kit.checkpoints import files, sources
from gpt2kit.checkpoints.sources import Folder, HubRepository, LocalFolder, Source, is_standard_size
from gpt2kit.errors import ArgumentError, CheckpointError, NoTokenizerError, require_extra
from gpt2kit.system.terminal import escape, print_to_stderr
from gpt2kit.tokenizer import DEFAULT_ID, END_OF_TEXT, Tokenizer, character_backend, stated_ids

GPT2_VOCAB_SIZES = (50257, 50304)  # its own, and as nanoGPT and llm.c round it up
_TEMPLATE_FILE = "chat_template.jinja"
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", _TEMPLATE_FILE)
# GPT-2's pair of files, under transformers' names and then under OpenAI's
_MERGES_FILES = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
# A folder's tokenizer is read from the first of these that it has.
_VOCABULARIES = ("tokenizer.json", *_MERGES_FILES, "spiece.model", "tokenizer.model", "vocab.txt", "meta.pkl")
# In the order in which transformers gives new ones their ids
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # these have no rules of their own
# The special tokens that each of transformers' classes assumes, where the settings name no others
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "BertTokenizer": {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    "T5Tokenizer": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
# Settings that are followed; then those that a tokenizer.json has built in; then those that change no token.
_KNOWN_SETTINGS = re.compile(
    r".*_token|.*_special_tokens|added_tokens_decoder|tokenizer_class|chat_template|model_input_names"
    r"|do_lower_case|add_prefix_space|truncation_side"
    r"|legacy|extra_ids|do_basic_tokenize|trim_offsets|use_default_system_prompt"
    r"|_.*|.*_file|name_or_path|backend|is_local|local_files_only|use_fast|from_slow|errors|processor_class"
    r"|(model_)?max_len(gth)?|pad(ding)?_.*|truncation_strategy|stride|clean_up_.*|spaces_between_.*|vocab_size"
)
_REMEDY = "pass tokenizer (--tokenizer)"


@runtime_checkable
class TransformersTokenizer(Protocol):
    """What gpt2kit needs of a tokenizer object from transformers."""

    def save_pretrained(self, save_directory: str) -> object: ...

    def get_vocab(self) -> dict[str, int]: ...


Characters = Mapping[str, int] | list[str]
TokenizerLike = Source | Tokenizer | tokenizers.Tokenizer | TransformersTokenizer | Characters


def open_tokenizer(source: TokenizerLike) -> Tokenizer:
    """The tokenizer of a size, Hub id, folder or file, or a copy of another library's tokenizer.

    For a model of characters, it may also be their list, a dict of their ids, or the .txt file that the model
    was trained on, whose sorted characters are then numbered.
    """
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, tokenizers.Tokenizer):
        return Tokenizer(copy.deepcopy(source))
    if isinstance(source, list | Mapping):
        return _of_characters(source, "the tokenizer")
    if isinstance(source, TransformersTokenizer):
        with tempfile.TemporaryDirectory() as saved:
            source.save_pretrained(saved)
            return open_tokenizer(saved)
    if not isinstance(source, str | os.PathLike):
        kinds = "a size, Hub id, path, list of characters or transformers tokenizer"
        raise ArgumentError(f"a tokenizer is {kinds}, not {type(source).__name__}")
    place = sources.resolve(source)
    if isinstance(place, HubRepository):
        tokenizer = read(place)
    elif place.is_dir() or place.name in (*SETTINGS_FILES, *_MERGES_FILES.values()):
        tokenizer = read(LocalFolder(place if place.is_dir() else place.parent))
    elif place.name in _VOCABULARIES:  # it is read with the settings beside it; any other file is read alone
        tokenizer = read(LocalFolder(place.parent), place)
    else:
        tokenizer = _read_vocabulary(place, {})
    if tokenizer is None:
        raise CheckpointError(f"{source} holds no tokenizer: it needs one of {', '.join(_VOCABULARIES)}")
    return tokenizer


def gpt2_tokenizer(settings: Mapping[str, Any] | None = None) -> Tokenizer:
    """GPT-2's tokenizer, from whichever size is cached, with the `settings` of a model that borrows it."""
    repositories = [HubRepository(name) for name in sources.REPOSITORIES.values()]
    repository = next(filter(find_vocabulary, repositories), repositories[0])
    if tokenizer := read(repository, settings=settings):
        return tokenizer
    raise CheckpointError(f"the Hugging Face Hub has no tokenizer for {repository}: pass tokenizer")


def is_gpt2s(tokenizer: Tokenizer) -> bool:
    """Whether GPT-2's tokenizer could stand in for this one."""
    is_plain = tokenizer.is_byte_level and tokenizer.splits_like_gpt2 and not tokenizer.prefix_ids
    return is_plain and tokenizer.encode(f"Hello world{END_OF_TEXT}") == [15496, 995, DEFAULT_ID]


@dataclass
class TokenizerLoader:
    """Call it to load a model's tokenizer. It raises NoTokenizerError if there is none.

    That is the first tokenizer in `folders`, or else GPT-2's if nothing in the files speaks against it.

    Attributes:
        name: What to call the model in errors.
        vocab_size: The model's.
        folders: Those that belong to the model: its own, then a training run's or an adapter's base's.
        generation_config: The ids that the model's config files give its special tokens.
        nearby: The folder of a lone file. A tokenizer there may be another model's, so its size must fit.
        tokenizer_class: The class of tokenizer that a lone file's settings name.
    """

    name: str
    vocab_size: int
    folders: Sequence[Folder] = ()
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    nearby: Folder | None = None
    tokenizer_class: object = None

    def __post_init__(self) -> None:
        # The folder that had a tokenizer when the model was opened
        self.owner = next(filter(find_vocabulary, self.folders), None)

    def __call__(self) -> Tokenizer:
        if self.owner and not find_vocabulary(self.owner):
            raise CheckpointError(
                f"{self.owner} no longer holds the model's tokenizer: put it back, or {_REMEDY}"
            )
        for folder in [self.owner] if self.owner else self.folders:
            if tokenizer := read(folder):
                return tokenizer
        settings = [*map(read_settings, self.folders), {"tokenizer_class": self.tokenizer_class}]
        objection = _objection_to_gpt2s(self.vocab_size, self.generation_config, settings)
        patterns = ("tokenizer", "*[-_]tokenizer.json", "*-vocab.json", "*.model")
        for place in (folder.path for folder in self.folders if isinstance(folder, LocalFolder)):
            if unread := [path for pattern in patterns for path in place.glob(pattern)]:
                raise NoTokenizerError(
                    f"{self.name} has no tokenizer under a usual name, but {unread[0]} may be one: "
                    f"{_REMEDY}, as its path or as gpt2"
                )
        if self.nearby and not _is_word_list(find_vocabulary(self.nearby)) and (found := read(self.nearby)):
            if _fits(found, self.vocab_size):
                return found
            if found.backend.id_to_token(DEFAULT_ID) != END_OF_TEXT:
                objection = objection or "the one beside it, which has another size,"
        if objection:
            raise NoTokenizerError(
                f"{self.name} has no tokenizer, and {objection} is not GPT-2's: {_REMEDY}, as a "
                "tokenizer.json, a folder or a Hub id; for a model of characters, its meta.pkl or the .txt "
                "file it learned from"
            )
        return gpt2_tokenizer(next((each for each in settings if any(each.values())), None))


def _is_word_list(path: Path | None) -> bool:
    """vocab.txt is a common name. Without BERT's unknown token, such a file is no tokenizer."""
    return path is not None and path.name == "vocab.txt" and b"[UNK]" not in path.read_bytes()


def _fits(tokenizer: Tokenizer, vocab_size: int) -> bool:
    """Whether the sizes agree. Trainers round one up, and people add a padding token that the model lacks."""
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
        named = _named_tokens(settings) | settings.get("added_tokens_decoder", {})
        for token in map(_content_of, named.values()):
            if token != END_OF_TEXT:
                return f"its token {token!r}"
    return None


def find_vocabulary(folder: Folder) -> Path | None:
    """The file from which the folder's tokenizer would be read. Makes no request."""
    if is_standard_size(folder):  # its pair of files loads in two thirds of the time
        pair = folder.find_local("vocab.json") if folder.find_local("merges.txt") else None
        return pair or folder.find_local("tokenizer.json")
    return folder.find_local(*_VOCABULARIES)


def fetch(folder: Folder) -> Path | None:
    """As `find_vocabulary`, but the tokenizer's files are downloaded unless they are cached."""
    if (vocabulary := find_vocabulary(folder)) is None:
        # Settings come first, so that a vocabulary in the cache means that nothing is left to ask for.
        for name in SETTINGS_FILES:
            folder.find(name)
        vocabulary = folder.find(*_VOCABULARIES)
    if vocabulary and vocabulary.name in _MERGES_FILES:
        folder.find(_MERGES_FILES[vocabulary.name])
    return vocabulary


def read(folder: Folder, vocabulary: Path | None = None, settings: Any = None) -> Tokenizer | None:
    """The folder's tokenizer, or None if it has none. A `vocabulary` or `settings` replaces its own."""
    if (vocabulary := vocabulary or fetch(folder)) is None:
        return None
    try:
        return _read_vocabulary(vocabulary, settings or read_settings(folder))
    except NoTokenizerError:  # a ValueError too
        raise
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise files.damaged(vocabulary.with_name("tokenizer_config.json"), error) from None


def read_as_trained(folder: Folder, vocabulary: Path) -> Tokenizer:
    """The tokenizer that gpt2kit 0.1 saved. It put no tokens around a text, and let no setting add any."""
    backend = _read_tokenizer_json(vocabulary)
    backend.post_processor = None
    settings = read_settings(folder)
    roles = {role: _content_of(token) for role, token in _named_tokens(settings).items() if role in _ROLES}
    return Tokenizer(backend, special_tokens=roles, chat_template=_chat_template(settings))


def read_settings(folder: Folder) -> dict[str, Any]:
    """tokenizer_config.json, with what other files hold of the same settings merged in."""
    if is_standard_size(folder):
        return {}
    settings = files.read_json(folder.find_local("tokenizer_config.json"))
    if not isinstance(settings.get("added_tokens_decoder"), dict):
        settings |= files.read_json(folder.find_local("special_tokens_map.json"))
        added = files.read_json(folder.find_local("added_tokens.json"))
        settings["added_tokens_decoder"] = {str(number): {"content": text} for text, number in added.items()}
    if not settings.get("tokenizer_class"):
        settings["tokenizer_class"] = files.read_json(folder.find_local("config.json")).get("tokenizer_class")
    template = folder.find_local(_TEMPLATE_FILE)
    if template and template.stat().st_size:
        text = files.read_side_file(template).decode("utf-8-sig", "replace")
        settings["chat_template"] = text.replace("\r\n", "\n")
    return settings


def _read_vocabulary(path: Path, settings: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer of any kind of file. Each setting is followed, or harmless, or refused, or named."""
    kind = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    for name in ("auto_map", "split_special_tokens"):  # the first names code of the model's own
        if settings.get(name):
            raise NoTokenizerError(
                f"{path} comes with the setting {name}, which gpt2kit does not follow: "
                f"if it makes no difference, delete it from tokenizer_config.json; or else {_REMEDY}"
            )
    if files.first_bytes(path).startswith(b"\x80") or path.suffix == ".pkl":  # a pickle
        with files.parsing(path, "not a pickle"):
            meta = files.DataUnpickler(io.BytesIO(files.read_side_file(path)), path, {}).load()
        tokenizer = _of_characters(meta.get("stoi") if isinstance(meta, dict) else None, path)
        settings = {key: meta[key] for key in meta.keys() - {"stoi", "itos", "vocab_size"}} | dict(settings)
    elif path.suffix.lower() == ".txt" and path.name != "vocab.txt":
        tokenizer = _of_characters(sorted(set(path.read_text("utf-8", "replace"))), path)
        tokenizer.must_match_model = True
    elif path.name in _MERGES_FILES and kind in ("", "GPT2Tokenizer", *_GENERIC_CLASSES):
        tokenizer = _configure(_read_byte_level_bpe(path), settings, "GPT2Tokenizer", is_pair=True)
    elif path.suffix in (".model", ".txt") or path.name in _MERGES_FILES:
        tokenizer, settings = _read_with_transformers(path, settings, kind)
    else:
        tokenizer = _configure(_read_tokenizer_json(path), settings, kind, is_pair=False)

    normalizer = tokenizer.backend.normalizer
    if settings.get("do_lower_case") and (normalizer is None or "A" in normalizer.normalize_str("A")):
        steps = [normalizers.Lowercase(), *([normalizer] if normalizer is not None else [])]
        tokenizer.backend.normalizer = normalizers.Sequence(steps)
    tokenizer.chat_template = _chat_template(settings)
    inputs = settings.get("model_input_names")
    is_bert = kind.startswith("Bert") or path.name == "vocab.txt"
    tokenizer.gives_token_types = is_bert if inputs is None else "token_type_ids" in inputs
    if unused := ", ".join(_unused_settings(settings, tokenizer, is_bert)):
        print_to_stderr(escape(f"gpt2kit: settings of {path} that are not used: {unused}"))
    return tokenizer


def _unused_settings(settings: Mapping[str, Any], tokenizer: Tokenizer, is_bert: bool) -> list[str]:
    """Those that are unknown, and those that the tokenizer as it was read contradicts."""
    berts = ("strip_accents", "tokenize_chinese_chars") if is_bert else ()
    turned_on = [str(key) for key, value in settings.items() if value and key not in berts]
    in_effect = {"add_prefix_space": tokenizer.adds_prefix_space, "truncation_side": "right"}
    in_effect |= {"add_bos_token": bool(tokenizer.prefix_ids), "add_eos_token": bool(tokenizer.suffix_ids)}
    contradicted = [key for key, value in in_effect.items() if settings.get(key) not in (None, value)]
    return contradicted + [key for key in turned_on if not _KNOWN_SETTINGS.fullmatch(key)]


def _of_characters(characters: Any, origin: object) -> Tokenizer:
    """A token for each character of a list, or of a dict such as nanoGPT's `stoi` (string to integer)."""
    ids = {char: i for i, char in enumerate(characters)} if isinstance(characters, list) else characters
    numbers = ids.values() if isinstance(ids, Mapping) else ()
    if not 0 < len({n for n in numbers if isinstance(n, int) and 0 <= n < 2**31}) == len(characters):
        raise NoTokenizerError(f"{origin} does not number characters once each, as nanoGPT does: {_REMEDY}")
    special = [token for token in ids if re.fullmatch(r"<.+>|\[.+\]", str(token))]  # such as <pad>
    for token in ids:
        if not isinstance(token, str) or (len(token) != 1 and token not in special):
            raise NoTokenizerError(
                f"{origin} is not of characters: it has the token {token!r}, and does not say how text is "
                f"split. Give the model token ids, or {_REMEDY} as a tokenizer.json"
            )
    backend = character_backend(dict(ids))
    backend.add_special_tokens(special)
    return Tokenizer(backend)


def _read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    """The library's own format, which holds the rules that split text as well."""
    with files.parsing(path, "not a tokenizer"):
        return tokenizers.Tokenizer.from_file(str(path))


def _read_byte_level_bpe(vocabulary: Path) -> tokenizers.Tokenizer:
    """GPT-2's pair of files: the tokens' ids, and beside them the merges."""
    merges = vocabulary.with_name(_MERGES_FILES[vocabulary.name])
    files.first_bytes(merges)
    try:
        backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:  # the library raises no narrower type
        raise files.damaged(vocabulary if " column " in str(error) else merges, error) from None
    if _lacks_merges(backend, files.read_side_file(merges)):
        raise files.damaged(merges, f"{vocabulary.name} has tokens that none of its lines makes")
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _lacks_merges(backend: tokenizers.Tokenizer, merges: bytes) -> bool:
    """Whether the merges were cut short between two lines. Such a file would load, and split words wrongly.

    Trainers number tokens in the order of their merges. So if the token after the last line's is made of
    two others, then its line is missing.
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


def _read_with_transformers(path: Path, settings: Mapping[str, Any], kind: str) -> tuple[Tokenizer, Any]:
    """The tokenizer as transformers reads it, and the settings less those that its class has taken."""
    if not kind and _is_word_list(path):
        raise NoTokenizerError(f"{path} has no [UNK], so it is not a WordPiece vocabulary: {_REMEDY}")
    helpers = ("sentencepiece", "google.protobuf") if path.suffix == ".model" else ()
    for package in ("transformers", *helpers):
        require_extra(package, f"the tokenizer in {path}")
    import transformers

    try:
        if path.suffix == ".model":
            import sentencepiece

            pieces = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        if kind not in ("", *_GENERIC_CLASSES):
            getattr(transformers, kind)  # AutoTokenizer would put another class in place of one that it lacks
            theirs = transformers.AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
        elif path.suffix == ".model":  # with no class named, the file's own rules are the only ones
            ids = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id(), "unk_token": pieces.unk_id()}
            roles = {role: pieces.id_to_piece(number) for role, number in ids.items() if number >= 0}
            roles |= {role: _content_of(settings[role]) for role in _ROLES if settings.get(role)}
            lowers = settings.get("do_lower_case")
            theirs = transformers.SentencePieceBackend(vocab_file=str(path), do_lower_case=lowers, **roles)
        else:
            theirs = transformers.BertTokenizer.from_pretrained(path.parent)
        tokenizer = _from_transformers(theirs)
    except Exception as error:  # it raises nearly any type, as for a package that this class needs
        cause = " ".join(str(error).split())[:200]
        raise NoTokenizerError(f"transformers cannot read {path} ({cause}): mend it, or {_REMEDY}") from None
    its_own = set(inspect.signature(type(theirs).__init__).parameters) - {"do_lower_case", "chat_template"}
    return tokenizer, {key: value for key, value in settings.items() if key not in its_own}


def _from_transformers(theirs: Any) -> Tokenizer:
    roles = {role: token for role, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    if not theirs.get_vocab().keys() - theirs.get_added_vocab().keys() - {"▁"}:
        raise ValueError(f"its tokenizer_class, {type(theirs).__name__}, is for another kind of file")
    if theirs.is_fast:  # its rules are all in the tokenizers library, so transformers' part is over
        saved = json.loads(theirs.backend_tokenizer.to_str())
        if saved["model"]["type"] == "Unigram":
            # T5Tokenizer gives a strange character id 2, as in T5. In Japanese GPT-2s, that is the end token.
            saved["model"] |= {"unk_id": theirs.unk_token_id, "byte_fallback": "<0x41>" in theirs.get_vocab()}
        return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(saved)), special_tokens=roles)
    backend = tokenizers.Tokenizer(models.WordLevel(theirs.get_vocab(), theirs.unk_token))
    backend.add_tokens(list(theirs.added_tokens_decoder.values()))
    around = theirs.build_inputs_with_special_tokens([-1])
    _put_around_texts(backend, *("$A" if number < 0 else backend.id_to_token(number) for number in around))
    theirs.clean_up_tokenization_spaces, theirs.chat_template = False, None  # the Tokenizer keeps that
    tokenizer = Tokenizer(backend, special_tokens=roles, python_tokenizer=theirs)
    sample = tokenizer.encode("the catastrophes")
    decodes_alike = tokenizer.decode(sample).strip() == theirs.decode(sample).strip()
    if not decodes_alike and theirs.unk_token_id not in sample:
        raise ValueError(f"{type(theirs).__name__} cannot be decoded a token at a time")
    return tokenizer


def _configure(backend: Any, settings: Mapping[str, Any], kind: str, is_pair: bool) -> Tokenizer:
    """Apply `settings` to a tokenizer.json or to GPT-2's pair, as transformers' class `kind` does."""
    assumed = kind or ("GPT2Tokenizer" if isinstance(backend.decoder, decoders.ByteLevel) else "")
    roles = _add_tokens(backend, settings, _DEFAULT_TOKENS.get(assumed, {"eos_token": END_OF_TEXT}), is_pair)
    splitter = backend.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.ByteLevel) and kind not in _GENERIC_CLASSES:
        # A tokenizer.json keeps its own choice only where no class says otherwise.
        default = splitter.add_prefix_space and kind != "GPT2Tokenizer"
        splitter.add_prefix_space = bool(settings.get("add_prefix_space", default))
    if kind == "BertTokenizer":
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
        _put_around_texts(backend, roles.get("cls_token"), "$A", roles.get("sep_token"))
    elif is_pair:  # beside a tokenizer.json, transformers ignores these two settings
        before = roles.get("bos_token") if settings.get("add_bos_token") else None
        after = roles.get("eos_token") if settings.get("add_eos_token") else None
        _put_around_texts(backend, before, "$A", after)
    return Tokenizer(backend, special_tokens=roles)


def _put_around_texts(backend: tokenizers.Tokenizer, *parts: str | None) -> None:
    """Note which tokens go before and after every text. "$A" stands for the text itself."""
    if tokens := [(part, backend.token_to_id(part)) for part in parts if part and part != "$A"]:
        backend.post_processor = processors.TemplateProcessing(list(filter(None, parts)), None, tokens)


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The special tokens that settings name, by role. Each is a string, or a dict of its `content`."""
    roles = dict.fromkeys([*_ROLES, *(key for key in settings if key.endswith("_token"))])
    named = {role: settings.get(role) for role in roles}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or {}
        named |= extra if isinstance(extra, dict) else {f"{key}.{i}": token for i, token in enumerate(extra)}
    return {role: token for role, token in named.items() if token and isinstance(token, str | dict)}


def _content_of(token: str | Mapping[str, Any]) -> str:
    """The text of a token that settings name."""
    return token if isinstance(token, str) else token["content"]


def _add_tokens(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], defaults: Mapping[str, str], is_pair: bool
) -> dict[str, str]:
    """Add the tokens that settings name, so that no text splits them. Returns the special ones, by role."""
    present = {role: token for role, token in defaults.items() if backend.token_to_id(token) is not None}
    named = {role: token for role, token in present.items() if role not in settings} | _named_tokens(settings)
    special = set(map(_content_of, named.values()))

    numbered = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    new: dict[str, AddedToken] = {}
    for token in (*(numbered[number] for number in sorted(numbered)), *named.values()):
        text = _content_of(token)
        flags = {} if isinstance(token, str) else {key: token[key] for key in _TOKEN_FLAGS if key in token}
        if text in special:
            flags["special"] = True
        if text not in known:
            new.setdefault(text, AddedToken(text, **flags))
    backend.add_tokens(list(new.values()))
    for number, token in numbered.items():
        if is_pair and backend.token_to_id(token["content"]) != number:
            raise ValueError(f"the added token {token['content']!r} cannot have id {number}")
    return {role: _content_of(token) for role, token in named.items() if role.endswith("_token")}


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
    if tokenizer.chat_template is not None:
        (folder / _TEMPLATE_FILE).write_bytes(tokenizer.chat_template.encode())
    settings: dict[str, Any] = {
        "model_max_length": context_length,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],  # so no token types
    }
    config = folder / "tokenizer_config.json"
    if tokenizer.python_tokenizer is not None:
        tokenizer.python_tokenizer.save_pretrained(folder)
        return files.write_json(config, files.read_json(config) | settings)
    (folder / "tokenizer.json").write_bytes(tokenizer.backend.to_str().encode())
    # Naming an ordinary token would make it special, and so change how texts are split.
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    roles = {role: token for role, token in tokenizer.special_tokens.items() if token in added}
    if "eos_token" in roles:
        roles.setdefault("pad_token", roles["eos_token"])  # transformers cannot batch without one
    # transformers rebuilds a GPT2Tokenizer from the vocabulary alone, but takes the generic class as saved.
    is_gpt2 = tokenizer.is_byte_level and tokenizer.splits_like_gpt2 and END_OF_TEXT in added
    settings["tokenizer_class"] = "GPT2Tokenizer" if is_gpt2 else "PreTrainedTokenizerFast"
    files.write_json(config, settings | roles)
