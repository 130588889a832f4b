"""Saving a model into a folder that holds other things, perhaps an earlier model, and losing none of them."""

from contextlib import suppress
from pathlib import Path

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.files import read_json
from gpt2kit.checkpoints.formats import huggingface, lora
from gpt2kit.checkpoints.formats.transformers_config import describes_gpt2
from gpt2kit.checkpoints.sources import LocalFolder
from gpt2kit.checkpoints.tokenizer_files import tokenizer_folder
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.system.atomic import flush_to_disk, rename, staging_folder

# These would be overwritten, or else read as part of the new model.
_SIDE_FILES = (
    *("tokenizer.json", "spiece.model", "tokenizer.model", *tokenizer_folder.SETTINGS_FILES),
    *("generation_config.json", "config.json"),
)


def check_replaceable(folder: Path) -> None:
    """Raise ArgumentError if `save_model` would replace or remove what is not part of a GPT-2 in `folder`."""
    if (folder / lora.CONFIG_NAME).exists():
        raise ArgumentError(
            f"{folder} holds an adapter, which would change the new model: name another folder"
        )
    files = _model_files(folder)
    try:
        settings = read_json(LocalFolder(folder).find("config.json"))
    except CheckpointError:
        settings = {}
    # A save of gpt2kit's that was killed may have left its config.json with no weights.
    has_model = "gpt2kit" in settings or huggingface.find_weights(LocalFolder(folder))
    if files and not (has_model and describes_gpt2(settings)):
        raise ArgumentError(
            f"{files[-1]} would be lost, and is not a GPT-2 model's: move it, or name another folder"
        )


def save_model(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a model into `folder`, in place of the one there. Call `check_replaceable` first.

    Wherever the process is killed, the folder holds one whole model or none, never a mixture of two.
    """
    with staging_folder(folder) as staging:
        new = staging / "new"
        huggingface.write(checkpoint, new)
        flush_to_disk(new)
        old_files = _model_files(folder)
        new_files = _model_files(new)
        weights, *side_files = new_files
        same_names = [file.name for file in old_files] == [file.name for file in new_files]
        if same_names and all(file.read_bytes() == (folder / file.name).read_bytes() for file in side_files):
            rename(weights, folder / weights.name)
            return
        # The old weights go first and the new ones come last.
        moves = [(file, staging / file.name) for file in old_files]
        moves += [(file, folder / file.name) for file in reversed(new_files)]
        _move_all_or_none(moves)


def _model_files(folder: Path) -> list[Path]:
    """The files of the model that transformers would open here: its weights first, and config.json last."""
    local = LocalFolder(folder)
    names = []
    if weights := huggingface.find_weights(local):
        names += [weights.name, *huggingface.shard_names(weights)]
    if local.find("vocab.json") and local.find("merges.txt"):
        names += ["vocab.json", "merges.txt"]
    with suppress(CheckpointError):  # a damaged model may be replaced too
        # The name is a common one, so such a file is the model's only if its settings call for it.
        if str(tokenizer_folder.read_settings(local).get("tokenizer_class")).startswith("Bert"):
            names.append("vocab.txt")
    return list(filter(None, map(local.find, (*names, *_SIDE_FILES))))


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    done = []
    try:
        for source, destination in moves:
            rename(source, destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            rename(destination, source)
        raise
