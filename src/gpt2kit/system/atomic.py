"""Writing a file or folder so that it appears whole or not at all, even after a kill or a power cut."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpt2kit.errors import ArgumentError

_STAGING = ".gpt2kit-{}.partial"
_RENAME_RETRIES = 40 if sys.platform == "win32" else 0
_RETRY_SECONDS = 0.05


def check_destination(destination: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Return `destination` as an absolute path, or raise ArgumentError if writing there would lose something.

    An empty folder is free to use, and `overwrite` frees anything but a folder that holds the current one.
    """
    path = Path(destination).expanduser().resolve()
    if path.exists() and not overwrite and (not path.is_dir() or any(path.iterdir())):
        raise ArgumentError(f"{destination} already exists: choose another name, or pass --overwrite")
    if path.is_dir() and Path.cwd().is_relative_to(path):
        raise ArgumentError(f"{destination} holds the current folder and cannot be replaced: name a new one")
    return path


@contextmanager
def atomic_path(destination: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield a path that does not exist yet. The file or folder made there becomes `destination` on success.

    `overwrite` allows a file that is already there to be replaced.
    """
    path = check_destination(destination, overwrite)
    with staging_folder(path.parent) as staging:
        new, old = staging / path.name, staging / f"{path.name}.old"
        yield new
        check_destination(destination, overwrite)  # it may have appeared meanwhile
        if path.is_dir() and not new.is_dir() and any(path.iterdir()):
            raise ArgumentError(f"{destination} is a folder: name a file to write")
        flush_to_disk(new)
        if path.exists() and (path.is_dir() or new.is_dir()):  # only a file can replace a file in one step
            rename_all([(path, old), (new, path)])
        else:
            rename(new, path)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder inside `parent`, and remove it afterwards."""
    from filelock import FileLock

    _remove_abandoned(parent)
    # Not mkdtemp: on Windows, what is made in its folder stays private to the owner after a rename.
    folder = parent / _STAGING.format(os.urandom(6).hex())
    folder.mkdir(parents=True)
    try:
        with FileLock(folder / "lock"):  # shows that the writer is alive
            (folder / "files").mkdir()
            yield folder / "files"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Remove the staging folders in `parent` whose writers were killed."""
    from filelock import FileLock

    for folder in parent.glob(_STAGING.format("*")):
        with suppress(OSError):  # as FileLock's Timeout is
            # With nothing in it but the lock, its writer may be about to take that.
            if any(path.name != "lock" for path in folder.iterdir()):
                with FileLock(folder / "lock", timeout=0):
                    pass
                shutil.rmtree(folder)


def rename_all(moves: list[tuple[Path, Path]]) -> None:
    """Rename each source to its destination. If that fails or is interrupted, put them all back."""
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            rename(source, destination)
    except BaseException:
        for source, destination in reversed(started):
            if destination.exists() and not source.exists():  # the last one may not have happened
                rename(destination, source)
        raise


def rename(source: Path, destination: Path) -> None:
    """`source.replace(destination)`. Windows refuses while a virus scanner, say, has either open: so wait."""
    for _ in range(_RENAME_RETRIES):
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(_RETRY_SECONDS)
    source.replace(destination)


def flush_to_disk(path: Path) -> None:
    """Sync a file, or a folder's files. Without that, a power cut could leave a name on missing bytes."""
    for file in filter(Path.is_file, (path, *path.rglob("*"))):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
