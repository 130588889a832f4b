"""A model's saved settings: reading them, writing them, and making sure that none goes unread.

Each setting in a file is followed, or known to be harmless, or named to the user. One that may change what
the model computes is refused, unless the user says to ignore it. `review_settings` holds that rule.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from gpt2kit.checkpoints.checkpoint import PROBLEM_TYPES, Checkpoint, MissingOptionError, default_labels
from gpt2kit.checkpoints.tensors import Floats, LazyTensors
from gpt2kit.checkpoints.tokenizer_files import GPT2_VOCAB_SIZES, is_gpt2s
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.system.terminal import escape
from gpt2kit.tokenizer import DEFAULT_ID

# Of the "gpt2kit" object in config.json. Version 2 adds pad_to, and only a model that needs it is written so.
FORMAT_VERSION = 2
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
# What training scripts call GPTConfig's fields, and other things that the weights show
_SPELLINGS = {
    "vocab_size": ("vocab_size", "n_vocab", "vocabulary_size"),
    "context_length": (*_KEYS["context_length"], "context_length", "block_size", "n_ctx", "max_seq_len"),
    "emb_dim": (*_KEYS["emb_dim"], "emb_dim", "embedding_dim", "embed_dim", "n_embed", "d_model"),
    "n_heads": ("n_heads", *_KEYS["n_heads"], "num_heads"),
    "n_layers": (*_KEYS["n_layers"], "n_layers", "num_layers"),
    "ff_dim": ("n_inner", "ff_dim", "d_ff", "intermediate_size"),
    "drop_rate": ("drop_rate", "dropout", "dropout_rate", "resid_pdrop"),
    "activation": ("activation", "activation_function", "activation_fn", "hidden_act", "act"),
    "norm_eps": ("norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
    "qkv_bias": ("qkv_bias",),
    "bias": ("bias", "use_bias"),
    "head_dim": ("head_dim", "head_size"),
    "mlp_ratio": ("mlp_ratio",),
    "n_labels": ("n_labels", "num_classes"),
    "tie_head": ("tie_head", "tie_weights", "weight_tying"),
}
_FIELDS = {key: field for field, keys in _SPELLINGS.items() for key in keys}
# The keys of transformers' config that this file or the tokenizer's readers follow, besides those above
_FOLLOWED = re.compile(
    r"model_type|architectures|scale_attn_(weights|by_inverse_layer_idx)|tie_word_embeddings|id2label|label2id"
    r"|problem_type|(bos|eos|pad)_token_id|tokenizer_class|gpt2kit|add_cross_attention|pruned_heads"
)
# These change no answer: they describe the file, or say how fast, where or with what outputs to compute.
_HARMLESS = re.compile(
    r"_.*|\w*(drop|dtype|device|flash)\w*|compile|(\w+_)?grad(ient)?_\w+|seed|init_std|pos_weight"
    r"|(transformers|.*lightning)_version|attn_implementation|use_cache|initializer_range|summary_\w+"
    r"|output_(attentions|hidden_states|past|scores)|return_dict\w*|reorder_and_upcast_attn|torchscript"
    r"|task_specific_params|finetuning_task|num_labels|is_(encoder_)?decoder|tie_encoder_decoder|use_bfloat16"
    r"|chunk_size_feed_forward|tf_legacy_loss|n_special|predict_special_tokens|stoi|itos"
)
# A script often saves all of its options together. These words mark the ones that are about the training run,
_TRAINING_WORDS = (
    "lr|learning|batch|epochs?|iters?|steps?|warmup|decay|beta[12s]|optimizer|schedulers?|seed|rng|loss(es)?"
    "|eval|val|log|wandb|dir|path|data(set)?|checkpoint|init|backend|workers|optim|scaler|callbacks|loops"
)
# and these mark the ones that are about the model.
_MODEL_WORDS = (
    "mup|rope|rotary|alibi|pos(itional)?|(rms|layer|pre|post)?norm|(swi|ge)glu|[gr]elu|attn|attention|kv|qk"
    "|sliding|softcap|logits?|moe|residual|mlp"
)
# transformers' defaults for generation, which it used to write into every config.json. They do nothing.
_NEUTRAL = {
    "max_length": 20, "top_k": 50, "top_p": 1, "typical_p": 1, "temperature": 1, "repetition_penalty": 1,
    "length_penalty": 1, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "do_sample": False,
    "early_stopping": False, "min_length": 0, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
    "diversity_penalty": 0, "remove_invalid_values": False,
}  # fmt: skip
# transformers' own classes, and trl's with a value head. Any other comes with code that gpt2kit cannot see.
_PLAIN_CLASS = re.compile(
    r"(TF|Flax)?GPT2((LMHead|DoubleHeads|HeadWithValue)?Model|ForSequenceClassification)"
)


def review_settings(
    origin: object,
    settings: Mapping[str, Any],
    config: GPTConfig,
    options: Mapping[str, Any],
    *,
    describes_model: bool = False,
    read_by_transformers: bool = False,
    has_biases: bool = True,
) -> tuple[str, ...]:
    """The names of the settings that are not used. Those that may change what the model computes are refused.

    Args:
        origin: The file, for errors.
        settings: One group of the file's settings.
        config: The model as it will run. A setting that says something else was not used.
        options: The user's `LoadOptions`.
        describes_model: Whether the group holds only the model's arguments, as nanoGPT's model_args does.
        read_by_transformers: Whether it is a config of transformers. Its classes pass over a key that they
            do not know, so such a key cannot have shaped the model.
        has_biases: Whether the weights have biases, which nanoGPT's "bias" states.
    """
    actual = asdict(config) | {"ff_dim": config.inner_dim, "bias": has_biases, "head_dim": config.head_dim}
    actual["mlp_ratio"] = config.inner_dim / config.emb_dim
    if settings.keys() & {"transformers_version", "_name_or_path", "architectures"}:
        read_by_transformers = True
    classes = re.findall(r"\w+", str(settings.get("architectures") or ""))
    refused = [f"the class {name}" for name in classes if not _PLAIN_CLASS.fullmatch(name)]
    unused: list[str] = []
    for key, value in settings.items():
        if value is None or not isinstance(key, str) or _FOLLOWED.fullmatch(key) or _HARMLESS.fullmatch(key):
            continue
        if field := _FIELDS.get(key):
            stated = activation_named(str(value).lower()) if field == "activation" else value
            if stated != actual[field]:
                # The weights disprove a wrong size. They cannot disprove an activation or an epsilon.
                is_open = field in ("activation", "norm_eps") and not (
                    read_by_transformers or options.get(field)
                )
                (refused if is_open else unused).append(key)
        elif key == "auto_map":  # it names classes that come with the model
            refused.append(key)
        elif read_by_transformers:
            if _NEUTRAL.get(key) != value:
                unused.append(key)
        elif describes_model or _has_word(key, _MODEL_WORDS):
            refused.append(key)
        elif not (_has_word(key, _TRAINING_WORDS) or (isinstance(value, Mapping) and value)):
            unused.append(key)  # a group inside this one is not listed, as it is reviewed by itself
    refuse_unknown(origin, refused, options, "run it with its own code")
    return (*unused, *refused)


def is_model_config(settings: Mapping[str, Any]) -> bool:
    """Whether a group of settings gives a model's sizes, and is not mixed with a training run's options."""
    is_mixed = any(_has_word(str(key), "lr|learning|batch|epochs") for key in settings)
    return not is_mixed and stated_value(settings, "emb_dim") is not None


def _has_word(key: str, words: str) -> bool:
    return any(re.fullmatch(words, word) for word in re.split(r"[\W_]+", key.lower()))


def refuse_unknown(origin: object, names: Sequence[str], options: Mapping[str, Any], remedy: str) -> None:
    """Raise an error that lists the `names` of these settings, unless the user said to ignore them."""
    if names and not options.get("ignore_unknown_settings"):
        listed = escape(", ".join(names))[:300]
        raise MissingOptionError(
            "ignore_unknown_settings",
            f"{origin} has settings that gpt2kit cannot follow ({listed}), so {remedy}. To ignore them",
            "Its answers may then be wrong",
        )


def stated_value(settings: Mapping[str, Any], field: str, default: Any = None) -> Any:
    """What a training script's settings give for one of the fields in _SPELLINGS, under any of its names."""
    kind = object if field == "activation" else int | float
    values = (settings[key] for key in _SPELLINGS[field] if settings.get(key) is not None)
    return next((value for value in values if isinstance(value, kind)), default)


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


