"""A scored text in colour, for terminals and notebooks: the more surprising, the hotter the background."""

import codecs
from bisect import bisect
from collections.abc import Iterable, Iterator
from html import escape as escape_html
from itertools import islice
from typing import NamedTuple

from gpt2kit.system.terminal import escape

_THRESHOLDS = [2, 5, 10, 15]  # bits
# With black text these read the same on light and dark screens.
_BACKGROUNDS = [None, "#ffffd7", "#ffd787", "#ff875f", "#ff0000"]
_MOST_IN_A_NOTEBOOK = 2000


class Segment(NamedTuple):
    """The whole characters that one token spells, or that several spell together."""

    text: str
    bits: float | None  # None: given, not scored

    @property
    def background(self) -> str | None:
        return None if self.bits is None else _BACKGROUNDS[bisect(_THRESHOLDS, self.bits)]


LEGEND = [
    Segment(" 0-2 ", 0),
    Segment(" 2-5 ", 2),
    Segment(" 5-10 ", 5),
    Segment(" 10-15 ", 10),
    Segment(" 15+ ", 15),
]


def segments(given: bytes, scored: Iterable[tuple[bytes, float]]) -> Iterator[Segment]:
    """A text's segments, from its given start and each scored token's bytes and bits."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    if text := decoder.decode(given):
        yield Segment(text, None)
    total = 0.0
    for piece, bits in scored:
        total += bits
        if text := decoder.decode(piece):
            yield Segment(text, total)
            total = 0.0
    if text := decoder.decode(b"", final=True):
        yield Segment(text, total)


def to_html(text: Iterator[Segment], caption: str) -> str:
    """The start of a text in colour, with a legend. Hovering over a token shows its surprisal."""
    spans = "".join(map(_span, islice(text, _MOST_IN_A_NOTEBOOK)))
    if next(text, None):
        spans += " …"
    legend = "".join(map(_span, LEGEND))
    return (
        f'<div><pre style="white-space: pre-wrap; line-height: 1.6; margin: 0 0 0.5em">{spans}</pre>'
        f'<small>surprisal in bits <span style="white-space: pre">{legend}</span>'
        f"<br>{escape_html(caption)}</small></div>"
    )


def _span(segment: Segment) -> str:
    text = escape_html(escape(segment.text, keep="\n\t"))
    if segment.bits is None:
        return f'<span title="given, not scored" style="opacity: 0.55">{text}</span>'
    style = f' style="color: black; background: {segment.background}"' if segment.background else ""
    return f'<span title="{segment.bits:.2f} bits"{style}>{text}</span>'
