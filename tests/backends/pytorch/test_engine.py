"""What is particular to the PyTorch backend: its pool, its passes, and torch's global settings."""

import dataclasses

import numpy as np
import pytest
import torch
from fake_cuda import pretend_a_card
from hypothesis import given
from hypothesis import strategies as st
from support import Direct, oracle_logits, tiny_oracle

from gpt2kit import LanguageModel
from gpt2kit.backends.protocol import BlockTable, Chunk, Sampling
from gpt2kit.backends.pytorch import backend as engine_module
from gpt2kit.backends.pytorch import passes
from gpt2kit.backends.pytorch.arithmetic import exact_arithmetic
from gpt2kit.backends.pytorch.backend import TorchBackend
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.engine.block_manager import KVCache, PrefixCache
from gpt2kit.engine.scheduler import Engine
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.kernels.sampling import SamplingParams

TEXT = list(range(3, 73))


@pytest.fixture
def engine(small):
    return Direct(TorchBackend(small.checkpoint))


def all_logits(engine, tokens=TEXT):
    return engine.logits([Chunk(None, tokens, len(tokens))])


def with_head(checkpoint, head, **tensors):
    config = dataclasses.replace(checkpoint.config, tie_head=False)
    tensors = {**checkpoint.tensors, "out_head.weight": head, **tensors}
    return dataclasses.replace(checkpoint, config=config, tensors=tensors)


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(1, 524), st.integers(0, 9)), max_size=400))
def test_passes_are_bounded_and_make_each_prediction_once(sizes):
    runs = [
        Chunk(BlockTable(list(range(32)), start), [7] * count, min(outputs, count))
        for start, count, outputs in sizes * 10
    ]
    planned = list(passes.plan_passes(runs))
    places = sorted(place for batch in planned for place in batch.outputs)
    assert places == list(range(sum(run.outputs for run in runs)))
    assert sum((batch.tokens == 7).sum() for batch in planned) == sum(len(run.tokens) for run in runs)
    for batch in planned:
        rows, time, read = batch.shape
        assert rows * time <= min(
            passes.MAX_NEW_TOKENS, 1.25 * (batch.tokens == 7).sum() + passes.FREE_PADDING
        )
        assert rows * (read - 1) * passes.PAGE_SIZE <= passes.MAX_CACHED_TOKENS
        assert (batch.slots[batch.tokens != 7] // passes.PAGE_SIZE == passes.PADDING_PAGE).all()


def filled(engine, tokens):
    cache = KVCache()
    engine.logits([Chunk(cache, tokens, 0)])
    return cache


def assert_continues(engine, cache, oracle, text):
    (last,) = engine.logits([Chunk(cache, text[cache.length :])])
    np.testing.assert_allclose(last, oracle_logits(oracle, text)[-1], atol=1e-4)


def pool_pages(engine):
    return len(engine.paged.layers[0].keys) - 1


def test_a_cache_takes_pages_as_it_is_written_and_gives_them_back(engine, monkeypatch):
    monkeypatch.setattr(engine_module, "free_memory", lambda device: 0)
    assert engine.blocks.bytes_for(33) == engine.blocks.bytes_for(64) == 64 * 48 * 4 * 2 * 2
    cache = filled(engine, TEXT[:33])
    assert engine.blocks.available_bytes() == 0
    del cache
    assert engine.blocks.available_bytes() == engine.blocks.bytes_for(33)
    for _ in range(5):
        filled(engine, TEXT[:33])
    assert pool_pages(engine) == 2


def test_forks_share_whole_pages_and_copy_the_one_that_they_write(engine, small, monkeypatch):
    monkeypatch.setattr(engine_module, "free_memory", lambda device: 0)
    source = filled(engine, TEXT)
    forks = [engine.blocks.fork(source, 69) for _ in range(8)]
    assert pool_pages(engine) == 3
    engine.logits([Chunk(fork, [token]) for token, fork in enumerate(forks)])
    assert pool_pages(engine) == 3 + 8
    assert_continues(engine, source, small.oracle, [*TEXT, 5])
    del source
    assert_continues(engine, forks[4], small.oracle, [*TEXT[:69], 4, 5])


def test_a_large_pool_shrinks_to_the_caches_that_are_left(engine, small):
    prefix_cache = PrefixCache(engine.blocks)
    engine.backend.spare_bytes = prefix_cache.max_bytes = 0
    first = filled(engine, TEXT[:40])
    fork = engine.blocks.fork(first, 35)
    caches = [filled(engine, [1] * 300) for _ in range(4)]
    engine.blocks.shrink(prefix_cache)
    assert pool_pages(engine) == 42
    del caches[:]
    engine.blocks.shrink(prefix_cache)
    assert pool_pages(engine) == 2
    assert_continues(engine, first, small.oracle, TEXT)
    assert_continues(engine, fork, small.oracle, [*TEXT[:35], 1, 2])


def test_running_out_of_memory_is_one_line_and_loses_nothing(engine, small, monkeypatch):
    cache = filled(engine, TEXT[:-1])
    new_zeros, calls = torch.Tensor.new_zeros, iter(range(2))

    def fail_at_the_second_layer(*arguments):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")
        return new_zeros(*arguments)

    runs = [Chunk(KVCache(), [1] * 300) for _ in range(3)]
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"^cpu ran out of memory"):
        patch.setattr(torch.Tensor, "new_zeros", fail_at_the_second_layer)
        engine.logits(runs)
    engine.logits(runs)
    assert_continues(engine, cache, small.oracle, TEXT)


