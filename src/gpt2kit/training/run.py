"""`finetune`: a run is prepared, checked against its saved self, and then taken through the training loop."""

import math
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, Unpack

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.files import Source
from gpt2kit.data.token_ids import read_token_file
from gpt2kit.errors import ArgumentError, CheckpointError, DataError, Error, require_extra
from gpt2kit.model import GPTModel
from gpt2kit.options import takes
from gpt2kit.system.devices import is_out_of_memory, training_device
from gpt2kit.system.terminal import counted, escape, print_to_stderr
from gpt2kit.training import from_scratch, hardware, layers, report, tasks
from gpt2kit.training.examples import Dataset, Example, Windows, shuffled_batches, steps_per_epoch
from gpt2kit.training.folder import RunFolder, SavedRun
from gpt2kit.training.objective import count_frozen_blocks
from gpt2kit.training.report import FinetuneResult, loss_plot, quoted
from gpt2kit.training.settings import (
    FinetuneOptions,
    Schedule,
    checked_options,
    new_settings,
    resumed_settings,
)
from gpt2kit.training.trainer import Trainer

Progress = Callable[[int, int, str], None]
_PROBE_EXAMPLES = 8
_TIMED_STEPS = 10


def _ignore(*arguments: object) -> None:
    pass


@takes(FinetuneOptions)
def finetune(
    task: Literal["text", "classify", "instruct"],
    data: tasks.Data,
    out: Source,
    model: Source | nn.Module | None = None,
    *,
    eval_data: tasks.Data | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    log: Callable[[str], None] | None = print_to_stderr,
    **options: Unpack[FinetuneOptions],
) -> FinetuneResult:
    """Train a copy of a model, or a new one, and save its best version.

    Args:
        task: `"text"` continues text, `"classify"` labels it, and `"instruct"` answers and chats.
        data: A table's path, a DataFrame, or a list of rows as dicts. `"text"` also takes a text file, a
            folder of them, a list of texts, token ids, or a `.bin` or `.npy` file of ids.
        out: The folder for the model, its metrics and the state of the run.
        model: Where to start: a size, Hub id, folder or file, or a live module, which is left unchanged.
            Default: `"124M"`. With `from_scratch`, it gives only the shape and the tokenizer.
        eval_data: Held-out data, in place of a share of `data`.
        resume: Go on with the run in `out`.
        overwrite: Replace the model, the snapshots and the run in `out`.
        progress: Called after each step with the step, the number of steps and a short note.
        log: Called with each line of news. `None` silences them.
        options: How to train.

    Returns:
        The saved model's held-out figures, and a note for all that was cut or left out.

    Raises:
        gpt2kit.Error: An option, the data or the model cannot be used, or the loss diverges.
    """
    require_extra("matplotlib", "fine-tuning")
    given = checked_options(task, options)
    tokenizer = None if given.get("tokenizer") in ("char", "bpe") else given.pop("tokenizer", None)
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise ArgumentError(f"out must be a path, not {out!r:.40}")
    if resume and overwrite:
        raise ArgumentError("--resume goes on with a run and --overwrite starts again: give one")
    held_out = None if eval_data is None else tasks.checked_data(task, "eval_data", eval_data)
    sources = tasks.Sources(tasks.checked_data(task, "data", data), held_out, model, tokenizer)
    device = training_device(given.get("device", "auto"))
    with closing(RunFolder(out, resume, overwrite)) as folder, hardware.join_world(device) as world:
        if not world.is_main:
            progress = log = None
        return TrainingRun(task, sources, given, folder, world, log or _ignore).train(progress or _ignore)


