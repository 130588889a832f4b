"""What a run tells its user: the result, samples of what the model writes, and the loss plot."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

import numpy as np

from gpt2kit.chat import ChatTemplate
from gpt2kit.checkpoints import Checkpoint, open_checkpoint
from gpt2kit.errors import ArgumentError
from gpt2kit.system.terminal import counted, escape
from gpt2kit.training.examples import NO_TARGET, Dataset
from gpt2kit.training.folder import RunFolder, SavedRun
from gpt2kit.training.settings import Settings

_OPENING_TOKENS = 8
_TEXT_TEMPERATURE = 0.8  # greedy text repeats itself; an answer is taken greedily, as `generate` takes it
_FINAL_SAMPLE_BYTES = 300
_WIDEST_MATRIX = 12  # labels


@dataclass(frozen=True)
class LabelScore:
    """How well one label was predicted, and how many held-out texts have it."""

    precision: float | None  # None if the label was never predicted
    recall: float | None  # None if no held-out text has it
    count: int


@dataclass(frozen=True)
class FinetuneResult:
    """What `finetune` returns. Held-out figures are the saved model's, and None if nothing was held out.

    Attributes:
        task, out: As they were given.
        steps: How many were taken.
        best_step: The step after which the saved model was taken.
        stopped_early: Whether `patience` ended the run.
        seconds: The time spent in the training loop.
        n_train, n_held_out: Numbers of examples.
        initial_loss, eval_loss: The held-out loss before and after training, in nats per target.
        notes: A line for each kind of thing that was cut or left out.
        bits_per_byte: The held-out loss per byte of text, which can be compared between tokenizers.
        advice: A sentence, if the model was still improving or had begun to memorise its data.
        samples: Texts that a model trained from scratch has written, each with its prompt.
        accuracy, labels: A classifier's, overall and for each label.
        confusion: A classifier's counts, as `[true][predicted]` in the order of `labels`.
    """

    task: str
    out: str
    steps: int
    best_step: int
    stopped_early: bool
    seconds: float
    n_train: int
    n_held_out: int
    initial_loss: float | None
    eval_loss: float | None
    notes: list[str]
    bits_per_byte: float | None = None
    advice: str | None = None
    samples: list[str] = field(default_factory=list)
    accuracy: float | None = None
    labels: dict[str, LabelScore] = field(default_factory=dict)
    confusion: list[list[int]] = field(default_factory=list)


def result_of(run: SavedRun, folder: RunFolder, settings: Settings) -> FinetuneResult:
    """The result of a finished run."""
    about, loss, metrics = run.about_data, run.kept.get("loss"), folder.read_metrics()
    bytes_per_token = about.get("bytes_per_token")
    samples, prompt = [], metrics[-1].get("prompt") if metrics else None
    if settings.from_scratch and settings.task == "text" and settings.sample_tokens and prompt:
        tokens = math.ceil(_FINAL_SAMPLE_BYTES / max(1, bytes_per_token or 1))
        samples = write_samples(open_checkpoint(folder.path), prompt, tokens, settings, count=2)
    labels = about["labels"] if "pairs" in run.kept else ()
    confusion = np.zeros((len(labels), len(labels)), int)
    for true, predicted, count in run.kept.get("pairs", ()):
        confusion[true, predicted] = count
    return FinetuneResult(
        task=settings.task,
        out=folder.name,
        steps=run.step,
        best_step=run.kept.get("step", run.step),
        stopped_early=run.step < run.schedule["steps"],
        seconds=run.seconds,
        n_train=about["n_train"],
        n_held_out=about["n_held_out"],
        initial_loss=run.initial.get("loss"),
        eval_loss=loss,
        notes=about["notes"],
        bits_per_byte=loss / math.log(2) / bytes_per_token if loss and bytes_per_token else None,
        advice=advice(metrics, loss, settings) if loss else None,
        samples=[f"{prompt}{text}" for text in samples],
        accuracy=run.kept.get("accuracy"),
        labels=dict(zip(labels, _label_scores(confusion), strict=True)),
        confusion=confusion.tolist(),
    )


def _share(part: int, whole: int) -> float | None:
    return float(part / whole) if whole else None


def _label_scores(confusion: np.ndarray) -> list[LabelScore]:
    totals = zip(confusion.diagonal(), confusion.sum(0), confusion.sum(1), strict=True)
    return [
        LabelScore(_share(right, guessed), _share(right, true), int(true)) for right, guessed, true in totals
    ]


def classification_report(
    labels: Sequence[str], confusion: Sequence[Sequence[int]], what: str = "held-out texts"
) -> str:
    """The accuracy, each label's precision and recall, and the confusion matrix, `[true][predicted]`."""

    def percent(share: float | None) -> str:
        return "-" if share is None else f"{share:.1%}"

    names, counts = [escape(label) for label in labels], np.array(confusion)
    scores: list[list[Any]] = [["label", "precision", "recall", "texts"]]
    for name, score in zip(names, _label_scores(counts), strict=True):
        scores.append([name, percent(score.precision), percent(score.recall), score.count])
    if len(names) <= _WIDEST_MATRIX:
        matrix = [
            ["true \\ predicted", *names],
            *([name, *row] for name, row in zip(names, counts, strict=True)),
        ]
    else:  # the same matrix, as a list of its cells that are not 0
        cells = ([names[true], names[guess], counts[true, guess]] for true, guess in np.argwhere(counts))
        matrix = [["true", "predicted", "texts"], *cells]
    accuracy = f"accuracy       {percent(_share(counts.trace(), counts.sum()))} of {counts.sum():,} {what}"
    return "\n\n".join([accuracy, _aligned(scores), _aligned(matrix)])


