from types import SimpleNamespace

import pytest
from support import save_tiny_model, tiny_oracle

from gpt2kit.checkpoints import open_checkpoint

SHAPE = {"vocab_size": 211, "n_positions": 300, "bos_token_id": 210, "eos_token_id": 210}


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """A model whose window is several pages and part of another, and its twin in transformers."""
    folder = save_tiny_model(tmp_path_factory.mktemp("paged"), **SHAPE)
    return SimpleNamespace(checkpoint=open_checkpoint(folder), oracle=tiny_oracle(**SHAPE))
