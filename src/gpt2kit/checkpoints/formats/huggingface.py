"""Folders of transformers and PEFT: config.json, weights, a tokenizer, perhaps an adapter."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.files import damaged, read_json, write_json
from gpt2kit.checkpoints.formats import lora, transformers_config
from gpt2kit.checkpoints.formats.safetensors import write_safetensors
from gpt2kit.checkpoints.formats.state_dicts import read_tensors
from gpt2kit.checkpoints.layouts import OPENAI
from gpt2kit.checkpoints.sources import REPOSITORIES, Folder, find_first, is_stock, run_folder
from gpt2kit.checkpoints.special_tokens import stated_ids
from gpt2kit.checkpoints.tensors import LazyTensors, StoredTensor, WeightsFile
from gpt2kit.checkpoints.tokenizer_files import tokenizer_folder, tokenizer_loader
from gpt2kit.checkpoints.weights import Weights, export
from gpt2kit.config import SIZES, GPTConfig
from gpt2kit.errors import CheckpointError
from gpt2kit.tokenizer import NO_TOKEN

WEIGHTS_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_GENERATION_CONFIG = "generation_config.json"
_SIDE_FILES = (_GENERATION_CONFIG, *tokenizer_folder.SETTINGS_FILES)


def read_config(name: str, folder: Folder) -> tuple[GPTConfig, dict[str, Any]]:
    """The model that config.json describes, and the file's content. No weights are fetched."""
    if not (path := folder.find("config.json")):
        raise CheckpointError(f"{name} has no config.json, so it is not a model that transformers saved")
    settings = read_json(path)
    return transformers_config.to_config(settings, path), settings


def find_weights(folder: Folder) -> Path | None:
    """The weights file, or the index of its shards."""
    return find_first(folder, WEIGHTS_NAMES)


def has_weights(folder: Folder) -> bool:
    """Whether the weights can be read without a request."""
    path = next(filter(None, map(folder.at_hand, WEIGHTS_NAMES)), None)
    return path is not None and all(map(folder.at_hand, shard_names(path)))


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


def read(
    name: str, folder: Folder, weights_file: Path | None = None, need_weights: bool = True
) -> Checkpoint:
    """The model in a folder, with the folder's adapter merged in if it has one.

    Args:
        name: What to call the model.
        folder: Where its files are.
        weights_file: The weights to read in place of the usual ones, without any adapter.
        need_weights: If False, none are downloaded, and `tensors` may be empty.
    """
    if is_stock(folder) and not (need_weights or has_weights(folder)):
        return _describe_size(name, folder)
    if need_weights:
        _complete_cache(folder, lora.CONFIG_NAME, *_SIDE_FILES)
    adapter, base = (None, folder) if weights_file else _adapter_and_base(folder, need_weights)
    config, settings = read_config(name if base is folder else f"{base}, the base of {name},", base)
    folders = list(dict.fromkeys(filter(None, (folder, run_folder(folder), base))))
    is_cached = has_weights(base) and (adapter is None or lora.has_weights(folder))
    if need_weights and not is_cached:
        _fetch_side_files(folders)  # now, because a model whose weights are cached makes no request
    if need_weights and base != folder:
        _complete_cache(base, *_SIDE_FILES)

    tensors = LazyTensors({}, {})
    if need_weights or is_cached or weights_file:
        files = _weights_files(name, base, weights_file)
        config, tensors = _read_weights(name, files, config, settings, adapter)
    generation_file = folder.at_hand(_GENERATION_CONFIG) or base.at_hand(_GENERATION_CONFIG)
    generation_config = transformers_config.read_generation_config(settings, read_json(generation_file))
    loader = tokenizer_loader(name, config.vocab_size, folders, generation_config)
    kind = "Hugging Face with LoRA" if adapter else "Hugging Face"
    checkpoint = Checkpoint(name, kind, config, tensors, loader, generation_config=generation_config)
    checkpoint = transformers_config.with_settings(checkpoint, settings)

    if transformers_config.predates_special_tokens(settings) and (saved := folder.at_hand("tokenizer.json")):
        checkpoint.load_tokenizer = partial(tokenizer_folder.read_as_trained, folder, saved)
    return checkpoint


def _adapter_and_base(folder: Folder, need_weights: bool) -> tuple[lora.Adapter | None, Folder]:
    """The folder's adapter, if it has one, and the folder of the whole model."""
    if has_weights(folder) or is_stock(folder):
        return (lora.Adapter(folder) if folder.at_hand(lora.CONFIG_NAME) else None), folder
    if not folder.find(lora.CONFIG_NAME):
        return None, folder
    adapter = lora.Adapter(folder)
    # The adapter's weights are fetched last, so with those cached there is no base left to ask for here.
    may_have_base = not lora.has_weights(folder) and folder.find("config.json")
    if may_have_base and (not need_weights or find_weights(folder)):
        return adapter, folder
    return adapter, adapter.locate_base()


