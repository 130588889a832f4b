"""Limits on the time, memory and output of a chat template that came with a model.

Jinja's sandbox has none, and one short expression can ask for hours or terabytes. Nothing can stop that from
inside, so the template runs in a child process, which is kept for the next call. They exchange lines of JSON.
"""

import atexit
import faulthandler
import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.system.locks import fork_safe_lock

MAX_SECONDS = 5
MAX_MEMORY_BYTES = 2**30  # only Linux enforces it
MAX_ADDED_CHARACTERS = 10**6  # beyond the messages, which escaping may lengthen
_ESCAPED_LENGTH = 6  # of one character, as in \u00e9

_lock = fork_safe_lock()
_children: dict[int, subprocess.Popen[bytes]] = {}  # by parent, as a fork must not use the one it inherits


def render_with_limits(source: str, variables: dict[str, Any]) -> str:
    """What `sandbox.render` gives, or raises."""
    call = json.dumps([source, variables, MAX_SECONDS]).encode() + b"\n"
    with _lock:
        answer = b""
        try:
            answer = _exchange(call)
        finally:
            if not answer.endswith(b"\n"):  # after Ctrl-C, too, the next call must not get this one's answer
                _end_child()
    if not answer.endswith(b"\n"):
        raise CheckpointError(
            f"the model's chat template did not finish in {MAX_SECONDS} s: mend it in the model's folder"
        )
    error, text = json.loads(answer)
    if error:
        raise (ArgumentError if error == ArgumentError.__name__ else CheckpointError)(text)
    return text


def _exchange(call: bytes) -> bytes:
    child = _children.get(os.getpid())
    if child is None or child.poll() is not None:
        _end_child()
        child = _children[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # so that the terminal's Ctrl-C does not reach it
        )
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(call)
        child.stdin.flush()
    return child.stdout.readline()


@atexit.register
def _end_child() -> None:
    if child := _children.pop(os.getpid(), None):
        with suppress(BrokenPipeError), child:  # closes its pipes, and waits for it
            child.kill()


def _answer_calls() -> None:
    """The child's whole life."""
    from gpt2kit.generation.sandbox import broken_template, render

    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # its limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for call in sys.stdin.buffer:
        source, variables, seconds = json.loads(call)
        faulthandler.dump_traceback_later(seconds, exit=True)  # works even inside one long operation
        try:
            text = render(source, variables)
            if len(text) > _ESCAPED_LENGTH * len(call) + MAX_ADDED_CHARACTERS:
                raise broken_template(f"it wrote {len(text):,} characters")
            answer = ["", text]
        except (ArgumentError, CheckpointError) as error:
            answer = [type(error).__name__, str(error)[:1000]]
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _answer_calls()
