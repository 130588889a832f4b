"""Says why a first call is slow, to a person who is watching."""

import sys


def notify(message: str) -> None:
    if sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        print(f"gpt2kit: {message}", file=sys.stderr, flush=True)
