"""A head count that no file states is checked against the weights."""

from pathlib import Path

import pytest
import torch
from checkpoints.foreign import BOOK_CONFIG
from llms_from_scratch import ch04, ch05
from safetensors.torch import save_file
from support import tiny_oracle

import gpt2kit
from gpt2kit.checkpoints import head_count, open_checkpoint, open_tokenizer
from gpt2kit.config import SIZES

TEXT = (
    "The old man walked down to the river every morning, and he sat there for an hour. When the sun came up, "
    "the old man walked back to his house, where he made a cup of tea and read the newspaper."
)


@pytest.mark.weights
def test_124m_shows_its_twelve_heads(tmp_path):
    from huggingface_hub import hf_hub_download

    blob = Path(hf_hub_download("openai-community/gpt2", "model.safetensors")).resolve()
    if blob.with_name("config.json").exists():
        pytest.skip("the cache has no links here, so the weights lie beside their config")
    assert open_checkpoint(blob).config.n_heads == 12


@pytest.mark.weights
def test_chapter_5s_shorter_window_shows_them_too(tmp_path):
    state = {name: torch.tensor(tensor) for name, tensor in open_checkpoint("124M").tensors.items()}
    state |= {"pos_emb.weight": state["pos_emb.weight"][:256], "out_head.weight": state["tok_emb.weight"]}
    torch.save(state, tmp_path / "model.pth")
    assert open_checkpoint(tmp_path / "model.pth").config.n_heads == 12


def test_the_losses_are_transformers(tmp_path):
    tiny_oracle().save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    ids = torch.tensor([open_tokenizer("gpt2").encode(TEXT)])
    expected = [tiny_oracle(n_head=count)(ids, labels=ids).loss.item() for count in (1, 3, 8)]
    assert head_count.losses_by_head_count(checkpoint.config, checkpoint.tensors, [1, 3, 8]) == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize("n_heads", [4, 6, 12])
def test_a_little_training_shows_where_the_heads_end(n_heads):
    torch.manual_seed(0)
    settings = BOOK_CONFIG | {"emb_dim": 384, "n_heads": n_heads, "n_layers": 2}
    model, ids = ch04.GPTModel(settings), torch.randint(40, (4, 17))
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    for _ in range(15):
        optimizer.zero_grad()
        ch05.calc_loss_batch(ids[:, :-1], ids[:, 1:], model, "cpu").backward()
        optimizer.step()
    config = gpt2kit.GPTConfig.from_dict(settings)
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    shown = [count for count in (4, 6, 12) if head_count.shows_head_edges(config, tensors, count)]
    assert shown == [n_heads]


def test_weights_that_show_no_count_or_another(tmp_path, monkeypatch):
    """With a small shape made one of OpenAI's, so that no 124M model need be trained."""
    monkeypatch.setitem(SIZES, "124M", (128, 1, 4))
    state = tiny_oracle(n_embd=128, n_layer=1, n_head=1, n_positions=1024).transformer.state_dict()
    save_file(state, path := tmp_path / "bare.safetensors")
    with pytest.raises(
        gpt2kit.Error, match=r"its weights do not show it: pass n_heads.*GPT_CONFIG_124M has 12"
    ):
        open_checkpoint(path)
    assert open_checkpoint(path, n_heads=1).config.n_heads == 1

    monkeypatch.setattr(
        head_count, "cached_json", lambda key, compute: [5.0, 5.0, 3.0]
    )  # for 4, 2 and 1 heads
    with pytest.raises(gpt2kit.Error, match="work best with 1, where OpenAI's have 4"):
        open_checkpoint(path)
