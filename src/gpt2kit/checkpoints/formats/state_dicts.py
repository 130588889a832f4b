"""Models that are little more than named tensors: a file of the book, nanoGPT or llm.c, or a live module.

What the tensors' shapes do not show comes from the settings saved beside them, or else from the user.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from gpt2kit.checkpoints import settings as saved
from gpt2kit.checkpoints.checkpoint import Checkpoint, MissingOptionError
from gpt2kit.checkpoints.files import read_json
from gpt2kit.checkpoints.formats.lora import has_lora, merge_books_lora
from gpt2kit.checkpoints.formats.tensor_files import is_llm_c, read_tensors
from gpt2kit.checkpoints.head_count import find_head_count
from gpt2kit.checkpoints.settings import stated_value
from gpt2kit.checkpoints.sources import Folder, LocalFolder
from gpt2kit.checkpoints.tensors import StoredTensor, WeightsFile
from gpt2kit.checkpoints.tokenizer_files import TokenizerLoader
from gpt2kit.checkpoints.weights import LECTURE, OPENAI, Weights
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError

Settings = Mapping[str, Any]
# Where training scripts keep settings, the most reliable first. The first two hold only the model's.
_SETTINGS_KEYS = ("model_args", "model_config", "config", "cfg", "hyper_parameters", "hparams", "args")
# Then any other key of the same kind, such as model_kwargs or GPT_CONFIG_124M.
_OTHER_SETTINGS_KEY = re.compile(
    r"(model|gpt2?|arch|net)?_?(conf\w*|cfg|(kw)?args|(h|hyper_?)?param(eter)?s|settings|options)",
    re.IGNORECASE,
)
_SIZE_KEYS = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")  # of transformers' config.json
_BUILD_NANOGPT_KEYS = {"block_size", "vocab_size", "n_layer", "n_head", "n_embd"}  # its whole config
_MOST_SETTINGS = 500  # a larger mapping is data, such as a vocabulary


def read(name: str, path: Path, options: Settings) -> Checkpoint:
    """The model in the file `path`. `options` are the user's `LoadOptions`."""
    file = WeightsFile(path)
    stored, beside = read_tensors(file)
    weights = Weights(merge_books_lora(stored, options["lora_scale"], path), path)
    shape = weights.infer_config()
    keys = dict.fromkeys([*_SETTINGS_KEYS, *filter(_OTHER_SETTINGS_KEY.fullmatch, map(str, beside))])
    groups = [group for key in keys for group in _mappings_in(beside.get(key), depth=3)]
    # All else that was saved is one more group. A dict in it is not looked into, so it stands as a list.
    loose = {
        key: list(value) if isinstance(value, Mapping) else value
        for key, value in beside.items()
        if not any(value is group for group in groups)
    }
    groups.append(loose)
    settings = _models_own(groups, shape.emb_dim)
    if weights.is_in_by_out and "activation_function" not in settings:  # transformers' tensors, saved alone
        n_heads = stated_value(settings, "n_heads", options["n_heads"])
        if config_file := _config_beside(path, shape, n_heads):
            settings = config_file
            groups.append(settings)

    has_biases = weights.has("final_norm.shift")
    kind = "textbook"
    if is_llm_c(path):
        kind = "llm.c"
    elif weights.layout is LECTURE:
        kind = "Let's build GPT"
    elif weights.layout is OPENAI:
        is_like_nanogpt = "model_args" in beside or "bias" in settings or not has_biases
        kind = "nanoGPT" if is_like_nanogpt and not weights.is_in_by_out else "state dict"
    folder = LocalFolder(path.parent)
    checkpoint = build_checkpoint(name, kind, weights, settings, options, [file], nearby=folder)

    review = partial(saved.review_settings, path, config=checkpoint.config, options=options)
    unused: list[str] = []
    for group in groups:
        is_arguments = any(group is beside.get(key) for key in _SETTINGS_KEYS[:2])
        is_config = group is settings and group is not loose and saved.is_model_config(group)
        unused += review(group, describes_model=is_arguments or is_config, has_biases=has_biases)
    return replace(checkpoint, unused_settings=tuple(dict.fromkeys(unused)))


def checkpoint_from_tensors(
    name: str,
    stored: Mapping[str, StoredTensor],
    settings: Settings,
    folders: Sequence[Folder] = (),
    generation_settings: Settings | None = None,
) -> Checkpoint:
    """A live module's weights as a Checkpoint. Pass the result to `apply_options`.

    Args:
        name: What to call the model.
        stored: Its tensors, under the names of any known layout. A missing bias is taken to be zeros.
        settings: What the module shows: n_heads, activation, norm_eps, drop_rate, and transformers' config.
        folders: Those that may hold its tokenizer.
        generation_settings: The generation config of a model from transformers.
    """
    settings = {**settings, **saved.read_generation_config(settings, generation_settings)}
    return build_checkpoint(name, "module", Weights(stored, name), settings, {}, folders=folders)


