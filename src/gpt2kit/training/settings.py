"""A run's options, with their defaults and checks, and the schedule that follows from them."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Literal, cast

from gpt2kit.checkpoints import LoadOptions, TokenizerLike
from gpt2kit.errors import ArgumentError
from gpt2kit.options import Option, checked, declared

FORMAT_VERSION = 3  # of a saved run. Versions 1 and 2 have fewer settings, and do not store the examples
SHAPE = ("n_layers", "emb_dim", "context_length", "vocab_size")
TASKS = ("text", "classify", "instruct")


@dataclass(frozen=True)
class _Setting(Option):
    """An option of a run. Its `default` stays None, so that a resumed run can tell that it was not given."""

    usual: Any = None  # its value in a new run, unless that depends on the task, the model or the data
    tasks: tuple[str, ...] = TASKS
    may_change: bool = False  # in a resumed run, since it says how the work is done and not what is computed


def _setting(heading: str, help: str, usual: Any = None, **rest: Any) -> Option:
    help = help if usual is None else f"{help} Default: {usual}."
    return _Setting(help, usual=usual, heading=heading, **rest)


def _as_text(name: str, value: Any) -> str:
    return str(value)


def _steps(name: str, value: Any) -> list[int]:
    """A list of steps. From the command, each item is a text such as "0,10,100"."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = ",".join(map(str, items)).replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise ArgumentError(f"{name} must be numbers of steps, such as 0,10,100, not {value!r:.40}")
    return sorted(set(map(int, words)))


_data = partial(_setting, "Data")
_column = partial(_data, check=_as_text, command=str | None)
_trained = partial(_setting, "What is trained")
_new = partial(_setting, "A new model")
_loop = partial(_setting, "The loop")
_sample = partial(_loop, may_change=True)
_saving = partial(_setting, "Saving")
_machine = partial(_setting, "The machine", may_change=True)