def _aligned(rows: list[list[Any]]) -> str:
    first_width, *widths = (max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True))
    lines = ([first.ljust(first_width), *map(str.rjust, map(str, rest), widths)] for first, *rest in rows)
    return "\n".join(map("  ".join, lines))


def summary(result: FinetuneResult) -> str:
    """The result as the command prints it."""
    early = " (stopped early)" if result.stopped_early else ""
    lines = [f"{quoted(sample)}\n" for sample in result.samples]
    lines.append(f"saved          {result.out}, from step {result.best_step:,} of {result.steps:,}{early}")
    if result.eval_loss is not None and result.initial_loss is not None:
        bits = f" ({result.bits_per_byte:.3f} bits per byte)" if result.bits_per_byte else ""
        lines.append(f"held-out loss  {result.initial_loss:.3f} before, {result.eval_loss:.3f} after{bits}")
    if result.advice:
        lines.append(result.advice)
    if result.labels:
        lines.append(classification_report(list(result.labels), result.confusion))
    return "\n".join(lines)


def describe_data(dataset: Dataset, base: Checkpoint) -> dict[str, Any]:
    """What the result needs to know of the examples, which a finished run no longer has."""
    about = {"n_train": len(dataset.train), "n_held_out": len(dataset.held_out), "notes": dataset.notes}
    if dataset.labels or not (dataset.held_out and base.has_tokenizer):
        return about | {"labels": dataset.labels}
    targets = np.concatenate([example.targets for example in dataset.held_out])
    ids, counts = np.unique(targets[targets != NO_TARGET], return_counts=True)
    tokenizer = base.tokenizer
    is_text = (ids != tokenizer.eos_id) & (ids != tokenizer.bos_id) & (ids < tokenizer.vocab_size)
    n_bytes = np.dot([len(tokenizer.token_bytes(int(token))) for token in ids[is_text]], counts[is_text])
    return about | {"bytes_per_token": float(n_bytes / counts.sum())}