class TrainingRun:
    """The training loop, and everything around it.

    Nothing is written until the data and the options have been checked. A step depends only on the trainer's
    state and the step's number, so a saved run goes on exactly.
    """

    def __init__(
        self,
        task: str,
        sources: tasks.Sources,
        given: Mapping[str, Any],
        folder: RunFolder,
        world: hardware.World,
        log: Callable[[str], None],
    ) -> None:
        self.folder = folder
        self.log = log
        self.saved = saved = world.run_on_main(folder.saved_run)
        self.saved_model = world.run_on_main(folder.saved_model) if saved and saved.step else None
        self.settings = resumed_settings(task, given, saved.settings) if saved else new_settings(task, given)
        self.sources = sources.or_recorded(saved.sources if saved else {"model": "124M"})
        self.world = world if world.size > 1 else hardware.World(training_device(self.settings.device))
        hardware.check_precision(self.settings.precision, self.world.device)
        has_shape = given.keys() & {"n_layers", "emb_dim", "n_heads", "context_length"}
        self.chooses_size = self.settings.from_scratch and not (saved or has_shape) and sources.model is None
        self.digests = self.sources.digests(folder.path)
        self.digests["read with"] = f"encoding {self.settings.encoding}, header {self.settings.header}"
        self.data_is_unchanged = saved and self.digests.items() <= saved.data_digests.items()

    def train(self, progress: Progress) -> FinetuneResult:
        """Runs the remaining steps, if there are any."""
        saved, device = self.saved, self.world.device
        if saved and saved.finished:
            self.log(f"The run in {self.folder.name} has already finished.")
            self.world.run_on_main(partial(self.folder.start, saved, saved))
            if not saved.about_data:  # formats 1 and 2 did not store this
                saved.about_data = report.describe_data(*self._read_examples())
            return self.world.run_on_main(partial(report.result_of, saved, self.folder, self.settings))
        self.dataset, self.base = (saved and self._stored_examples(saved)) or self._read_examples()
        self.fingerprint = self.dataset.fingerprint()
        if len(set(self.world.all_gather(self.fingerprint))) > 1:
            raise DataError("the data differs between the machines: give each the same data")
        if saved and self.fingerprint != saved.data_fingerprint:
            self._check_changed_data(saved)
        self.sample_prompt = report.sample_prompt(self.dataset, self.base, self.settings)
        for note in self.dataset.notes:
            self.log(escape(note))
        own_random_numbers = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with (
            hardware.tuned_cpu(self.settings.threads),
            torch.enable_grad(),
            own_random_numbers,
            closing(hardware.SpinControl()) as self.spinning,
        ):
            try:
                self._train(progress)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise CheckpointError(
                    f"{device} ran out of memory: pass --resume with a smaller --micro-batch-size"
                ) from None
            return self.world.run_on_main(partial(report.result_of, self.run, self.folder, self.settings))

    # Before the first step: the examples, the model and the plan

    def _read_examples(self) -> tuple[Dataset, Checkpoint]:
        world, threads = self.world, self.settings.threads or hardware.default_threads()
        budget = from_scratch.operations_budget(world.device, threads) if self.chooses_size else 0
        budget = sum(world.all_gather(budget))
        return tasks.prepare(self.sources, self.settings, self.folder.path, self.saved_model, budget)

    def _stored_examples(self, saved: SavedRun) -> tuple[Dataset, Checkpoint] | None:
        """With these, a resumed run does not depend on how files are read today."""
        arrays = self.world.run_on_main(partial(self.folder.load_examples, saved))
        if not (all(self.world.all_gather(self.data_is_unchanged)) and arrays and self.saved_model):
            return None
        for part, path in self.sources.token_files().items():
            arrays[f"{part}.ids"] = np.asarray(read_token_file(path))
        dataset = Dataset.from_arrays(arrays)
        if not all(self.world.all_gather(dataset.fingerprint() == saved.data_fingerprint)):
            return None  # a token file has changed
        self.log("Using the examples that the run has stored.")
        return dataset, tasks.open_base(self.sources, self.settings, self.saved_model)

    def _check_changed_data(self, saved: SavedRun) -> None:
        problem = f"the data or the held-out data has changed since the run in {self.folder.name} began"
        if not saved.data_digests:  # formats 1 and 2 stored only a fingerprint of the examples
            problem += ", or this version of gpt2kit reads it differently"
        if self.saved_model and self.saved_model.labels != self.dataset.labels:
            raise DataError(f"{problem}, and its labels differ: restore it, or start a new run")
        if not self.settings.accept_changed_data:
            raise DataError(
                f"{problem}: restore it, or pass --accept-changed-data to go on with today's examples, "
                "from the stored weights, optimiser and step"
            )
        warning = "so some that are now held out may have been trained on"
        self.dataset.notes.append(f"The examples changed after step {saved.step:,}, {warning}.")

    def _train(self, progress: Progress) -> None:
        settings, world, folder, dataset = self.settings, self.world, self.folder, self.dataset
        torch.manual_seed(settings.seed)
        model = layers.starting_model(self.base, dataset, settings)
        self.dtype = hardware.arithmetic(settings.precision, world.device, model.config)
        self.base = replace(self.base, tensors={})  # lets go of the files
        checksum = 0 if settings.from_scratch else layers.weights_checksum(model)
        if self.saved and checksum != self.saved.weights_checksum:
            raise CheckpointError(
                f"the saved run did not begin from {self.base.name}: give its model with -m"
            )
        if dataset.labels and not (self.base.labels or settings.from_scratch):
            layers.start_from_average(model.to(world.device), dataset.train, self.dtype)
        layers.choose_trained(model, settings)
        self.run = run = self._plan(model.to(world.device), checksum)
        self.schedule = Schedule(**run.schedule)
        options = {name: vars(settings)[name] for name in ("optimizer", "precision", "weight_decay", "clip")}
        self.trainer = Trainer(model, micro_batch_tokens=run.micro_batch_tokens, world=world, **options)
        with closing(self.trainer) as trainer:
            state = trainer.state()
            world.run_on_main(partial(folder.check_snapshots, run, model.config.n_parameters, state))
            world.run_on_main(partial(folder.start, run, self.saved))
            if run.step:
                world.run_on_main(partial(folder.load_state, run, state))
                for tensor in state.values():
                    world.broadcast(tensor)
            self._announce()
            if run.keeps_frozen_output:
                blocks = counted(trainer.objective.n_frozen_blocks, "frozen block")
                self.log(f"Running the {blocks} once, for all epochs.")
                trainer.keep_frozen_outputs(dataset.train)
                trainer.keep_frozen_outputs(dataset.held_out)
            self._loop(progress)

    def _plan(self, model: GPTModel, checksum: int) -> SavedRun:
        """The schedule and the size of a micro-batch."""
        settings, dataset, device = self.settings, self.dataset, self.world.device
        schedule = Schedule.of(settings, steps_per_epoch(len(dataset.train), settings.batch_size))
        lengths = [len(example.tokens) for example in chain(dataset.train, dataset.held_out)]
        longest = max(lengths[: len(dataset.train)])
        frozen = count_frozen_blocks(model)
        keeps_frozen_output = (
            frozen > 0
            and schedule.steps > 1.5 * schedule.steps_per_epoch * self.world.size
            and 4 * model.config.emb_dim * sum(lengths) < hardware.free_bytes(torch.device("cpu")) / 5
        )
        if settings.micro_batch_size:
            tokens = settings.micro_batch_size * longest
        else:
            per_token = hardware.bytes_per_token(model.config, frozen, longest, self.dtype, device)
            n_trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
            tokens = hardware.tokens_that_fit(per_token, longest, n_trained, device)
        current: dict[str, Any] = {
            "settings": dict(vars(settings)),
            "data_fingerprint": self.fingerprint,
            "data_digests": self.digests,
            "about_data": report.describe_data(dataset, self.base),
        }
        if not (saved := self.saved):
            return SavedRun(
                sources=self.sources.recorded(),
                weights_checksum=checksum,
                schedule=asdict(schedule),
                micro_batch_tokens=tokens,
                keeps_frozen_output=keeps_frozen_output,
                **current,
            )
        # How a batch is divided changes its rounding, so the division stays unless asked otherwise.
        if settings.micro_batch_size == saved.settings["micro_batch_size"]:
            tokens = saved.micro_batch_tokens
        if self.data_is_unchanged:  # a file may have been moved away, and may come back
            current["data_digests"] = saved.data_digests
        if self.fingerprint != saved.data_fingerprint:  # earlier losses were measured on other examples
            current["best"] = {}
        return replace(saved, micro_batch_tokens=tokens, **current)

    def _announce(self) -> None:
        trained = sum(parameter.numel() for parameter in self.trainer.trained.values())
        processes = f" in {self.world.size} processes" if self.world.size > 1 else ""
        resuming = f" Resuming after step {self.run.step:,}." if self.run.step else ""
        if self.chooses_size:
            self.log(f"Chosen for this data and this machine: {from_scratch.as_flags(self.settings)}")
        if self.settings.tokenizer:
            self.log(f"The new tokenizer has {self.base.tokenizer.vocab_size:,} tokens.")
        self.log(
            f"Training {trained:,} weights on {counted(len(self.dataset.train), 'example')} "
            f"({len(self.dataset.held_out):,} held out): {counted(self.schedule.steps, 'step')} "
            f"on {self.world.device}{processes}, in {str(self.dtype).removeprefix('torch.')}.{resuming}"
        )

    # The loop

    def _loop(self, progress: Progress) -> None:
        """Steps, evaluates and saves until the run has finished, or a signal stops it."""
        run, settings = self.run, self.settings
        batches = shuffled_batches(len(self.dataset.train), settings.batch_size, settings.seed, run.step)
        last_save = time.monotonic()
        started = last_save - run.seconds
        progress(run.step, self.schedule.steps, "")
        if self.sample_prompt and settings.task == "instruct":
            self.log(f"Each sample answers:\n{quoted(self.base.tokenizer.decode(self.sample_prompt))}")
        if not run.step:
            self._take_snapshot()
            run.initial = self._evaluate() if self.dataset.held_out else {}
            self._report({"step": 0}, run.initial)
        recent_loss, times = None, []
        with _deferred_signals() as received:
            while not run.finished:
                record = self._step(next(batches))
                run.seconds = record["seconds"] = round(time.monotonic() - started, 3)
                times.append(run.seconds)
                if len(times) == _TIMED_STEPS and settings.from_scratch:
                    self.log(report.time_left(np.median(np.diff(times)) * (self.schedule.steps - run.step)))
                recent_loss = 0.9 * (recent_loss or record["loss"]) + 0.1 * record["loss"]
                progress(run.step, self.schedule.steps, f"loss {recent_loss:.3f}")
                self._take_snapshot()
                run.finished = run.step == self.schedule.steps
                if not run.finished and run.step % self.schedule.eval_every:
                    self.world.run_on_main(partial(self.folder.append_metrics, record))
                elif self.dataset.held_out:
                    self._evaluate_and_keep(record)
                else:
                    self._check_latest_update()
                    self._report(record, {})
                # The processes must agree: a signal to any stops all, and the main one's clock decides.
                is_due = time.monotonic() - last_save >= settings.save_every
                signals, dues = zip(*self.world.all_gather((max(received, default=0), is_due)), strict=True)
                stop = max(signals)
                if run.finished or stop or dues[0]:
                    self._save()
                    last_save = time.monotonic()
                if stop and not run.finished:
                    self.log(f"Stopped and saved at step {run.step:,}: pass --resume to go on.")
                    raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)
        if missed := [step for step in settings.snapshots or () if step > run.step]:
            self.log(f"The run stopped early, so it has no snapshot from step {missed[0]:,} on.")

    def _examples(self, indices: np.ndarray) -> list[Example]:
        train, settings = self.dataset.train, self.settings
        if not (isinstance(train, Windows) and settings.from_scratch and settings.began_in_format >= 3):
            return [train[index] for index in indices]
        # A new model reads its text many times. Cut at other places in each epoch, it is harder to memorise.
        epoch = self.run.step // self.schedule.steps_per_epoch
        offset = np.random.default_rng([settings.seed, epoch]).integers(train.length) if epoch else 0
        return [train.shifted(index, int(offset)) for index in indices]

    def _step(self, indices: np.ndarray) -> dict[str, Any]:
        step = self.run.step + 1
        if self.settings.dropout:
            seeds = np.random.SeedSequence([self.settings.seed, step, self.world.rank])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
        learning_rate = self.schedule.learning_rate(step, self.settings)
        examples = self._examples(indices)
        with self.spinning.watching():
            loss = float(self.trainer.step(examples, learning_rate))
        self.run.step = step
        if step == 1:
            chance_loss = math.log(self.trainer.objective.model.config.n_outputs)
            self.run.loss_limit = 5 + 2 * max(chance_loss, loss, self.run.initial.get("loss", 0))
        # One wrongly labelled text can give a classifier's batch any loss at all.
        limit = math.inf if self.dataset.labels else self.run.loss_limit
        self._check_divergence(loss < limit, f"the loss is {loss:.4g}")
        return {
            "step": step,
            "epoch": round(step / self.schedule.steps_per_epoch, 4),
            "loss": loss,
            "learning_rate": learning_rate,
            "tokens": sum(len(example.tokens) for example in examples),
        }

    def _evaluate(self) -> dict[str, Any]:
        if self.dataset.labels:
            return self.world.run_on_main(self._evaluate_classifier)
        return {"step": self.run.step, "loss": self.trainer.loss(self.dataset.held_out)}

    def _evaluate_classifier(self) -> dict[str, Any]:
        logits = self.trainer.label_logits(self.dataset.held_out).cpu()
        true = torch.tensor([int(example.targets[0]) for example in self.dataset.held_out])
        counts = Counter(zip(true.tolist(), logits.argmax(1).tolist(), strict=True))
        return {
            "step": self.run.step,
            "loss": float(F.cross_entropy(logits, true)),
            "accuracy": int((logits.argmax(1) == true).sum()) / len(true),
            # The confusion matrix as (true, predicted, count), which stays small with thousands of labels.
            "pairs": [[*pair, count] for pair, count in sorted(counts.items())],
        }

    def _evaluate_and_keep(self, record: dict[str, Any]) -> None:
        run, settings = self.run, self.settings
        now = self._evaluate()
        self._check_divergence(now["loss"] < run.loss_limit, f"the held-out loss is {now['loss']:.4g}")
        self._report(record, now)
        if not run.best or _ranking_key(now) > _ranking_key(run.best):
            run.best = now
        if now is run.best or settings.keep == "last" or self._is_as_accurate(now):
            self._save_model()
            run.kept = now
        if settings.patience and not settings.max_steps:
            patience = max(settings.patience * self.schedule.steps_per_epoch, 2 * self.schedule.eval_every)
            run.finished |= run.step - run.best["step"] >= patience

    def _is_as_accurate(self, now: dict[str, Any]) -> bool:
        """Within a standard error of the best. On few texts, a half-trained model often leads by luck."""
        if (best := self.run.best.get("accuracy")) is None:
            return False
        return now["accuracy"] >= best - math.sqrt(best * (1 - best) / len(self.dataset.held_out))

    def _report(self, record: dict[str, Any], evaluation: dict[str, Any]) -> None:
        """Logs an evaluation and a sample, if the run has them, and keeps both with the step's metrics."""
        record |= {f"eval_{name}": evaluation[name] for name in ("loss", "accuracy") if name in evaluation}
        if evaluation:
            accuracy = f", accuracy {evaluation['accuracy']:.1%}" if "accuracy" in evaluation else ""
            self.log(f"Step {record['step']:,}: held-out loss {evaluation['loss']:.3f}{accuracy}")
        elif self.sample_prompt:
            self.log(f"Step {record['step']:,}:")
        if (prompt := self.sample_prompt) and self.world.is_main:
            [text] = report.write_samples(
                self._checkpoint(), prompt, self.settings.sample_tokens, self.settings
            )
            record |= {"prompt": self.base.tokenizer.decode(prompt), "sample": text}
            self.log(quoted(record["prompt"] + text if self.settings.task == "text" else text))
        if record["step"] or evaluation or prompt:
            self.world.run_on_main(partial(self.folder.append_metrics, record))

    def _checkpoint(self) -> Checkpoint:
        return layers.tuned_checkpoint(self.trainer.objective.model, self.base, self.dataset)

    def _save_model(self) -> None:
        self.world.run_on_main(lambda: self.folder.save_model(self._checkpoint()))

    def _take_snapshot(self) -> None:
        if self.run.step in (self.settings.snapshots or ()):
            self.world.run_on_main(lambda: self.folder.save_snapshot(self._checkpoint(), self.run.step))

    def _check_latest_update(self) -> None:
        """A step's loss is measured before its update, so it says nothing of the weights as they are now."""
        loss = self.trainer.loss(self.dataset.train[:_PROBE_EXAMPLES])
        self._check_divergence(loss < self.run.loss_limit, f"the loss is {loss:.4g}")

    def _save(self) -> None:
        self._check_latest_update()
        state = self.trainer.state()
        self._check_divergence(all(t.sum().isfinite() for t in state.values()), "weights are not finite")
        if not self.run.kept:  # nothing has been evaluated, so the latest weights are the best guess
            self._save_model()

        def write() -> None:
            self.folder.save_plot(loss_plot(self.folder.read_metrics(), self.run.kept.get("step")))
            self.folder.save_run(self.run, state, partial(self.dataset.to_arrays, self.sources.token_files()))

        self.world.run_on_main(write)

    def _check_divergence(self, is_healthy: bool, symptom: str) -> None:
        if not is_healthy:
            raise Error(
                f"training diverged at step {self.run.step:,} ({symptom}); "
                f"anything saved in {self.folder.name} is from before that: "
                f"start again with a --learning-rate below {self.settings.learning_rate:g}"
            )


def _ranking_key(evaluation: dict[str, Any]) -> tuple[float, float]:
    return evaluation.get("accuracy", 0), -evaluation["loss"]


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes Ctrl-C and SIGTERM, to be acted on between steps. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
