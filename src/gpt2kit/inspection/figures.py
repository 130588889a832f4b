"""A trace's pictures. They use no global Matplotlib state, so they work without a display."""

import io
import math
import textwrap
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from gpt2kit.errors import check_integer
from gpt2kit.inspection.trace import Trace

# The most tokens that each picture can label legibly.
_HEAD_TOKENS, _PANEL_TOKENS, _LENS_TOKENS, _BARS = 40, 20, 12, 40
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

    def weights(self, attention: NDArray[np.float32]) -> NDArray[np.float64]:
        """[..., to, from], with earlier tokens summed in a first column, and the future blank."""
        rows = attention[..., self.start : self.stop, : self.stop]
        shown = np.where(np.tri(len(self.labels), dtype=bool), rows[..., self.start :], np.nan)
        if not self.start:
            return shown
        return np.concatenate([rows[..., : self.start].sum(-1, keepdims=True), shown], axis=-1)

    @property
    def sources(self) -> list[str]:
        return [f"({self.start:,} earlier)", *self.labels] if self.start else self.labels


def one_head(trace: Trace, layer: int, head: int, start: int | None) -> Figure:
    layer, head = _index("layer", layer, len(trace.attention)), _index("head", head, trace.attention.shape[1])
    view = _view(trace, start, _HEAD_TOKENS)
    side = max(4.5, 2 + 0.19 * len(view.labels))
    figure = _figure(side + 1.2, side + 0.3, f"Attention in layer {layer}, head {head}{view.note}")
    axes = figure.subplots()
    image = _draw_attention(axes, view.weights(trace.attention[layer, head]))
    _label_tokens(axes, view, size=9)
    axes.set(xlabel="attends to", ylabel="token")
    _colour_bar(figure, image, "share of attention")
    return figure


def layer_heads(trace: Trace, layer: int, start: int | None) -> Figure:
    layer = _index("layer", layer, len(trace.attention))
    view = _view(trace, start, _PANEL_TOKENS)
    heads = view.weights(trace.attention[layer])
    columns = math.ceil(math.sqrt(len(heads)))
    rows, side = math.ceil(len(heads) / columns), max(2.0, 0.6 + 0.13 * len(view.labels))
    figure = _figure(2 + side * columns, 1.6 + side * rows, f"Attention in layer {layer}{view.note}")
    for head, weights in enumerate(heads):
        axes = figure.add_subplot(rows, columns, head + 1)
        image = _draw_attention(axes, weights)
        axes.set_title(f"head {head}", size=10)
        _label_tokens(axes, view, size=8, rows=head % columns == 0, columns=head + columns >= len(heads))
    _colour_bar(figure, image, "share of attention")
    return figure


def all_heads(trace: Trace, start: int | None) -> Figure:
    view = _view(trace, start, _PANEL_TOKENS)
    weights = view.weights(trace.attention)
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


def lens(trace: Trace, start: int | None) -> Figure:
    view = _view(trace, start, _LENS_TOKENS)
    shares = trace.lens.probabilities[:, view.start : view.stop]
    labels = [[_fit(label, 12) for label in row[view.start : view.stop]] for row in trace.lens.labels]
    longest = max(len(label) for row in [*labels, view.labels] for label in row)
    width = max(6.5, 2.6 + (0.15 + 0.07 * max(longest, 7)) * len(view.labels))
    title = f"Logit lens: the {trace.predicts} that each layer would predict{view.note}"
    figure = _figure(width, max(3, 1.4 + 0.28 * len(shares)), title)
    axes = figure.subplots()
    image = axes.imshow(shares, cmap=_COLOURS, vmin=0, vmax=1, aspect="auto", origin="lower")
    for (row, column), share in np.ndenumerate(shares):
        colour = "white" if share > 0.55 else "black"
        axes.text(column, row, labels[row][column], ha="center", va="center", size=9, color=colour, **_TEXT)
    axes.set_xticks(range(len(view.labels)), view.labels, size=9, weight="bold", **_TEXT)
    axes.set_yticks(
        range(len(shares)), ["embedding", *(f"layer {i}" for i in range(len(shares) - 1))], size=9
    )
    axes.set_xlabel("after this token")
    _plain(axes)
    _colour_bar(figure, image, "probability")
    return figure


def next_tokens(trace: Trace) -> Figure:
    candidates = trace.next_tokens[:_BARS]
    ending = "".join(trace.labels).replace("␣", " ")
    quoted = _drawable(ending[-60:])
    quoted = quoted if len(ending) <= 60 and len(quoted) <= 60 else f"…{quoted[-60:]}"
    figure = _figure(7, max(2.5, 1.3 + 0.3 * len(candidates)), f"The {trace.predicts} after\n“{quoted}”")
    axes = figure.subplots()
    shares = [candidate.probability for candidate in candidates]
    bars = axes.barh(range(len(shares)), shares, color="#2171b5")
    axes.bar_label(
        bars, [f"{share:.1%}" if share >= 0.001 else "<0.1%" for share in shares], padding=3, size=9
    )
    axes.set_yticks(range(len(shares)), [_fit(candidate.label, 24) for candidate in candidates], **_TEXT)
    axes.set(xlabel="probability", ylim=(len(shares) - 0.4, -0.6))
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _plain(axes)
    return figure


def _index(name: str, index: int, count: int) -> int:
    check_integer(name, index, -count, count - 1)
    return index % count


def _view(trace: Trace, start: int | None, most: int) -> _View:
    count = len(trace.tokens)
    start = max(0, count - most) if start is None else _index("start", start, count)
    stop = min(count, start + most)
    note = "" if stop - start == count else f"\ntokens {start:,} to {stop - 1:,} of {count:,}"
    return _View(start, stop, [_fit(label, 14) for label in trace.labels[start:stop]], note)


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
    below, beside = view.sources if columns else [], view.labels if rows else []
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
