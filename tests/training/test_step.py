import os
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import needs_cuda
from torch.nn import functional as F
from transformers import GPT2LMHeadModel

import gpt2kit
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.modules import build_model
from gpt2kit.training import Example, Trainer, hardware
from gpt2kit.training.layers import start_from_average
from gpt2kit.training.objective import Objective, linear_cross_entropy, pack_examples
from gpt2kit.training.trainer import orthogonalize

CPU = torch.device("cpu")
GPT2 = gpt2kit.GPTConfig(50257, 1024, 768, 12, 12, drop_rate=0.0)
shapes = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=5)


def model_of(base):
    checkpoint = open_checkpoint(base)
    return build_model(replace(checkpoint, config=replace(checkpoint.config, drop_rate=0.0)))


def examples_of(shapes, seed=0):
    draw = np.random.default_rng(seed)
    return [Example(draw.integers(257, size=n), draw.integers(257, size=min(n, k))) for n, k in shapes]


def oracle_loss(oracle, examples):
    """Each example alone, so with no padding or packing at all."""
    logits = [oracle(torch.tensor(tokens)[None]).logits[0, -len(targets) :] for tokens, targets in examples]
    return F.cross_entropy(torch.cat(logits), torch.tensor(np.concatenate([e.targets for e in examples])))


@given(st.integers(1, 9), st.sampled_from([1, 7, 2047, 2048, 2049, 4100]), st.booleans())
def test_head_loss_and_gradients_equal_cross_entropy(rows, vocabulary, accumulate):
    torch.manual_seed(rows)
    hidden, head = torch.randn(rows, 8, requires_grad=True), torch.randn(vocabulary, 8, requires_grad=True)
    targets, weights = torch.randint(vocabulary, (rows,)), torch.rand(rows)
    targets[0] = vocabulary - 1
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="none")
    to_hidden, to_head = torch.autograd.grad(expected @ weights, (hidden, head))
    head.grad = torch.ones_like(head) if accumulate else None
    losses = linear_cross_entropy(hidden, head, targets, torch.float32)
    (losses @ weights).backward()
    torch.testing.assert_close(
        (losses, hidden.grad, head.grad), (expected, to_hidden, to_head + accumulate), atol=2e-5, rtol=1e-4
    )


def test_bfloat16_loss_is_accurate_when_logits_lie_near_minus_100():
    torch.manual_seed(0)
    hidden, head, targets = torch.randn(64, 32), torch.randn(3000, 32) * 0.3, torch.randint(3000, (64,))
    hidden[:, 0], head[:, 0] = 200, -0.5
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="none")
    plain = F.cross_entropy((hidden.bfloat16() @ head.bfloat16().T).float(), targets, reduction="none")
    ours = linear_cross_entropy(hidden, head, targets, torch.bfloat16)
    assert ours.dtype == torch.float32
    assert (ours - expected).abs().max() < 0.03 < 0.15 < (plain - expected).abs().max()


@settings(max_examples=15)
@given(shapes, st.sampled_from([None, 1, 50]))
def test_loss_of_any_batch_in_any_micro_batches_equals_transformers(base, shapes, micro_batch_tokens):
    examples, oracle = examples_of(shapes), GPT2LMHeadModel.from_pretrained(base)
    trainer = Trainer(model_of(base), precision="float32", micro_batch_tokens=micro_batch_tokens)
    assert trainer.loss(examples) == pytest.approx(oracle_loss(oracle, examples).item(), abs=1e-4)


