"""`load(model, engine="torch")` gives what calling the user's module gives, whatever is attached to it."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llms_from_scratch import ch04
from support import Direct

import gpt2kit
from gpt2kit.backends.protocol import Chunk
from gpt2kit.backends.pytorch.live_module import LiveModuleBackend
from gpt2kit.engine.block_manager import KVCache
from gpt2kit.modules import build_model

PROMPT = list(range(3, 43))
VECTOR = torch.linspace(-4, 4, 48)


def steer_last_position(_, __, x):
    x[:, -1] += VECTOR


def ablate_head(_, inputs):
    return inputs[0] * (torch.arange(48) >= 16)


ALTERATIONS = {
    "steering": lambda model: model.trf_blocks[0].register_forward_hook(lambda _, __, x: x + VECTOR),
    "by position": lambda model: model.trf_blocks[0].register_forward_hook(steer_last_position),
    "ablation": lambda model: model.trf_blocks[1].att.out_proj.register_forward_pre_hook(ablate_head),
    "logits": lambda model: model.register_forward_hook(lambda _, __, logits: -logits),
    "attend": lambda model: setattr(model.trf_blocks[0].att, "attend", lambda q, k, v: v.cumsum(2)),
    "one activation": lambda model: setattr(model.trf_blocks[1].ff.layers, "1", torch.nn.Tanh()),
}


@pytest.fixture
def model(small):
    return build_model(small.checkpoint)


def the_books_tokens(model, prompt, count=12):
    return ch04.generate_text_simple(model, torch.tensor([prompt]), count, 300)[0, len(prompt) :].tolist()


def our_tokens(lm, prompts):
    return [completion.tokens for completion in lm.generate(prompts, 12, ignore_eos=True)]


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_generation_follows_the_module(model, alteration):
    prompts = [PROMPT, [*PROMPT, 1, 2], [7]]
    unaltered = [the_books_tokens(model, prompt) for prompt in prompts]
    ALTERATIONS[alteration](model)
    expected = [the_books_tokens(model, prompt) for prompt in prompts]
    lm = gpt2kit.load(model.train(), engine="torch", device="cpu")
    assert our_tokens(lm, prompts) == expected != unaltered
    assert all(layer.training for layer in model.modules())


def test_no_cached_prefix_outlives_a_change_of_hooks(model):
    lm, strength, texts = gpt2kit.load(model, engine="torch", device="cpu"), 1, []

    def compare():
        texts.append(the_books_tokens(model, PROMPT))
        assert our_tokens(lm, [PROMPT]) == texts[-1:]

    compare()
    with model.trf_blocks[0].register_forward_hook(lambda _, __, x: x + strength * VECTOR):
        compare()
        strength = -1
        compare()
    compare()
    assert len(set(map(tuple, texts))) == 3


def test_a_layer_that_is_replaced_after_loading_counts(model):
    lm = gpt2kit.load(model, engine="torch", device="cpu")
    before = our_tokens(lm, [PROMPT])
    model.trf_blocks[0].ff.layers[2] = torch.nn.Linear(model.config.inner_dim, 48)
    assert our_tokens(lm, [PROMPT]) == [the_books_tokens(model, PROMPT)] != before


def test_scores_and_embeddings_follow_the_module(model):
    lm, seen = gpt2kit.load(model, engine="torch", device="cpu"), []
    ALTERATIONS["steering"](model)
    model.trf_blocks[0].register_forward_hook(lambda _, __, x: seen.append(x[0]))
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(
            model(torch.tensor([PROMPT]))[0, :-1], torch.tensor(PROMPT[1:])
        )
    assert lm.score(PROMPT).loss == pytest.approx(loss.item(), abs=1e-4)
    np.testing.assert_allclose(lm.embed(PROMPT, layer=1, pooling="token"), seen[0], atol=1e-5)


def test_a_pickled_model_keeps_its_hooks(model):
    ALTERATIONS["by position"](model)
    lm = pickle.loads(pickle.dumps(gpt2kit.load(model, engine="torch", device="cpu")))
    assert our_tokens(lm, [PROMPT]) == [the_books_tokens(model, PROMPT)]


STEPS = st.tuples(st.booleans(), st.booleans(), st.integers(0, 40), st.sampled_from([1, 2, 35]))


@settings(max_examples=15)
@given(st.lists(STEPS, min_size=3, max_size=8))
def test_a_cache_is_right_through_any_hooks_forks_and_rollbacks(small, steps):
    model, random = build_model(small.checkpoint), np.random.default_rng(0)
    engine = Direct(LiveModuleBackend(model, small.checkpoint))
    cache, text = KVCache(), []
    for is_hooked, is_forked, rollback, count in steps:
        hook = ALTERATIONS["steering"](model)
        if not is_hooked:
            hook.remove()
        cache.length = max(0, cache.length - rollback)
        if is_forked:
            cache = engine.blocks.fork(cache, cache.length)
        tokens = random.integers(211, size=count).tolist()
        text = text[: cache.length] + tokens
        (prediction,) = engine.logits([Chunk(cache, tokens)])
        np.testing.assert_allclose(prediction, model(torch.tensor([text]))[0, -1].detach(), atol=1e-4)
        hook.remove()