def test_a_call_in_inference_mode_does_not_spoil_later_ones(small):
    engine = Direct(TorchBackend(small.checkpoint))
    with torch.inference_mode():
        cache = filled(engine, TEXT[:-2])
        engine.logits([Chunk(cache, TEXT[-2:-1])])
    assert_continues(engine, cache, small.oracle, TEXT)


def test_an_interrupted_call_leaves_caches_as_they_were(engine, small):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = KVCache()
    hook = engine.paged.model.out_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.logits([Chunk(cache, [9] * 20)])
    hook.remove()
    assert torch.is_grad_enabled()
    assert cache.length == 0
    assert_continues(engine, cache, small.oracle, TEXT)


def test_a_model_too_big_for_the_device_is_refused_before_it_is_read(small, monkeypatch):
    monkeypatch.setattr(engine_module, "free_memory", lambda device: 1000)
    with pytest.raises(CheckpointError, match="choose a smaller model"):
        TorchBackend(dataclasses.replace(small.checkpoint, tensors={}))


def test_of_equal_logits_the_lowest_ids_come_first(small):
    engine = TorchBackend(with_head(small.checkpoint, np.zeros((211, 48), np.float32)))
    scores = engine.logprobs([Chunk(None, TEXT, 2)], [0, 1], 3, np.zeros((0, 211), np.float32))
    assert scores.top_ids.tolist() == [[0, 1, 2]] * 2
    assert engine.sample([Chunk(None, TEXT)], [Sampling(SamplingParams())], 211)[0].token == 0


def test_bfloat16_keeps_small_differences_between_logits_near_minus_100(small):
    tensors = {name: small.checkpoint.tensors[f"final_norm.{name}"].copy() for name in ("scale", "shift")}
    head = small.checkpoint.tensors["tok_emb.weight"].copy()
    tensors["scale"][0], tensors["shift"][0], head[:, 0] = 0, 100, head[:, 0] / 20 - 1
    checkpoint = with_head(small.checkpoint, head, **{f"final_norm.{k}": v for k, v in tensors.items()})
    exact, close = (all_logits(TorchBackend(checkpoint, precision)) for precision in ("float32", "bfloat16"))
    assert -102 < exact.mean() < -98
    assert 0 < np.abs(close - exact).mean() < 0.02  # rounding the logits alone would give 0.125


@pytest.mark.parametrize("interface", ["precision name", "fp32_precision"])
def test_the_callers_settings_neither_reach_the_engine_nor_change(small, interface):
    if interface == "fp32_precision" and not hasattr(torch.backends.cuda.matmul, "fp32_precision"):
        pytest.skip("needs torch 2.9")
    threads = torch.get_num_threads()
    engine = TorchBackend(small.checkpoint, threads=threads + 1)
    expected, seen = all_logits(engine), []
    engine.paged.model.out_head.register_forward_hook(
        lambda *_: seen.append((torch.backends.cuda.matmul.allow_tf32, torch.get_num_threads()))
    )
    try:
        if interface == "fp32_precision":
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu"):
            np.testing.assert_array_equal(all_logits(engine), expected)
        if interface == "fp32_precision":
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        else:
            assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [(False, threads + 1)]
    assert torch.get_num_threads() == threads


def test_bad_arguments_are_named(small):
    for message, call in {
        "float32 or bfloat16": lambda: TorchBackend(small.checkpoint, "int8"),
        "threads": lambda: TorchBackend(small.checkpoint, threads=0),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()


def test_a_card_without_bfloat16_is_refused(small, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))  # a T4
    with pytest.raises(ArgumentError, match="no bfloat16"):
        TorchBackend(small.checkpoint, "bfloat16", "cuda:0", fused=False)


def test_cuda_sums_in_float32_and_leaves_out_cudnn_attention_only_while_the_engine_works(monkeypatch):
    pretend_a_card(monkeypatch)

    def switches():
        cuda = torch.backends.cuda
        return cuda.matmul.allow_bf16_reduced_precision_reduction, cuda.cudnn_sdp_enabled()

    with exact_arithmetic(torch.device("cuda"), None):
        assert switches() == (False, False)
    assert switches() == (True, True)


def test_generation_gives_transformers_tokens_and_the_same_text_with_draft_tokens(tiny_folder):
    checkpoint, prompts = open_checkpoint(tiny_folder), [[7, 8, 9] * 9, [11], TEXT[:33]]
    backend = TorchBackend(checkpoint)
    backend.memory_bound_rows = passes.MAX_DECODE_TOKENS  # as on a GPU, where the loop sends draft tokens
    engine = Engine(backend)
    drafting, plain = (LanguageModel(checkpoint, engine, draft) for draft in (True, False))
    oracle = tiny_oracle()
    for prompt, done in zip(prompts, drafting.generate(prompts, 20, ignore_eos=True), strict=True):
        logits = oracle_logits(oracle, prompt + done.tokens)
        assert done.tokens == logits[len(prompt) - 1 : -1].argmax(1).tolist()
    options = {"top_k": 2, "seed": 1, "ignore_eos": True}  # 80 tokens pass the end of the window
    assert (
        drafting.generate(prompts[0], 80, **options).tokens
        == plain.generate(prompts, 80, **options)[0].tokens
    )
