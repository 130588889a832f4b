"""Every kind of GPT-2 checkpoint, recognised from its contents and turned into the one `Checkpoint`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.files import read_json
from gpt2kit.checkpoints.formats import huggingface, state_dicts
from gpt2kit.checkpoints.formats.huggingface import ADAPTER_CONFIG, WEIGHTS
from gpt2kit.checkpoints.formats.state_dicts import checkpoint_from_tensors
from gpt2kit.checkpoints.formats.tensor_files import is_llm_c
from gpt2kit.checkpoints.saving import save_checkpoint
from gpt2kit.checkpoints.settings import activation_named, is_template, to_config
from gpt2kit.checkpoints.sources import LocalFolder, Source, resolve, weights_files
from gpt2kit.checkpoints.tokenizer_files import TokenizerLike, open_tokenizer
from gpt2kit.config import ACTIVATIONS
from gpt2kit.errors import ArgumentError, CheckpointError, check_integer
from gpt2kit.options import Option, checked, takes
from gpt2kit.system.terminal import print_to_stderr

__all__ = [
    "Checkpoint", "LoadOptions", "Source", "TokenizerLike", "apply_options", "checkpoint_from_tensors",
    "describe", "open_checkpoint", "open_tokenizer", "save_checkpoint", "use_tokenizer",
]  # fmt: skip

# Naming one of these files names the model in its folder.
_SIDE_FILE = re.compile(
    r"checkpoint|vocab\.bpe|merges\.txt|adapter_model\.\w+"
    r"|(.*config|hparams|encoder|vocab|tokenizer|.*\.index)\.json"
)
# The wording of the book's chapter 7
_INSTRUCTION = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}"
)
_ALPACA = {
    "prompt": _INSTRUCTION + "\n\n### Response:\n",
    "prompt_with_input": _INSTRUCTION + "\n\n### Input:\n{input}\n\n### Response:\n",
}


def _check_activation(option: str, name: object) -> str:
    """GPTConfig's name for the activation that the user gave."""
    if activation := activation_named(name):
        return activation
    raise ArgumentError(f"{option} must be one of {', '.join(ACTIVATIONS)}, not {name!r}")