class FinetuneOptions(LoadOptions, total=False):
    """The keyword options of `finetune`, which include those for opening a model. None means the default."""

    eval_fraction: Annotated[
        float | None, _data("The share of the data to hold out. Default: up to a tenth.", low=0, high=0.5)
    ]
    text_column: Annotated[
        str | int | None, _column("The name or number of the texts' column.", tasks=("classify", "text"))
    ]
    label_column: Annotated[
        str | int | None, _column("The name or number of the labels' column.", tasks=("classify",))
    ]
    encoding: Annotated[str | None, _data("Of the data's files, if it is not UTF-8.", may_change=True)]
    header: Annotated[bool | None, _data("Whether a table's first row names its columns.", may_change=True)]
    sequence_length: Annotated[
        int | None, _data("The most tokens in an example. Default: 256 for text, else the window.", low=1)
    ]
    train: Annotated[
        Literal["all", "last", "lora"] | None,
        _trained("Every layer, the last blocks, or a LoRA. Default: last to classify, else all."),
    ]
    blocks: Annotated[int | None, _trained("Train only this many of the last blocks. Default: 4.", low=1)]
    lora_rank: Annotated[int | None, _trained("Train a LoRA of this rank, merged on saving.", 16, low=1)]
    from_scratch: Annotated[
        bool,
        _new("Start from random weights. With no model or shape, one is chosen for the data.", default=False),
    ]
    n_layers: Annotated[int | None, _new("Transformer blocks.", low=1)]
    emb_dim: Annotated[int | None, _new("The width of a token's vector.", low=1)]
    n_heads: Annotated[
        int | None, _new("Attention heads, also for a file that does not say. Default: each 64 wide.", low=1)
    ]
    context_length: Annotated[int | None, _new("The window: the most tokens that it reads at once.", low=1)]
    tokenizer: Annotated[
        TokenizerLike | None,
        _new("char or bpe trains one on the data. Otherwise, where to find one.", command=str | None),
    ]
    vocab_size: Annotated[
        int | None,
        _new("The most tokens of a bpe tokenizer; or how many ids data may use.", low=2, high=2**20),
    ]
    epochs: Annotated[
        float | None,
        _loop("Passes over the data. Default: text 1, classify 3, instruct 2, or more.", low=1e-6, high=1e6),
    ]
    max_steps: Annotated[int | None, _loop("Take exactly this many steps, and never stop early.", low=1)]
    batch_size: Annotated[
        int | None, _loop("Examples a step, over all processes. Default: 4 to tune on text, else 16.", low=1)
    ]
    optimizer: Annotated[Literal["adamw", "muon"] | None, _loop("Default: muon from scratch, else adamw.")]
    learning_rate: Annotated[
        float | None,
        _loop("At its peak. Default: 1e-4; 1e-3 for a LoRA; from scratch, by width.", low=1e-12, high=1e12),
    ]
    warmup: Annotated[
        float | None,
        _loop(
            "The share of steps over which the rate rises. Default: 0.1; from scratch 0.02.", low=0, high=1
        ),
    ]
    weight_decay: Annotated[
        float | None, _loop("On matrices. Default: 0.1; from scratch, more for little data.", low=0, high=10)
    ]
    clip: Annotated[float | None, _loop("The greatest gradient norm, or 0 for any.", 1.0, low=0, high=1e12)]
    dropout: Annotated[float | None, _loop("In the layers that are trained.", 0.0, low=0, high=0.9)]
    seed: Annotated[
        int | None, _loop("Fixes the split, the order, new weights and dropout.", 0, low=0, high=2**63 - 1)
    ]
    eval_every: Annotated[int | None, _loop("Steps between evaluations. Default: from 10 to 250.", low=1)]
    patience: Annotated[
        float | None,
        _loop(
            "Stop after this many epochs without gain; 0 never. Default: 2; text from scratch 0.",
            low=0,
            high=1e6,
        ),
    ]
    sample_prompt: Annotated[
        str | None,
        _sample("What each sample continues or answers. Default: held-out text.", tasks=("instruct", "text")),
    ]
    sample_tokens: Annotated[
        int | None, _sample("Tokens in each evaluation's sample; 0 for none.", 40, low=0)
    ]
    keep: Annotated[Literal["best", "last"] | None, _saving("Which model to save.", "best")]
    snapshots: Annotated[
        list[int] | None,
        _saving(
            "Steps, such as 0,10,100, to keep as OUT/snapshots/step-N.",
            check=_steps,
            command=list[str] | None,
        ),
    ]
    save_every: Annotated[
        float | None, _saving("Seconds between saves of the run.", 300, low=0, high=1e9, may_change=True)
    ]
    accept_changed_data: Annotated[
        bool, _saving("Resume even if the examples have changed.", default=False, may_change=True)
    ]
    device: Annotated[str | None, _machine("auto, cpu, cuda, cuda:1 or mps.", "auto", check=_as_text)]
    precision: Annotated[
        Literal["auto", "float32", "bfloat16", "float16", "int16"] | None,
        _machine("Of the matrix products.", "auto"),
    ]
    micro_batch_size: Annotated[
        int | None, _machine("Examples computed at once, to accumulate gradients. Default: what fits.", low=1)
    ]
    threads: Annotated[int | None, _machine("CPU threads. Default: the cores that it may use.", low=1)]


_OPTIONS = {name: cast(_Setting, option) for name, (_, option) in declared(FinetuneOptions).items()}
DEFAULTS: dict[str, Any] = {name: getattr(option, "usual", None) for name, option in _OPTIONS.items()}


class Settings(SimpleNamespace):
    """An attribute for each of `FinetuneOptions`, and the `task`, as a run stores them.

    `tokenizer` is "char" or "bpe" if the run trains its own, and otherwise None.
    """

    def fill_in(self, **values: Any) -> None:
        """Sets those of these options that the user left open."""
        vars(self).update({name: value for name, value in values.items() if getattr(self, name) is None})

    def held_out_count(self, n_examples: int, most: int) -> float:
        """A tenth, up to `most`, which keeps an evaluation short."""
        return min(n_examples / 10, most) if self.eval_fraction is None else n_examples * self.eval_fraction

    def max_length(self, window: int, default: int) -> int:
        """The most tokens in an example, for a model with this window."""
        if self.sequence_length and self.sequence_length > window:
            raise ArgumentError(
                f"--sequence-length {self.sequence_length} is beyond the model's window: use at most {window}"
            )
        return self.sequence_length or min(default, window)


