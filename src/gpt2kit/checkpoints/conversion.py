"""Writing a checkpoint in another program's format."""

import os
from collections.abc import Callable
from pathlib import Path

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.formats import gguf, huggingface, state_dicts
from gpt2kit.checkpoints.model_folder import check_replaceable, save_model
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.system.atomic import atomic_path, check_destination

_WRITERS: dict[str, Callable[[Checkpoint, Path], None]] = {
    "hf": huggingface.write,
    "textbook": state_dicts.write,
    "gguf": gguf.write,
}
_BY_SUFFIX = {".gguf": "gguf", ".pth": "textbook", ".pt": "textbook"}


def choose_format(destination: str | os.PathLike[str], to: str | None, overwrite: bool) -> str:
    """The format to write. Whatever can be refused before a model is fetched is refused here."""
    to = _BY_SUFFIX.get(Path(destination).suffix.lower(), "hf") if to is None else to.lower()
    if to not in _WRITERS:
        raise ArgumentError(f"cannot convert to {to!r}: the formats are {', '.join(_WRITERS)}")
    path = check_destination(destination, overwrite)
    if to == "hf" and path.is_file():
        raise ArgumentError(f"{destination} is a file: name a folder to write")
    if _is_in_use(path):
        if to != "hf":
            raise ArgumentError(f"{destination} is a folder: name a file to write")
        check_replaceable(path)
    return to


def save_checkpoint(
    checkpoint: Checkpoint,
    destination: str | os.PathLike[str],
    to: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a model for another program. A failure leaves the destination as it was.

    Args:
        checkpoint: The model.
        destination: The folder or file to write.
        to: "hf", "textbook" or "gguf". By default the destination's suffix decides.
        overwrite: Whether to replace the file, or the model in the folder. Its other files are kept.
    """
    writer = _WRITERS[choose_format(destination, to, overwrite)]
    path = check_destination(destination, overwrite)
    try:
        if _is_in_use(path):
            save_model(checkpoint, path)
        else:
            with atomic_path(destination, overwrite) as staged:
                writer(checkpoint, staged)
    except OSError as error:
        raise CheckpointError(
            f"cannot write {destination} ({error.strerror or error}): check the folder and its free space"
        ) from None


def _is_in_use(path: Path) -> bool:
    return path.is_dir() and any(path.iterdir())
