"""Reading the folders of transformers and PEFT: config.json, weights, a tokenizer, perhaps an adapter.

A model whose weights are cached opens without a request. So the small files are fetched first and the weights
last: if the weights are in the cache, everything else is too.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpt2kit.checkpoints import settings as saved
from gpt2kit.checkpoints import sources, tokenizer_files
from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.files import damaged, read_json
from gpt2kit.checkpoints.formats.lora import Adapter
from gpt2kit.checkpoints.formats.tensor_files import read_tensors
from gpt2kit.checkpoints.sources import Folder, LocalFolder, resolve, with_parent
from gpt2kit.checkpoints.tensors import LazyTensors, WeightsFile
from gpt2kit.checkpoints.tokenizer_files import TokenizerLoader
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.config import SIZES, GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError, Error

GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The file of a model's weights, or the index of its shards
WEIGHTS = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]


def read(
    name: str,
    folder: Folder,
    options: Mapping[str, Any],
    need_weights: bool = True,
    weights_file: Path | None = None,
) -> Checkpoint:
    """The model in a folder, with its adapter merged in.

    Args:
        name: What to call the model in errors.
        folder: The folder that the user named.
        options: The user's `LoadOptions`.
        need_weights: Whether the weights may be downloaded.
        weights_file: The weights to read in place of the usual ones, without any adapter.
    """
    for option in ("lora_scale", "attention_scale"):
        if options[option] is not None:
            raise ArgumentError(f"{name} has its settings in config.json: leave {option} out")
    size = next((size for size in SIZES if sources.REPOSITORIES[size.lower()] == str(folder)), None)
    if size and not (need_weights or has_weights(folder)):  # OpenAI's sizes are known without a request
        config = GPTConfig.from_size(size)
        loader = TokenizerLoader(name, config.vocab_size, [folder])
        return Checkpoint(name, "Hugging Face", config, {}, loader)

    adapter_config, base = (None, folder) if weights_file else _find_adapter(folder, need_weights)
    if not (config_file := base.find("config.json")):
        owner = name if base is folder else f"{base}, the base of {name},"
        raise CheckpointError(f"{owner} has no config.json, so it is not a model that transformers saved")
    adapter = Adapter(adapter_config, options) if adapter_config else None
    settings = read_json(config_file)
    config = saved.to_config(settings, config_file)
    unused = saved.review_settings(config_file, settings, config, options, read_by_transformers=True)

    # Those that may hold the tokenizer, the likeliest first
    folders = list(dict.fromkeys([*with_parent(folder), base]))
    is_local = has_weights(base) and (not adapter or folder.find_local(*_ADAPTER_WEIGHTS))
    if need_weights and not is_local:
        _fetch_side_files(folders)
    tensors = LazyTensors({}, {})
    if need_weights or is_local:
        shards = _open_shards(name, base, weights_file or base.find(*WEIGHTS))
        stored = {key: tensor for shard in shards for key, tensor in read_tensors(shard)[0].items()}
        weights = Weights(stored, shards[0].path if len(shards) == 1 else name, config.tie_head)
        if adapter:
            if not (path := folder.find(*_ADAPTER_WEIGHTS)):  # asked for after the base's
                raise CheckpointError(f"{folder} has no adapter's weights: it needs {_ADAPTER_WEIGHTS[0]}")
            shards.append(adapter.merge_into(weights, path, is_tied=config.tie_head))
            config = replace(config, vocab_size=weights.vocab_size)  # it may bring rows for new tokens
        config, tensors = weights.assemble(config)
        saved.scale_queries(tensors, config, settings)
        tensors.depend_on(shards, [adapter and adapter.settings])

    generation_file = read_json(folder.find_local(GENERATION_CONFIG) or base.find_local(GENERATION_CONFIG))
    unused += saved.review_settings(name, generation_file, config, options, read_by_transformers=True)
    generation_config = saved.read_generation_config(settings, generation_file)
    checkpoint = Checkpoint(
        name,
        "Hugging Face with LoRA" if adapter else "Hugging Face",
        config,
        tensors,
        TokenizerLoader(name, config.vocab_size, folders, generation_config),
        trained_by="transformers",
        generation_config=generation_config,
        unused_settings=tuple(dict.fromkeys(unused + (adapter.unused if adapter else ()))),
    )
    checkpoint = saved.with_settings(checkpoint, settings)
    if saved.predates_special_tokens(settings) and (vocabulary := folder.find_local("tokenizer.json")):
        checkpoint.load_tokenizer = partial(tokenizer_files.read_as_trained, folder, vocabulary)
    return checkpoint


def _find_adapter(folder: Folder, need_weights: bool) -> tuple[Path | None, Folder]:
    """The folder's adapter_config.json, if it has one, and the folder of the whole model: the base.

    The base is `folder` itself, unless that holds only an adapter.
    """
    if has_weights(folder):
        if need_weights and not sources.is_standard_size(folder):
            _complete_cache(folder, ADAPTER_CONFIG)
        return folder.find_local(ADAPTER_CONFIG), folder
    if not (adapter_config := folder.find(ADAPTER_CONFIG)):
        return None, folder
    # The adapter's weights are fetched last. If they are cached, a base beside them would be cached too.
    may_hold_base = not folder.find_local(*_ADAPTER_WEIGHTS) and folder.find("config.json")
    if may_hold_base and (not need_weights or folder.find(*WEIGHTS)):
        return adapter_config, folder
    base = _locate_base(folder, read_json(adapter_config))
    if need_weights and has_weights(base):
        _complete_cache(base)
    return adapter_config, base


def _locate_base(folder: Folder, settings: Mapping[str, Any]) -> Folder:
    """The folder of the model that the adapter with these settings was trained on."""
    name = str(settings.get("base_model_name_or_path") or "")
    # A relative path starts where the training ran: here, or else most often above the adapter.
    starts = [Path(), *folder.path.parents[:2]] if isinstance(folder, LocalFolder) else []
    paths = [start / name for start in starts if name and (start / name / "config.json").is_file()]
    try:
        place = resolve(paths[0]) if paths else resolve(name, settings.get("revision"))
    except Error:
        raise CheckpointError(
            f"{folder} is an adapter for {name!r}, which cannot be found: put that model's files "
            f"beside it, or correct base_model_name_or_path in its {ADAPTER_CONFIG}"
        ) from None
    base = LocalFolder(place) if isinstance(place, Path) else place
    if base != folder and base.find_local(ADAPTER_CONFIG):
        raise CheckpointError(f"{folder} is an adapter for another, {base}: merge that one first")
    return base


def _fetch_side_files(folders: list[Folder]) -> None:
    for folder in folders:
        folder.find(GENERATION_CONFIG)
    for folder in folders:
        if tokenizer_files.fetch(folder):
            return


def _complete_cache(folder: Folder, *names: str) -> None:
    """Another program may have cached the weights alone. Each other file is then asked for, once."""
    with suppress(CheckpointError):  # with no Hub, the cached files are the model, as in transformers
        for name in (*names, GENERATION_CONFIG, *tokenizer_files.SETTINGS_FILES):
            folder.find(name)


def _open_shards(name: str, folder: Folder, weights: Path | None) -> list[WeightsFile]:
    """The file `weights`, or its shards if it is an index."""
    if not weights:
        raise CheckpointError(f"{name} has no weights: it needs model.safetensors or pytorch_model.bin")
    shards = []
    for shard in shard_names(weights):
        if not (path := folder.find(shard)):
            raise CheckpointError(f"{weights} lists {shard}, which is missing: download the whole model")
        shards.append(WeightsFile(path))
    return shards or [WeightsFile(weights)]


def has_weights(folder: Folder) -> bool:
    """Whether the weights can be read without a request."""
    path = folder.find_local(*WEIGHTS)
    return path is not None and all(map(folder.find_local, shard_names(path)))


def shard_names(weights: Path) -> list[str]:
    """The files that an index of shards lists; none for a file that is no index."""
    if not weights.name.endswith(".index.json"):
        return []
    names = read_json(weights).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise damaged(weights, "it has no weight_map")
    for name in names.values():
        if Path(name).name != name:
            raise damaged(weights, f"it lists {name}, which is not beside it")
    return sorted(set(names.values()))
