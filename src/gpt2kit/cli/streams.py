"""The command's standard streams, which may be terminals, files, pipes whose reader has gone, or closed."""

import errno
import io
import os
import sys
from typing import NoReturn

from gpt2kit.errors import DataError


class _ClosedInput(io.FileIO):
    """Is no error until it is read, as most commands never read it."""

    def readinto(self, *_buffer: object) -> NoReturn:
        raise DataError("standard input is closed: pipe the text in, or name a file")

    readall = readinto


def prepare() -> None:
    """Give every closed stream a stand-in, so that no command meets None, and set the output's encoding."""
    # In this order each stand-in gets its stream's own descriptor. Otherwise the next file to be opened
    # would, and a library's warning would be written into that file.
    if sys.stdin is None:
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_ClosedInput(os.devnull)), "utf-8")
    if sys.stdout is None:
        sys.stdout = _null_output()
    if sys.stderr is None:
        sys.stderr = _null_output()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal shows what it can; a file or pipe loses nothing.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def is_closed_pipe(error: Exception) -> bool:
    """Whether `error` says that the output's reader has gone, as `head` does when it has enough."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None  # with a name, it is about a path that Windows does not allow
    return isinstance(error, BrokenPipeError)


def discard_output() -> None:
    """Drop what is left to print, or Python's last flush would complain of the closed pipe."""
    with _null_output() as null:
        os.dup2(null.fileno(), sys.stdout.fileno())


def _null_output() -> io.TextIOWrapper:
    return io.TextIOWrapper(io.FileIO(os.devnull, "w"), "utf-8", "replace")
