"""Writing a file or folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt2kit.errors import ArgumentError


def check_destination(destination: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """The absolute path to write, refused if something there would be lost. An empty folder is free."""
    path = Path(destination).expanduser().resolve()
    if path.exists() and not overwrite and (not path.is_dir() or any(path.iterdir())):
        raise ArgumentError(f"{destination} already exists: choose another name, or pass --overwrite")
    if Path.cwd().is_relative_to(path):
        raise ArgumentError(f"{destination} holds the current folder and cannot be replaced: name a new one")
    return path


@contextmanager
def atomic_path(destination: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """A path that does not exist yet. The file or folder made there becomes `destination` on success."""
    path = check_destination(destination, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".gpt2kit-", suffix=".partial", dir=path.parent))
    new, old = staging / path.name, staging / f"{path.name}.old"
    try:
        yield new
        check_destination(destination, overwrite)  # it may have appeared meanwhile
        if path.is_dir() and not new.is_dir() and any(path.iterdir()):
            raise ArgumentError(f"{destination} is a folder: name a file to write")
        if path.exists() and (path.is_dir() or new.is_dir()):
            path.rename(old)  # only a file can replace a file in one step
        new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(staging, ignore_errors=True)
