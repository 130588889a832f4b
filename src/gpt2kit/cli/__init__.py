"""The `gpt2kit` command: a module for each subcommand, each with a function of the same name."""

import atexit
import errno
import gc
import io
import os
import re
import sys
from collections import Counter
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

import gpt2kit
from gpt2kit.errors import DataError
from gpt2kit.system.terminal import print_to_stderr

# The subcommands, under the headings that --help gives them.
_HEADINGS = {
    "Generate": ("generate", "chat", "compare", "serve"),
    "Measure and look inside": ("score", "evaluate", "lambada", "embed", "inspect"),
    "Train": ("finetune", "classify"),
    "Checkpoints": ("info", "tokenize", "convert"),
}
VERBS = {verb: heading for heading, verbs in _HEADINGS.items() for verb in verbs}
_MODULES = {"chat": "generate", "lambada": "evaluate"}  # of the verbs that share another's
_CONTEXT: dict[str, Any] = {"help_option_names": ["-h", "--help"]}


def _root(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    """GPT-2 on your own machine.

    Try: gpt2kit generate "Every effort moves you" -n 10
    """
    if version:
        print(f"gpt2kit {gpt2kit.__version__}")
        raise typer.Exit


class _Subcommand(TyperCommand):
    """Refuses a repeated option, and answers one of transformers' options with ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            _values, _leftovers, given = self.make_parser(ctx).parse_args(list(args))
        except Exception as error:  # Typer does not export the class of an unknown option's error
            name = getattr(error, "option_name", "")
            if advice := self._advice(name):
                ctx.fail(f"No such option {name}: {advice}")
            raise
        # Typer would silently keep the last.
        for option, times in Counter(given).items():
            if times > 1 and not _may_repeat(option):
                names = "/".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{names} is given {times} times: give it once")
        return super().parse_args(ctx, args)

    def _advice(self, unknown: str) -> str | None:
        """What Python's `generate` says of the same option, in the command line's spelling."""
        from gpt2kit.engine.options import EQUIVALENTS, RequestOptions

        ours = RequestOptions.__annotations__.keys() & {parameter.name for parameter in self.params}
        advice = EQUIVALENTS.get(unknown.removeprefix("--").replace("-", "_"))
        if advice is None or "max_new_tokens" not in ours:  # a command that does not generate
            return None
        return re.sub(rf"\b({'|'.join(ours)})\b", lambda name: "--" + name[0].replace("_", "-"), advice)


def _may_repeat(option: Any) -> bool:
    """A list may, and so may a flag like --json, but not one with an opposite, like --draft/--no-draft."""
    return option.multiple or (option.is_flag and not option.secondary_opts)


def _build_command(arguments: list[str]) -> Any:
    app = typer.Typer(
        callback=_root,
        invoke_without_command=True,  # for --version
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings=_CONTEXT,
    )
    # Only the verb that will run is imported, to keep start-up short.
    for verb in arguments[:1] if arguments[0] in VERBS else VERBS:
        function = getattr(import_module(f"gpt2kit.cli.{_MODULES.get(verb, verb)}"), verb)
        app.command(verb, cls=_Subcommand, rich_help_panel=VERBS[verb])(function)
    root: Any = typer.main.get_command(app)
    for command in (root, *root.commands.values()):
        for parameter in command.get_params(typer.Context(command, **_CONTEXT)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # a flag takes no value, so --help shows no type
    return root


def _fail(message: str, status: int) -> int:
    print_to_stderr("gpt2kit: " + " ".join(message.splitlines()))
    return status


def main(arguments: list[str] | None = None) -> int:
    """Run the command. A user's mistake becomes one line on standard error.

    Args:
        arguments: The words after `gpt2kit`. By default, the process's own.

    Returns:
        The exit status: 0, 1 for an error, 2 for a mistake in the arguments, or 130 after Ctrl-C.
    """
    if arguments is None:
        # Searching the imported modules for garbage, as they load and at exit, is a fifth of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    _prepare_streams()
    try:
        status = _build_command(arguments)(arguments, prog_name="gpt2kit", standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except (gpt2kit.Error, OSError) as error:
        if is_closed_pipe(error):
            # Drop what is left to print, or Python's last flush would complain of the closed pipe.
            with _null_output() as null:
                os.dup2(null.fileno(), sys.stdout.fileno())
            return 1
        return _fail(str(error), 1)
    except Exception as error:
        # Typer's usage errors have no public base class that all its versions share.
        if not hasattr(error, "format_message"):
            raise
        return _fail(f"{error.format_message()} (see --help)", 2)


# The standard streams may be terminals, files, pipes whose reader has gone, or closed.


class _ClosedInput(io.FileIO):
    """Stands in for a closed standard input. Most commands never read that, so only reading is an error."""

    def readinto(self, *_buffer: object) -> NoReturn:
        raise DataError("standard input is closed: pipe the text in, or name a file")

    readall = readinto


def _prepare_streams() -> None:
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


def _null_output() -> io.TextIOWrapper:
    return io.TextIOWrapper(io.FileIO(os.devnull, "w"), "utf-8", "replace")
