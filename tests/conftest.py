import importlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The tests' many small models stay out of the user's own cache.
os.environ["GPT2KIT_CACHE"] = str(Path(__file__).parent.parent / ".pytest_cache" / "gpt2kit")
os.environ["GPT2KIT_CACHE_GB"] = "6"
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each process has one core, on which torch's and NumPy's idle threads would spin.
    os.environ["OMP_NUM_THREADS"] = "1"

# Without a GPU, Triton's kernels run in its interpreter. It must be told before anything imports it.
if not importlib.import_module("torch").cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("few", settings.get_profile("seeded"), max_examples=4)  # for emulators
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public test sets. Tests that need it skip without it."""
    if "GPT2KIT_DATA" not in os.environ:
        pytest.skip("GPT2KIT_DATA is not set")
    return Path(os.environ["GPT2KIT_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A two-layer Hugging Face folder with a window of 64 and GPT-2's tokenizer."""
    from support import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives (status, standard output, standard error)."""
    from gpt2kit.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run
