"""The one training loop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.errors import Error
from gpt2kit.training.examples import Dataset, shuffled_batches
from gpt2kit.training.folder import RunFolder, SavedRun
from gpt2kit.training.report import count_pairs, loss_plot
from gpt2kit.training.samples import quoted, write_sample
from gpt2kit.training.settings import Schedule, Settings
from gpt2kit.training.trainer import Trainer

_PROBE_EXAMPLES = 8


class DivergedError(Error):
    """The loss has run away."""


@dataclass
class TrainingLoop:
    """A step depends only on the trainer's state and the step's number, so a saved run goes on exactly."""

    trainer: Trainer
    dataset: Dataset
    settings: Settings
    run: SavedRun
    folder: RunFolder
    snapshot: Callable[[], Checkpoint]
    sample_prompt: list[int] | None
    log: Callable[[str], None]

    def __post_init__(self) -> None:
        self.world = self.trainer.world
        self.schedule = Schedule(**self.run.schedule)

    def train(self, progress: Callable[[int, int, str], None]) -> None:
        """Steps, evaluates and saves until the run has finished, or a signal stops it."""
        run, settings = self.run, self.settings
        batches = shuffled_batches(len(self.dataset.train), settings.batch_size, settings.seed, run.step)
        last_save = time.monotonic()
        started = last_save - run.seconds
        progress(run.step, self.schedule.steps, "")
        if self.sample_prompt and settings.task == "instruct":
            self.log(f"Each sample answers:\n{quoted(self.snapshot().tokenizer.decode(self.sample_prompt))}")
        if not run.step:
            run.initial = self._evaluate() if self.dataset.held_out else {}
            self._report({"step": 0}, run.initial)
        recent_loss = None
        with _deferred_signals() as received:
            while not run.finished:
                record = self._step(next(batches))
                run.seconds = record["seconds"] = round(time.monotonic() - started, 3)
                recent_loss = 0.9 * (recent_loss or record["loss"]) + 0.1 * record["loss"]
                progress(run.step, self.schedule.steps, f"loss {recent_loss:.3f}")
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

    def _step(self, indices: np.ndarray) -> dict[str, Any]:
        step = self.run.step + 1
        seeds = np.random.SeedSequence([self.settings.seed, step, self.world.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))  # for dropout
        learning_rate = self.schedule.learning_rate(step, self.settings)
        examples = [self.dataset.train[index] for index in indices]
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
        held_out = self.dataset.held_out
        if not self.dataset.labels:
            return {"step": self.run.step, "loss": self.trainer.loss(held_out)}

        def classify() -> dict[str, Any]:
            logits = self.trainer.label_logits(held_out).cpu()
            true = torch.tensor([int(example.targets[0]) for example in held_out])
            return {
                "step": self.run.step,
                "loss": float(F.cross_entropy(logits, true)),
                "accuracy": int((logits.argmax(1) == true).sum()) / len(true),
                "pairs": count_pairs(true.tolist(), logits.argmax(1).tolist()),
            }

        return self.world.run_on_main(classify)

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
        if self.sample_prompt:
            prompt = self.sample_prompt
            record |= self.world.run_on_main(lambda: write_sample(self.snapshot(), prompt, self.settings))
            opening = record["prompt"] if self.settings.task == "text" else ""
            self.log(quoted(opening + record["sample"]))
        if record.keys() != {"step"}:
            self.world.run_on_main(partial(self.folder.append_metrics, record))

    def _save_model(self) -> None:
        self.world.run_on_main(lambda: self.folder.save_model(self.snapshot()))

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
            self.folder.save_run(self.run, state)

        self.world.run_on_main(write)

    def _check_divergence(self, is_healthy: bool, symptom: str) -> None:
        if not is_healthy:
            raise DivergedError(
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
