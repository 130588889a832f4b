"""The Triton kernels and multi-step decoding: on CUDA, or else on the CPU in Triton's interpreter."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import Direct, needs_cuda, oracle_logits, tiny_oracle

from gpt2kit import Error, LanguageModel
from gpt2kit.backends import create_backend
from gpt2kit.backends.protocol import Chunk
from gpt2kit.backends.pytorch.backend import TorchBackend
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.engine.block_manager import KVCache
from gpt2kit.engine.scheduler import Engine
from gpt2kit.kernels.sampling import SamplingParams, sample_token

pytest.importorskip("triton")
from gpt2kit.backends.pytorch.triton_kernels import sampling

INTERPRETED = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles for the GPU here")
pytestmark = [
    pytest.mark.parametrize(
        "device",
        [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])],
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # the interpreter computes masked lanes too
]


def fused(checkpoint, device, **options):
    return LanguageModel(checkpoint, Engine(TorchBackend(checkpoint, device=device, fused=True)), **options)


def sample_on(device, logits, params):
    rules = torch.tensor([one[:4] for one in params], dtype=torch.float32, device=device)
    keys = torch.tensor([one.key for one in params], device=device)
    out = torch.full_like(keys, -2)
    sampling.sample(torch.from_numpy(logits).to(device), rules, keys, out)
    return out.tolist()


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """One layer and two heads, as the interpreter is slow. Its window is a page and part of another."""
    folder = tmp_path_factory.mktemp("short")
    shape = {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 40}
    tiny_oracle(vocab_size=40, bos_token_id=1, eos_token_id=3, **shape).save_pretrained(folder)
    return open_checkpoint(folder)


@pytest.fixture
def on_cpu(short):
    return LanguageModel(short, Engine(create_backend(short, device="cpu")))


@pytest.mark.parametrize(
    "shape",
    [
        {"n_embd": 14, "n_head": 2, "n_inner": 3, "activation_function": "relu"},
        {"n_embd": 130, "n_head": 1, "n_inner": 75, "activation_function": "gelu"},
        {"n_embd": 64, "n_head": 1, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False},
    ],
)
def test_any_shape_gives_transformers_logits(tmp_path, device, shape):
    oracle = tiny_oracle(vocab_size=40, n_positions=300, bos_token_id=1, eos_token_id=1, **shape)
    oracle.save_pretrained(tmp_path)
    engine = Direct(TorchBackend(open_checkpoint(tmp_path), device=device, fused=True))
    tokens = np.random.default_rng(0).integers(40, size=300).tolist()
    cache, found = KVCache(), []
    for count in (1, 3, 284, 1, 2, 9):  # alone, as rows of one step, and as a prefill
        found.extend(engine.logits([Chunk(cache, tokens[cache.length :][:count], count)]))
    np.testing.assert_allclose(found, oracle_logits(oracle, tokens), atol=1e-4)


def test_a_model_without_qkv_biases(short, device):
    config = dataclasses.replace(short.config, qkv_bias=False)
    tensors = {name: short.tensors[name] for name in config.tensor_shapes()}
    checkpoint = dataclasses.replace(short, config=config, tensors=tensors)
    expected = LanguageModel(checkpoint, Engine(TorchBackend(checkpoint))).generate(
        [5, 6], 4, ignore_eos=True
    )
    assert fused(checkpoint, device).generate([5, 6], 4, ignore_eos=True) == expected


def test_scores_and_embeddings_are_the_cpu_engines(short, on_cpu, device):
    lm, texts = fused(short, device), [list(range(4, 39)), [7, 5, 9]]
    for ours, theirs in zip(lm.score(texts), on_cpu.score(texts), strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
    np.testing.assert_allclose(lm.embed(texts, layer="all"), on_cpu.embed(texts, layer="all"), atol=1e-4)


PARAMS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0.0, 1e-20, 0.3, 1.0, 50.0]),
    top_k=st.sampled_from([0, 1, 2, 7, 50, 299]),
    top_p=st.sampled_from([1.0, 1.0, 0.93, 0.41, 1e-6]),
    min_p=st.sampled_from([0.0, 0.0, 0.03, 1.0]),
    key=st.integers(0, 2**32 - 1),
)


@settings(max_examples=30)
@given(
    params=st.lists(PARAMS, min_size=1, max_size=3),
    vocabulary=st.sampled_from([300, 50257]),
    has_ties=st.booleans(),
    seed=st.integers(0, 999),
)
def test_the_device_samples_the_token_that_the_host_does(device, params, vocabulary, has_ties, seed):
    logits = np.random.default_rng(seed).normal(-100, 3, (len(params), vocabulary)).astype(np.float32)
    logits = logits.round() if has_ties else logits
    logits[:, seed % 7 :: 7] = -np.inf
    assert sample_on(device, logits, params) == list(map(sample_token, params, logits))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_numbers_give_no_token(device, temperature):
    logits = np.zeros((4, 300), np.float32)
    logits[0] = np.nan
    logits[1] = -np.inf
    logits[2, 7] = np.inf
    logits[3, 7] = 99
    assert sample_on(device, logits, [SamplingParams(temperature, 5, 0.9, 0, 1)] * 4) == [-1, -1, -1, 7]


@pytest.mark.parametrize(
    "options",
    [
        {"ignore_eos": True},
        {"temperature": 1.0, "top_k": 9, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 2.0, "ignore_eos": True},
    ],
)
def test_multi_step_texts_are_the_cpu_engines(short, on_cpu, device, options):
    """The prompts end, or restart their windows, at different steps."""
    prompts = [[5], list(range(4, 34)), [*range(4, 36), 9, 9, 9]]
    expected = on_cpu.generate(prompts, 19, seed=2, **options)
    assert fused(short, device).generate(prompts, 19, seed=2, **options) == expected


PROMPT = st.lists(st.sampled_from([4, 5, 6]), max_size=3) | st.integers(30, 40).map(lambda n: [7] * n)
OPTIONS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 5), "ignore_eos": st.booleans()},
    optional={"seed": st.integers(0, 9), "top_k": st.just(5), "repetition_penalty": st.just(1.5)},
).map(lambda options: {"seed": 0, **options} if "top_k" in options else options)


@settings(max_examples=15)
@given(calls=st.lists(st.tuples(st.lists(PROMPT, min_size=1, max_size=3), OPTIONS), min_size=1, max_size=2))
@example(calls=[([[5]], {"max_new_tokens": 5}), ([[], [6]], {"max_new_tokens": 5})])  # nothing is cached yet
def test_any_calls_give_the_cpu_engines_texts(short, on_cpu, device, calls):
    lm = fused(short, device)
    for prompts, options in calls:
        assert lm.generate(prompts, **options) == on_cpu.generate(prompts, **options)


def test_the_host_looks_once_in_many_steps_unless_it_is_needed(short, on_cpu, device, monkeypatch):
    lm, calls = fused(short, device, draft=False), []
    backend, steps = lm.engine.backend, lm.engine.backend.sample_steps
    monkeypatch.setattr(
        backend, "sample_steps", lambda chunks, *rest: calls.append(chunks) or steps(chunks, *rest)
    )
    lm.generate([5, 6], 20, ignore_eos=True)
    assert [len(chunk.tokens) for (chunk,) in calls] == [16, 3]

    for options in ({"repetition_penalty": 2.0}, {"logprobs": 1}):
        assert lm.generate([5, 6], 3, **options).tokens == on_cpu.generate([5, 6], 3, **options).tokens
    assert len(calls) == 2


def test_a_model_that_breaks_midway_fails_as_on_the_cpu(short, device):
    engine = TorchBackend(short, device=device, fused=True)
    engine.paged.model.pos_emb.weight[4] = torch.nan
    (tokens,) = Direct(engine).sample_steps([Chunk(KVCache(), [5] * 7, 0)], [[SamplingParams()] * 7], 40)
    assert tokens.index(-1) == 4
    engine = TorchBackend(short, device=device, fused=True)
    engine.paged.model.pos_emb.weight[4] = torch.nan
    with pytest.raises(Error, match="NaN or infinite"):
        LanguageModel(short, Engine(engine)).generate([5, 6], 6, ignore_eos=True)
