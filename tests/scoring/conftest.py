import pytest

import gpt2kit


@pytest.fixture(scope="package")
def lm(tiny_folder):
    return gpt2kit.load(tiny_folder, device="cpu")


@pytest.fixture(scope="package")
def oracle(tiny_folder):
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(tiny_folder).eval()


@pytest.fixture
def run(cli, tiny_folder, tmp_path):
    """Saves a file and runs a command on it."""

    def run(verb, name, content, *options, model=tiny_folder):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli(verb, tmp_path / name, "-m", model, "--device", "cpu", *options)

    return run