def build_checkpoint(
    name: str,
    kind: str,
    weights: Weights,
    settings: Settings,
    options: Settings,
    files: Sequence[WeightsFile] = (),
    folders: Sequence[Folder] = (),
    nearby: Folder | None = None,
) -> Checkpoint:
    """Complete `weights` from the model's `settings`, then from the user's `options`, then from evidence.

    `kind` becomes the checkpoint's format, and `files` hold the weights. See `TokenizerLoader` for the rest.
    """
    if files and options.get("lora_scale") is not None and not has_lora(weights):
        raise ArgumentError(f"{name} has no LoRA layers: leave lora_scale out")
    if "activation_function" in settings:
        saved.to_config(settings, weights.origin)  # refuses what only transformers can run
    n_heads = weights.n_heads or stated_value(settings, "n_heads", options.get("n_heads"))
    config = weights.infer_config(
        n_heads or 1,
        activation=_activation(kind, weights, settings, options),
        norm_eps=stated_value(settings, "norm_eps", GPTConfig.norm_eps),
        drop_rate=stated_value(settings, "drop_rate", GPTConfig.drop_rate),
        tie_head=weights.layout is OPENAI,  # the others always store their head
    )
    no_biases = kind == "nanoGPT" and not settings.get("bias", weights.has("final_norm.shift"))
    config, tensors = weights.assemble(config, optional_biases=no_biases or kind == "module")
    tensors.depend_on(files, [config, options.get("lora_scale")])
    if n_heads is None:
        config = replace(config, n_heads=find_head_count(config, tensors, weights.origin))
    scale = options.get("attention_scale")
    if scale is None and weights.layout is LECTURE and config.n_heads > 1:
        raise MissingOptionError(
            "attention_scale",
            f"{weights.origin} does not say what multiplies q @ k.T, and the lecture's versions differ",
            f"See your Head.forward: give {config.emb_dim**-0.5:.8g} if it has C**-0.5, "
            f"and {config.head_dim**-0.5:.8g} if it has k.shape[-1]**-0.5",
        )
    saved.scale_queries(tensors, config, settings, scale)

    ids = saved.read_generation_config(settings)
    loader = TokenizerLoader(name, config.vocab_size, folders, ids, nearby, settings.get("tokenizer_class"))
    checkpoint = Checkpoint(name, kind, config, tensors, loader, generation_config=ids)
    if weights.has_transformers_classifier:
        checkpoint.trained_by = "transformers"
    elif config.n_labels:  # only its training loop knew at which position the label is read
        checkpoint.trained_by, checkpoint.pad_to = "own code", None
    return saved.with_settings(checkpoint, settings)


def _activation(kind: str, weights: Weights, settings: Settings, options: Settings) -> str:
    """The activation that the settings or the user name, or else the one that this kind of model has."""
    stated = stated_value(settings, "activation")
    named = saved.activation_named(str(stated).lower())
    # A script's "gelu" may mean either form, so there the user knows better. transformers' names are exact.
    is_exact = "activation_function" in settings or kind in ("module", "llm.c")
    if chosen := (is_exact and named) or options.get("activation") or named:
        return chosen
    if stated is not None:
        problem = f"{weights.origin} names the activation {stated!r:.40}"
        raise MissingOptionError("activation", problem, "It must be gelu_tanh, gelu or relu")
    if kind == "state dict" and not weights.is_in_by_out and settings.keys() != _BUILD_NANOGPT_KEYS:
        raise MissingOptionError(
            "activation",
            f"{weights.origin} does not say which form of GELU it has",
            "nanoGPT has gelu, and minGPT and build-nanogpt have gelu_tanh",
        )
    return "relu" if weights.layout is LECTURE else "gelu" if kind == "nanoGPT" else "gelu_tanh"


def _models_own(groups: list[Settings], width: int) -> Settings:
    """Of a training checkpoint's groups of settings, the first that gives a head count, or else the first."""
    # A script's options may hold defaults that a pretrained model then replaced.
    fitting = [group for group in groups if stated_value(group, "emb_dim", width) == width]
    return next((group for group in fitting if stated_value(group, "n_heads")), fitting[0] if fitting else {})


def _config_beside(path: Path, shape: GPTConfig, n_heads: int | None) -> dict[str, Any] | None:
    """The config.json in the file's folder, unless its sizes show it to be some other model's."""
    try:
        settings = read_json(LocalFolder(path.parent).find("config.json"))
        stated = saved.to_config({key: settings[key] for key in _SIZE_KEYS}, path)
    except (CheckpointError, KeyError):
        return None
    sizes = attrgetter("vocab_size", "context_length", "emb_dim", "n_layers")
    fits = sizes(stated) == sizes(shape) and n_heads in (None, stated.n_heads)
    return settings if fits and "activation_function" in settings else None


def _mappings_in(value: object, depth: int) -> Iterator[Settings]:
    """A group of settings, and the groups inside it. transformers' config has none that are the model's."""
    if isinstance(value, Mapping) and depth and len(value) <= _MOST_SETTINGS:
        yield value
        for key, inner in value.items():
            if "activation_function" not in value and key not in ("stoi", "itos"):
                yield from _mappings_in(inner, depth - 1)
