"""Embeddings: a layer's hidden states, averaged over each text, word or token.

Every kind of pooling is a list of token spans, and a vector is the mean over one span. Texts are cut
into windows and run a few thousand tokens at a time, so the working memory does not grow with them.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.token_ids import Text, TokenIds, as_texts, as_token_ids, is_one_text
from gpt2kit.engines.protocol import Engine, Floats, Run
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.scoring.windows import batches
from gpt2kit.scoring.words import word_spans

Pooling = Literal["mean", "last", "word", "token"]


class PooledText(NamedTuple):
    """A text's tokens. Its vector number `i` is the mean over `tokens[starts[i] : ends[i]]`."""

    tokens: NDArray[np.integer]
    starts: NDArray[np.integer]
    ends: NDArray[np.integer]


class _EmbedWindow(NamedTuple):
    text: PooledText
    tokens: list[int]
    start: int  # it gives the hidden states of `text.tokens[start:end]`, which are its last tokens
    end: int


class Embedder:
    """Turns texts into vectors. The arguments are those of `LanguageModel.embed`."""

    def __init__(
        self,
        engine: Engine,
        checkpoint: Checkpoint,
        layer: int = -1,
        pooling: Pooling = "mean",
        stride: int | None = None,
    ) -> None:
        config = engine.config
        check_integer("layer", layer, -config.n_layers - 1, config.n_layers)
        if pooling not in get_args(Pooling):
            raise ArgumentError(f"pooling must be mean, last, word or token, not {pooling!r}")
        stride = (config.context_length + 1) // 2 if stride is None else stride
        check_integer("stride", stride, 1, config.context_length)
        self.engine = engine
        self.checkpoint = checkpoint
        self.layer = int(layer) % (config.n_layers + 1)
        self.pooling = pooling
        self.stride = int(stride)

    def embed(self, texts: Text | Iterable[Text]) -> Floats | list[Floats]:
        """See `LanguageModel.embed`."""
        prepared = []
        for index, text in enumerate(as_texts("texts", texts)):
            try:
                prepared.append(self.prepare(text))
            except ArgumentError as error:
                raise error if is_one_text(texts) else ArgumentError(f"texts[{index}]: {error}") from None
        results = self._embed_all(prepared)
        return results[0] if is_one_text(texts) else results

    def prepare(self, text: Text) -> PooledText:
        """Check and tokenize one text, and find the span of each of its vectors."""
        if not len(text):
            raise ArgumentError("nothing to embed: the text is empty")
        tokens = as_token_ids(self._encode(text), self.engine.config.vocab_size)
        if self.pooling == "word":
            return PooledText(tokens, *self._word_spans(text, tokens))
        ends = np.arange(1, len(tokens) + 1) if self.pooling == "token" else np.array([len(tokens)])
        starts = np.array([0]) if self.pooling == "mean" else ends - 1
        return PooledText(tokens, starts, ends)

    def vectors(self, texts: Iterable[PooledText]) -> Iterator[Floats]:
        """All the texts' vectors in order, a `[vectors, emb_dim]` block at a time."""
        # The sum so far of a span that goes on in the next window.
        carried = np.zeros(self.engine.config.emb_dim)
        for window, states in self._hidden_states(texts):
            _, starts, ends = window.text
            # The spans that overlap this window, counted from its first hidden state.
            spans = slice(np.searchsorted(ends, window.start, "right"), np.searchsorted(starts, window.end))
            starts = starts[spans] - window.start
            ends = ends[spans] - window.start
            totals = np.zeros((len(states) + 1, states.shape[1]))  # row i sums the first i states
            np.cumsum(states, axis=0, dtype=np.float64, out=totals[1:])
            sums = totals[ends.clip(max=len(states))] - totals[starts.clip(min=0)]
            sums[:1] += carried
            is_complete = ends <= len(states)
            carried = sums[~is_complete].sum(axis=0)
            yield (sums / (ends - starts)[:, None])[is_complete].astype(np.float32)

    def _embed_all(self, texts: list[PooledText]) -> Floats | list[Floats]:
        bounds = np.cumsum([0, *(len(text.ends) for text in texts)])
        vectors = np.empty((bounds[-1], self.engine.config.emb_dim), np.float32)
        done = 0
        for block in self.vectors(texts):
            vectors[done : done + len(block)] = block
            done += len(block)
        if self.pooling in ("mean", "last"):
            return vectors
        return [vectors[start:end] for start, end in pairwise(bounds)]

    def _encode(self, text: Text) -> TokenIds:
        """As transformers' `tokenizer(text)`, which for some tokenizers puts a token at each end."""
        if not isinstance(text, str):
            return text
        tokenizer = self.checkpoint.tokenizer
        if not (tokens := tokenizer.encode(text)):
            raise ArgumentError("nothing to embed: this model's tokenizer finds no token in the text")
        return [*tokenizer.prefix_ids, *tokens, *tokenizer.suffix_ids]

    def _word_spans(self, text: Text, tokens: NDArray[np.integer]) -> NDArray[np.integer]:
        """[2, words]: where each word's tokens start and end."""
        if not isinstance(text, str):
            raise ArgumentError("pooling by word needs text, not token ids: decode them, or pool by token")
        tokenizer = self.checkpoint.tokenizer
        first = len(tokenizer.prefix_ids)
        words = word_spans(tokenizer, text, tokens[first : len(tokens) - len(tokenizer.suffix_ids)].tolist())
        starts = [word.token_start for word in words]
        ends = [word.token_end for word in words]
        return first + np.array([starts, ends], np.int64)

    def _hidden_states(self, texts: Iterable[PooledText]) -> Iterator[tuple[_EmbedWindow, Floats]]:
        for batch in batches((window for text in texts for window in self._windows(text)), self.engine):
            runs = [Run(None, window.tokens, window.end - window.start) for window in batch]
            states = self.engine.hidden_states(runs, self.layer)
            bounds = np.cumsum([run.outputs for run in runs])
            yield from zip(batch, np.split(states, bounds[:-1]), strict=True)

    def _windows(self, text: PooledText) -> Iterator[_EmbedWindow]:
        """Windows that end every `stride` tokens, and at the text's end. Each is as long as it can be."""
        size = self.engine.config.context_length
        # Tokens before the first span are only context, so pooling by the last token runs one window.
        start = int(text.starts[0]) if len(text.starts) else len(text.tokens)
        for end in (*range(size, len(text.tokens), self.stride), len(text.tokens)):
            if start < end:
                yield _EmbedWindow(text, text.tokens[max(0, end - size) : end].tolist(), start, end)
                start = end
