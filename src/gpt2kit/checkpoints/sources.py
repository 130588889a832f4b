"""From what a user calls a model to the place where its files are."""

import os
import re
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
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".index")


class Folder(Protocol):
    def find(self, name: str) -> Path | None:
        """The file of that name, fetched if need be."""

    def at_hand(self, name: str) -> Path | None:
        """The file of that name, if it can be had without a request."""


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    at_hand = find


def weights_files(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if not path.name.startswith("._"))  # macOS's companions
    return sorted(path for path in files if path.suffix.lower() in WEIGHTS_SUFFIXES)


def resolve(source: Source) -> HubRepository | Path:
    """Makes no request. A path exists, or is the prefix of a TensorFlow checkpoint."""
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"a model is a size, Hub id, folder or file, not {type(source).__name__}")
    text = os.fspath(source)
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)
    if isinstance(source, str) and (repository := REPOSITORIES.get(text.strip().lower())):
        # The book keeps its downloads in a folder called gpt2, which is not itself a model.
        return path if path.is_dir() and weights_files(path) else HubRepository(repository)
    if text and (os.path.exists(path) or os.path.exists(f"{path}.index")):  # noqa: PTH110 (never raises)
        return path
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", text):
        hub = HubRepository(text)
        if hub.commit or not (path.parent.is_dir() or path.suffix.lower() in WEIGHTS_SUFFIXES):
            return hub
    if isinstance(source, str) and re.fullmatch(r"[\w -]*|[\d.]+\w", text):
        raise ArgumentError(
            f"unknown model {text!r}: give a size ({', '.join(SIZES)}, distilgpt2), "
            "a Hub id such as openai-community/gpt2, a folder or a file"
        )
    raise CheckpointError(f"there is no file or folder {text}: check the path")