def flag(name: str) -> str:
    """An option as the command spells it."""
    return "--" + name.replace("_", "-")


def checked_options(task: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Only the options that were given, as plain Python values."""
    if task not in TASKS:
        raise ArgumentError(f"unknown task {task!r}: use text, classify or instruct")
    given = {name: value for name, value in options.items() if value is not None}
    given |= {
        name: str(given[name]).lower() for name in given.keys() & {"train", "optimizer", "keep", "precision"}
    }
    values = checked(FinetuneOptions, given, advice={"lr": "did you mean learning_rate?"})
    return {name: values[name] for name in given if values[name] != _OPTIONS[name].default}


def new_settings(task: str, given: Mapping[str, Any]) -> Settings:
    """The defaults for a task, changed by the options that were given, which must agree with each other."""
    settings = Settings(**{**DEFAULTS, **given}, task=task, began_in_format=FORMAT_VERSION)
    if not settings.from_scratch and (shape := [name for name in SHAPE if name in given]):
        raise ArgumentError(f"{flag(shape[0])} sets the shape of a new model: add --from-scratch")
    if not settings.from_scratch and settings.tokenizer:
        raise ArgumentError(
            f"--tokenizer {settings.tokenizer} makes a new tokenizer, which only new weights can use: "
            f"add --from-scratch, or write ./{settings.tokenizer} for a folder of that name"
        )
    if settings.tokenizer == "char" and settings.vocab_size:
        raise ArgumentError("--tokenizer char has a token for each character: leave --vocab-size out")
    for name, kind in (("blocks", "last"), ("lora_rank", "lora")):
        if name in given:
            settings.fill_in(train=kind)
            if settings.train != kind:
                raise ArgumentError(
                    f"{flag(name)} goes with --train {kind}, not {settings.train}: leave one out"
                )
    for name in given:
        if task not in getattr(_OPTIONS[name], "tasks", TASKS):
            raise ArgumentError(f"{flag(name)} is not an option of {task}: leave it out")
    if settings.from_scratch:  # `from_scratch.choose_training` fills in the rest, once the data is known
        settings.fill_in(train="all", optimizer="muon", warmup=0.02)
        settings.fill_in(patience=0 if task == "text" else 2)  # it gains most at the end, as the rate falls
        if about_weights := sorted(given.keys() & {"labels", "pad_to", "template"}):
            raise ArgumentError(f"{flag(about_weights[0])} describes a trained model: leave it out")
        if settings.train != "all":
            raise ArgumentError(f"--train {settings.train} would leave random weights: leave it out")
        return settings
    settings.fill_in(train="last" if task == "classify" else "all", batch_size=4 if task == "text" else 16)
    learning_rate = 1e-3 if settings.train == "lora" else 1e-4
    settings.fill_in(optimizer="adamw", learning_rate=learning_rate, warmup=0.1, weight_decay=0.1, patience=2)
    return settings


def resumed_settings(task: str, given: Mapping[str, Any], saved: Mapping[str, Any]) -> Settings:
    """The saved run's, which `given` may repeat or leave out, but not change."""
    before = {**DEFAULTS, "optimizer": "adamw", "began_in_format": 1, **saved}  # as older formats imply
    for name, value in json.loads(json.dumps({"task": task, **given}, default=dict)).items():
        if value != before[name] and not getattr(_OPTIONS.get(name), "may_change", False):
            was = "its default" if before[name] is None else before[name]
            raise ArgumentError(
                f"the saved run has {name} {was}, not {value}: resume it unchanged, or start a new run "
                "with another --out (and -m FOLDER to build on this one)"
            )
    return Settings(**{**before, "accept_changed_data": False, **given})


@dataclass(frozen=True)
class Schedule:
    """How long a run is, when it is evaluated, and its learning rate."""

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
        """For a step counted from 1: linear warm-up, then linear decay towards 0."""
        warm = max(1, round(settings.warmup * self.steps))
        return settings.learning_rate * min(step / warm, (self.steps + 1 - step) / (self.steps + 1 - warm))
