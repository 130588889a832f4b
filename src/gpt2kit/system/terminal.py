"""What people see: notices, and text spelled so that every character shows and none acts."""

import sys
from contextlib import suppress


def print_to_stderr(line: str) -> None:
    """Print a line of news, unless standard error is closed. `print` would then use standard output."""
    if sys.stderr is not None:
        with suppress(OSError):  # a pipe whose reader has gone
            print(line, file=sys.stderr, flush=True)


def notify(message: str) -> None:
    """Say why a first call is slow, to a person who is watching."""
    if sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        print_to_stderr(f"gpt2kit: {message}")


def escape(text: str, keep: str = "") -> str:
    """The text with its control and invisible characters, less those in `keep`, as Python's escapes."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def token_label(token: bytes) -> str:
    """A token as people see it: a space is `␣`, a newline `\\n`, a byte of a partial character `\\xf0`."""
    return escape(token.decode(errors="backslashreplace")).replace(" ", "␣")
