"""What scoring a text gives: its figures, and the text coloured by surprisal."""

import codecs
import html
import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gpt2kit.backends.protocol import Scores
from gpt2kit.errors import ArgumentError
from gpt2kit.scoring.windows import Passage
from gpt2kit.scoring.words import WORD, Word, opens_document, score_words, to_bits
from gpt2kit.system.locks import fork_safe_cached_property
from gpt2kit.system.terminal import escape
from gpt2kit.tokenizer import Tokenizer

_DECODED_AT_ONCE = 2**16  # tokens
_THRESHOLDS = [2, 5, 10, 15]  # bits: the more surprising a token, the hotter its background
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
    Segment(f" {label} ", bits)
    for label, bits in zip(["0-2", "2-5", "5-10", "10-15", "15+"], [0, *_THRESHOLDS], strict=True)
]


def perplexity(logprob: float, count: int) -> float:
    """Per item, for items whose natural-log probabilities sum to `logprob`."""
    try:
        return math.exp(-logprob / count) if count else math.nan
    except OverflowError:  # a long text without spaces is one very unlikely word
        return math.inf


class Score:
    """How likely a model finds a text.

    Every figure covers the scored tokens alone: no context, and no first token that was given.
    Lists are made when first asked for, so the figures of a long text take little memory.
    """

    def __init__(self, passage: Passage, scores: Scores, tokenizer: Tokenizer | None) -> None:
        self._passage = passage
        self._scores = scores  # may have one more row, for what follows the text
        self._tokenizer = tokenizer
        self._given = passage.given  # the text's own tokens that were not scored

    @fork_safe_cached_property
    def tokens(self) -> list[int]:
        """The scored tokens' ids."""
        return self._passage.tokens.tolist()

    @fork_safe_cached_property
    def logprobs(self) -> list[float]:
        """Each token's natural-log probability."""
        return self._scores.logprobs[: self.n_tokens].tolist()

    @fork_safe_cached_property
    def entropies(self) -> list[float]:
        """The entropy of the prediction of each token, in nats: how unsure the model was before it."""
        return self._scores.entropies[: self.n_tokens].tolist()

    @property
    def n_tokens(self) -> int:
        """How many were scored."""
        return len(self._passage.tokens)

    @fork_safe_cached_property
    def n_words(self) -> int:
        """Whitespace-separated words. A model without a tokenizer has none, and no bytes."""
        return sum(1 for _ in WORD.finditer(self._scored_bytes().decode(errors="replace")))

    @fork_safe_cached_property
    def n_bytes(self) -> int:
        """In UTF-8."""
        return len(self._scored_bytes())

    @fork_safe_cached_property
    def logprob(self) -> float:
        """The sum of `logprobs`."""
        return math.fsum(self._scores.logprobs[: self.n_tokens])

    @property
    def loss(self) -> float:
        """The mean cross-entropy in nats a token, as training reports it."""
        return -self.logprob / self.n_tokens if self.n_tokens else math.nan

    @property
    def perplexity(self) -> float:
        """Per token."""
        return perplexity(self.logprob, self.n_tokens)

    @property
    def word_perplexity(self) -> float:
        """Per word."""
        return perplexity(self.logprob, self.n_words)

    @property
    def bits_per_byte(self) -> float:
        """The figure to compare between tokenizers."""
        return to_bits(-self.logprob) / self.n_bytes if self.n_bytes else math.nan

    @fork_safe_cached_property
    def text(self) -> str:
        """The whole text, with a first token that was given. Token ids are decoded, if they can be."""
        if self._passage.text is not None:
            return self._passage.text
        if self._tokenizer is None:
            return ""
        ids = self._passage.tokens
        blocks = (ids[start : start + _DECODED_AT_ONCE] for start in range(0, len(ids), _DECODED_AT_ONCE))
        spelled = (b"".join(map(self.token_bytes, block.tolist())) for block in blocks)
        return b"".join([*map(self.token_bytes, self._given), *spelled]).decode(errors="surrogateescape")

    @fork_safe_cached_property
    def words(self) -> list[Word]:
        """Each whitespace-separated word of the text, with its surprisal."""
        if self._tokenizer is None:
            raise ArgumentError("this model has no tokenizer, so its token ids have no words: give it one")
        if self.n_tokens and len(self._scores.logprobs) == self.n_tokens:
            raise ArgumentError("this text was scored with words=False: score it again without that option")
        is_first = opens_document(self._tokenizer, self._passage.context)
        tokens = [*self._given, *self.tokens]
        return score_words(self._tokenizer, self.text, tokens, len(self._given), self._scores, is_first)

    def split(self, parts: Sequence[Passage]) -> Iterator["Score"]:
        """A score for each of the passages whose tokens were joined to make this text."""
        past_end = len(self._scores.logprobs) - self.n_tokens  # 1 if there is a row for what follows
        start = 0
        for part in parts:
            rows = slice(start, start + len(part.tokens) + past_end)
            yield Score(part, Scores._make(field[rows] for field in self._scores), self._tokenizer)
            start += len(part.tokens)

    def token_bytes(self, token: int) -> bytes:
        """What a token spells. One that the tokenizer lacks is shown by its id."""
        if self._tokenizer and token < self._tokenizer.vocab_size:
            return self._tokenizer.token_bytes(token)
        return f"[{token}]".encode()

    def segments(self) -> Iterator[Segment]:
        """The text a token at a time, with surprisals. A character that takes several has their sum."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        if text := decoder.decode(b"".join(map(self.token_bytes, self._given))):
            yield Segment(text, None)
        bits = 0.0
        for token, logprob in zip(self._passage.tokens, self._scores.logprobs, strict=False):
            bits += to_bits(-float(logprob))
            if text := decoder.decode(self.token_bytes(int(token))):
                yield Segment(text, bits)
                bits = 0.0
        if text := decoder.decode(b"", final=True):
            yield Segment(text, bits)

    def _scored_bytes(self) -> bytes:
        errors = "surrogateescape" if self._passage.text is None else "surrogatepass"
        whole = self.text.encode(errors=errors)
        given = b"".join(map(self.token_bytes, self._given))
        if not whole.startswith(b" "):
            given = given.removeprefix(b" ")  # the tokenizer added it
        return whole[len(given) :]

    def _caption(self) -> str:
        caption = (
            f"{self.n_tokens:,} tokens: loss {self.loss:.4f}; perplexity {self.perplexity:.6g} per token"
        )
        if self.n_bytes:
            caption += f", {self.word_perplexity:.6g} per word; {self.bits_per_byte:.4f} bits per byte"
        return caption

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Score) and (self.tokens, self.logprobs) == (other.tokens, other.logprobs)

    def __repr__(self) -> str:
        return f"<Score of {self._caption()}>"

    def _repr_html_(self) -> str:
        """For a notebook: the start of the text in colour. Hovering over a token shows its surprisal."""
        segments = self.segments()
        spans = "".join(map(_span, islice(segments, _MOST_IN_A_NOTEBOOK))) + (" …" if any(segments) else "")
        return (
            f'<div><pre style="white-space: pre-wrap; line-height: 1.6; margin: 0 0 0.5em">{spans}</pre>'
            f'<small>surprisal in bits <span style="white-space: pre">{"".join(map(_span, LEGEND))}</span>'
            f"<br>{html.escape(self._caption())}</small></div>"
        )


def _span(segment: Segment) -> str:
    text = html.escape(escape(segment.text, keep="\n\t"))
    if segment.bits is None:
        return f'<span title="given, not scored" style="opacity: 0.55">{text}</span>'
    style = f' style="color: black; background: {segment.background}"' if segment.background else ""
    return f'<span title="{segment.bits:.2f} bits"{style}>{text}</span>'
