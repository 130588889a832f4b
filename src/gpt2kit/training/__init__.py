"""Fine-tuning: three tasks, one loop, one model.

`tasks` turns a user's data into examples. `trainer` takes an optimiser step on some of them, `loop` repeats
that, and `run` fits the loop to the machine and to its saved state in `folder`.
"""

import os
from collections.abc import Callable
from contextlib import closing
from typing import Literal, Unpack

from torch import nn

from gpt2kit.checkpoints import TokenizerLike
from gpt2kit.data.text import Source
from gpt2kit.errors import ArgumentError, require_extra
from gpt2kit.system.devices import training_device
from gpt2kit.system.terminal import print_to_stderr
from gpt2kit.training.distributed import join_world
from gpt2kit.training.examples import Example
from gpt2kit.training.folder import RunFolder
from gpt2kit.training.report import FinetuneResult
from gpt2kit.training.run import TrainingRun
from gpt2kit.training.settings import FinetuneOptions, checked_options
from gpt2kit.training.tasks import Data, Sources, checked_data
from gpt2kit.training.trainer import Trainer

__all__ = ["Example", "FinetuneOptions", "FinetuneResult", "Trainer", "finetune"]


def _ignore(*arguments: object) -> None:
    pass


def finetune(
    task: Literal["text", "classify", "instruct"],
    data: Data,
    out: Source,
    model: Source | nn.Module | None = None,
    *,
    eval_data: Data | None = None,
    tokenizer: TokenizerLike | Literal["char", "bpe"] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
    log: Callable[[str], None] | None = print_to_stderr,
    **options: Unpack[FinetuneOptions],
) -> FinetuneResult:
    """Train a copy of a model, and save its best version.

    Args:
        task: `"text"` continues text, `"classify"` labels it, and `"instruct"` answers and chats.
        data: A table's path, or a list of its rows as dicts. `"text"` also takes a text file, a folder of
            them, a list of texts, token ids, or a `.bin` or `.npy` file of ids.
        out: The folder for the model, its metrics and the state of the run.
        model: Where to start: a size, Hub id, folder or file, or a live module, which is left unchanged.
            Default: `"124M"`.
        eval_data: Held-out data, in place of a share of `data`.
        tokenizer: A tokenizer, or where to find one, for a model that has none. With `from_scratch`,
            `"char"` or `"bpe"` trains one on the data.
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
    if isinstance(tokenizer, str) and tokenizer in ("char", "bpe"):
        given["tokenizer"] = tokenizer
        tokenizer = None
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise ArgumentError(f"out must be a path, not {out!r:.40}")
    if resume and overwrite:
        raise ArgumentError("--resume goes on with a run and --overwrite starts again: give one")
    held_out = None if eval_data is None else checked_data(task, "eval_data", eval_data)
    sources = Sources(checked_data(task, "data", data), held_out, model, tokenizer)
    device = training_device(given.get("device", "auto"))
    with closing(RunFolder(out, resume, overwrite)) as folder, join_world(device) as world:
        if not world.is_main:
            progress = log = None
        return TrainingRun(task, sources, given, folder, world, log or _ignore).train(progress or _ignore)
