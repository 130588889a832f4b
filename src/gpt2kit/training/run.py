"""Everything around the loop: checking a run against its saved self, and fitting it to the machine."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from gpt2kit.errors import CheckpointError, DataError
from gpt2kit.model import GPTModel
from gpt2kit.system.devices import is_out_of_memory, training_device
from gpt2kit.system.terminal import escape
from gpt2kit.training import hardware, layers, tasks
from gpt2kit.training.distributed import World
from gpt2kit.training.examples import Dataset, counted, steps_per_epoch
from gpt2kit.training.folder import RunFolder, SavedRun
from gpt2kit.training.loop import TrainingLoop
from gpt2kit.training.objective import count_frozen_blocks
from gpt2kit.training.pooling import start_from_average
from gpt2kit.training.report import FinetuneResult, label_measures
from gpt2kit.training.samples import sample_prompt
from gpt2kit.training.settings import Schedule, new_settings, resumed_settings
from gpt2kit.training.trainer import Trainer


class TrainingRun:
    """Making one reads and checks the data. Nothing is written until `train`."""

    def __init__(
        self,
        task: str,
        sources: tasks.Sources,
        given: Mapping[str, Any],
        folder: RunFolder,
        world: World,
        log: Callable[[str], None],
    ) -> None:
        self.folder = folder
        self.world = world
        self.log = log
        self.saved = saved = world.run_on_main(folder.saved_run)
        self.settings = resumed_settings(task, given, saved.settings) if saved else new_settings(task, given)
        self.sources = sources.or_recorded(saved.sources if saved else {"model": "124M"})
        if world.size == 1:
            self.world = World(training_device(self.settings.device))  # a resumed run's own
        hardware.check_precision(self.settings.precision, self.world.device)

        self.dataset, self.base = tasks.prepare(self.sources, self.settings, folder.path)
        self.fingerprint = self.dataset.fingerprint()
        if len(set(world.all_gather(self.fingerprint))) > 1:
            raise DataError("the data differs between the machines: give each the same data")
        if saved and self.fingerprint != saved.data_fingerprint:
            raise DataError(
                f"the data or the held-out data has changed since the run in {folder.name} began: "
                "restore it, or start a new run"
            )
        self.sample_prompt = sample_prompt(self.dataset, self.base, self.settings)
        for note in self.dataset.notes:
            log(escape(note))

    def train(self, progress: Callable[[int, int, str], None]) -> FinetuneResult:
        """Runs the remaining steps, if there are any."""
        if (saved := self.saved) and saved.finished:
            self.log(f"The run in {self.folder.name} has already finished.")
            self.world.run_on_main(partial(self.folder.start, saved, saved))
            return self._result(saved)
        device = self.world.device
        own_random_numbers = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with hardware.tuned_cpu(self.settings.threads), torch.enable_grad(), own_random_numbers:
            try:
                return self._result(self._train(progress))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise CheckpointError(
                    f"{device} ran out of memory: pass --resume with a smaller --micro-batch-size"
                ) from None

    def _train(self, progress: Callable[[int, int, str], None]) -> SavedRun:
        settings, world, folder = self.settings, self.world, self.folder
        torch.manual_seed(settings.seed)
        model = layers.starting_model(self.base, self.dataset, settings)
        self.dtype = hardware.arithmetic(settings.precision, world.device, model.config)
        self.base = replace(self.base, tensors={})  # lets go of the files
        checksum = 0 if settings.from_scratch else layers.weights_checksum(model)
        if self.saved and checksum != self.saved.weights_checksum:
            raise CheckpointError(
                f"the saved run did not begin from {self.base.name}: give its model with -m"
            )
        if self.dataset.labels and not (self.base.labels or settings.from_scratch):
            start_from_average(model.to(world.device), self.dataset.train, self.dtype)
        layers.choose_trained(model, settings)
        run = self._plan(model.to(world.device), checksum)
        options = {name: getattr(settings, name) for name in ("precision", "weight_decay", "clip")}
        trainer = Trainer(model, micro_batch_tokens=run.micro_batch_tokens, world=world, **options)
        with closing(trainer):
            world.run_on_main(partial(folder.start, run, self.saved))
            if run.step:
                world.run_on_main(partial(folder.load_state, run, trainer.state()))
                for tensor in trainer.state().values():
                    world.broadcast(tensor)
            self._announce(run, trainer)
            dataset = self._after_frozen_blocks(trainer) if run.keeps_frozen_output else self.dataset
            snapshot = partial(layers.tuned_checkpoint, model, self.base, dataset)
            loop = TrainingLoop(
                trainer, dataset, settings, run, folder, snapshot, self.sample_prompt, self.log
            )
            loop.train(progress)
        return run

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
        if saved := self.saved:
            # How a batch is divided changes its rounding, so the division stays unless asked otherwise.
            if settings.micro_batch_size == saved.settings["micro_batch_size"]:
                tokens = saved.micro_batch_tokens
            return replace(saved, settings=asdict(settings), micro_batch_tokens=tokens)
        return SavedRun(
            settings=asdict(settings),
            sources=self.sources.recorded(),
            data_fingerprint=self.fingerprint,
            weights_checksum=checksum,
            schedule=asdict(schedule),
            micro_batch_tokens=tokens,
            keeps_frozen_output=keeps_frozen_output,
        )

    def _announce(self, run: SavedRun, trainer: Trainer) -> None:
        trained = sum(parameter.numel() for parameter in trainer.trained.values())
        processes = f" in {self.world.size} processes" if self.world.size > 1 else ""
        resuming = f" Resuming after step {run.step:,}." if run.step else ""
        if self.settings.tokenizer:
            self.log(f"The new tokenizer has {self.base.tokenizer.vocab_size:,} tokens.")
        self.log(
            f"Training {trained:,} weights on {counted(len(self.dataset.train), 'example')} "
            f"({len(self.dataset.held_out):,} held out): {counted(run.schedule['steps'], 'step')} "
            f"on {self.world.device}{processes}, in {str(self.dtype).removeprefix('torch.')}.{resuming}"
        )

    def _after_frozen_blocks(self, trainer: Trainer) -> Dataset:
        self.log(
            f"Running the {counted(trainer.objective.n_frozen_blocks, 'frozen block')} once, for all epochs."
        )
        train, held_out = map(trainer.run_frozen_blocks, (self.dataset.train, self.dataset.held_out))
        return replace(self.dataset, train=list(train), held_out=list(held_out))

    def _result(self, run: SavedRun) -> FinetuneResult:
        return FinetuneResult(
            task=self.settings.task,
            out=self.folder.name,
            steps=run.step,
            best_step=run.kept.get("step", run.step),
            stopped_early=run.step < run.schedule["steps"],
            seconds=run.seconds,
            n_train=len(self.dataset.train),
            n_held_out=len(self.dataset.held_out),
            initial_loss=run.initial.get("loss"),
            eval_loss=run.kept.get("loss"),
            notes=self.dataset.notes,
            **label_measures(self.dataset.labels, run.kept["pairs"]) if "pairs" in run.kept else {},
        )
