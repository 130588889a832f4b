"""What a generation gives: its text as it comes, its log-probabilities, and the finished completion."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.backends.protocol import Floats, Scores
from gpt2kit.engine.options import Options
from gpt2kit.errors import ArgumentError, Error

_Decoder = codecs.getincrementaldecoder("utf-8")


class Logprob(NamedTuple):
    """A token's natural-log probability under the model, before any sampling option."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, likeliest first

    @classmethod
    def from_row(cls, logprobs: Floats, token: int, top: int) -> "Logprob":
        return cls(
            token, float(logprobs[token]), [(i, float(logprobs[i])) for i in top_k(logprobs, top).tolist()]
        )


def log_softmax(logits: Floats) -> Floats:
    """All NaN if a logit is NaN or infinite."""
    with np.errstate(invalid="ignore", over="ignore"):
        shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def top_k(values: Floats, k: int) -> NDArray[np.intp]:
    """The places of the `k` highest values, highest first. Of equals, the first comes first."""
    k = min(k, len(values))
    if not k:
        return np.empty(0, np.intp)
    # If `k` groups each have a value that reaches the floor, so do the `k` highest values.
    size = 32 if len(values) >= 256 * k else 1
    maxima = values[: len(values) // size * size].reshape(size, -1).max(0)
    places = np.flatnonzero(values >= np.partition(maxima, -k)[-k])
    return places[np.argsort(-values[places], kind="stable")[:k]]


@dataclass(frozen=True)
class Completion:
    """One generated text.

    Attributes:
        text: The continuation, without the prompt, a stop string or an end token that ended it.
        tokens: Its ids, with those that spelled a stop string.
        finish_reason: "length" or "stop".
        logprobs: If asked for, one for each token, and for an end token that ended the text.
        truncated: The window was too short, so some tokens were generated without the start of the text.
        dropped_turns: How many of a conversation's oldest turns were left out to fit the window.
    """

    text: str
    tokens: list[int]
    finish_reason: str
    logprobs: list[Logprob] | None = None
    truncated: bool = field(default=False, compare=False)
    dropped_turns: int = field(default=0, compare=False)

    def _repr_html_(self) -> str:
        """For a notebook."""
        from html import escape

        from gpt2kit.system.terminal import html_paragraph

        facts = [f"tokens: {len(self.tokens):,}", f"finish reason: {self.finish_reason}"]
        if self.truncated:
            facts.append("the window dropped the start of the text")
        if self.dropped_turns:
            facts.append(f"oldest turns dropped: {self.dropped_turns:,}")
        # A browser drops a newline that opens a <pre>, so the text's own must not be the first.
        text = f'<pre style="white-space: pre-wrap">\n{escape(self.text)}</pre>'
        return f'{text}<div style="font-size: smaller">{html_paragraph(" · ".join(facts))}</div>'


class TextRules(NamedTuple):
    """How one request's tokens become text, and where that ends."""

    options: Options
    token_bytes: Callable[[int], bytes]  # what a token adds to the text
    end_ids: frozenset[int]
    strip_start: bool  # the prompt leaves out a space that comes before the text, as a chat template may


class Output:
    """One completion of a request, as far as it has come. It is finished once it has a `finish_reason`."""

    def __init__(
        self, rules: TextRules, index: int, prompt: list[int], truncated: bool, dropped_turns: int
    ) -> None:
        self._rules = rules
        self.index = index  # among its request's outputs
        self.prompt = prompt
        self.pieces: list[str] = []  # the text: a piece, perhaps empty, for each token chosen
        self.tokens: list[int] = []  # less an end token that ended it
        self.logprobs: list[Logprob] = []  # one for each piece, if the options ask
        self.prompt_scores: Scores | None = None  # of all but the first token, if the request asks
        self.cached_tokens = 0  # of the prompt, which the prefix cache saved computing
        self.truncated = truncated
        self.dropped_turns = dropped_turns
        self.finish_reason: str | None = None
        self.error: Error | None = None
        self._text = TextStream(rules.options.stop, rules.strip_start)
        if generated := rules.options.already_generated:
            self._text.resume(b"".join(map(rules.token_bytes, prompt[-generated:])))

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        """`prompt_scores` as Python objects. They are slow to make and large, so they are not kept."""
        if not (scores := self.prompt_scores):
            return []
        rows = scores.logprobs.tolist(), scores.top_ids.tolist(), scores.top_logprobs.tolist()
        return [
            Logprob(token, logprob, list(zip(top_ids, top_logprobs, strict=True)))
            for token, logprob, top_ids, top_logprobs in zip(self.prompt[1:], *rows, strict=False)
        ]

    def append(self, token: int, logprob: Logprob | None) -> None:
        """Adds a token, and finishes if it ends the text."""
        rules = self._rules
        is_end = token in rules.end_ids
        is_last = len(self.pieces) + 1 == rules.options.max_new_tokens
        self.pieces.append(self._text.feed(b"" if is_end else rules.token_bytes(token), is_end or is_last))
        if not is_end:
            self.tokens.append(token)
        if logprob:
            self.logprobs.append(logprob)
        if is_end or self._text.stopped:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"

    def finish_with(self, text: str, tokens: list[int], logprobs: list[Logprob]) -> None:
        """Finishes with a whole text that is known already."""
        self.pieces = [text, *[""] * (len(tokens) - 1)]
        self.tokens = tokens.copy()
        self.logprobs = logprobs.copy()
        self.finish_reason = "stop"

    def fail(self, error: Error) -> None:
        self.error = error
        self.finish_reason = "error"

    def completion(self) -> Completion:
        """The finished completion. Raises `error` if there is one."""
        if self.error:
            raise self.error
        if self.finish_reason is None:
            raise ArgumentError("the completion has not finished")
        logprobs = None if self._rules.options.logprobs is None else self.logprobs
        text = "".join(self.pieces)
        return Completion(text, self.tokens, self.finish_reason, logprobs, self.truncated, self.dropped_turns)


class TextStream:
    """Turns tokens' bytes into text that is safe to show: whole characters, and no part of a stop string."""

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
