"""Embeddings: one or more layers' hidden states, averaged over each text, word or token.

Every kind of pooling is a list of token spans, and a vector is the mean over one span. Texts are cut
into windows and run a few thousand tokens at a time, so the working memory does not grow with them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from gpt2kit.backends.protocol import Floats
from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.token_ids import Text, as_texts, as_token_ids, is_one_text
from gpt2kit.engine.scheduler import Engine
from gpt2kit.engine.single_pass import HiddenStates, Window, windows
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.scoring.words import opens_document, word_spans

Pooling = Literal["mean", "last", "word", "token"]
Layers = int | Sequence[int] | Literal["all"]


class PooledText(NamedTuple):
    """A text's tokens. Its vector number `i` is the mean over `tokens[starts[i] : ends[i]]`."""

    tokens: NDArray[np.integer]
    starts: NDArray[np.integer]
    ends: NDArray[np.integer]
    counts: list[int]  # how many of the vectors belong to each of the text's parts


class Embedder:
    """Turns texts into vectors. The arguments are those of `LanguageModel.embed`."""

    def __init__(
        self,
        engine: Engine,
        checkpoint: Checkpoint,
        layer: Layers = -1,
        pooling: Pooling = "mean",
        stride: int | None = None,
    ) -> None:
        config = checkpoint.config
        asked: Any = range(config.n_layers + 1) if isinstance(layer, str) and layer == "all" else layer
        is_one_layer = np.ndim(asked) == 0
        numbers = [asked] if is_one_layer else np.asarray(asked, object).tolist()
        for number in numbers or [asked]:
            check_integer("layer", number, -config.n_layers - 1, config.n_layers)
        if pooling not in get_args(Pooling):
            raise ArgumentError(f"pooling must be mean, last, word or token, not {pooling!r}")
        stride = (config.context_length + 1) // 2 if stride is None else stride
        check_integer("stride", stride, 1, config.context_length)
        self.engine = engine
        self.checkpoint = checkpoint
        self.layers = [int(number) % (config.n_layers + 1) for number in numbers]
        self.shape = (config.emb_dim,) if is_one_layer else (len(numbers), config.emb_dim)  # of one vector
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
        bounds = np.cumsum([0, *(len(text.ends) for text in prepared)])
        vectors = np.empty((bounds[-1], *self.shape), np.float32)
        done = 0
        for block in self.vectors(prepared):
            vectors[done : done + len(block)] = block
            done += len(block)
        by_text = vectors if self.pooling in ("mean", "last") else [vectors[a:b] for a, b in pairwise(bounds)]
        return by_text[0] if is_one_text(texts) else by_text

    def prepare(self, text: Text) -> PooledText:
        """Check and tokenize one text, and find the span of each of its vectors."""
        if not len(text):
            raise ArgumentError("nothing to embed: the text is empty")
        if isinstance(text, str):
            return self.prepare_parts([text])
        if self.pooling == "word":
            raise ArgumentError("pooling by word needs text, not token ids: decode them, or pool by token")
        return self._pooled(text, [self._spans(0, len(text))])

    def prepare_parts(self, parts: Sequence[str], context: str = "") -> PooledText:
        """As `prepare`, for parts that follow a context and one another, each after a space.

        Each part has its own vectors, and the context has none. Some tokenizers put a token at each end of
        a text, as [CLS] and [SEP]. Those count as its tokens only if it is one part, without a context.
        """
        tokenizer = self.checkpoint.tokenizer
        context_ids = tokenizer.encode(context) if context else []
        tokens = [*tokenizer.prefix_ids, *context_ids]
        spans: list[NDArray[np.integer]] = []
        for index, part in enumerate(parts):
            continues = index > 0 or not opens_document(tokenizer, context_ids)
            text = f" {part}" if continues else part
            if not (own := tokenizer.encode(text, continues=continues)):
                raise ArgumentError("nothing to embed: this model's tokenizer finds no token in the text")
            start = len(tokens)
            tokens += own
            if self.pooling == "word":
                spans.append(start + np.array(word_spans(tokenizer, text, own), np.int64).reshape(-1, 2))
            elif len(parts) == 1 and not context:
                spans.append(self._spans(0, len(tokens) + len(tokenizer.suffix_ids)))
            else:
                spans.append(self._spans(start, len(tokens)))
        return self._pooled([*tokens, *tokenizer.suffix_ids], spans)

    def _spans(self, start: int, end: int) -> NDArray[np.integer]:
        """[vectors, 2]: where each vector's tokens start and end, for the tokens from `start` to `end`."""
        if self.pooling == "token":
            return np.column_stack([np.arange(start, end), np.arange(start, end) + 1])
        return np.array([[start if self.pooling == "mean" else end - 1, end]])

    def _pooled(self, tokens: Text, spans: list[NDArray[np.integer]]) -> PooledText:
        starts, ends = np.concatenate(spans).T.copy()
        checked = as_token_ids(tokens, self.checkpoint.config.vocab_size)
        return PooledText(checked, starts, ends, list(map(len, spans)))

    def vectors(self, texts: Sequence[PooledText]) -> Iterator[Floats]:
        """All the texts' vectors in order, a `[vectors, *self.shape]` block at a time."""
        sequences = (
            HiddenStates(self.engine, text.tokens[start:end].tolist(), end - first, tuple(self.layers))
            for text, (start, first, end) in self._windows(texts)
        )
        # The sum so far of a span that goes on in the next window.
        carried = np.zeros(math.prod(self.shape))
        for (text, window), done in zip(self._windows(texts), self.engine.complete(sequences), strict=True):
            states = done.states.reshape(len(done.states), -1)  # the layers side by side
            _, starts, ends, _ = text
            # The spans that overlap this window, counted from its first hidden state.
            spans = slice(np.searchsorted(ends, window.first, "right"), np.searchsorted(starts, window.end))
            starts = starts[spans] - window.first
            ends = ends[spans] - window.first
            totals = np.zeros((len(states) + 1, states.shape[1]))  # row i sums the first i states
            np.cumsum(states, axis=0, dtype=np.float64, out=totals[1:])
            sums = totals[ends.clip(max=len(states))] - totals[starts.clip(min=0)]
            sums[:1] += carried
            is_complete = ends <= len(states)
            carried = sums[~is_complete].sum(axis=0)
            means = sums / (ends - starts)[:, None]
            yield means[is_complete].astype(np.float32).reshape(-1, *self.shape)

    def _windows(self, texts: Sequence[PooledText]) -> Iterator[tuple[PooledText, Window]]:
        """Each window of each text."""
        size = self.checkpoint.config.context_length
        for text in texts:
            # Tokens before the first span are only context, so pooling by the last token runs one window.
            first = int(text.starts[0]) if len(text.starts) else len(text.tokens)
            for window in windows(len(text.tokens), first, size, self.stride, whole_from=0):
                yield text, window
