"""Fine-tuning: three tasks, one loop, one model."""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from torch import nn

from gpt2kit.data.text import Source
from gpt2kit.errors import ArgumentError, require_extra
from gpt2kit.system.devices import training_device
from gpt2kit.training.cluster import join_cluster
from gpt2kit.training.examples import Example
from gpt2kit.training.folder import RunFolder
from gpt2kit.training.job import Job
from gpt2kit.training.report import Result
from gpt2kit.training.settings import checked_options
from gpt2kit.training.step import Trainer
from gpt2kit.training.tasks import Sources

__all__ = ["Example", "Result", "Trainer", "finetune"]


def _print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _ignore(*arguments: object) -> None:
    pass


def finetune(
    task: str,
    data: Source,
    out: Source,
    model: Source | nn.Module | None = None,
    *,
    eval_data: Source | None = None,
    tokenizer: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
    log: Callable[[str], None] | None = _print_to_stderr,
    **options: Any,
) -> Result:
    """Train a copy of `model` (default: `"124M"`) and save its best version in the folder `out`.

    `task` is `"text"`, `"classify"` or `"instruct"`, and `data` a file, or for text also a folder.
    `options` are the fields of `Settings`: `epochs`, `max_steps`, `batch_size`, `learning_rate`, ...
    `progress(step, steps, note)` is called after each step, and `log(line)` with each piece of news.
    """
    require_extra("matplotlib", "fine-tuning")
    given = checked_options(task, options)
    for name, path in (("data", data), ("out", out), ("eval_data", "-" if eval_data is None else eval_data)):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ArgumentError(f"{name} must be a path, not {path!r:.40}")
    if resume and overwrite:
        raise ArgumentError("--resume goes on with a run and --overwrite starts again: give one")
    with (
        closing(RunFolder(out, resume, overwrite)) as folder,
        join_cluster(training_device(given.get("device", "auto"))) as cluster,
    ):
        progress, log = (progress or _ignore, log or _ignore) if cluster.leads else (_ignore, _ignore)
        job = Job(task, Sources(data, eval_data, model, tokenizer), given, folder, cluster, log)
        return job.carry_out(progress)