def _check_labels(option: str, given: object) -> tuple[str, ...]:
    """The user's names for a classifier's outputs."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping | set)
    labels = tuple(map(str, given)) if is_list else ()  # type: ignore[call-overload]
    if not labels or len(set(labels)) < len(labels):
        raise ArgumentError(f"{option} must be a list of different names, one for each output")
    return labels


def _check_template(option: str, given: Any) -> dict[str, str]:
    """The user's template, in the form that `Checkpoint.template` has."""
    if isinstance(given, str) and given.lower() == "alpaca":
        return dict(_ALPACA)
    if isinstance(given, str) and "{instruction}" in given:
        text = given if "\n" in given else given.replace("\\n", "\n")  # a line end, as it is typed in a shell
        given = {"prompt": text, "prompt_with_input": text} if "{input}" in text else {"prompt": text}
    elif isinstance(given, str | os.PathLike) and os.fspath(given).lower().endswith(".json"):
        try:
            given = json.loads(Path(given).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ArgumentError(
                f"cannot read the {option} {given!s:.200} ({error!s:.100}): correct it"
            ) from None
    if not (is_template(given) and all("{instruction}" in text for text in given.values())):
        raise ArgumentError(
            f"{option} must be 'alpaca', a text that holds {{instruction}}, or a dict or JSON file "
            f"with such a text as 'prompt', not {given!r:.60}"
        )
    if "{input}" not in given.get("prompt_with_input", "{input}") or given.keys() - _ALPACA.keys():
        raise ArgumentError(f"{option}'s only other key is 'prompt_with_input', whose text holds {{input}}")
    return dict(given)


def _option(help: str, **rest: Any) -> Option:
    return Option(help, heading="Reading the model", **rest)


class LoadOptions(TypedDict, total=False):
    """What a model's files may not say, and which of a repository's models is meant."""

    n_heads: Annotated[int | None, _option("Attention heads, for a file that does not say.", low=1)]
    activation: Annotated[
        str | None, _option("gelu_tanh, gelu or relu, for a file that does not say.", check=_check_activation)
    ]
    tokenizer: Annotated[
        TokenizerLike | None,
        _option("A tokenizer, or where to find one, for a file that has none.", command=str | None),
    ]
    pad_to: Annotated[
        int | None,
        _option("The length to which a classifier's texts were padded in training; 0 for none.", low=0),
    ]
    labels: Annotated[list[str] | None, _option("A classifier's labels, in order.", check=_check_labels)]
    template: Annotated[
        Mapping[str, str] | Source | None,
        _option(
            "The prompt that an instruction model was trained with: alpaca, a text with {instruction} and "
            "perhaps {input}, or a JSON file or dict with the texts prompt and prompt_with_input.",
            check=_check_template,
            command=str | None,
        ),
    ]
    lora_scale: Annotated[
        float | None, _option("What multiplies x @ A @ B, for a file with the book's LoRA.", low=0, high=1e9)
    ]
    attention_scale: Annotated[
        float | None, _option("What multiplies q @ k.T, for a file that does not say.", low=0, high=1e9)
    ]
    ignore_unknown_settings: Annotated[
        bool, _option("Run a model as plain GPT-2 though its files have other settings.", default=False)
    ]
    revision: Annotated[str | None, _option("A branch, tag or commit of a Hub repository.", command=False)]
    subfolder: Annotated[str | None, _option("The folder in the source that holds the model.", command=False)]


@takes(LoadOptions)
def open_checkpoint(source: Source, **options: Unpack[LoadOptions]) -> Checkpoint:
    """Open a model, downloading it if need be. Its tensors are read when they are asked for.

    Args:
        source: A size such as "124M", a Hub id, a folder or a file.
        options: See `LoadOptions`.
    """
    checkpoint = _open(source, checked(LoadOptions, options), need_weights=True)
    if unused := checkpoint.unused_settings:
        print_to_stderr(f"{checkpoint.name}: did not use the saved settings {', '.join(map(repr, unused))}")
    return checkpoint


def describe(source: Source, **options: Unpack[LoadOptions]) -> Checkpoint:
    """As `open_checkpoint`, but no weights are downloaded. If they would have to be, `tensors` is empty."""
    return _open(source, checked(LoadOptions, options), need_weights=False)


def apply_options(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Checkpoint:
    """A copy with the user's tokenizer, labels, padding and template. Refuses options that contradict it."""
    name, config, given = checkpoint.name, checkpoint.config, checked(LoadOptions, options)
    if given["n_heads"] not in (None, config.n_heads):
        raise ArgumentError(f"{name} has {config.n_heads} heads, not {given['n_heads']}: leave n_heads out")
    if given["activation"] not in (None, config.activation):
        raise ArgumentError(
            f"{name} uses {config.activation}, not {given['activation']}: leave activation out"
        )
    changes = {key: given[key] for key in ("labels", "pad_to", "template") if given[key] is not None}
    for key in changes:
        if (key == "template") == bool(config.n_labels):
            raise ArgumentError(
                f"{name} is {'a' if config.n_labels else 'not a'} classifier: leave {key} out"
            )
    if len(labels := changes.get("labels", checkpoint.labels)) != config.n_labels:
        raise ArgumentError(
            f"{name} has {config.n_labels} labels, not {len(labels)}: name each one (--labels A --labels B)"
        )
    check_integer("pad_to", changes.get("pad_to", 0), 0, config.context_length)
    checkpoint = use_tokenizer(replace(checkpoint, **changes), given["tokenizer"])
    if "template" in changes and checkpoint.chat_template:  # a chat would follow that, and not the user's
        checkpoint.set_tokenizer(checkpoint.tokenizer.with_chat_template(None))
    return checkpoint


def use_tokenizer(checkpoint: Checkpoint, tokenizer: TokenizerLike | None) -> Checkpoint:
    """Give `checkpoint` the tokenizer that the user named, if they named one, and return it."""
    if tokenizer is not None:
        checkpoint.set_tokenizer(open_tokenizer(tokenizer))
    checkpoint.fold_token_types()
    return checkpoint


def _open(source: Source, options: dict[str, Any], need_weights: bool) -> Checkpoint:
    place = resolve(source, options["revision"], options["subfolder"])
    name = os.fspath(source)
    if isinstance(place, Path):
        return apply_options(_open_path(name, place, options, need_weights), options)
    return apply_options(huggingface.read(name, place, options, need_weights), options)


def _open_path(name: str, path: Path, options: dict[str, Any], need_weights: bool) -> Checkpoint:
    """Hand a local folder or file to the reader of its format."""
    folder = LocalFolder(path if path.is_dir() else path.parent)
    config_file = folder.find("config.json")
    names_folder = path.is_dir() or _SIDE_FILE.fullmatch(path.name)
    if names_folder and (folder.find(ADAPTER_CONFIG) or (config_file and folder.find(*WEIGHTS))):
        return huggingface.read(name, folder, options, need_weights)
    # A path that does not exist is the prefix that a TensorFlow checkpoint's files share.
    is_tensorflow_file = path.suffix.startswith((".index", ".meta", ".data-")) or not path.exists()
    if is_tensorflow_file or (names_folder and any(folder.path.glob("*.index"))):
        from gpt2kit.checkpoints.formats import tensorflow

        return tensorflow.read(name, folder.path if names_folder else path, options, need_weights)[0]
    if names_folder:
        path = _only_weights_file(name, folder.path)
    # A .pth or ckpt.pt may lie beside the config.json of some other model, and so may llm.c's .bin.
    may_be_transformers = path.suffix in (".safetensors", ".bin", ".pkl") and not is_llm_c(path)
    if may_be_transformers and {"model_type", "n_embd"} & read_json(config_file).keys():
        is_shard = "-of-" in path.name
        return huggingface.read(name, folder, options, weights_file=None if is_shard else path)
    return state_dicts.read(name, path, options)


def _only_weights_file(name: str, folder: Path) -> Path:
    files = weights_files(folder)
    if len(files) == 1:
        return files[0]
    if files:
        listed = ", ".join(file.name for file in files[:4])
        raise CheckpointError(f"{name} holds {len(files)} checkpoints ({listed}): give the path of one")
    if (config_file := folder / "config.json").is_file():
        to_config(read_json(config_file), config_file)  # another kind of model is refused by name
    inside = next(chain(folder.glob("*/*.index"), folder.glob("*/*config.json")), None)
    remedy = f"did you mean {inside.parent}?" if inside else "give a folder or file of weights"
    raise CheckpointError(f"{name} holds no model.safetensors, .bin, .pth, .pt or model.ckpt.index: {remedy}")
