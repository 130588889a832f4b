"""Steps of 4 x 256 tokens through every layer. Each runtime has its own process, and they take turns."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

BATCH, LENGTH, LEARNING_RATE, WARM_UP = 4, 256, 1e-4, 2
Step = Callable[[np.ndarray], float]

_worker_step: Step
_worker_settings = ExitStack()


def _gpt2kit() -> Step:
    from gpt2kit.checkpoints import open_checkpoint
    from gpt2kit.modules import build_model
    from gpt2kit.training import Example, Trainer

    checkpoint = open_checkpoint("124M")
    trainer = Trainer(build_model(replace(checkpoint, config=replace(checkpoint.config, drop_rate=0.0))))
    return lambda rows: float(trainer.step([Example(row[:-1], row[1:]) for row in rows], LEARNING_RATE))


def _transformers(runtime: str) -> Step:
    import torch
    from transformers import GPT2LMHeadModel

    changes = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    changes |= {"activation_function": "gelu_pytorch_tanh"} if "tuned" in runtime else {}
    model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2", use_cache=False, **changes).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimiser = torch.optim.AdamW(groups, LEARNING_RATE, fused=True)

    def step(rows: np.ndarray) -> float:
        inputs, targets = torch.tensor(rows[:, :-1]), torch.tensor(rows[:, 1:])
        with torch.autocast("cpu", enabled="bfloat16" in runtime):
            loss = model(inputs, labels=targets, shift_labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def _start(runtime: str) -> None:
    global _worker_step
    if runtime == "gpt2kit" or "tuned" in runtime:  # the tuned peer borrows gpt2kit's setting for malloc
        from gpt2kit.training.hardware import tuned_cpu

        _worker_settings.enter_context(tuned_cpu())
    _worker_step = _gpt2kit() if runtime == "gpt2kit" else _transformers(runtime)


def _timed_step(rows: np.ndarray) -> tuple[float, float, float]:
    started = time.perf_counter()
    loss = _worker_step(rows)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return loss, seconds, round(peak / 1e9, 2)


def compare(data: Path, rounds: int) -> Iterator[dict]:
    import torch

    from gpt2kit.checkpoints.tokenizer_files import gpt2_tokenizer
    from gpt2kit.training.hardware import has_bfloat16

    best = "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"
    names = ["transformers float32", f"transformers {best}", f"transformers {best}, tuned", "gpt2kit"]
    runtimes = list(dict.fromkeys(names))
    ids = gpt2_tokenizer().encode((data / "tinyshakespeare.txt").read_text("utf-8"))
    batches = np.array(ids[: rounds * BATCH * (LENGTH + 1)]).reshape(rounds, BATCH, LENGTH + 1)
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn, _start, (name,))) for name in runtimes]
        measured = np.array(
            [[worker.submit(_timed_step, rows).result() for worker in workers] for rows in batches]
        )
    losses, seconds, memory = measured.T  # each [runtime, round]
    for number, name in enumerate(runtimes):
        yield {
            "runtime": name,
            "tokens_per_second": round(BATCH * LENGTH / median(seconds[number, WARM_UP:])),
            "peak_gb": memory[number, -1],
            "most_loss_from_float32": round(abs(losses[number] - losses[0]).max(), 4),
            "losses": losses[number].round(3).tolist(),
        }
