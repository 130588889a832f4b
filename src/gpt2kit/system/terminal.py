"""What people see: notices, and text spelled so that every character shows and none acts."""

import sys


def notify(message: str) -> None:
    """Say why a first call is slow, to a person who is watching."""
    if sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        print(f"gpt2kit: {message}", file=sys.stderr, flush=True)


def escape(text: str, keep: str = "") -> str:
    """The text with its control and invisible characters, less those in `keep`, as Python's escapes."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def token_label(token: bytes) -> str:
    """A token as people see it: a space is `␣`, a newline `\\n`, a byte of a partial character `\\xf0`."""
    return escape(token.decode(errors="backslashreplace")).replace(" ", "␣")
