"""Every kind of GPT-2 checkpoint, recognised from its contents and turned into the one `Checkpoint`."""

import os
import re
from functools import partial
from pathlib import Path

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.conversion import save_checkpoint
from gpt2kit.checkpoints.files import read_json
from gpt2kit.checkpoints.formats import huggingface, state_dicts
from gpt2kit.checkpoints.sources import REPOSITORIES, LocalFolder, Source, resolve, weights_files
from gpt2kit.checkpoints.tokenizer_files import open_tokenizer
from gpt2kit.config import SIZES, GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError, check_integer
from gpt2kit.tokenizer import Tokenizer

__all__ = ["Checkpoint", "Source", "describe", "open_checkpoint", "save_checkpoint", "use_tokenizer"]

# Naming one of these names the model in its folder.
_SIDE_FILE = re.compile(
    r"checkpoint|vocab\.bpe|merges\.txt|(.*config|hparams|encoder|vocab|tokenizer|.*\.index)\.json"
)


def open_checkpoint(
    source: Source, *, n_heads: int | None = None, tokenizer: Source | Tokenizer | None = None
) -> Checkpoint:
    """A size, Hub id, folder or file. `n_heads` and `tokenizer` supply what some files do not hold."""
    return use_tokenizer(_open(source, n_heads, need_weights=True), tokenizer)


def describe(source: Source, *, n_heads: int | None = None) -> Checkpoint:
    """As `open_checkpoint`, but no weights are downloaded. Where they are not at hand, `tensors` is empty."""
    return _open(source, n_heads, need_weights=False)


def _open(source: Source, n_heads: int | None, need_weights: bool) -> Checkpoint:
    if n_heads is not None:
        check_integer("n_heads", n_heads, 1)
    place = resolve(source)
    name = os.fspath(source)
    if isinstance(place, Path):
        checkpoint = _open_path(name, place, n_heads, need_weights)
    elif need_weights or huggingface.has_weights(place):
        checkpoint = huggingface.read(name, place)
    else:
        size = next((size for size in SIZES if REPOSITORIES[size.lower()] == place.name), None)
        config = GPTConfig.from_size(size) if size else huggingface.read_config(name, place)[0]
        checkpoint = Checkpoint(name, huggingface.FORMAT, config, {}, partial(open_tokenizer, place))
    if n_heads not in (None, checkpoint.config.n_heads):
        raise ArgumentError(f"{name} has {checkpoint.config.n_heads} heads, not {n_heads}: leave n_heads out")
    return checkpoint


def use_tokenizer(checkpoint: Checkpoint, tokenizer: Source | Tokenizer | None) -> Checkpoint:
    """Give a checkpoint the tokenizer that the user named, if they named one."""
    if tokenizer is not None:
        chosen = tokenizer if isinstance(tokenizer, Tokenizer) else open_tokenizer(tokenizer)
        checkpoint.load_tokenizer = partial(_itself, chosen)
    return checkpoint


def _itself(tokenizer: Tokenizer) -> Tokenizer:  # a lambda would keep a model from being pickled
    return tokenizer


def _open_path(name: str, path: Path, n_heads: int | None, need_weights: bool) -> Checkpoint:
    folder = LocalFolder(path if path.is_dir() else path.parent)
    has_config = folder.find("config.json") is not None
    names_folder = path.is_dir() or _SIDE_FILE.fullmatch(path.name)
    if has_config and names_folder and huggingface.find_weights(folder):
        return huggingface.read(name, folder)
    if (names_folder and any(folder.path.glob("*.index"))) or _is_tensorflow_file(path):
        from gpt2kit.checkpoints.formats import tensorflow

        return tensorflow.read(name, folder.path if names_folder else path, n_heads, need_weights)
    if names_folder:
        path = _only_weights_file(name, folder.path)
    # A .pth or ckpt.pt may lie beside the config.json of some other model.
    if (
        has_config
        and path.suffix in (".safetensors", ".bin")
        and _describes_model(folder.path / "config.json")
    ):
        is_shard = "-of-" in path.name
        return huggingface.read(name, folder, None if is_shard else path)
    return state_dicts.read(name, path, n_heads)


def _is_tensorflow_file(path: Path) -> bool:
    return path.suffix in (".index", ".meta") or path.suffix.startswith(".data-") or not path.exists()


def _describes_model(config: Path) -> bool:
    return not {"model_type", "n_embd"}.isdisjoint(read_json(config))


def _only_weights_file(name: str, folder: Path) -> Path:
    files = weights_files(folder)
    if len(files) == 1:
        return files[0]
    if files:
        listed = ", ".join(file.name for file in files[:4])
        raise CheckpointError(f"{name} holds {len(files)} checkpoints ({listed}): give the path of one")
    if (folder / "config.json").is_file():
        huggingface.read_config(name, LocalFolder(folder))  # another kind of model is refused by name
    inside = next((path for pattern in ("*/*.index", "*/config.json") for path in folder.glob(pattern)), None)
    remedy = f"did you mean {inside.parent}?" if inside else "give a folder or file of weights"
    raise CheckpointError(f"{name} holds no model.safetensors, .bin, .pth, .pt or model.ckpt.index: {remedy}")
