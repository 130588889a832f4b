"""benchmarks/gpu.py, on the CPU with a tiny model. Its times mean nothing here."""

import sys
from pathlib import Path

import pytest
import torch
from support import needs_transformers_5

from gpt2kit.engines.pytorch import engine
from gpt2kit.engines.pytorch.cuda_graphs import DecodeGraphs
from gpt2kit.training import hardware


@pytest.fixture
def benchmark(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "quieten_transformers", lambda: None)

    def run(options):
        tiny = "gpu --device cpu --sizes tiny --backend eager --tokens 4 --rounds 1"
        monkeypatch.setattr(sys, "argv", f"{tiny} {options}".split())
        torch.compiler.reset()
        status, lines = gpu.main(), capsys.readouterr().out.splitlines()
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "| tiny |" in line]
        return status, rows, lines

    return run


@needs_transformers_5
@pytest.mark.filterwarnings("ignore:`past_key_values`")
def test_it_checks_each_step_and_fills_every_table(benchmark, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: True)  # emulated, where the processor lacks it
    status, rows, _ = benchmark("--precisions bfloat16 --steps plain graphs")
    checks, generation, (training,) = rows[:2], rows[2:10], rows[10:]
    assert status == 0
    assert {row[2]: row[5] for row in checks} == dict.fromkeys(["plain", "graphs"], "passed")
    runtimes = ["gpt2kit plain", "gpt2kit graphs", "transformers", "transformers compiled"]
    assert [row[2:4] for row in generation] == [[batch, name] for batch in ("1", "64") for name in runtimes]
    assert all(all(row) for row in generation if row[3].startswith("gpt2kit"))
    assert float(training[-2]) == pytest.approx(float(training[-1]), abs=0.02)


def test_a_wrong_or_broken_step_fails_the_run_and_spares_the_rest(benchmark, monkeypatch):
    forward = DecodeGraphs.forward
    monkeypatch.setattr(DecodeGraphs, "forward", lambda *arguments: forward(*arguments).clamp(-2, 2))
    monkeypatch.setattr(engine, "chosen_step", lambda _, step: 1 / 0 if step == "fused" else step)
    status, rows, lines = benchmark("--precisions float32 --minutes 0 --steps plain graphs fused")
    assert status == 1
    assert {row[2]: row[5] for row in rows} == {"plain": "passed", "graphs": "FAILED"}
    assert "FAILED: tiny in float32, fused step: ZeroDivisionError: division by zero" in lines
    assert "Left out, past --minutes: training tiny in float32" in lines


def test_a_step_with_right_logits_and_wrong_texts_fails(benchmark, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(
        engine.TorchEngine, "decode", lambda _, runs, __: [[7] * len(run.keys) for run in runs]
    )
    status, (row,), _ = benchmark("--precisions float32 --minutes 0 --steps fused")
    assert (status, row[5]) == (1, "FAILED")
    assert float(row[3]) < 1e-4
