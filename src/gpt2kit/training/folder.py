"""The output folder. Whenever the process dies, it holds a whole model and a whole saved run.

config.json, model.safetensors, tokenizer*.json    the best model so far
metrics.jsonl, loss.png
run/run.json                 the settings and progress; replacing it is what makes a save count
run/step-120.safetensors     the trained weights and the optimiser's state at that step
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpt2kit.checkpoints import Checkpoint, huggingface
from gpt2kit.checkpoints.stored import write_safetensors
from gpt2kit.errors import ArgumentError, CheckpointError
from gpt2kit.training.settings import Settings

FORMAT_VERSION = 1
# An overwritten model may have had these, and transformers would mix them into the new one.
_OTHER_MODEL_FILES = (
    *huggingface.WEIGHTS_NAMES[1:],
    *("generation_config.json", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)


@dataclass
class SavedRun:
    """What run.json holds."""

    settings: dict[str, Any]
    sources: dict[str, str]
    data_fingerprint: str
    weights_checksum: int
    schedule: dict[str, int]
    micro_batch_tokens: int
    keeps_frozen_output: bool
    step: int = 0
    seconds: float = 0.0
    loss_limit: float = 0.0  # a loss above this has diverged
    initial: dict[str, Any] = field(default_factory=dict)  # the evaluation before any training
    best: dict[str, Any] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)  # that of the model in the folder
    finished: bool = False


class RunFolder:
    def __init__(self, out: str | os.PathLike[str], resume: bool = False, overwrite: bool = False) -> None:
        self._resume, self._overwrite = resume, overwrite
        self.name, self.path = os.fspath(out), Path(out).expanduser().resolve()
        self._run = self.path / "run"
        self._record, self._staging = self._run / "run.json", self._run / "partial"
        self._metrics = self.path / "metrics.jsonl"
        self._lock = FileLock(self._run / "lock", timeout=0)

    def close(self) -> None:
        self._lock.release()

    def inspect(self) -> SavedRun | None:
        """The run to go on with, if there is one. Refuses a folder in which something would be lost."""
        if self.path.exists() and not self.path.is_dir():
            raise ArgumentError(f"{self.name} is a file: --out names a folder")
        if self._overwrite or not self.path.exists():
            return None
        saved = self._read_record()
        if saved and self._resume:
            return saved
        unsaved_start = (
            {"run", "metrics.jsonl"} if self._run_folder_is_ours() and not (saved and saved.step) else set()
        )
        if {path.name for path in self.path.iterdir()} <= unsaved_start:
            return None
        if self._resume:
            raise ArgumentError(
                f"{self.name} holds no run to resume: check --out, or start again with --overwrite"
            )
        go_on = "pass --resume to go on with its run, " if saved and not saved.finished else ""
        raise ArgumentError(f"{self.name} already exists: {go_on}choose another --out, or pass --overwrite")

    def _run_folder_is_ours(self) -> bool:
        ours = {"lock", "partial", "run.json"}
        return self._run.is_dir() and all(
            p.name in ours or p.match("step-*.safetensors") for p in self._run.iterdir()
        )

    def _read_record(self) -> SavedRun | None:
        if not self._record.is_file():
            return None
        try:
            content = json.loads(self._record.read_bytes())
            if content.pop("format_version") > FORMAT_VERSION:
                raise CheckpointError(
                    f"{self.name} was saved by a newer gpt2kit: upgrade gpt2kit to resume it"
                )
            Settings(**content["settings"])
            return SavedRun(**content)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise CheckpointError(f"{self._record} is damaged: start again with --overwrite") from None

    def start(self, run: SavedRun, inspected: SavedRun | None) -> None:
        """Keeps other runs out until `close`, and clears away whatever was written after `run` was saved."""
        with self._writing():
            self._run.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                self._lock.acquire()
        if not self._lock.is_locked or self.inspect() != inspected:
            raise ArgumentError(f"another run is using {self.name}: stop it, or choose another --out")
        kept = [record for record in self.read_metrics() if run.step and record["step"] <= run.step]
        with self._staged() as staging:
            (staging / "metrics").write_text("".join(json.dumps(record) + "\n" for record in kept))
            self._write_record(run, staging)
            _commit(staging / "metrics", self._metrics)

    def append_metrics(self, record: Mapping[str, Any]) -> None:
        with self._writing(), self._metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        records = []
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError), self._metrics.open() as file:
            for line in file:  # a killed run's last line may be cut short
                record = json.loads(line)
                records.append(record | {"step": int(record["step"])})
        return records

    def save_model(self, checkpoint: Checkpoint) -> None:
        with self._staged() as staging:
            huggingface.write(checkpoint, staging)
            weights, config = staging / huggingface.WEIGHTS_NAMES[0], staging / "config.json"
            others = [file for file in staging.iterdir() if file not in (weights, config)]
            if all(_same_content(file, self.path / file.name) for file in (config, *others)):
                _commit(weights, self.path / weights.name)
                return
            # Until the weights are back the folder is no model at all, rather than a mixture of two.
            for name in (config.name, weights.name, *_OTHER_MODEL_FILES):
                (self.path / name).unlink(missing_ok=True)
            for file in (*others, config, weights):
                _commit(file, self.path / file.name)

    def save_plot(self, png: bytes) -> None:
        with self._staged() as staging:
            (staging / "plot").write_bytes(png)
            _commit(staging / "plot", self.path / "loss.png")

    def save_run(self, run: SavedRun, state: Mapping[str, Tensor]) -> None:
        """A finished run has no use for its state, which is three times the size of what it trained."""
        with self._staged() as staging:
            if not run.finished:
                shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
                write_safetensors(staging / "state", shapes, (t.cpu().numpy() for t in state.values()))
                _commit(staging / "state", self._state_file(run))
            self._write_record(run, staging)

    def load_state(self, run: SavedRun, state: Mapping[str, Tensor]) -> None:
        path = self._state_file(run)
        try:
            for name, tensor in state.items():
                with safe_open(path, "pt") as file:  # each time, so that what has been read is unmapped
                    tensor.copy_(file.get_tensor(name).view(tensor.shape))
        except (OSError, SafetensorError, RuntimeError):
            raise CheckpointError(f"{path} is missing or damaged: start again with --overwrite") from None

    def _state_file(self, run: SavedRun) -> Path:
        return self._run / f"step-{run.step}.safetensors"

    def _write_record(self, run: SavedRun, staging: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(run)}
        (staging / "record").write_text(json.dumps(content, indent=2) + "\n")
        _commit(staging / "record", self._record)
        for file in self._run.glob("step-*.safetensors"):
            if run.finished or file != self._state_file(run):
                file.unlink()

    @contextmanager
    def _staged(self) -> Iterator[Path]:
        shutil.rmtree(self._staging, ignore_errors=True)  # left by a run that was killed
        try:
            with self._writing():
                self._staging.mkdir()
                yield self._staging
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The tokenizers library reports a failed write as a bare Exception.
            if not isinstance(error, OSError) and "(os error" not in str(error):
                raise
            raise CheckpointError(
                f"cannot write to {self.name} ({getattr(error, 'strerror', None) or error}): "
                "anything saved there is intact; put that right, then pass --resume"
            ) from None


def _same_content(new: Path, old: Path) -> bool:
    return old.is_file() and new.read_bytes() == old.read_bytes()


def _commit(staged: Path, destination: Path) -> None:
    with staged.open("r+b") as file:
        os.fsync(file.fileno())  # or a power cut could leave the new name on missing bytes
    staged.replace(destination)