@pytest.mark.parametrize("micro_batch_tokens", [None, 30])
@pytest.mark.parametrize("shapes", [[(24, 24)] * 3, [(30, 4), (7, 7), (1, 1), (19, 12)]])
def test_steps_follow_transformers_under_adamw(base, shapes, micro_batch_tokens):
    oracle, model = GPT2LMHeadModel.from_pretrained(base), model_of(base)
    groups = [
        {"params": [p for p in oracle.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimiser = torch.optim.AdamW(groups, 3e-3)
    trainer = Trainer(model, precision="float32", micro_batch_tokens=micro_batch_tokens)
    for step in range(6):
        examples = examples_of(shapes, seed=step % 2)
        expected = oracle_loss(oracle, examples)
        expected.backward()
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        assert trainer.step(examples, 3e-3).item() == pytest.approx(expected.item(), abs=2e-4)
    torch.testing.assert_close(model.tok_emb.weight, oracle.transformer.wte.weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shapes", [[(24, 24)] * 3, [(30, 4), (7, 7), (19, 12)]])
def test_bfloat16_gradients_are_close_to_float32_and_the_model_is_left_as_it_was(base, shapes):
    model, batch, gradients = model_of(base), pack_examples(examples_of(shapes), CPU), []
    ids = torch.tensor([[1, 2, 3]])
    before = model(ids)
    for dtype in (torch.float32, torch.bfloat16):
        model.zero_grad()
        Objective(model, dtype)(batch).backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if "W_key.bias" not in name})
    for name, exact in gradients[0].items():
        assert 0 < (gradients[1][name] - exact).norm() < 0.08 * exact.norm(), name
    assert torch.equal(model(ids), before) and not model.tok_emb.sparse


@pytest.fixture
def float16(monkeypatch):
    """The CPU emulates it, with a card's rounding and overflow."""
    monkeypatch.setattr(hardware, "_has_float16", lambda device: True)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("clip", [0.0, 1.0])
def test_float16_steps_follow_float32(base, float16, optimizer, clip):
    exact, half = (
        Trainer(model_of(base), optimizer=optimizer, precision=precision, clip=clip)
        for precision in ("float32", "float16")
    )
    examples = examples_of([(30, 4), (7, 7), (19, 12)])
    losses = [[trainer.step(examples, 1e-3).item() for _ in range(8)] for trainer in (exact, half)]
    assert losses[1] == pytest.approx(losses[0], abs=0.02)
    assert losses[0][-1] < losses[0][0] - 0.5


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_float16_step_that_overflows_is_skipped_until_the_scale_fits(base, float16, monkeypatch, optimizer):
    monkeypatch.setattr("gpt2kit.training.trainer._FIRST_LOSS_SCALE", 1e6)
    trainer = Trainer(model_of(base), optimizer=optimizer, precision="float16", weight_decay=0.0)
    examples, before = examples_of([(30, 30)]), {k: v.clone() for k, v in trainer.state().items()}
    first_loss = trainer.step(examples, 3e-3)
    torch.testing.assert_close(trainer.state(), before, atol=0, rtol=0)
    losses = [trainer.step(examples, 3e-3) for _ in range(12)]
    assert losses[-1] < first_loss - 0.5


def test_kept_output_of_frozen_blocks_gives_the_same_loss(base):
    model = model_of(base).requires_grad_(False)
    model.trf_blocks[1].requires_grad_(True)
    trainer, examples = Trainer(model, precision="float32"), examples_of([(30, 4), (7, 7), (19, 12)])
    expected = trainer.loss(examples)
    trainer.keep_frozen_outputs(examples)
    model.trf_blocks[0].register_forward_hook(lambda *_: pytest.fail("a frozen block ran again"))
    assert trainer.step(examples[::-1], 0.0).item() == pytest.approx(expected, abs=1e-5)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1e-9, 1, 1e6]))
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_their_values(rows, columns, scale):
    torch.manual_seed(rows)
    left, _, right = torch.linalg.svd(torch.randn(2, rows, columns), full_matrices=False)
    values = torch.logspace(0, -1.5, min(rows, columns))
    result = orthogonalize(left * values * scale @ right)
    new_values = (left.mT @ result @ right.mT).diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(left * new_values[:, None] @ right, result, atol=2e-3, rtol=0)
    assert 0.4 < new_values.min() <= new_values.max() < 1.6
    assert not orthogonalize(torch.zeros(1, rows, columns)).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_muon_steps_follow_pytorchs_given_the_same_orthogonalization(base, monkeypatch):
    monkeypatch.setattr(
        "torch.optim._muon._zeropower_via_newtonschulz", lambda x, *_: orthogonalize(x[None])[0]
    )
    model, oracle = model_of(base), model_of(base)
    matrices = [p for p in oracle.trf_blocks.parameters() if p.ndim == 2]
    undecayed = [oracle.pos_emb.weight, *(p for p in oracle.parameters() if p.ndim == 1)]
    groups = [{"params": [oracle.tok_emb.weight]}, {"params": undecayed, "weight_decay": 0}]
    optimisers = [
        torch.optim.Muon(matrices, 3e-3, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 3e-3, (0.9, 0.95), weight_decay=0.5),
    ]
    trainer = Trainer(model, optimizer="muon", precision="float32", weight_decay=0.5)
    for step in range(4):
        examples = examples_of([(24, 24)] * 3, seed=step)
        tokens, targets = (torch.tensor(np.stack(part)) for part in zip(*examples, strict=True))
        expected = F.cross_entropy(oracle(tokens).flatten(0, 1), targets.flatten())
        expected.backward()
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        assert trainer.step(examples, 3e-3).item() == pytest.approx(expected.item(), abs=2e-4)
    torch.testing.assert_close(
        [p for p in model.trf_blocks.parameters() if p.ndim == 2], matrices, atol=2e-5, rtol=0
    )


