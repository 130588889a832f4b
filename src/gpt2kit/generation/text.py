"""Tokens' bytes to text that is safe to show: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence

_Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Decodes as the tokens come, holding back what might be the start of one of `stops`."""

    def __init__(self, stops: Sequence[str], strip_start: bool = False) -> None:
        """With `strip_start`, white space at the start of the text is left out."""
        self._stops = stops
        self._strips = strip_start
        self._decoder = _Decoder(errors="replace")
        self._held = ""  # might be the start of a stop string
        self._shown = 0  # how much of that an earlier stream has shown
        self.stopped = False

    def resume(self, shown: bytes) -> None:
        """Goes on from an earlier stream, which may have ended inside a character or a stop string."""
        text = self._decoder.decode(shown)[-max(map(len, self._stops), default=1) :]
        self._held = text[self._start_of_stop(text) :]
        if any(stop in self._held for stop in self._stops):  # the caller has chosen to go on past it
            self._held = ""
        self._shown = len(self._held)

    def feed(self, data: bytes, final: bool = False) -> str:
        """The text that can now be shown. With `final`, nothing is held back."""
        if self.stopped:
            return ""
        text = self._decoder.decode(data, final)
        if self._stops:
            text = self._before_stop(self._held + text, final)
        if self._strips:
            text = text.lstrip()
            self._strips = not text
        return text

    def _before_stop(self, text: str, final: bool) -> str:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            cut = min(found)
        else:
            cut = len(text) if final else self._start_of_stop(text)
        self._held = text[cut:]
        new_text = text[self._shown : cut]
        self._shown = max(0, self._shown - cut)
        return new_text

    def _start_of_stop(self, text: str) -> int:
        """Where the end of the text begins to match a stop string, or its length."""
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
