"""Pictures of attention and predictions. They use no global Matplotlib state, so they need no display.

Throughout, `attention` is [layer, head, to, from], and `labels` are the text's tokens as people read them.
"""

import io
import math
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter
from numpy.typing import NDArray

from gpt2kit.errors import check_integer

Floats = NDArray[np.float32]
Labels = Sequence[str]

# The most tokens that each picture can label legibly.
_HEAD_TOKENS = 40
_PANEL_TOKENS = 20
_LENS_TOKENS = 12
_BARS = 40
_FONT = "DejaVu Sans"  # ships with Matplotlib
_TEXT: dict[str, Any] = {"family": _FONT, "parse_math": False, "usetex": False}  # "$" is only a dollar sign
_COLOURS = "Blues"


class Picture(Figure):
    """Shows itself in a notebook, whether or not pyplot was imported."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


class _View(NamedTuple):
    """The tokens that a picture shows."""

    start: int
    stop: int
    labels: list[str]
    note: str  # for the title, if there are others

    def weights(self, attention: Floats) -> NDArray[np.float64]:
        """[..., to, from], with earlier tokens summed in a first column, and the future blank."""
        rows = attention[..., self.start : self.stop, : self.stop]
        shown = np.where(np.tri(len(self.labels), dtype=bool), rows[..., self.start :], np.nan)
        if not self.start:
            return shown
        return np.concatenate([rows[..., : self.start].sum(-1, keepdims=True), shown], axis=-1)

    @property
    def sources(self) -> list[str]:
        return [f"({self.start:,} earlier)", *self.labels] if self.start else self.labels


def one_head(attention: Floats, labels: Labels, layer: int, head: int, start: int | None) -> Figure:
    layer = _index("layer", layer, len(attention))
    head = _index("head", head, attention.shape[1])
    view = _view(labels, start, _HEAD_TOKENS)
    side = max(4.5, 2 + 0.19 * len(view.labels))
    figure = _figure(side + 1.2, side + 0.3, f"Attention in layer {layer}, head {head}{view.note}")
    axes = figure.subplots()
    image = _draw_attention(axes, view.weights(attention[layer, head]))
    _label_tokens(axes, view, size=9)
    axes.set(xlabel="attends to", ylabel="token")
    _colour_bar(figure, image, "share of attention")
    return figure


def layer_heads(attention: Floats, labels: Labels, layer: int, start: int | None) -> Figure:
    layer = _index("layer", layer, len(attention))
    view = _view(labels, start, _PANEL_TOKENS)
    heads = view.weights(attention[layer])
    columns = math.ceil(math.sqrt(len(heads)))
    rows = math.ceil(len(heads) / columns)
    side = max(2.0, 0.6 + 0.13 * len(view.labels))
    figure = _figure(2 + side * columns, 1.6 + side * rows, f"Attention in layer {layer}{view.note}")
    for head, weights in enumerate(heads):
        axes = figure.add_subplot(rows, columns, head + 1)
        image = _draw_attention(axes, weights)
        axes.set_title(f"head {head}", size=10)
        _label_tokens(axes, view, size=8, rows=head % columns == 0, columns=head + columns >= len(heads))
    _colour_bar(figure, image, "share of attention")
    return figure


def all_heads(attention: Floats, labels: Labels, start: int | None) -> Figure:
    view = _view(labels, start, _PANEL_TOKENS)
    weights = view.weights(attention)
    # One image of all the tiles: the largest model has 1,200 heads, too many to give each its own axes.
    tiles = np.pad(weights, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    layers, heads, height, width = tiles.shape
    side = 0.75 if layers <= 24 else 0.55
    title = f"Attention in every head{view.note}"
    figure = _figure(max(7, 2 + side * heads), max(4, 1.8 + side * layers), title)
    axes = figure.subplots()
    mosaic = tiles.transpose(0, 2, 1, 3).reshape(layers * height, heads * width)
    image = _draw_attention(axes, mosaic, extent=(-0.5, heads - 0.5, layers - 0.5, -0.5))
    axes.set(xticks=range(heads), yticks=range(layers), xlabel="head", ylabel="layer")
    caption = "Each tile's rows and columns:  " + "  ".join(view.sources)
    figure.supxlabel(textwrap.fill(caption, int(11 * figure.get_figwidth())), size=9, **_TEXT)
    _colour_bar(figure, image, "share of attention")
    return figure


def lens(
    predicted: Sequence[Labels], probabilities: Floats, predicts: str, labels: Labels, start: int | None
) -> Figure:
    view = _view(labels, start, _LENS_TOKENS)
    shares = probabilities[:, view.start : view.stop]
    cells = [[_fit(label, 12) for label in row[view.start : view.stop]] for row in predicted]
    longest = max(len(label) for row in [*cells, view.labels] for label in row)
    width = max(6.5, 2.6 + (0.15 + 0.07 * max(longest, 7)) * len(view.labels))
    title = f"Logit lens: the {predicts} that each layer would predict{view.note}"
    figure = _figure(width, max(3, 1.4 + 0.28 * len(shares)), title)
    axes = figure.subplots()
    image = axes.imshow(shares, cmap=_COLOURS, vmin=0, vmax=1, aspect="auto", origin="lower")
    for (row, column), share in np.ndenumerate(shares):
        colour = "white" if share > 0.55 else "black"
        axes.text(column, row, cells[row][column], ha="center", va="center", size=9, color=colour, **_TEXT)
    axes.set_xticks(range(len(view.labels)), view.labels, size=9, weight="bold", **_TEXT)
    depths = ["embedding", *(f"layer {i}" for i in range(len(shares) - 1))]
    axes.set_yticks(range(len(shares)), depths, size=9)
    axes.set_xlabel("after this token")
    _plain(axes)
    _colour_bar(figure, image, "probability")
    return figure


def followed(
    names: Labels, probabilities: Floats, ranks: NDArray[np.int64], labels: Labels, position: int
) -> Figure:
    """`probabilities` and `ranks` are [followed token, layer + 1, token]."""
    position = _index("position", position, len(labels))
    figure = _figure(9, 3.8, f"Logit lens after\n{_quoted_ending(labels[: position + 1])}")
    left, right = figure.subplots(1, 2)
    layers = range(-1, ranks.shape[1] - 1)
    lines = left.plot(layers, probabilities[..., position].T, marker="o", clip_on=False)
    right.plot(layers, ranks[..., position].T, marker="o")
    left.set(ylabel="probability", ylim=(0, None))
    left.yaxis.set_major_formatter(PercentFormatter(1))
    right.set(ylabel="rank", yscale="log", ylim=(2 * max(5, ranks[..., position].max()), 0.8))
    right.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ticks = layers[:: math.ceil(len(layers) / 13)]
    for axes in (left, right):
        axes.set_xticks(ticks, ["emb.", *map(str, ticks[1:])])
        axes.set_xlabel("after layer")
        axes.grid(alpha=0.3)
        axes.minorticks_off()
        _plain(axes)
    for text, name in zip(left.legend(lines, ["token"] * len(lines)).get_texts(), names, strict=True):
        text.set(text=_fit(name, 24), **_TEXT)  # a legend would hide a name that starts with "_"
    return figure


def next_tokens(predicted: Labels, probabilities: Sequence[float], predicts: str, labels: Labels) -> Figure:
    shares = probabilities[:_BARS]
    title = f"The {predicts} after\n{_quoted_ending(labels)}"
    figure = _figure(7, max(2.5, 1.3 + 0.3 * len(shares)), title)
    axes = figure.subplots()
    bars = axes.barh(range(len(shares)), shares, color="#2171b5")
    percentages = [f"{share:.1%}" if share >= 0.001 else "<0.1%" for share in shares]
    axes.bar_label(bars, percentages, padding=3, size=9)
    axes.set_yticks(range(len(shares)), [_fit(label, 24) for label in predicted[:_BARS]], **_TEXT)
    axes.set(xlabel="probability", ylim=(len(shares) - 0.4, -0.6))
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _plain(axes)
    return figure


def _quoted_ending(labels: Labels) -> str:
    text = _drawable("".join(labels).replace("␣", " "))
    return f"“{text}”" if len(text) <= 60 else f"“…{text[-60:]}”"


def _index(name: str, index: int, count: int) -> int:
    check_integer(name, index, -count, count - 1)
    return index % count


def _view(labels: Labels, start: int | None, most: int) -> _View:
    count = len(labels)
    start = max(0, count - most) if start is None else _index("start", start, count)
    stop = min(count, start + most)
    note = "" if stop - start == count else f"\ntokens {start:,} to {stop - 1:,} of {count:,}"
    return _View(start, stop, [_fit(label, 14) for label in labels[start:stop]], note)


def _figure(width: float, height: float, title: str) -> Figure:
    figure = Picture(figsize=(width, height), dpi=120, layout="constrained")
    figure.suptitle(title, **_TEXT)
    return figure


def _draw_attention(axes: Axes, weights: NDArray[np.float64], **placement: Any) -> Any:
    # On a square-root scale, or all but the largest shares would be invisible.
    image = axes.imshow(
        weights, cmap=_COLOURS, norm=PowerNorm(0.5, 0, 1), interpolation="nearest", aspect="auto", **placement
    )
    _plain(axes)
    return image


def _label_tokens(axes: Axes, view: _View, size: int, rows: bool = True, columns: bool = True) -> None:
    below = view.sources if columns else []
    beside = view.labels if rows else []
    axes.set_xticks(range(len(below)), below, size=size, rotation=90, **_TEXT)
    axes.set_yticks(range(len(beside)), beside, size=size, **_TEXT)


def _plain(axes: Axes) -> None:
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _colour_bar(figure: Figure, image: Any, label: str) -> None:
    height = min(0.8, 3.5 / figure.get_figheight())
    figure.colorbar(image, ax=figure.axes, label=label, format=PercentFormatter(1), shrink=height, pad=0.02)


def _fit(label: str, length: int) -> str:
    label = _drawable(label)
    return label if len(label) <= length else label[: length - 1] + "…"


def _drawable(text: str) -> str:
    """A character that the font lacks would be an empty box, so it is written as its escape."""
    return "".join(char if ord(char) in _glyphs() else ascii(char)[1:-1] for char in text)


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())
