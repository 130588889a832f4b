"""Single files of named tensors, as the book, the course, nanoGPT and Lightning save them."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from gpt2kit.checkpoints.checkpoint import Checkpoint, default_labels
from gpt2kit.checkpoints.files import first_bytes, read_json
from gpt2kit.checkpoints.formats import transformers_config
from gpt2kit.checkpoints.formats.pickles import is_pickle, read_pickle
from gpt2kit.checkpoints.formats.safetensors import is_safetensors, read_safetensors
from gpt2kit.checkpoints.head_count import check_head_count
from gpt2kit.checkpoints.layouts import OPENAI
from gpt2kit.checkpoints.sources import LocalFolder
from gpt2kit.checkpoints.tensors import StoredTensor, WeightsFile
from gpt2kit.checkpoints.tokenizer_files import tokenizer_loader
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.config import GPTConfig
from gpt2kit.errors import CheckpointError, require_extra
from gpt2kit.system.memory import require_memory

# Where training scripts keep a model's settings, the most reliable first, and what they call some of them
_SETTINGS_KEYS = ("model_args", "model_config", "config", "cfg", "hyper_parameters", "hparams", "args")
_HEADS_KEYS = ("n_head", "n_heads", "num_heads", "num_attention_heads")
_WIDTH_KEYS = ("n_embd", "emb_dim", "embedding_dim", "hidden_size", "d_model")
_ACTIVATION_KEYS = ("activation", "activation_fn", "hidden_act")
_DROPOUT_KEYS = ("dropout", "drop_rate", "dropout_rate", "resid_pdrop")
_SIZE_KEYS = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")  # of transformers' config.json


def read_tensors(file: WeightsFile) -> tuple[dict[str, StoredTensor], Mapping[str, Any]]:
    """A safetensors or PyTorch file, whatever it is called: its weights, and what was saved beside them."""
    path = file.path
    if is_safetensors(path):
        return read_safetensors(file), {}
    if is_pickle(path):
        return read_pickle(file)
    if first_bytes(path).startswith(b"GGUF"):
        raise CheckpointError(f"{path} is GGUF, which gpt2kit only writes: give the model it was made from")
    raise CheckpointError(
        f"{path} is not a safetensors, PyTorch or TensorFlow checkpoint: check the path, or download it again"
    )


def read(name: str, path: Path, n_heads: int | None, activation: str | None) -> Checkpoint:
    """The model in the file `path`. `n_heads` and `activation` are the user's, in case it does not say."""
    file = WeightsFile(path)
    stored, beside = read_tensors(file)
    weights = Weights(stored, path)
    shape = weights.infer_config(n_heads=1)
    saved = _saved_settings(beside, shape.emb_dim)
    n_heads = _first_number(saved, _HEADS_KEYS, n_heads)
    if weights.is_in_by_out and "activation_function" not in saved:  # transformers' tensors, not its settings
        saved = _config_beside(path, shape, n_heads) or saved
    has_biases = weights.has("final_norm.shift")
    kind = "state dict"
    if weights.layout is not OPENAI:
        kind = "textbook"
    elif not weights.is_in_by_out and ("model_args" in beside or not has_biases):
        kind = "nanoGPT"

    n_heads = _first_number(saved, _HEADS_KEYS, n_heads)
    usual_activation = "gelu" if kind == "nanoGPT" else "gelu_tanh"
    switches = {
        "activation": activation or _saved_activation(saved, path) or usual_activation,
        "drop_rate": _first_number(saved, _DROPOUT_KEYS, GPTConfig.drop_rate),
        "tie_head": weights.layout is OPENAI,  # the others always store their head
    }
    is_from_transformers = "activation_function" in saved
    if is_from_transformers:
        stated = transformers_config.to_config(saved, path)
        switches |= {"activation": stated.activation, "norm_eps": stated.norm_eps}
    no_biases = kind == "nanoGPT" and not saved.get("bias", has_biases)
    config, tensors = weights.assemble(weights.infer_config(n_heads, **switches), optional_biases=no_biases)
    factors = transformers_config.scale_queries(tensors, config, saved)
    tensors.depend_on([file], [config, factors])
    if n_heads is None:
        check_head_count(config, tensors, path)

    generation_config = transformers_config.read_generation_config(saved)
    loader = tokenizer_loader(
        name, config.vocab_size, (), generation_config, LocalFolder(path.parent), saved.get("tokenizer_class")
    )
    checkpoint = Checkpoint(
        name,
        kind,
        config,
        tensors,
        loader,
        labels=default_labels(config),
        generation_config=generation_config,
    )
    return transformers_config.with_settings(checkpoint, saved) if is_from_transformers else checkpoint