def _describe_size(name: str, folder: Folder) -> Checkpoint:
    """OpenAI's sizes are known without a request."""
    size = next((size for size in SIZES if REPOSITORIES[size.lower()] == str(folder)), None)
    config = GPTConfig.from_size(size) if size else read_config(name, folder)[0]
    return Checkpoint(name, "Hugging Face", config, {}, tokenizer_loader(name, config.vocab_size, [folder]))


def _fetch_side_files(folders: list[Folder]) -> None:
    for folder in folders:
        if not is_stock(folder):
            folder.find(_GENERATION_CONFIG)
    for folder in folders:
        tokenizer_folder.fetch(folder)
        if tokenizer_folder.find_vocabulary(folder):
            return


def _complete_cache(folder: Folder, *names: str) -> None:
    """Ask for files that were left out when the weights were cached. The cache remembers a missing one."""
    if has_weights(folder) and not is_stock(folder):
        with suppress(CheckpointError):  # with no Hub, the cached files are the model, as in transformers
            for name in names:
                folder.find(name)


def _weights_files(name: str, folder: Folder, chosen: Path | None) -> list[WeightsFile]:
    path = chosen or find_weights(folder)
    if path is None:
        raise CheckpointError(f"{name} has no weights: it needs model.safetensors or pytorch_model.bin")
    files = []
    for shard_name in shard_names(path):
        if not (shard := folder.find(shard_name)):
            raise CheckpointError(
                f"{path} lists {shard_name}, which is not beside it: download the whole model"
            )
        files.append(WeightsFile(shard))
    return files or [WeightsFile(path)]


def _read_weights(
    name: str,
    files: list[WeightsFile],
    config: GPTConfig,
    settings: dict[str, Any],
    adapter: lora.Adapter | None,
) -> tuple[GPTConfig, LazyTensors]:
    stored: dict[str, StoredTensor] = {}
    for file in files:
        stored |= read_tensors(file)[0]
    weights = Weights(stored, files[0].path if len(files) == 1 else name, config.tie_head)
    if adapter:
        files = [*files, adapter.merge_into(weights, is_tied=config.tie_head)]
        # An adapter may bring an embedding with rows for new tokens.
        config = replace(config, vocab_size=weights.vocab_size)
    config, tensors = weights.assemble(config)
    factors = transformers_config.scale_queries(tensors, config, settings)
    tensors.depend_on(files, [config, factors, adapter and adapter.settings])
    return config, tensors


def write(checkpoint: Checkpoint, folder: str | os.PathLike[str]) -> None:
    """Fill a new folder that transformers opens. `model_folder.save_model` writes into one that is in use."""
    config = checkpoint.config
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if checkpoint.has_tokenizer:
        tokenizer_folder.write(checkpoint.tokenizer, folder, config.context_length)
    token_ids = _token_ids(checkpoint)
    settings = transformers_config.to_settings(checkpoint, with_tokenizer=checkpoint.has_tokenizer)
    write_json(folder / "config.json", settings | token_ids)
    if not config.n_labels:
        write_json(folder / _GENERATION_CONFIG, {**checkpoint.generation_config, **token_ids})

    head = "score.weight" if config.n_labels else "lm_head.weight"
    tensors = export(config, checkpoint.tensors, OPENAI, in_by_out=True)
    saved = {name: head if name == "lm_head.weight" else f"transformer.{name}" for name in tensors}
    write_safetensors(
        folder / WEIGHTS_NAMES[0],
        {saved[name]: shape for name, shape in tensors.shapes.items()},
        (tensors[name] for name in tensors.shapes),
    )


def _token_ids(checkpoint: Checkpoint) -> dict[str, int | list[int] | None]:
    ends = list(checkpoint.eos_ids)
    pads = stated_ids(checkpoint.generation_config, "pad_token_id", checkpoint.config.vocab_size)
    if checkpoint.config.n_labels and checkpoint.tidies_text and checkpoint.has_tokenizer:
        # transformers reads a label at the last token that is not padding, and gpt2kit trains the very last.
        tokenizer = checkpoint.tokenizer
        pads = [pad for pad in (tokenizer.pad_id, *ends) if pad not in (NO_TOKEN, *tokenizer.suffix_ids)]
    return {
        "bos_token_id": None if checkpoint.bos_id == NO_TOKEN else checkpoint.bos_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": pads[0] if pads else None,
    }
