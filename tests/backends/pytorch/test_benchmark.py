"""benchmarks/gpu.py, on the CPU with a tiny model. Its times mean nothing here."""

import os
from pathlib import Path

import pytest
import torch
from support import needs_transformers_5

from gpt2kit.backends.pytorch import backend as engine
from gpt2kit.backends.pytorch import triton_kernels
from gpt2kit.training import hardware


@pytest.fixture
def benchmark(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    from benchmarks import gpu

    # Only CUDA reads the setting, so the CPU is made to read it too.
    monkeypatch.setattr(triton_kernels, "are_usable", lambda _: os.getenv("GPT2KIT_CUDA_STEP") == "fused")

    def run(precision, steps, minutes):
        torch.compiler.reset()
        tiny = gpu.Benchmark(torch.device("cpu"), [precision], steps, 4, 1, "eager", minutes)
        tiny.run("tiny", in_full=True)
        tiny.report()
        lines = capsys.readouterr().out.splitlines()
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "| tiny |" in line]
        return int(tiny.has_failed), rows, lines

    return run


@needs_transformers_5
@pytest.mark.filterwarnings("ignore:`past_key_values`")
def test_it_checks_each_step_and_fills_every_table(benchmark, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: True)  # emulated, where the processor lacks it
    status, rows, _ = benchmark("bfloat16", ["plain"], minutes=60)
    (check,), generation, scoring, training = rows[:1], rows[1:7], rows[7:10], rows[10:]
    assert (status, check[5]) == (0, "passed")
    runtimes = ["gpt2kit plain", "transformers", "transformers compiled"]
    assert [row[2:4] for row in generation] == [[batch, name] for batch in ("1", "64") for name in runtimes]
    assert all(all(row) for row in (generation[0], generation[3], scoring[0], training[0]))
    for ours, *theirs in (scoring, training):
        assert [float(row[-1]) for row in theirs] == pytest.approx([float(ours[-1])] * 2, abs=0.02)


def test_a_wrong_or_broken_step_fails_the_run_and_spares_the_rest(benchmark, monkeypatch):
    run = engine.PagedModel.run
    monkeypatch.setattr(engine.PagedModel, "run", lambda *arguments: [run(*arguments)[0].clamp(-2, 2)])
    monkeypatch.setattr(triton_kernels, "are_usable", lambda _: False)
    status, rows, lines = benchmark("float32", ["fused", "plain"], minutes=0)
    assert status == 1
    assert {row[2]: row[5] for row in rows} == {"plain": "FAILED"}
    assert "FAILED: tiny in float32, fused step: AssertionError: Triton cannot run here" in lines
    assert "Left out, past --minutes: training tiny in float32" in lines


def test_a_step_with_right_logits_and_wrong_texts_fails(benchmark, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(
        engine.TorchBackend,
        "sample_steps",
        lambda _, chunks, *__: [[7] * len(chunk.tokens) for chunk in chunks],
    )
    status, (row,), _ = benchmark("float32", ["fused"], minutes=0)
    assert (status, row[5]) == (1, "FAILED")
    assert float(row[3]) < 1e-4
