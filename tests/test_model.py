import numpy as np
import pytest
import torch
from support import oracle_logits, tiny_oracle
from transformers import GPT2Config, GPT2LMHeadModel

import gpt2kit
from gpt2kit import GPTConfig, GPTModel

SMALL = GPTConfig(vocab_size=100, context_length=16, emb_dim=32, n_heads=4, n_layers=2)


def test_logits_equal_transformers(tiny_folder):
    model, tokens = GPTModel.from_pretrained(tiny_folder), list(range(100, 164))
    assert not model.training
    with torch.no_grad():
        logits = model(torch.tensor([tokens]))[0]
    np.testing.assert_allclose(logits, oracle_logits(tiny_oracle(), tokens), atol=2e-5)


@pytest.mark.parametrize(
    ("size", "width", "layers", "heads"),
    [("124M", 768, 12, 12), ("355m", 1024, 24, 16), ("774M", 1280, 36, 20), ("1558M", 1600, 48, 25)],
)
def test_sizes_have_transformers_parameter_counts(size, width, layers, heads):
    config = GPTConfig.from_size(size)
    with torch.device("meta"):
        ours, theirs = (
            GPTModel(config),
            GPT2LMHeadModel(GPT2Config(n_embd=width, n_layer=layers, n_head=heads)),
        )
    assert config.n_heads == heads
    assert config.n_parameters == sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()


@pytest.mark.parametrize(
    "changes", [{}, {"qkv_bias": False}, {"tie_head": False}, {"ff_dim": 7}, {"n_labels": 3}]
)
def test_config_lists_the_models_tensors(changes):
    config = GPTConfig(**vars(SMALL) | changes)
    assert {name: tuple(p.shape) for name, p in GPTModel(config).named_parameters()} == config.tensor_shapes()


def test_initialisation_is_gpt2s():
    torch.manual_seed(0)
    model = GPTModel(GPTConfig(vocab_size=500, emb_dim=128, n_heads=2, n_layers=8))
    block = model.trf_blocks[3]
    assert model.out_head.weight is model.tok_emb.weight
    for layer, deviation in [
        (model.tok_emb, 0.02),
        (model.pos_emb, 0.01),
        (block.att.W_key, 0.02),
        (block.att.out_proj, 0.005),
        (block.ff.layers[2], 0.005),
    ]:
        assert layer.weight.std().item() == pytest.approx(deviation, rel=0.05)
    assert not block.att.W_key.bias.any()
    assert (block.norm1.scale == 1).all()


def test_no_token_sees_the_future():
    model = GPTModel(SMALL).eval()
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]]))
    assert torch.allclose(first[:3], second[:3], atol=1e-6)
    assert not torch.allclose(first[3], second[3], atol=1e-3)


def test_dropout_is_for_training_only():
    model, tokens = GPTModel(SMALL), torch.tensor([[1, 2, 3]])
    assert not torch.equal(model(tokens), model(tokens))
    model.eval()
    assert torch.equal(model(tokens), model(tokens))


def test_a_reassigned_parameter_takes_effect_in_the_model_and_on_the_engine():
    model, tokens = GPTModel(SMALL).eval(), [1, 2, 3]
    loaded_before = gpt2kit.load(model)
    before = loaded_before.logits(tokens)
    model.final_norm.shift = torch.nn.Parameter(torch.randn(32))
    model.tok_emb.weight.data.mul_(2)
    after = model(torch.tensor([tokens]))[0].detach().numpy()
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(gpt2kit.load(model).logits(tokens), after, atol=1e-5)
    np.testing.assert_array_equal(loaded_before.logits(tokens), before)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"emb_dim": 10, "n_heads": 3}, "n_heads"),
        ({"n_layers": 0}, "n_layers"),
        ({"depth": 3}, "depth"),
        ({"drop_rate": 2}, "drop_rate"),
    ],
)
def test_a_bad_config_is_named(settings, named):
    with pytest.raises(gpt2kit.Error, match=named):
        GPTModel(settings)


def test_too_many_tokens_are_refused():
    with pytest.raises(ValueError, match=r"17 tokens .* 16"):
        GPTModel(SMALL)(torch.zeros(1, 17, dtype=torch.long))