@pytest.mark.skipif(
    not hardware.torch_function("GOMP_parallel") or sys.platform != "linux", reason="GNU OpenMP"
)
def test_threads_stop_spinning_while_they_are_kept_from_their_cores(monkeypatch):
    """The clocks are made up. GNU OpenMP stops spinning once it has more threads than there are cores."""
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    fake = SimpleNamespace(perf_counter=lambda: clock.wall, process_time=lambda: clock.cpu)
    monkeypatch.setattr(hardware, "time", fake)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    control = hardware.SpinControl()
    control.close()
    before = {int(task.name) for task in Path("/proc/self/task").iterdir()}

    def new_threads_after(seconds, busy_cores):
        with control.watching():
            clock.wall += seconds
            clock.cpu += seconds * busy_cores
        return {int(task.name) for task in Path("/proc/self/task").iterdir()} - before

    assert not new_threads_after(1, 1.95)
    extra = new_threads_after(1, 1.3)
    assert len(extra) > len(os.sched_getaffinity(0)) and new_threads_after(29, 1) == extra
    new_threads_after(2, 1)
    assert not any(thread.native_id in extra for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("capability", "dtype"), [((6, 0), torch.float32), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_cuda_uses_the_best_16_bit_type_that_the_card_has(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.arithmetic("auto", torch.device("cuda"), GPT2) == dtype
    if dtype == torch.float32:
        with pytest.raises(gpt2kit.Error, match="no bfloat16"):
            hardware.arithmetic("bfloat16", torch.device("cuda"), GPT2)


def test_off_the_cpu_a_pass_uses_fused_attention_and_reads_nothing_back(monkeypatch):
    """The meta device has no values, so any read by the host would fail."""
    calls, fused = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or fused(*a, **k))
    with torch.device("meta"):
        model = gpt2kit.GPTModel(gpt2kit.GPTConfig(257, 64, 16, 2, 2, drop_rate=0.0))
    Objective(model, torch.float32)(
        pack_examples(examples_of([(9, 3), (4, 4)]), torch.device("meta"))
    ).backward()
    assert calls == [{"dropout_p": 0.0, "is_causal": True}] * 2
    assert model.tok_emb.weight.grad.shape == (257, 16)


def test_micro_batch_shrinks_with_memory_until_nothing_fits(monkeypatch):
    def fitting(free):
        monkeypatch.setattr(hardware, "free_memory", lambda device: free)
        return hardware.tokens_that_fit(per_token=10**6, longest=256, n_trained=10**8, device=CPU)

    assert fitting(10**11) == 1024 > fitting(2.2e9) > fitting(1.7e9) == 256
    with pytest.raises(gpt2kit.Error, match=r"needs another 1\.7 GB.*--train lora"):
        fitting(1.5e9)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("auto", 0.05), ("float16", 0.05)])
def test_cuda_steps_follow_the_cpu(base, precision, tolerance):
    cpu, cuda = (
        Trainer(model_of(base), precision="float32"),
        Trainer(model_of(base).cuda(), precision=precision),
    )
    examples = examples_of([(30, 4), (7, 7), (19, 12)])
    for _ in range(4):
        assert cuda.step(examples, 1e-3).item() == pytest.approx(
            cpu.step(examples, 1e-3).item(), abs=tolerance
        )


def test_a_classifier_also_learns_from_each_prefix_of_a_text():
    torch.manual_seed(0)
    model = gpt2kit.GPTModel(gpt2kit.GPTConfig(257, 64, 16, 2, 2, drop_rate=0.0, n_labels=3))
    torch.nn.init.normal_(model.out_head.weight)
    examples = [Example(np.array([5, 6, 7]), np.array([2])), Example(np.array([8]), np.array([0]))]
    first, second = (
        -model(torch.tensor(tokens)[None])[0].log_softmax(1)[:, label[0]] for tokens, label in examples
    )
    trainer = Trainer(model, precision="float32")
    assert trainer.loss(examples) == pytest.approx((first[2] + second).item() / 2, abs=1e-5)
    expected = (first @ torch.tensor([0.05, 0.1, 0.85]) + second) / 2
    assert trainer.step(examples, 0.0).item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("qkv_bias", [True, False])
