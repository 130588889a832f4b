"""What a run found: its result, a classifier's measures, and the loss plot."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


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
    accuracy: float | None = None
    labels: dict[str, LabelScore] = field(default_factory=dict)
    confusion: list[list[int]] = field(default_factory=list)


def count_pairs(true: Sequence[int], predicted: Sequence[int]) -> list[list[int]]:
    """The confusion matrix as (true, predicted, count), which stays small with thousands of labels."""
    return [[*pair, count] for pair, count in sorted(Counter(zip(true, predicted, strict=True)).items())]


def label_measures(labels: Sequence[str], pairs: Sequence[Sequence[int]]) -> dict[str, Any]:
    """`FinetuneResult`'s fields for a classifier."""
    confusion = np.zeros((len(labels), len(labels)), int)
    for true, predicted, count in pairs:
        confusion[true, predicted] = count

    def share(part: int, whole: int) -> float | None:
        return float(part / whole) if whole else None

    totals = zip(labels, confusion.diagonal(), confusion.sum(0), confusion.sum(1), strict=True)
    return {
        "accuracy": share(confusion.trace(), confusion.sum()),
        "labels": {
            label: LabelScore(share(right, predicted), share(right, true), int(true))
            for label, right, predicted, true in totals
        },
        "confusion": confusion.tolist(),
    }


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
