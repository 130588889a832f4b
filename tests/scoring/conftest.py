import pytest

import gpt2kit


@pytest.fixture(scope="package")
def lm(tiny_folder):
    return gpt2kit.load(tiny_folder, device="cpu")


@pytest.fixture(scope="package")
def oracle(tiny_folder):
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(tiny_folder).eval()
