"""Fine-tuning: three tasks, one loop, one model.

`tasks` turns a user's data into examples. `trainer` takes an optimiser step on some of them, `loop` repeats
that, and `run` fits the loop to the machine and to its saved state in `folder`.
"""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Literal, Unpack

from torch import nn

from gpt2kit.data.text import Source
from gpt2kit.errors import ArgumentError, require_extra
from gpt2kit.system.devices import training_device
from gpt2kit.tokenizer import Tokenizer
from gpt2kit.training.distributed import join_world
from gpt2kit.training.examples import Example
from gpt2kit.training.folder import RunFolder
from gpt2kit.training.report import FinetuneResult
from gpt2kit.training.run import TrainingRun
from gpt2kit.training.settings import FinetuneOptions, checked_options
from gpt2kit.training.tasks import Sources
from gpt2kit.training.trainer import Trainer

__all__ = ["Example", "FinetuneOptions", "FinetuneResult", "Trainer", "finetune"]


def _print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _ignore(*arguments: object) -> None:
    pass


def finetune(
    task: Literal["text", "classify", "instruct"],
    data: Source,
    out: Source,
    model: Source | nn.Module | None = None,
    *,
    eval_data: Source | None = None,
    tokenizer: Source | Tokenizer | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
    log: Callable[[str], None] | None = _print_to_stderr,
    **options: Unpack[FinetuneOptions],
) -> FinetuneResult:
    """Train a copy of a model, and save its best version.

    Args:
        task: `"text"` continues text, `"classify"` labels it, and `"instruct"` answers instructions.
        data: A table, or for `"text"` also a text file or a folder of them.
        out: The folder for the model, its metrics and the state of the run.
        model: Where to start: a size, Hub id, folder or file, or a live module, which is left unchanged.
            Default: `"124M"`.
        eval_data: Held-out data, in place of a share of `data`.
        tokenizer: A tokenizer, or where to find one, for a model that has none.
        resume: Go on with the run in `out`.
        overwrite: Replace the model and the run in `out`.
        progress: Called after each step with the step, the number of steps and a short note.
        log: Called with each line of news. `None` silences them.
        **options: `epochs`, `max_steps`, `batch_size`, `learning_rate` and the others that
            `gpt2kit.training.FinetuneOptions` describes.

    Returns:
        The saved model's held-out figures, and a note for all that was cut or left out.

    Raises:
        gpt2kit.Error: An option, the data or the model cannot be used, or the loss diverges.
    """
    require_extra("matplotlib", "fine-tuning")
    given = checked_options(task, options)
    for name, path in (("data", data), ("out", out), ("eval_data", "-" if eval_data is None else eval_data)):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ArgumentError(f"{name} must be a path, not {path!r:.40}")
    if resume and overwrite:
        raise ArgumentError("--resume goes on with a run and --overwrite starts again: give one")
    sources = Sources(data, eval_data, model, tokenizer)
    device = training_device(given.get("device", "auto"))
    with closing(RunFolder(out, resume, overwrite)) as folder, join_world(device) as world:
        if not world.is_main:
            progress = log = None
        return TrainingRun(task, sources, given, folder, world, log or _ignore).train(progress or _ignore)
