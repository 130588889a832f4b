"""From what a user calls a model to the place where its files are."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpt2kit.checkpoints.hub import HubRepository
from gpt2kit.config import SIZES
from gpt2kit.errors import ArgumentError, CheckpointError

Source = str | os.PathLike[str]

_OPENAI = "openai-community/gpt2"
REPOSITORIES = {
    **dict.fromkeys(("124m", "gpt2", "gpt2-small"), _OPENAI),
    **dict.fromkeys(("355m", "gpt2-medium"), f"{_OPENAI}-medium"),
    **dict.fromkeys(("774m", "gpt2-large"), f"{_OPENAI}-large"),
    **dict.fromkeys(("1558m", "gpt2-xl"), f"{_OPENAI}-xl"),
    "distilgpt2": "distilbert/distilgpt2",
}
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".pkl", ".index")
_NOT_WEIGHTS = ("meta.pkl", "training_args.bin")  # nanoGPT's vocabulary, and a Trainer's settings
_SUBFOLDER = r"\w[\w.-]*(?:/\w[\w.-]*)*"
# owner/name@revision/subfolder, as huggingface_hub's file system spells it
_HUB_ID = re.compile(
    r"(?P<name>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(?:@(?P<revision>refs/\w+/\w+|\w[\w.-]{0,95}))?"
    rf"(?:/(?P<subfolder>{_SUBFOLDER}))?"
)


class Folder(Protocol):
    """The files of one model, on this computer or on the Hub."""

    def find(self, name: str) -> Path | None:
        """The file of that name, fetched if need be."""

    def at_hand(self, name: str) -> Path | None:
        """The file of that name, if it can be had without a request."""


@dataclass(frozen=True)
class LocalFolder:
    """A Folder on this computer."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    at_hand = find


def is_stock(folder: Folder) -> bool:
    """Whether this is one of the sizes' repositories, which have GPT-2's tokenizer and special tokens."""
    return isinstance(folder, HubRepository) and str(folder) in REPOSITORIES.values()


def find_first(folder: Folder, names: Sequence[str]) -> Path | None:
    """The first of several files that a folder has. One that is cached is preferred to any download."""
    found = (look(name) for look in (folder.at_hand, folder.find) for name in names)
    return next(filter(None, found), None)


def run_folder(folder: Folder) -> Folder | None:
    """The folder above a Trainer's checkpoint or a repository's subfolder, which may hold its tokenizer."""
    if isinstance(folder, HubRepository):
        return HubRepository(folder.name, folder.revision) if folder.subfolder else None
    path = Path(str(folder))
    is_checkpoint = path.name.startswith("checkpoint-") or folder.at_hand("trainer_state.json")
    return LocalFolder(path.parent) if is_checkpoint else None


def weights_files(folder: Path) -> list[Path]:
    """The files in a folder whose names suggest weights."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in WEIGHTS_SUFFIXES
        and path.name not in _NOT_WEIGHTS
        and not path.name.startswith("._")  # macOS's companions
    )


def resolve(
    source: Source, revision: str | None = None, subfolder: str | None = None
) -> HubRepository | Path:
    """Where a size, Hub id, folder or file is. Makes no request.

    Returns:
        A repository, or a path that exists or is the prefix of a TensorFlow checkpoint.
    """
    place = _locate(source)
    for name, value in (("revision", revision), ("subfolder", subfolder)):
        if value and not (isinstance(value, str) and re.fullmatch(_SUBFOLDER, value)):
            raise ArgumentError(f"{name} must be a name such as 'v1' or 'runs/v1', not {value!r}")
    if isinstance(place, HubRepository):
        if revision and place.revision not in (None, revision):
            raise ArgumentError(f"{source} already names a revision: leave revision out")
        inside = "/".join(filter(None, (place.subfolder, subfolder)))
        return HubRepository(place.name, revision or place.revision, inside)
    if revision:
        raise ArgumentError(
            f"{source} is on this computer, and only the Hub has revisions: leave revision out"
        )
    return _locate(place / subfolder) if subfolder else place


def _locate(source: Source) -> HubRepository | Path:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"a model is a size, Hub id, folder or file, not {type(source).__name__}")
    text = os.fspath(source)
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)
    if isinstance(source, str) and (repository := REPOSITORIES.get(text.strip().lower())):
        # The book keeps its downloads in a folder called gpt2, which is not itself a model.
        return path if path.is_dir() and weights_files(path) else HubRepository(repository)
    if text and (os.path.exists(path) or os.path.exists(f"{path}.index")):  # noqa: PTH110 (never raises)
        return path
    if isinstance(source, str) and (parts := _HUB_ID.fullmatch(text)):
        hub = HubRepository(parts["name"], parts["revision"], parts["subfolder"] or "")
        looks_like_a_path = Path(text.partition("/")[0]).is_dir() or path.suffix.lower() in WEIGHTS_SUFFIXES
        if hub.commit or not looks_like_a_path:
            return hub
    if isinstance(source, str) and re.fullmatch(r"[\w -]*|[\d.]+\w", text):
        raise ArgumentError(
            f"unknown model {text!r}: give a size ({', '.join(SIZES)}, distilgpt2), "
            "a Hub id such as openai-community/gpt2, a folder or a file"
        )
    raise CheckpointError(f"there is no file or folder {text}: check the path")
