"""Folders that transformers reads and writes: config.json, weights and a tokenizer."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpt2kit.checkpoints.checkpoint import Checkpoint, default_labels
from gpt2kit.checkpoints.files import damaged, fingerprint, read_json
from gpt2kit.checkpoints.formats.safetensors import write_safetensors
from gpt2kit.checkpoints.formats.state_dicts import read_tensors
from gpt2kit.checkpoints.layouts import OPENAI
from gpt2kit.checkpoints.sources import Folder, LocalFolder
from gpt2kit.checkpoints.tensors import Floats, StoredTensor
from gpt2kit.checkpoints.tokenizer_files import (
    NoTokenizerError,
    fetch_tokenizer,
    tokenizer_loader,
    write_tokenizer,
)
from gpt2kit.checkpoints.weights import Weights, export
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.tokenizer import NO_TOKEN

FORMAT = "Hugging Face"
FORMAT_VERSION = 1  # of the "gpt2kit" object in config.json
WEIGHTS_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# GPTConfig's name: transformers' name, then its alias
_KEYS = {
    "vocab_size": ("vocab_size",),
    "context_length": ("n_positions", "max_position_embeddings"),
    "emb_dim": ("n_embd", "hidden_size"),
    "n_heads": ("n_head", "num_attention_heads"),
    "n_layers": ("n_layer", "num_hidden_layers"),
    "drop_rate": ("resid_pdrop",),
    "tie_head": ("tie_word_embeddings",),
    "ff_dim": ("n_inner",),
    "norm_eps": ("layer_norm_epsilon",),
}
_ACTIVATIONS = {
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "gelu": ("gelu", "gelu_python"),
    "relu": ("relu",),
}
_MODEL_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|(tokenizer|vocab|added_tokens|special_tokens_map)\.json"
    r"|merges\.txt|(pytorch_)?model.*\.(safetensors|bin)(\.index\.json)?"
)
_REFUSED_SWITCHES = ("add_cross_attention", "pruned_heads", "quantization_config")


def read_config(name: str, folder: Folder) -> tuple[GPTConfig, dict[str, Any]]:
    """The model that config.json describes, and the file's content. No weights are fetched."""
    if not (path := folder.find("config.json")):
        raise CheckpointError(f"{name} has no config.json, so it is not a model that transformers saved")
    settings = read_json(path)
    if (kind := settings.get("model_type", "gpt2")) != "gpt2":
        raise CheckpointError(f"{name} is a {kind!r} model, not GPT-2: choose one whose model_type is 'gpt2'")
    for switch in _REFUSED_SWITCHES:
        if settings.get(switch):
            raise CheckpointError(f"{path} sets {switch}, which gpt2kit does not support: use transformers")
    asked = settings.get("activation_function", "gelu_new")
    activation = next((ours for ours, theirs in _ACTIVATIONS.items() if asked in theirs), None)
    if activation is None:
        raise CheckpointError(
            f"{path} sets activation_function to {asked!r}: gpt2kit runs only GELU and ReLU"
        )
    values = {ours: settings[key] for ours, keys in _KEYS.items() for key in keys if key in settings}
    if "GPT2ForSequenceClassification" in str(settings.get("architectures")):
        values["n_labels"] = len(names) if isinstance(names := settings.get("id2label"), dict) else 2
    try:
        return GPTConfig(**values, activation=activation), settings
    except (ArgumentError, TypeError) as error:
        raise CheckpointError(f"{path} does not describe a model: {error}") from None


def find_weights(folder: Folder) -> Path | None:
    """The weights file, or the index of its shards. One that is cached is preferred to any download."""
    looks = (folder.at_hand, folder.find)
    return next((path for look in looks for name in WEIGHTS_NAMES if (path := look(name))), None)


def has_weights(folder: Folder) -> bool:
    """Whether the weights can be read without a request."""
    path = next(filter(None, map(folder.at_hand, WEIGHTS_NAMES)), None)
    return path is not None and (path.suffix != ".json" or all(map(folder.at_hand, _shard_names(path))))


