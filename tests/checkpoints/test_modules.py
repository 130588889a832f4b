import copy
import io
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
import torch
from checkpoints.foreign import (
    COURSE_CONFIG,
    TOKENS,
    CourseAttention,
    CourseModel,
    assert_same_logits,
    book_model,
    logits,
    randomised,
)
from support import TINY, save_tiny_model, tiny_oracle
from torch import nn
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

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


@pytest.mark.parametrize("switch", [{"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}])
def test_transformers_switches_are_honoured(switch):
    oracle = tiny_oracle(vocab_size=40, **switch)
    np.testing.assert_allclose(gpt2kit.load(oracle).logits(TOKENS), logits(oracle), atol=1e-4)


def test_transformers_other_heads(oracle):
    assert_same_logits(build_model(checkpoint_of(oracle.transformer)), oracle)
    for pad_id in range(4):  # one of which ends the tokens that the module is run on
        config = GPT2Config(**TINY, vocab_size=4, pad_token_id=pad_id, id2label={0: "no", 1: "yes"})
        assert checkpoint_of(GPT2ForSequenceClassification(config)).labels == ("no", "yes")


def test_a_module_that_returns_only_its_last_logits_as_nanogpt_does(oracle):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.transformer, self.lm_head = oracle.transformer, oracle.lm_head

        def forward(self, ids):
            return self.lm_head(self.transformer(ids)[0][:, [-1]]), None

    assert_same_logits(build_model(checkpoint_of(Wrapper())), oracle)
    assert gpt2kit.check(Wrapper()).ok


def test_a_transformers_module_has_its_folders_tokenizer(tmp_path):
    save_tiny_model(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    module = GPT2LMHeadModel.from_pretrained(tmp_path)
    assert checkpoint_of(module).tokenizer.encode("Fine") == tokenizer.encode("fine").ids


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_module_is_left_as_it_was(dtype):
    module = book_model().to(dtype).train()
    before, seed = {p: p.data_ptr() for p in module.parameters()}, torch.get_rng_state()
    with torch.autocast("cpu"):
        checkpoint_of(module)
    assert all((p.dtype, p.data_ptr()) == (dtype, address) for p, address in before.items())
    assert all(layer.training for layer in module.modules()) and torch.equal(torch.get_rng_state(), seed)


def test_a_compiled_module_is_not_compiled_again():
    def refuse(graph, inputs):
        raise AssertionError("compiled")

    module = book_model()
    assert_same_logits(build_model(checkpoint_of(torch.compile(module, backend=refuse))), module)


def test_a_head_count_that_is_not_stated_is_checked():
    class Silent(CourseAttention):
        def __init__(self, config):
            super().__init__(config)
            self.count = vars(self).pop("n_heads")

        def forward(self, x):
            with patch.object(self, "n_heads", self.count, create=True):
                return super().forward(x)

    def module(width, n_heads):
        return CourseModel(COURSE_CONFIG | {"embedding_dim": width, "n_heads": n_heads}, Silent)

    assert checkpoint_of(module(128, 2)).config.n_heads == 2
    with pytest.raises(gpt2kit.Error, match=r"first in transformer_blocks\.0\.attention "):
        checkpoint_of(module(128, 4))
    with pytest.raises(gpt2kit.Error, match="looked for num_heads"):
        checkpoint_of(module(12, 3))


def steer_late(layer, inputs, output):
    output[:, 12:] += torch.linspace(0, 0.01, 12)


DIFFERENCES = {
    "trf_blocks.1.att": lambda model: setattr(model.trf_blocks[1].att, "attend", lambda q, k, v: v),
    "trf_blocks.1.ff.layers.1": lambda model: model.trf_blocks[1].ff.layers.__setitem__(1, nn.ReLU()),
    "trf_blocks.1.norm2": lambda model: setattr(model.trf_blocks[1].norm2, "eps", 0.1),
    "trf_blocks.0": lambda model: model.trf_blocks[0].register_forward_hook(steer_late),
    "final_norm": lambda model: model.final_norm.register_forward_pre_hook(lambda _, x: x[0].flip(-1)),
    "its own forward": lambda model: model.register_forward_hook(lambda _, __, x: x / 0.7),
}


@pytest.mark.parametrize("where", DIFFERENCES)
def test_a_module_that_computes_something_else_is_refused(model, where):
    DIFFERENCES[where](model)
    with pytest.raises(gpt2kit.Error, match=rf"first in {where} .*engine=\"torch\""):
        checkpoint_of(model)


def test_every_way_in_refuses_it():
    module, classifier = book_model(), book_model()
    classifier.out_head = nn.Linear(12, 2)
    for faulty in (module, classifier):
        faulty.trf_blocks[1].att.mask.zero_()
    for call in (
        lambda: gpt2kit.load(module),
        lambda: gpt2kit.load(module, engine="torch"),
        lambda: gpt2kit.inspect(module, TOKENS),
        lambda: gpt2kit.load_classifier(classifier),
    ):
        with pytest.raises(gpt2kit.Error, match=r"trf_blocks\.1\.att \(no causal mask"):
            call()


def test_a_hook_that_only_watches_is_no_difference(model):
    model.trf_blocks[0].register_forward_hook(lambda *_: None)
    assert_same_logits(build_model(checkpoint_of(model)), model)
