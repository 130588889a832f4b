"""Every way to run a step, on every device at hand, against transformers."""

import gc
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Direct, needs_cuda, oracle_logits, tiny_oracle

from gpt2kit.backends.protocol import Chunk
from gpt2kit.backends.pytorch import cuda_graphs, passes, triton_kernels
from gpt2kit.backends.pytorch.backend import TorchBackend
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.engine.block_manager import KVCache

CUDA = [pytest.mark.gpu, needs_cuda]
MPS = [pytest.mark.gpu, pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's GPU")]
GPU_STEPS = [
    *(pytest.param("cuda", fused, marks=CUDA) for fused in (False, True)),
    pytest.param("mps", False, marks=MPS),
]

# A call is a list of turns: which sequence, and how many tokens to roll back, add and predict.
TURNS = st.tuples(
    st.integers(0, 5),
    st.sampled_from([0, 0, 1, 3, 40]),
    st.sampled_from([1, 1, 1, 2, 8, 9, 31, 32, 33, 130]),
    st.sampled_from([0, 1, 1, 2, 300]),
)
CALLS = st.lists(st.lists(TURNS, min_size=1, max_size=6, unique_by=lambda turn: turn[0]), max_size=6)
PROMPTS = [(0, 0, 130, 1), (1, 0, 1, 1), (2, 0, 31, 0), (5, 0, 9, 2)]
ALONE = [(2, 0, 1, 1)]
TOGETHER = [(0, 0, 1, 1), (1, 0, 3, 3), (2, 1, 2, 1)]
CONVERSATION = [
    PROMPTS,
    ALONE,
    ALONE,
    TOGETHER,
    [(3, 0, 33, 1), *TOGETHER],
    [(0, 40, 130, 2)],
    TOGETHER,
]


def play(engine, oracle, calls, tolerance=1e-4):
    """Sequence 5 has no cache. The others get theirs on first use: 3 and 4 as forks of 0."""
    engine, random = Direct(engine), np.random.default_rng(0)
    caches, texts = {}, {}
    for call in calls:
        runs, expected = [], []
        for sequence, back, count, outputs in call:
            if sequence not in caches and sequence in (3, 4):
                caches[sequence] = engine.blocks.fork(caches[0], caches[0].length)
                texts[sequence] = texts[0]
            elif sequence not in caches:
                caches[sequence] = None if sequence == 5 else KVCache()
            cache, tokens = caches[sequence], random.integers(0, 211, count).tolist()
            if cache:
                cache.length = min(max(0, cache.length - back), 300 - count)
            texts[sequence] = texts.get(sequence, [])[: cache.length if cache else 0] + tokens
            runs.append(Chunk(cache, tokens, min(outputs, count)))
            rows = oracle_logits(oracle, texts[sequence])
            expected.append(rows[len(rows) - runs[-1].outputs :])
        logits = engine.logits(runs)
        assert logits.dtype == np.float32
        np.testing.assert_allclose(logits, np.concatenate(expected), atol=tolerance)
        assert all(cache.length == len(texts[sequence]) for sequence, cache in caches.items() if cache)


@settings(max_examples=25)
@given(calls=CALLS)
def test_any_calls_give_each_sequence_its_own_logits(small, calls):
    play(TorchBackend(small.checkpoint), small.oracle, [PROMPTS, *calls])


def test_calls_too_large_for_one_pass_are_split(small, monkeypatch):
    monkeypatch.setattr(passes, "MAX_DECODE_ROWS", 2)
    monkeypatch.setattr(passes, "MAX_NEW_TOKENS", 16)
    monkeypatch.setattr("gpt2kit.backends.pytorch.backend.HEAD_ROWS", 1)
    play(TorchBackend(small.checkpoint), small.oracle, CONVERSATION)


def test_bfloat16_stays_close(small):
    play(TorchBackend(small.checkpoint, "bfloat16"), small.oracle, CONVERSATION, tolerance=0.15)


@pytest.mark.gpu
@needs_cuda
@settings(max_examples=25)
@given(calls=CALLS)
def test_any_calls_give_the_same_from_the_kernels(small, calls):
    play(TorchBackend(small.checkpoint, device="cuda", fused=True), small.oracle, [PROMPTS, *calls])


def test_a_graph_is_captured_once_for_each_shape_and_collects_no_garbage(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    monkeypatch.setattr(cuda_graphs, "_capture_stream", MagicMock())
    graphs, calls = cuda_graphs.CudaGraphs(torch.device("cuda")), []
    for value, shape in enumerate("aab"):
        buffer = graphs.run(lambda x: calls.append(gc.isenabled()) or x, torch.tensor(value), shape)
        assert buffer == value
    assert calls == [True, False] * 2  # a run to compile the kernels, and then the capture
    assert torch.cuda.CUDAGraph().replay.call_count == 3


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("rows", [2, 64])
def test_a_step_outlives_what_torch_compile_and_other_models_free(tmp_path, rows):
    tiny_oracle(vocab_size=211, n_embd=768, n_head=12).save_pretrained(tmp_path)  # cuBLAS splits such sums
    engine, other = (
        Direct(TorchBackend(open_checkpoint(tmp_path), device="cuda", fused=True)) for _ in range(2)
    )

    def decode_a_batch(engine):
        caches = [KVCache() for _ in range(rows)]
        for _ in range(2):
            logits = engine.logits([Chunk(cache, [token]) for token, cache in enumerate(caches)])
        return logits

    expected = decode_a_batch(engine)
    decode_a_batch(other)
    del other
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    np.testing.assert_allclose(decode_a_batch(engine), expected, atol=1e-5)


def test_the_kernels_are_the_default_wherever_they_can_run(monkeypatch):
    runtime = pytest.importorskip("triton.runtime")
    cuda, driver = torch.device("cuda"), MagicMock()
    monkeypatch.delenv("GPT2KIT_CUDA_STEP", raising=False)
    monkeypatch.setattr(runtime, "driver", driver)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))  # a T4
    assert triton_kernels.are_usable(cuda)
    assert not triton_kernels.are_usable(torch.device("cpu"))

    for spoil in (
        lambda patch: patch.setenv("GPT2KIT_CUDA_STEP", "Plain"),
        lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0)),  # a P100
        lambda patch: patch.setattr(torch.version, "cuda", None),  # AMD's build
        lambda patch: patch.setitem(sys.modules, "triton.runtime", None),
        lambda patch: patch.setattr(driver.active, "get_current_target", MagicMock(side_effect=RuntimeError)),
    ):
        with monkeypatch.context() as patch:
            spoil(patch)
            assert not triton_kernels.are_usable(cuda)


@pytest.mark.parametrize(("device", "fused"), GPU_STEPS)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_a_gpu_gives_the_same_logits(small, device, fused, precision, tolerance):
    if (device, precision) == ("cuda", "bfloat16") and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this card has no bfloat16")
    engine = TorchBackend(small.checkpoint, precision, device, fused=fused)
    play(engine, small.oracle, CONVERSATION * 2, tolerance)


@pytest.mark.parametrize(("device", "fused"), GPU_STEPS)
def test_a_gpu_gives_the_same_scores_though_the_caller_allows_tf32(small, device, fused):
    runs, groups = [Chunk(None, list(range(100)), 100)], np.eye(2, 211, dtype=np.float32)
    expected = TorchBackend(small.checkpoint).logprobs(runs, range(100), 1, groups)
    torch.set_float32_matmul_precision("high")
    try:
        found = TorchBackend(small.checkpoint, device=device, fused=fused).logprobs(
            runs, range(100), 1, groups
        )
    finally:
        torch.set_float32_matmul_precision("highest")
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
