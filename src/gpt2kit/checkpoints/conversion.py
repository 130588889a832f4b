"""Writing a checkpoint in another program's format."""

import os
from collections.abc import Callable
from pathlib import Path

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.formats import gguf, huggingface, state_dicts
from gpt2kit.checkpoints.sources import LocalFolder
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
    if path.is_dir() and any(path.iterdir()):
        if to != "hf":
            raise ArgumentError(f"{destination} is a folder: name a file to write")
        if not huggingface.holds_only_a_model(LocalFolder(path)):
            raise ArgumentError(
                f"{destination} holds more than a Hugging Face model, and would be replaced whole: "
                "name a new folder"
            )
    return to


def save_checkpoint(
    checkpoint: Checkpoint,
    destination: str | os.PathLike[str],
    to: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write `"hf"`, `"textbook"` or `"gguf"`; by default as the suffix says. A failure leaves nothing."""
    writer = _WRITERS[choose_format(destination, to, overwrite)]
    try:
        with atomic_path(destination, overwrite) as path:
            writer(checkpoint, path)
    except OSError as error:
        raise CheckpointError(
            f"cannot write {destination} ({error.strerror or error}): check the folder and its free space"
        ) from None
