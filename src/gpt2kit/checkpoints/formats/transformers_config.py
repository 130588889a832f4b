"""transformers' settings for a model, as config.json has them, to and from a Checkpoint's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpt2kit.checkpoints.checkpoint import PROBLEM_TYPES, Checkpoint, default_labels
from gpt2kit.checkpoints.special_tokens import DEFAULT_ID
from gpt2kit.checkpoints.tensors import Floats, LazyTensors
from gpt2kit.checkpoints.tokenizer_files import GPT2_VOCAB_SIZES, is_gpt2s
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError

FORMAT_VERSION = 1  # of the "gpt2kit" object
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
_REFUSED_SWITCHES = ("add_cross_attention", "pruned_heads", "quantization_config")


def describes_gpt2(settings: Mapping[str, Any]) -> bool:
    """Whether these are a GPT-2's settings. The oldest have no model_type."""
    return settings.get("model_type", "gpt2" if "n_embd" in settings else None) == "gpt2"


def activation_named(name: object) -> str | None:
    """GPTConfig's name for an activation, given its own or transformers'. None for one that it lacks."""
    return next((ours for ours, theirs in _ACTIVATIONS.items() if name == ours or name in theirs), None)


def to_config(settings: Mapping[str, Any], origin: object) -> GPTConfig:
    """The model that `settings` describe. One that gpt2kit cannot run is refused, naming `origin`."""
    if (kind := settings.get("model_type", "gpt2")) != "gpt2":
        raise CheckpointError(
            f"{origin} is of a {kind!r} model, not GPT-2: choose one whose model_type is 'gpt2'"
        )
    for switch in _REFUSED_SWITCHES:
        if settings.get(switch):
            raise CheckpointError(f"{origin} sets {switch}, which gpt2kit does not support: use transformers")
    asked = settings.get("activation_function", "gelu_new")
    if (activation := activation_named(asked)) is None:
        raise CheckpointError(
            f"{origin} sets activation_function to {asked!r}: gpt2kit runs only GELU and ReLU"
        )
    values = {ours: settings[key] for ours, keys in _KEYS.items() for key in keys if key in settings}
    if "GPT2ForSequenceClassification" in str(settings.get("architectures")):
        values["n_labels"] = len(_label_names(settings)) or 2
    try:
        return GPTConfig(**values, activation=activation)
    except (ArgumentError, TypeError) as error:
        raise CheckpointError(f"{origin} does not describe a model: {error}") from None


def scale_queries(tensors: LazyTensors, config: GPTConfig, settings: Mapping[str, Any]) -> list[float]:
    """Honour the two switches that multiply attention's scores, by multiplying the queries in `tensors`.

    Returns:
        Each layer's factor.
    """
    scale = 1.0 if settings.get("scale_attn_weights", True) else config.head_dim**0.5
    by_layer = settings.get("scale_attn_by_inverse_layer_idx")
    factors = [scale / (layer + 1) if by_layer else scale for layer in range(config.n_layers)]
    for layer, factor in enumerate(factors):
        for name in (f"trf_blocks.{layer}.att.W_query.{leaf}" for leaf in ("weight", "bias")):
            if factor != 1 and name in tensors:
                tensors.readers[name] = partial(_scaled, tensors.readers[name], factor)
    return factors


def _scaled(read_tensor: Callable[[], Floats], factor: float) -> Floats:
    return read_tensor() * np.float32(factor)


def read_generation_config(
    settings: Mapping[str, Any], generation_file: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The content of generation_config.json, with the token ids that only config.json's `settings` give."""
    merged = dict(generation_file or {})
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        in_config = settings.get(key)
        if merged.get(key) is None:
            merged[key] = in_config
        elif merged[key] == DEFAULT_ID and in_config not in (None, DEFAULT_ID):
            # Setting a model's config leaves its generation config at the default.
            ids = in_config if isinstance(in_config, list) else [in_config]
            merged[key] = [*ids, DEFAULT_ID]
    return {key: value for key, value in merged.items() if value is not None}


def with_settings(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """`checkpoint`, with the labels, problem type and template that transformers' `settings` give it."""
    ours = settings.get("gpt2kit", {})
    if not isinstance(ours, dict) or ours.get("format_version", 0) not in range(FORMAT_VERSION + 1):
        raise CheckpointError(f"{checkpoint.name} was saved by a newer gpt2kit: upgrade gpt2kit to open it")
    template = ours.get("template")
    if template is not None and not _is_template(template):
        raise CheckpointError(
            f"{checkpoint.name} has a template without a 'prompt' text in config.json: correct it"
        )
    if not checkpoint.config.n_labels:
        return replace(checkpoint, template=template)
    if (problem_type := settings.get("problem_type")) not in (None, *PROBLEM_TYPES):
        raise CheckpointError(
            f"{checkpoint.name} has the problem_type {problem_type!r}: set one of {', '.join(PROBLEM_TYPES)}"
        )
    names = _label_names(settings)
    return replace(
        checkpoint,
        labels=tuple(
            str(names.get(str(i), label)) for i, label in enumerate(default_labels(checkpoint.config))
        ),
        problem_type=problem_type,
        tidies_text=bool(ours.get("tidies_text", predates_special_tokens(settings))),
        template=template,
    )


def predates_special_tokens(settings: Mapping[str, Any]) -> bool:
    """Whether gpt2kit 0.1 saved the model. It trained with no tokens around a text, such as [CLS]."""
    return "gpt2kit" in settings and not settings["gpt2kit"].get("adds_special_tokens")


def _is_template(template: object) -> bool:
    if not isinstance(template, dict):
        return False
    return "prompt" in template and all(isinstance(text, str) for text in template.values())


def _label_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    names = settings.get("id2label")
    return {str(number): name for number, name in names.items()} if isinstance(names, dict) else {}


def to_settings(checkpoint: Checkpoint, with_tokenizer: bool) -> dict[str, Any]:
    """The content of the checkpoint's config.json, but for its token ids.

    Unless they are saved `with_tokenizer`, the settings must show it if GPT-2's is not the model's.
    """
    config = checkpoint.config
    template = None if checkpoint.template is None else dict(checkpoint.template)
    ours = {"format_version": FORMAT_VERSION, "template": template, "adds_special_tokens": True}
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2ForSequenceClassification" if config.n_labels else "GPT2LMHeadModel"],
        **{keys[0]: getattr(config, field) for field, keys in _KEYS.items()},
        "n_ctx": config.context_length,
        "embd_pdrop": config.drop_rate,
        "attn_pdrop": config.drop_rate,
        "activation_function": _ACTIVATIONS[config.activation][0],
        "gpt2kit": ours,
    }
    would_get_gpt2s = not with_tokenizer and config.vocab_size in GPT2_VOCAB_SIZES
    if would_get_gpt2s and not (checkpoint.has_tokenizer and is_gpt2s(checkpoint.tokenizer)):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if config.n_labels:
        labels = checkpoint.labels or default_labels(config)
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: i for i, label in enumerate(labels)}
        settings["problem_type"] = checkpoint.problem_type
        ours["tidies_text"] = checkpoint.tidies_text
    return settings
