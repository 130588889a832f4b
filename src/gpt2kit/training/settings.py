"""A run's options: their defaults for each task, and their checks."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypedDict, get_args, get_origin

from gpt2kit.errors import ArgumentError, check_integer, check_number
from gpt2kit.training.tokenizer_training import SMALLEST_BPE

# Of a saved run. Version 1 has fewer settings, and read its data by the rules in `tasks.format_1`.
FORMAT_VERSION = 2
SHAPE = ("n_layers", "emb_dim", "context_length", "vocab_size")
_TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "text": {"train": "all", "batch_size": 4},
    "classify": {"train": "last", "batch_size": 16},
    "instruct": {"train": "all", "batch_size": 16},
}
# These say how a run is carried out, not what it computes, so a resumed run may change them.
_FREE_ON_RESUME = (
    *("device", "threads", "precision", "micro_batch_size", "save_every", "sample_prompt", "sample_tokens"),
    *("encoding", "header"),  # the data that they give is checked instead
)
_ONLY_FOR_TASKS = {
    "label_column": ["classify"],
    "text_column": ["classify", "text"],
    "sample_prompt": ["instruct", "text"],
}

Count = Annotated[int, 1]


class FinetuneOptions(TypedDict, total=False):
    """The keyword options of `finetune`. `None` means the default. Each number is annotated with its range.

    Attributes:
        train: Every layer, the last blocks, or a LoRA. Default: `"last"` to classify, otherwise `"all"`.
        blocks: How many of the last blocks to train. Default: 4.
        lora_rank: The rank of the LoRA. Default: 16.
        from_scratch: Start from random weights, in the shape of `model`.
        n_layers, emb_dim, n_heads, context_length: Another shape, with `from_scratch`. `n_heads` also serves
            a file that does not say.
        vocab_size: With `from_scratch`: the most tokens of a `"bpe"` tokenizer (default: 4,096), or how many
            the model has, for data that is token ids.
        activation: `"gelu_tanh"`, `"gelu"` or `"relu"`, for a file that does not say, or a new model.
        epochs: Passes over the data. Default: text 1, classify 3, instruct 2; more for little data.
        max_steps: Take exactly this many steps, whatever `epochs` and `patience` say.
        batch_size: Examples a step, over all processes. Default: 4 for text, otherwise 16.
        micro_batch_size: Full-length examples computed at once, for gradient accumulation. Default: what
            fits in memory.
        sequence_length: The most tokens in an example. Default: 256 for text, otherwise the model's window.
        learning_rate: AdamW's, at its peak. Default: 1e-4; 1e-3 for a LoRA; 6e-4 from scratch.
        warmup: The share of steps over which the rate rises. It then falls linearly. Default: 0.1.
        weight_decay: AdamW's, on matrices only. Default: 0.1.
        clip: The greatest gradient norm, or 0 for any. Default: 1.
        dropout: Default: 0.
        seed: Fixes the split, the order, new weights and dropout. Default: 0.
        eval_fraction: The share of the data to hold out, or 0 for none. Default: up to a tenth.
        eval_every: Steps between evaluations. Default: about a sixth of the run.
        patience: Stop early after this many epochs without a gain, or never with 0. Default: 2.
        keep: Which model to save. Default: `"best"`.
        save_every: Seconds between saves of the run. Default: 300.
        sample_prompt: What the sample at each evaluation continues, or answers. Default: from held-out data.
        sample_tokens: The most tokens in a sample, or 0 for no samples. Default: 40.
        text_column, label_column: A table's columns, by name or number.
        encoding: Of the data's files, where they have no byte-order mark. Default: UTF-8.
        header: Whether a table's first row names its columns, where that cannot be told.
        precision: Of the matrix products. Default: the fastest that the device has.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:1"` or `"mps"`.
        threads: CPU threads. Default: the cores that this process may use.
    """

    train: Literal["all", "last", "lora"] | None
    blocks: Count | None
    lora_rank: Count | None
    from_scratch: bool | None
    n_layers: Count | None
    emb_dim: Count | None
    n_heads: Count | None
    context_length: Count | None
    vocab_size: Annotated[int, 2, 2**20] | None
    activation: str | None
    epochs: Annotated[float, 1e-6, 1e6] | None
    max_steps: Count | None
    batch_size: Count | None
    micro_batch_size: Count | None
    sequence_length: Count | None
    learning_rate: Annotated[float, 1e-12, 1e12] | None
    warmup: Annotated[float, 0, 1] | None
    weight_decay: Annotated[float, 0, 1] | None
    clip: Annotated[float, 0, 1e12] | None
    dropout: Annotated[float, 0, 0.9] | None
    seed: Annotated[int, 0, 2**63 - 1] | None
    eval_fraction: Annotated[float, 0, 0.5] | None
    eval_every: Count | None
    patience: Annotated[float, 0, 1e6] | None
    keep: Literal["best", "last"] | None
    save_every: Annotated[float, 0, 1e9] | None
    sample_prompt: str | None
    sample_tokens: Annotated[int, 0] | None
    text_column: str | int | None
    label_column: str | int | None
    encoding: str | None
    header: bool | None
    precision: Literal["auto", "float32", "bfloat16", "int16"] | None
    device: str | None
    threads: Count | None


@dataclass(frozen=True)
class Settings:
    """`FinetuneOptions` as a run stores them. None is a default that depends on the model or the data."""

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
    tokenizer: str | None = None  # "char" or "bpe", if the run trains its own
    vocab_size: int | None = None
    activation: str | None = None
    encoding: str | None = None
    header: bool | None = None
    sample_prompt: str | None = None
    sample_tokens: int = 40
    began_in_format: int = 1  # of the run's files: see `FORMAT_VERSION`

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
    """The options that were given, as plain Python values."""
    if task not in _TASK_DEFAULTS:
        raise ArgumentError(f"unknown task {task!r}: use text, classify or instruct")
    known = FinetuneOptions.__annotations__
    given = {}
    for name, value in options.items():
        if name not in known:
            close = get_close_matches({"lr": "learning_rate"}.get(name, name), known, 1)
            remedy = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise ArgumentError(f"finetune has no option {name!r}: {remedy}")
        if value is not None:
            given[name] = _checked_value(name, value, get_args(known[name])[0])
    if not given.get("from_scratch"):
        given.pop("from_scratch", None)
    return given


def _checked_value(name: str, value: Any, annotation: Any) -> Any:
    if get_origin(annotation) is Literal:
        if str(value).lower() not in get_args(annotation):
            raise ArgumentError(f"{name} must be one of {', '.join(get_args(annotation))}, not {value!r}")
        return str(value).lower()
    if get_origin(annotation) is Annotated:
        annotation, *bounds = get_args(annotation)
        check = check_integer if annotation is int else check_number
        check(name, value, *bounds)
    return annotation(value)


def new_settings(task: str, given: Mapping[str, Any]) -> Settings:
    """The defaults for a task, changed by the options that were given, which must agree with each other."""
    values = {"task": task, "learning_rate": 1e-4, "began_in_format": FORMAT_VERSION, **_TASK_DEFAULTS[task]}
    if given.get("from_scratch"):
        values |= {"train": "all", "learning_rate": 6e-4}
    elif shape := [name for name in SHAPE if name in given]:
        raise ArgumentError(f"{flag(shape[0])} sets the shape of a new model: add --from-scratch")
    elif "tokenizer" in given:
        raise ArgumentError(
            f"--tokenizer {given['tokenizer']} makes a new tokenizer, which only new weights can use: "
            f"add --from-scratch, or write ./{given['tokenizer']} for a folder of that name"
        )
    if given.get("tokenizer") == "char" and "vocab_size" in given:
        raise ArgumentError("--tokenizer char has a token for each character: leave --vocab-size out")
    if given.get("tokenizer") == "bpe" and "vocab_size" in given:
        check_integer("vocab_size", given["vocab_size"], SMALLEST_BPE)
    implied = {kind: name for name, kind in (("blocks", "last"), ("lora_rank", "lora")) if name in given}
    train = values["train"] = given.get("train", next(iter(implied), values["train"]))
    for kind, name in implied.items():
        if kind != train:
            raise ArgumentError(f"{flag(name)} goes with --train {kind}, not {train}: leave one out")
    if train != "all" and given.get("from_scratch"):
        raise ArgumentError(f"--train {train} would leave random weights: --from-scratch trains every layer")
    if train == "lora":
        values["learning_rate"] = 1e-3
    for name, tasks in _ONLY_FOR_TASKS.items():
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
