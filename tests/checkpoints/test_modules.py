import copy
import io

import pytest
import torch
from checkpoints.foreign import COURSE_CONFIG, CourseModel, assert_same_logits, book_model, randomised
from torch import nn

import gpt2kit
from gpt2kit import GPTConfig, GPTModel
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.modules import build_model, checkpoint_of


@pytest.fixture
def model():
    return randomised(GPTModel(GPTConfig(40, 16, 12, n_heads=3, n_layers=2, qkv_bias=False)))


def test_loading_draws_no_random_weights_and_shares_no_memory(saved):
    state = torch.get_rng_state()
    model = GPTModel.from_pretrained(saved)
    assert torch.equal(torch.get_rng_state(), state)
    assert not model.training and model.out_head.weight is model.tok_emb.weight
    assert all(p.requires_grad and p.is_contiguous() for p in model.parameters())
    twin = build_model(checkpoint_of(model))
    assert {p.data_ptr() for p in twin.parameters()}.isdisjoint(p.data_ptr() for p in model.parameters())


def test_a_subclass_keeps_its_own_layers(saved, oracle):
    class WithProbe(GPTModel):
        def __init__(self, config):
            super().__init__(config)
            self.probe = nn.Parameter(torch.ones(3))

    model = WithProbe.from_pretrained(saved)
    assert model.probe.tolist() == [1, 1, 1]
    assert_same_logits(model, oracle)


def test_a_model_too_big_is_refused_before_it_is_read(saved, monkeypatch):
    checkpoint = open_checkpoint(saved)
    checkpoint.tensors = None
    monkeypatch.setattr("gpt2kit.system.memory.available_memory", lambda: 1000)
    with pytest.raises(gpt2kit.Error, match="GB of memory"):
        build_model(checkpoint)


def test_a_copied_or_saved_model_remembers_its_tokenizer(saved):
    model = GPTModel.from_pretrained(saved, tokenizer="gpt2")
    torch.save(copy.deepcopy(model), file := io.BytesIO())
    file.seek(0)
    assert checkpoint_of(torch.load(file, weights_only=False)).tokenizer.encode("Fine.") == [34389, 13]


def add_one_bias(model):
    model.trf_blocks[1].att.W_value.bias = nn.Parameter(torch.randn(12))


def untie(model):
    model.out_head.weight = nn.Parameter(torch.randn(40, 12))


def make_classifier(model):
    model.out_head = nn.Linear(12, 3)


def drop_a_block(model):
    model.trf_blocks = model.trf_blocks[:1]


def use_relu(model):
    for block in model.trf_blocks:
        block.ff.layers[1] = nn.ReLU()


@pytest.mark.parametrize("change", [add_one_bias, untie, make_classifier, drop_a_block, use_relu])
def test_a_change_to_a_module_takes_effect(model, change):
    assert checkpoint_of(model).config == model.config
    change(model)
    assert checkpoint_of(model).config != model.config
    assert_same_logits(build_model(checkpoint_of(model)), model)


def test_other_peoples_modules(oracle):
    for module in (book_model(), randomised(CourseModel(COURSE_CONFIG)), oracle):
        assert_same_logits(build_model(checkpoint_of(module)), module)
    assert_same_logits(build_model(checkpoint_of(nn.DataParallel(oracle))), oracle)


def test_a_module_that_is_no_longer_gpt2_is_refused(model):
    model.trf_blocks[1].att.num_heads = 2
    with pytest.raises(gpt2kit.Error, match="layers differ in n_heads"):
        checkpoint_of(model)
    model.trf_blocks[0].ff.layers[1] = nn.SiLU()
    with pytest.raises(gpt2kit.Error, match="neither GELU nor ReLU"):
        checkpoint_of(model)
    with pytest.raises(gpt2kit.Error, match="not a GPT-2"):
        checkpoint_of(nn.Linear(2, 2))
