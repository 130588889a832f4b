"""Tokens' bytes to text that is safe to show: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Decodes as the tokens come, holding back what might be the start of one of `stops`."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # might be the start of a stop string
        self.stopped = False

    def feed(self, data: bytes, final: bool = False) -> str:
        """The text that can now be shown. With `final`, nothing is held back."""
        if self.stopped:
            return ""
        text = self._decoder.decode(data, final)
        if not self._stops:
            return text
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        opening = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = len(text) if final else next(opening, len(text))
        self._held = text[cut:]
        return text[:cut]