def advice(metrics: Sequence[Mapping[str, Any]], kept_loss: float, settings: Settings) -> str | None:
    """What the losses say about training for longer, if they say anything clearly."""
    held_out = [record["eval_loss"] for record in metrics if "eval_loss" in record]
    training = [record for record in metrics if "loss" in record]
    if len(held_out) < 2:
        return None
    if kept_loss >= held_out[0]:
        return "The model is no better than before: try a lower --learning-rate, or more data."
    if settings.task == "classify":  # its training loss is of another kind than its held-out loss
        return None
    latest = np.mean([record["loss"] for record in training[-max(5, len(training) // 20) :]])
    # In the first epoch every training example is new to the model, so it cannot have memorised them.
    if training[-1]["epoch"] > 1 and (held_out[-1] > 1.01 * min(held_out) or latest < 0.75 * held_out[-1]):
        return "The model had begun to memorise its data: more data would help, and more epochs would not."
    if held_out[-1] == min(held_out) and latest > 0.9 * held_out[-1]:
        option = "--max-steps" if settings.max_steps else "--epochs"
        return f"The model was still improving: a run with more {option} should do better."
    return None


def loss_plot(metrics: Sequence[Mapping[str, Any]], best_step: int | None) -> bytes:
    """A PNG. It uses no global Matplotlib state, so it works without a display."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def series(name: str) -> np.ndarray:
        points = [(record["step"], record[name]) for record in metrics if name in record]
        return np.reshape(points, (-1, 2))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    training, held_out = series("loss"), series("eval_loss")
    if len(training):
        axes.plot(*training.T, color="C0", alpha=0.25, linewidth=0.8)
        means = np.array([part.mean(0) for part in np.array_split(training, min(len(training), 30))])
        axes.plot(*means.T, color="C0", marker=".", label="training")
    if len(held_out):
        axes.plot(*held_out.T, color="C1", marker="o", label="held out")
    if len(saved := held_out[held_out[:, 0] == best_step]):
        axes.plot(*saved.T, "*", color="C3", markersize=14, label="saved model")
    axes.set(xlabel="step", ylabel="loss (nats)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return png.getvalue()


def sample_prompt(dataset: Dataset, base: Checkpoint, settings: Settings) -> list[int] | None:
    """The ids that every sample starts from, or None if there are to be no samples."""
    if settings.task == "classify" or not settings.sample_tokens:
        return None
    if settings.sample_prompt is None:
        if not base.has_tokenizer:
            return None
        tokens, targets = (dataset.held_out or dataset.train)[0]
        if settings.task == "instruct":
            return tokens[: len(tokens) - len(targets) + 1].tolist()
        opening = base.tokenizer.decode(tokens[:_OPENING_TOKENS]).strip("\ufffd")  # less any half characters
        return base.tokenizer.encode(opening) or tokens[:1].tolist()
    try:
        if settings.task == "text":
            ids = base.tokenizer.encode_prompt(settings.sample_prompt)
        else:
            question = [{"role": "user", "content": settings.sample_prompt}]
            ids = base.tokenizer.encode(ChatTemplate.of(base).render(question))
    except ArgumentError as error:
        raise ArgumentError(f"--sample-prompt: {error}") from None
    window = base.config.context_length
    if not 0 < len(ids) <= window:
        raise ArgumentError(f"--sample-prompt has {len(ids):,} tokens: give from 1 to {window:,}")
    return ids


def write_samples(
    checkpoint: Checkpoint, prompt: str | list[int], tokens: int, settings: Settings, count: int = 1
) -> list[str]:
    """What the model writes after a prompt, so that people can watch it learn.

    It runs on the CPU, where the checkpoint shares the weights in training, and takes none of a GPU's memory.
    The seed is the same each time, so only the weights make two samples differ.
    """
    from gpt2kit.backends.pytorch.backend import TorchBackend  # `classify` prints its report without torch
    from gpt2kit.engine.scheduler import Engine
    from gpt2kit.language_model import LanguageModel

    lm = LanguageModel(checkpoint, Engine(TorchBackend(checkpoint, copy=False)), draft=False)
    temperature = _TEXT_TEMPERATURE if settings.task == "text" else 0
    written = lm.generate(
        prompt, tokens, temperature=temperature, seed=settings.seed, num_return_sequences=count
    )
    return [completion.text for completion in (written if isinstance(written, list) else [written])]


def time_left(seconds: float) -> str:
    left = counted(round(seconds / 60), "minute") if seconds > 90 else counted(math.ceil(seconds), "second")
    return f"At this speed, the rest will take about {left}."


def quoted(text: str) -> str:
    """For the log: set off from the news, with nothing that a terminal would obey."""
    return indent(escape(text.rstrip(), keep="\n"), "  | ", lambda line: True) or "  |"
