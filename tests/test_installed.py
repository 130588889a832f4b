"""The built wheel, in an environment of its own: no extras, nothing pinned, outside the checkout."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.weights


def test_the_wheel_runs_the_readmes_commands(tmp_path):
    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    run(sys.executable, "-m", "build", "--outdir", tmp_path, Path(__file__).parent.parent)
    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    run(scripts / "pip", "install", "--no-compile", *tmp_path.glob("*.whl"))

    command = scripts / "gpt2kit"
    assert (
        run(command, "generate", "The T in GPT stands for", "-n", "6")
        == 'The T in GPT stands for "Truly Great Power".\n'
    )
    assert (
        run(command, "generate", "Every effort moves you", "-n", "10")
        == "Every effort moves you forward.\n\nThe first step is to understand\n"
    )
    assert "124,439,808" in run(command, "info", "124M")
    assert "pip install torch matplotlib" in run(command, "inspect", "Hello", "--out", "pictures", status=1)
    run(
        scripts / "python",
        "-c",
        "from importlib.resources import files; assert (files('gpt2kit') / 'py.typed').is_file()",
    )
