"""Steps of 4 x 256 tokens through every layer. Each runtime has its own process, and they take turns."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.compare.environments import isa_variables

BATCH, LENGTH, LEARNING_RATE, WARM_UP = 4, 256, 1e-4, 2
Step = Callable[[np.ndarray], float]

_worker_step: Step
_worker_settings = ExitStack()


class Runtime(NamedTuple):
    library: str
    precision: str
    keeps_freed_memory: bool = True  # gpt2kit's setting for malloc, which transformers may borrow


def _gpt2kit(precision: str) -> Step:
    from gpt2kit.checkpoints import open_checkpoint
    from gpt2kit.modules import build_model
    from gpt2kit.training import Example, Trainer

    checkpoint = open_checkpoint("124M")
    model = build_model(replace(checkpoint, config=replace(checkpoint.config, drop_rate=0.0)))
    trainer = Trainer(model, precision=precision)
    return lambda rows: float(trainer.step([Example(row[:-1], row[1:]) for row in rows], LEARNING_RATE))


def _transformers(precision: str) -> Step:
    """With fused GELU, fused attention and fused AdamW."""
    import torch
    from transformers import GPT2LMHeadModel

    changes = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    changes |= {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2", **changes).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimiser = torch.optim.AdamW(groups, LEARNING_RATE, fused=True)

    def step(rows: np.ndarray) -> float:
        inputs, targets = torch.tensor(rows[:, :-1]), torch.tensor(rows[:, 1:])
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            loss = model(inputs, labels=targets, shift_labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def _start(runtime: Runtime) -> None:
    global _worker_step
    if runtime.keeps_freed_memory:
        from gpt2kit.training.hardware import tuned_cpu

        _worker_settings.enter_context(tuned_cpu())
    _worker_step = (_gpt2kit if runtime.library == "gpt2kit" else _transformers)(runtime.precision)


def _timed_step(rows: np.ndarray) -> tuple[float, float, float]:
    started = time.perf_counter()
    loss = _worker_step(rows)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return loss, seconds, round(peak / 1e9, 2)


def _take_turns(runtimes: list[Runtime], data: Path, rounds: int) -> np.ndarray:
    """The losses, the seconds and the peak memory, each as [runtime, round]."""
    from gpt2kit.checkpoints.tokenizer_files import gpt2_tokenizer

    ids = gpt2_tokenizer().encode((data / "tinyshakespeare.txt").read_text("utf-8"))
    batches = np.array(ids[: rounds * BATCH * (LENGTH + 1)]).reshape(rounds, BATCH, LENGTH + 1)
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn, _start, (each,))) for each in runtimes]
        measured = [[worker.submit(_timed_step, rows).result() for worker in workers] for rows in batches]
    return np.array(measured).T


def _has_bfloat16() -> bool:
    import torch

    from gpt2kit.training.hardware import has_bfloat16

    return has_bfloat16(torch.device("cpu"))


def speed(data: Path, rounds: int, isa: str) -> Iterator[dict]:
    """gpt2kit beside transformers in its fastest precision, as it comes and with our setting for malloc."""
    best = "bfloat16" if isa == "native" and _has_bfloat16() else "float32"
    os.environ |= isa_variables(isa)
    runtimes = [
        Runtime("transformers", best, keeps_freed_memory=False),
        Runtime("transformers", best),
        Runtime("gpt2kit", "auto" if isa == "native" else "int16"),  # torch still sees the hidden bfloat16
    ]
    losses, seconds, memory = _take_turns(runtimes, data, rounds)
    rates = [BATCH * LENGTH / median(row[WARM_UP:]) for row in seconds]
    for number, runtime in enumerate(runtimes):
        yield runtime._asdict() | {
            "tokens_per_second": round(rates[number]),
            "gpt2kit_is_times_faster": round(rates[-1] / rates[number], 2),
            "peak_gb": memory[number, -1],
            "last_loss": round(losses[number, -1], 3),
        }


def curves(data: Path, rounds: int) -> Iterator[dict]:
    """How far each precision's loss strays from that of transformers in float32, step by step."""
    runtimes = [Runtime("transformers", "float32"), Runtime("gpt2kit", "int16")]
    if _has_bfloat16():
        runtimes += [Runtime("gpt2kit", "bfloat16"), Runtime("transformers", "bfloat16")]
    losses, seconds, _ = _take_turns(runtimes, data, rounds)
    for runtime, gaps, times in zip(runtimes, abs(losses - losses[0]), seconds, strict=True):
        yield runtime._asdict() | {
            "mean_gap": round(gaps.mean(), 6),
            "greatest_gap": round(gaps.max(), 6),
            "tokens_per_second": round(BATCH * LENGTH / median(times[WARM_UP:])),
        }
