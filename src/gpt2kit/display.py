"""Tokens and users' text, spelled so that every character shows and none acts."""


def escape(text: str, keep: str = "") -> str:
    """Control and invisible characters, other than those in `keep`, as Python's escapes."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def token_label(token: bytes) -> str:
    """A space is `␣`, a newline `\\n`, and each byte of a partial character is like `\\xf0`."""
    return escape(token.decode(errors="backslashreplace")).replace(" ", "␣")