def _saved_settings(beside: Mapping[str, Any], width: int) -> Mapping[str, Any]:
    """The settings in a training checkpoint that give a head count, or else the first that it has."""
    found = [settings for key in _SETTINGS_KEYS for settings in _mappings_in(beside.get(key), depth=3)]
    # A script's options may hold defaults that a pretrained model then replaced.
    fitting = [
        settings for settings in (*found, beside) if _first_number(settings, _WIDTH_KEYS, width) == width
    ]
    with_heads = (settings for settings in fitting if _first_number(settings, _HEADS_KEYS, None))
    return next(with_heads, fitting[0] if fitting else {})


def _config_beside(path: Path, shape: GPTConfig, n_heads: int | None) -> dict[str, Any] | None:
    """The config.json in the file's folder, unless its sizes show it to be some other model's."""
    try:
        settings = read_json(LocalFolder(path.parent).find("config.json"))
        stated = transformers_config.to_config({key: settings[key] for key in _SIZE_KEYS}, path)
    except (CheckpointError, KeyError):
        return None
    sizes = attrgetter("vocab_size", "context_length", "emb_dim", "n_layers")
    fits = sizes(stated) == sizes(shape) and n_heads in (None, stated.n_heads)
    return settings if fits and "activation_function" in settings else None


def _saved_activation(saved: Mapping[str, Any], path: Path) -> str | None:
    """The activation that a training script's settings name, if they name one."""
    name = next((saved[key] for key in _ACTIVATION_KEYS if isinstance(saved.get(key), str)), None)
    if name is None:
        return None
    if activation := transformers_config.activation_named(name.lower()):
        return activation
    raise CheckpointError(
        f"{path} names the activation {name!r}: if that is GELU or ReLU, pass activation (--activation)"
    )


def _mappings_in(value: object, depth: int) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping) and depth:
        yield value
        for inner in value.values():
            yield from _mappings_in(inner, depth - 1)


def _first_number(settings: Mapping[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    return next((settings[key] for key in keys if isinstance(settings.get(key), int | float)), default)


def textbook_config(config: GPTConfig) -> dict[str, Any]:
    """The dict that builds the book's GPTModel for a file that `write` made."""
    keys = ("vocab_size", "context_length", "emb_dim", "n_heads", "n_layers", "drop_rate", "qkv_bias")
    return {key: getattr(config, key) for key in keys}


def write(checkpoint: Checkpoint, path: Path) -> None:
    """A state dict that the book's GPTModel loads strictly, stored masks and all."""
    config = checkpoint.config
    fixed = {"activation": "gelu_tanh", "inner_dim": 4 * config.emb_dim, "norm_eps": 1e-5}
    for setting, value in fixed.items():
        if getattr(config, setting) != value:
            raise CheckpointError(
                f"the book's GPTModel always has {setting} {value}, and {checkpoint.name} has "
                f"{getattr(config, setting)}: convert it to hf instead"
            )
    require_extra("torch", "Writing the book's format")
    require_memory(4 * config.n_parameters, checkpoint.name)
    import torch

    state: Any = OrderedDict(
        (name, torch.from_numpy(tensor.copy(order="C"))) for name, tensor in checkpoint.tensors.items()
    )
    # torch keeps a dict for each module here, and a strict load ignores what it does not know in them.
    settings = transformers_config.to_settings(checkpoint, with_tokenizer=False)
    state._metadata = {"": {**checkpoint.generation_config, **settings}}
    state.setdefault("out_head.weight", state["tok_emb.weight"])
    if config.n_labels:  # the book gives a classifier's head a bias
        state["out_head.bias"] = torch.zeros(config.n_labels)
    mask = torch.ones(config.context_length, config.context_length).triu(1)
    state |= {f"trf_blocks.{i}.att.mask": mask for i in range(config.n_layers)}
    try:
        torch.save(state, path)
    except RuntimeError as error:
        raise CheckpointError(f"cannot write the weights ({error}): check the space on the disk") from None