@pytest.mark.parametrize("lengths", [(9, 4, 7, 1, 12), (5,)])
def test_a_new_classifiers_last_attention_gives_the_standardised_average(qkv_bias, lengths):
    torch.manual_seed(0)
    model = gpt2kit.GPTModel(gpt2kit.GPTConfig(257, 16, 24, 2, n_layers=2, qkv_bias=qkv_bias, n_labels=2))
    examples = examples_of([(n, 1) for n in lengths])
    start_from_average(model, examples, torch.float32)
    inputs, outputs, last = [], [], model.eval().trf_blocks[-1]
    last.register_forward_pre_hook(lambda _, x: inputs.append(F.layer_norm(x[0][0], [24]).mean(0)))
    last.att.register_forward_hook(lambda _, x, y: outputs.append(y[0, -1]))
    for tokens, _ in examples:
        assert model(torch.tensor(tokens)[None]).isfinite().all()
    inputs, outputs = torch.stack(inputs), torch.stack(outputs)
    torch.testing.assert_close(outputs.mean(0), torch.zeros(24), atol=1e-4, rtol=0)
    if len(lengths) > 1:
        expected = F.normalize(inputs - inputs.mean(0), dim=0)
        torch.testing.assert_close(F.normalize(outputs, dim=0), expected, atol=1e-4, rtol=0)
        assert outputs.std(0).max() < 1.1 * outputs.std(0).min()


@pytest.mark.parametrize(
    ("features", "bits", "bfloat16", "config", "expected"),
    [
        ({"avx2"}, 256, False, GPT2, torch.int16),
        ({"avx512vnni"}, 512, True, GPT2, torch.int16),
        ({"avx512vnni"}, 512, True, replace(GPT2, drop_rate=0.1), torch.bfloat16),
        ({"avx512vnni", "amx-bf16"}, 512, True, GPT2, torch.bfloat16),
        ({"avx512bw"}, 512, False, GPT2, torch.float32),
        ({"avx2"}, 256, False, replace(GPT2, emb_dim=48), torch.float32),
    ],
)
def test_a_cpu_uses_int16_where_it_is_fastest(monkeypatch, features, bits, bfloat16, config, expected):
    for name, value in {"FEATURES": features, "REGISTER_BITS": bits, "HAS_INT16_DOT": True}.items():
        monkeypatch.setattr(hardware.isa, name, value)
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: bfloat16)
    monkeypatch.setattr(hardware, "torch_parallel_for", lambda: print)
    assert hardware.arithmetic("auto", CPU, config) == expected
    monkeypatch.setattr(hardware, "torch_parallel_for", lambda: None)  # before torch 2.10
    assert hardware.arithmetic("auto", CPU, config) == (torch.bfloat16 if bfloat16 else expected)


@pytest.mark.parametrize(("processes", "variable", "expected"), [(2, "1", 8), (2, "3", 3), (1, "1", 1)])
def test_processes_under_torchrun_share_the_cores(monkeypatch, processes, variable, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(torch, "get_num_threads", lambda: int(variable))
    monkeypatch.setattr(hardware, "performance_cores", lambda: 16)
    assert hardware.default_threads() == expected


def test_mps_gets_few_shapes_and_the_same_loss(base, monkeypatch):
    """The sizes are MPS's, but the tensors stay on the CPU."""
    mps, move = torch.device("mps"), torch.Tensor.to
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", lambda x, device, **_: move(x, CPU))
        batches = [pack_examples(examples_of([(n, n // 2 + 1)]), mps) for n in range(1, 1025)]
        examples = examples_of([(70, 4), (7, 7), (19, 12)])
        padded = pack_examples(examples, mps)
    assert len({len(batch.tokens) for batch in batches}) == len({batch.grid for batch in batches}) == 20
    assert len({len(batch.outputs) for batch in batches}) < 20
    objective = Objective(model_of(base), torch.float32)
    torch.testing.assert_close(objective(padded), objective(pack_examples(examples, CPU)))


def test_running_out_of_memory_on_mps_is_one_clear_error(train, monkeypatch):
    def step(*arguments):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 8.93 GB, max allowed: 9.07 GB).")

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(gpt2kit.Error, match=r"ran out of memory.*--micro-batch-size"):
        train("text")


def test_attention_never_runs_on_cudnn(base):
    model, allowed = model_of(base), []
    attention = model.trf_blocks[0].att
    attention.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    Trainer(model).step(examples_of([(5, 5)]), 0.0)
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_weights_that_are_not_float32_are_refused(base):
    with pytest.raises(gpt2kit.Error, match="float32"):
        Trainer(model_of(base).double())
