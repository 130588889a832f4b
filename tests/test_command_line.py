"""What all commands share: their options, their help and their standard streams."""

import errno
import subprocess
import sys

import pytest

from gpt2kit.cli import VERBS, is_closed_pipe

COMMAND = [sys.executable, "-m", "gpt2kit"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "a", "-m", "A", "-m", "B"], "--model"),
        (["generate", "a", "-n1", "--max-new-tokens=2"], "--max-new-tokens"),
        (["generate", "a", "--draft", "--no-draft"], "--no-draft"),
        (["score", "a.csv", "--text-column", "a", "--text-column", "b"], "--text-column"),
    ],
)
def test_a_repeated_option_is_refused(cli, arguments, named):
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "")
    assert named in err and "given 2 times" in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["generate", "a", "--max-length=9"], "use --max-new-tokens, which does not count the prompt (see"),
        (["generate", "a", "--eos_token_id", "9"], "the model's own end tokens end the text; use --stop for"),
        (["generate", "a", "--num-beam-groups", "2"], "use --num-return-sequences with a --temperature"),
    ],
)
def test_an_option_of_transformers_is_answered_with_ours(cli, arguments, advice):
    status, _, err = cli(*arguments)
    assert status == 2 and advice in err
    assert advice not in cli("info", *arguments[2:])[2]


def test_lists_and_flags_may_be_repeated_and_a_value_may_look_like_an_option(cli, tiny_folder):
    repeats = ["--stop", "-n", "--stop", "-n", "--json", "--json"]
    assert cli("generate", "a", "-m", tiny_folder, "-n", 1, *repeats)[0] == 0


def test_help_shows_no_type_beside_a_flag(cli):
    for arguments in (["--help"], *([verb, "--help"] for verb in VERBS)):
        status, out, _ = cli(*arguments)
        assert status == 0 and "--help" in out
        assert "<bool>" not in out


@pytest.mark.skipif(sys.platform == "win32", reason="closes the streams with sh")
def test_closed_streams(cli, tiny_folder):
    def run(closing, *arguments):
        command = ["sh", "-c", f'exec "$@" {closing}', "sh", *COMMAND, *arguments, "-m", tiny_folder]
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        return done.returncode, done.stdout, done.stderr

    assert run("<&- 2>&-", "generate", "a", "-n", "3") == cli("generate", "a", "-n", 3, "-m", tiny_folder)
    assert run(">&-", "generate", "a", "-n", "3") == (0, "", "")
    assert run("2>&-", "generate", "a", "--colour") == (2, "", "")
    status, out, err = run("<&-", "generate", "-")
    assert (status, out) == (1, "")
    assert "standard input is closed" in err and err.count("\n") == 1


def test_a_closed_pipe_ends_the_command_quietly(tiny_folder):
    command = [*COMMAND, "generate", "a", "-m", tiny_folder, "-n", "1000000", "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(100)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


@pytest.mark.parametrize("path", [None, "what?.txt"])
def test_on_windows_einval_is_a_closed_pipe_unless_it_names_a_path(monkeypatch, path):
    monkeypatch.setattr(sys, "platform", "win32")
    assert is_closed_pipe(OSError(errno.EINVAL, "Invalid argument", path)) == (path is None)
