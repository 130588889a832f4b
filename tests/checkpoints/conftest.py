import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from support import tiny_oracle


@pytest.fixture
def oracle():
    return tiny_oracle(vocab_size=40, n_positions=16, n_embd=12, bos_token_id=0, eos_token_id=0)


@pytest.fixture
def saved(oracle, tmp_path):
    oracle.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture
def tensorflow_folder(tmp_path):
    """A copy, which a test may damage, of the checkpoint that real TensorFlow wrote."""
    return Path(shutil.copytree(Path(__file__).with_name("tensorflow_tiny"), tmp_path / "models" / "tiny"))


@pytest.fixture(scope="session")
def vocabulary_files():
    return {name: hf_hub_download("openai-community/gpt2", name) for name in ("vocab.json", "merges.txt")}


@pytest.fixture(scope="session")
def tiktoken_gpt2(vocabulary_files):
    """OpenAI's own tokenizer, built from the Hub's files."""
    import tiktoken.load
    from tiktoken_ext.openai_public import r50k_pat_str

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(
            vocabulary_files["merges.txt"], vocabulary_files["vocab.json"]
        )
    return tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256}
    )