def read(name: str, folder: Folder, weights_file: Path | None = None) -> Checkpoint:
    config, settings = read_config(name, folder)
    template = _read_template(name, settings)
    if not has_weights(folder):
        fetch_tokenizer(folder)  # now, so that whatever is run next needs no network
    weights_file = weights_file or find_weights(folder)
    if weights_file is None:
        raise CheckpointError(f"{name} has no weights: it needs model.safetensors or pytorch_model.bin")
    files = _shards(weights_file, folder) if weights_file.name.endswith(".index.json") else [weights_file]
    stored: dict[str, StoredTensor] = {}
    for file in files:
        stored |= read_tensors(file)[0]
    config, tensors = Weights(stored, weights_file, config.tie_head).assemble(config)
    scales = _query_scales(config, settings)
    for layer, scale in enumerate(scales):
        for key in (f"trf_blocks.{layer}.att.W_query.{leaf}" for leaf in ("weight", "bias") if scale != 1):
            tensors.readers[key] = partial(_scaled, tensors.readers[key], scale)
    names = settings["id2label"] if isinstance(settings.get("id2label"), dict) else {}
    return Checkpoint(
        name,
        FORMAT,
        config,
        tensors,
        tokenizer_loader(name, config.vocab_size, folder, settings.get("eos_token_id")),
        fingerprint(files, config, scales),
        tuple(str(names.get(str(i), label)) for i, label in enumerate(default_labels(config))),
        template,
    )


def _shard_names(index: Path) -> list[str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise damaged(index, "it has no weight_map")
    return sorted(set(names.values()))


def _shards(index: Path, folder: Folder) -> list[Path]:
    shards = []
    for name in _shard_names(index):
        if Path(name).name != name or not (shard := folder.find(name)):
            raise CheckpointError(f"{index} lists {name}, which is not beside it: download the whole model")
        shards.append(shard)
    return shards


def _query_scales(config: GPTConfig, settings: Mapping[str, Any]) -> list[float]:
    """Two switches only multiply attention's scores, which multiplying the queries does as well."""
    scale = 1.0 if settings.get("scale_attn_weights", True) else config.head_dim**0.5
    by_layer = settings.get("scale_attn_by_inverse_layer_idx")
    return [scale / (layer + 1) if by_layer else scale for layer in range(config.n_layers)]


def _scaled(read_tensor: Callable[[], Floats], scale: float) -> Floats:
    return read_tensor() * np.float32(scale)


def _read_template(name: str, settings: Mapping[str, Any]) -> dict[str, str] | None:
    ours = settings.get("gpt2kit", {})
    if not isinstance(ours, dict) or ours.get("format_version", FORMAT_VERSION) not in range(
        FORMAT_VERSION + 1
    ):
        raise CheckpointError(f"{name} was saved by a newer gpt2kit: upgrade gpt2kit to open it")
    template = ours.get("template")
    if template is not None and not (
        isinstance(template, dict)
        and "prompt" in template
        and all(isinstance(text, str) for text in template.values())
    ):
        raise CheckpointError(f"{name} has a template without a 'prompt' text in config.json: correct it")
    return template


def write(
    checkpoint: Checkpoint, folder: str | os.PathLike[str], extra_config: Mapping[str, Any] | None = None
) -> None:
    """Fill a folder that transformers opens. `extra_config` is merged into config.json."""
    config, folder = checkpoint.config, Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        write_tokenizer(checkpoint.tokenizer, folder, config.context_length)
        eos_id = checkpoint.tokenizer.eos_id
    except NoTokenizerError:
        eos_id = NO_TOKEN
    extra = dict(extra_config or {})
    ours = {"format_version": FORMAT_VERSION, "template": checkpoint.template, **extra.pop("gpt2kit", {})}
    settings = _settings(checkpoint, None if eos_id == NO_TOKEN else eos_id) | extra | {"gpt2kit": ours}
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    head = "score.weight" if config.n_labels else "lm_head.weight"
    tensors = export(config, checkpoint.tensors, OPENAI, in_by_out=True)
    saved = {name: head if name == "lm_head.weight" else f"transformer.{name}" for name in tensors}
    write_safetensors(
        folder / WEIGHTS_NAMES[0],
        {saved[name]: shape for name, shape in tensors.shapes.items()},
        (tensors[name] for name in tensors.shapes),
    )


def holds_only_a_model(folder: LocalFolder) -> bool:
    """Whether replacing the folder would lose nothing but the model in it."""
    return all(path.is_file() and _MODEL_FILE.fullmatch(path.name) for path in folder.path.iterdir())


def _settings(checkpoint: Checkpoint, eos_id: int | None) -> dict[str, Any]:
    config = checkpoint.config
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2ForSequenceClassification" if config.n_labels else "GPT2LMHeadModel"],
        **{keys[0]: getattr(config, ours) for ours, keys in _KEYS.items()},
        "n_ctx": config.context_length,
        "embd_pdrop": config.drop_rate,
        "attn_pdrop": config.drop_rate,
        "activation_function": _ACTIVATIONS[config.activation][0],
        "bos_token_id": eos_id,
        "eos_token_id": eos_id,
    }
    if config.n_labels:
        labels = checkpoint.labels or default_labels(config)
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: i for i, label in enumerate(labels)}
        settings["pad_token_id"] = eos_id  # transformers finds a padded text's last token by it
    return settings
