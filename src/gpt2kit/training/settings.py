"""A run's options: their defaults for each task, and their checks."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from difflib import get_close_matches
from typing import Any

from gpt2kit.errors import ArgumentError, check_integer, check_number

SHAPE = ("n_layers", "emb_dim", "context_length")
_TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "text": {"train": "all", "batch_size": 4},
    "classify": {"train": "last", "batch_size": 16},
    "instruct": {"train": "all", "batch_size": 16},
}
_CHOICES = {
    "train": ("all", "last", "lora"),
    "keep": ("best", "last"),
    "precision": ("auto", "float32", "bfloat16"),
}
_COUNTS = (
    *SHAPE,
    "n_heads",
    "blocks",
    "lora_rank",
    "max_steps",
    "batch_size",
    "micro_batch_size",
    "sequence_length",
    "eval_every",
    "threads",
)
_RANGES = {
    "epochs": (1e-6, 1e6),
    "learning_rate": (1e-12, 1e12),
    "warmup": (0, 1),
    "weight_decay": (0, 1),
    "clip": (0, 1e12),
    "dropout": (0, 0.9),
    "eval_fraction": (0, 0.5),
    "patience": (0, 1e6),
    "save_every": (0, 1e9),
}
# These say how a run is carried out, not what it computes, so a resumed run may change them.
_FREE_ON_RESUME = ("device", "threads", "precision", "micro_batch_size", "save_every")


@dataclass(frozen=True)
class Settings:
    """None stands for a default that depends on the model or the data."""

    task: str
    train: str
    batch_size: int
    learning_rate: float
    blocks: int | None = None
    lora_rank: int = 16
    epochs: float | None = None
    max_steps: int | None = None
    micro_batch_size: int | None = None
    sequence_length: int | None = None
    warmup: float = 0.1
    weight_decay: float = 0.1
    clip: float = 1.0
    dropout: float = 0.0
    seed: int = 0
    eval_fraction: float | None = None
    eval_every: int | None = None
    patience: float = 2
    keep: str = "best"
    save_every: float = 300
    text_column: str | None = None
    label_column: str | None = None
    from_scratch: bool = False
    n_layers: int | None = None
    n_heads: int | None = None
    emb_dim: int | None = None
    context_length: int | None = None
    precision: str = "auto"
    device: str = "auto"
    threads: int | None = None

    def held_out_count(self, n_examples: int, most: int) -> float:
        """A tenth, up to `most`, which keeps an evaluation short."""
        return min(n_examples / 10, most) if self.eval_fraction is None else n_examples * self.eval_fraction

    def longest(self, window: int, default: int) -> int:
        if self.sequence_length and self.sequence_length > window:
            raise ArgumentError(
                f"--sequence-length {self.sequence_length} is beyond the model's window: use at most {window}"
            )
        return self.sequence_length or min(default, window)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked_options(task: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, as plain Python values."""
    if task not in _TASK_DEFAULTS:
        raise ArgumentError(f"unknown task {task!r}: use text, classify or instruct")
    known = [field.name for field in fields(Settings)]
    given = {}
    for name, value in options.items():
        if name not in known:
            close = get_close_matches({"lr": "learning_rate"}.get(name, name), known, 1)
            remedy = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known[1:])}"
            raise ArgumentError(f"finetune has no option {name!r}: {remedy}")
        if value is not None:
            given[name] = _checked_value(name, value)
    if not given.get("from_scratch"):
        given.pop("from_scratch", None)
    return given


def _checked_value(name: str, value: Any) -> Any:
    if name in _COUNTS or name == "seed":
        check_integer(name, value, int(name != "seed"), 2**63 - 1 if name == "seed" else None)
        return int(value)
    if name in _RANGES:
        check_number(name, value, *_RANGES[name])
        return float(value)
    if name in _CHOICES and str(value).lower() not in _CHOICES[name]:
        raise ArgumentError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
    return bool(value) if name == "from_scratch" else str(value).lower() if name in _CHOICES else str(value)


def new_settings(task: str, given: Mapping[str, Any]) -> Settings:
    values = {"task": task, "learning_rate": 1e-4, **_TASK_DEFAULTS[task]}
    if given.get("from_scratch"):
        values |= {"train": "all", "learning_rate": 6e-4}
    elif shape := [name for name in SHAPE if name in given]:
        raise ArgumentError(f"{flag(shape[0])} sets the shape of a new model: add --from-scratch")
    implied = {kind: name for name, kind in (("blocks", "last"), ("lora_rank", "lora")) if name in given}
    train = values["train"] = given.get("train", next(iter(implied), values["train"]))
    for kind, name in implied.items():
        if kind != train:
            raise ArgumentError(f"{flag(name)} goes with --train {kind}, not {train}: leave one out")
    if train != "all" and given.get("from_scratch"):
        raise ArgumentError(f"--train {train} would leave random weights: --from-scratch trains every layer")
    if train == "lora":
        values["learning_rate"] = 1e-3
    for name, tasks in (("label_column", ["classify"]), ("text_column", ["classify", "text"])):
        if name in given and task not in tasks:
            raise ArgumentError(f"{flag(name)} is not an option of {task}: leave it out")
    return Settings(**{**values, **given})


def resumed_settings(task: str, given: Mapping[str, Any], saved: Mapping[str, Any]) -> Settings:
    """The saved run's, which `given` may repeat or leave out, but not change."""
    before = asdict(Settings(**saved))
    for name, value in {"task": task, **given}.items():
        if name not in _FREE_ON_RESUME and value != before[name]:
            was = "its default" if before[name] is None else before[name]
            raise ArgumentError(
                f"the saved run has {name} {was}, not {value}: resume it unchanged, or start a new run "
                "with another --out (and -m FOLDER to build on this one)"
            )
    return Settings(**{**before, **given})


@dataclass(frozen=True)
class Schedule:
    steps: int
    steps_per_epoch: int
    eval_every: int

    @classmethod
    def of(cls, settings: Settings, steps_per_epoch: int) -> "Schedule":
        usual = {"text": 1, "classify": 3, "instruct": 2}[settings.task]
        enough = min(10, math.ceil(50 / steps_per_epoch))  # little data needs more passes
        steps = settings.max_steps or math.ceil((settings.epochs or max(usual, enough)) * steps_per_epoch)
        eval_every = min(max(10, min(math.ceil(steps / 6), steps_per_epoch)), 250)
        return cls(steps, steps_per_epoch, settings.eval_every or eval_every)

    def learning_rate(self, step: int, settings: Settings) -> float:
        """For a step counted from 1: a straight rise over the warm-up, then a straight fall towards 0."""
        warm = max(1, round(settings.warmup * self.steps))
        return settings.learning_rate * min(step / warm, (self.steps + 1 - step) / (self.steps + 1 - warm))