def scale_queries(
    tensors: LazyTensors, config: GPTConfig, settings: Mapping[str, Any], attention_scale: float | None = None
) -> None:
    """Follow the settings that multiply attention's scores, by multiplying the queries in `tensors`.

    GPT-2 divides the scores by the root of the head's width, so another scale must first undo that.
    """
    stated = attention_scale if settings.get("scale_attn_weights", True) else 1
    scale = 1.0 if stated is None else stated * config.head_dim**0.5
    by_layer = settings.get("scale_attn_by_inverse_layer_idx")
    factors = [scale / (layer + 1) if by_layer else scale for layer in range(config.n_layers)]
    for layer, factor in enumerate(factors):
        for name in (f"trf_blocks.{layer}.att.W_query.{leaf}" for leaf in ("weight", "bias")):
            if factor != 1 and name in tensors:
                tensors.readers[name] = partial(_scaled, tensors.readers[name], factor)
    tensors.depend_on(settings=[config, factors])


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
    """`checkpoint`, with what transformers' `settings` say of its template, or of its labels and padding."""
    ours = settings.get("gpt2kit", {})
    if not isinstance(ours, dict) or ours.get("format_version", 0) not in range(FORMAT_VERSION + 1):
        raise CheckpointError(f"{checkpoint.name} was saved by a newer gpt2kit: upgrade gpt2kit to open it")
    template = ours.get("template")
    if template is not None and not is_template(template):
        raise CheckpointError(
            f"{checkpoint.name} has a template without a 'prompt' text in config.json: correct it"
        )
    checkpoint = replace(checkpoint, template=template)
    if not checkpoint.config.n_labels:
        return checkpoint
    if (problem_type := settings.get("problem_type")) not in (None, *PROBLEM_TYPES):
        raise CheckpointError(
            f"{checkpoint.name} has the problem_type {problem_type!r}: set one of {', '.join(PROBLEM_TYPES)}"
        )
    pad_to = ours.get("pad_to", 0 if ours else checkpoint.pad_to)
    if "pad_to" in ours and not (type(pad_to) is int and 0 <= pad_to <= checkpoint.config.context_length):
        raise CheckpointError(f"{checkpoint.name} has a pad_to of {pad_to!r} in config.json: correct it")
    trained_by = checkpoint.trained_by
    if ours.get("tidies_text", predates_special_tokens(settings)):
        trained_by = "gpt2kit"
    elif ours:
        trained_by = "own code" if ours.get("trained_by") == "own code" else "transformers"
    names = _label_names(settings)
    labels = tuple(str(names.get(str(i), name)) for i, name in enumerate(default_labels(checkpoint.config)))
    return replace(checkpoint, labels=labels, problem_type=problem_type, trained_by=trained_by, pad_to=pad_to)


def predates_special_tokens(settings: Mapping[str, Any]) -> bool:
    """Whether gpt2kit 0.1 saved the model. It trained with no tokens around a text, such as [CLS]."""
    return "gpt2kit" in settings and not settings["gpt2kit"].get("adds_special_tokens")


def is_template(template: object) -> bool:
    """Whether this has the form of `Checkpoint.template`."""
    if not isinstance(template, Mapping):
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
    pad_to = checkpoint.require_pad_to() if config.n_labels else 0
    version = FORMAT_VERSION if pad_to else 1
    ours: dict[str, Any] = {"format_version": version, "template": template, "adds_special_tokens": True}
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
        ours["tidies_text"] = checkpoint.trained_by == "gpt2kit"  # the key that version 0.2 reads
        ours |= {"trained_by": checkpoint.trained_by, "pad_to": pad_to}
    return settings
