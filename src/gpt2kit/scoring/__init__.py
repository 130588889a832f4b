"""How likely a model finds a text: by token, by word and as a whole, for one text or many together."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypedDict

import numpy as np

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.stimuli import Stimulus
from gpt2kit.data.token_ids import (
    Text,
    TokenIds,
    as_texts,
    as_token_ids,
    check_token_ids,
    is_empty_ids,
    is_one_text,
)
from gpt2kit.engine.scheduler import Engine
from gpt2kit.errors import ArgumentError
from gpt2kit.scoring.result import Score
from gpt2kit.scoring.windows import Passage, Progress, predict
from gpt2kit.scoring.words import Word, boundary_groups, opens_document
from gpt2kit.tokenizer import NO_TOKEN

__all__ = ["Score", "ScoreOptions", "Scorer", "Word"]


class ScoreOptions(TypedDict, total=False):
    """The keyword arguments of `LanguageModel.score`."""

    words: bool
    special: bool
    progress: Progress | None


class Scorer:
    """Scores texts with one model. Token ids need no tokenizer."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self.checkpoint = checkpoint
        self.engine = engine

    def score(
        self,
        text: Text | Iterable[Text],
        context: Text | Iterable[Text] = "",
        stride: int | None = None,
        *,
        words: bool = True,
        special: bool = True,
        progress: Progress | None = None,
    ) -> Score | list[Score]:
        """As `LanguageModel.score`. All the texts are checked before any is run."""
        texts = as_texts("text", text)
        context = "" if is_empty_ids(context) else context
        contexts = as_texts("context", context)
        if is_one_text(context):
            contexts *= len(texts)
        elif len(contexts) != len(texts):
            raise ArgumentError(f"{len(contexts)} contexts for {len(texts)} texts: give one, or one for each")
        passages = self.passages(texts, contexts, special)
        for index, passage in enumerate(passages):
            if not len(passage.tokens):
                raise _nothing_to_score("the text" if len(texts) == 1 else f"texts[{index}]", passage)
        scores = list(self.score_each(passages, stride, words, progress))
        return scores[0] if is_one_text(text) else scores

    def passages(
        self, texts: Sequence[Text], contexts: Sequence[Text], special: bool = True
    ) -> list[Passage]:
        """Tokenize and check texts, each with its context.

        The two are tokenized apart, so that no token straddles the join. A string starts as the tokenizer
        starts it, with any token or space that it adds. Ids are taken as they are.
        """
        context_ids = self._context_ids(contexts)
        text_ids = self._text_ids(texts, context_ids, special)
        passages = []
        for text, context, ids in zip(texts, context_ids, text_ids, strict=True):
            string = text if isinstance(text, str) else None
            if string is not None and not context:
                context = _missing_start(self.checkpoint.tokenizer.prefix_ids, ids)
            tokens = np.asarray(ids, np.int32 if isinstance(ids, list) else None)
            if context:
                passages.append(Passage(context, tokens, string))
            else:
                first = tokens[:1].tolist()
                passages.append(Passage(first, tokens[1:], string, given=first))
        return passages

    def score_stimuli(
        self, stimuli: Sequence[Stimulus], stride: int | None, words: bool, progress: Progress
    ) -> Iterator[Score]:
        """A `Score` for each part. Each stimulus opens a document, and its parts join with a space."""
        tokenizer = self.checkpoint.tokenizer
        contexts = self.document_contexts([stimulus.context for stimulus in stimuli])
        openings = [
            stimulus.parts[0] if opens_document(tokenizer, context) else f" {stimulus.parts[0]}"
            for stimulus, context in zip(stimuli, contexts, strict=True)
        ]
        texts = [f" {part}" for stimulus in stimuli for part in stimulus.parts[1:]]
        encoded = zip(texts, tokenizer.encode_batch(texts, continues=True), strict=True)
        later_parts = (Passage((), np.array(ids, np.int32), text) for text, ids in encoded)
        documents = [
            [first, *islice(later_parts, len(stimulus.parts) - 1)]
            for first, stimulus in zip(self.passages(openings, contexts), stimuli, strict=True)
        ]
        wholes = [Passage(parts[0].context, np.concatenate([p.tokens for p in parts])) for parts in documents]
        for score, parts in zip(self.score_each(wholes, stride, words, progress), documents, strict=True):
            yield from score.split(parts)

    def document_contexts(self, contexts: Sequence[str]) -> list[list[int]]:
        """The ids of contexts that each open a document: after the start token, if the model has one."""
        tokenizer = self.checkpoint.tokenizer
        start = tokenizer.prefix_ids or (() if tokenizer.bos_id == NO_TOKEN else (tokenizer.bos_id,))
        return [_missing_start(start, ids) + ids for ids in self._context_ids(contexts)]

    def score_each(
        self,
        passages: Sequence[Passage],
        stride: int | None = None,
        words: bool = False,
        progress: Progress | None = None,
    ) -> Iterator[Score]:
        """As `score`, but yields each `Score`, in order, as soon as it is finished. It may have no tokens."""
        tokenizer = self.checkpoint.tokenizer if self.checkpoint.has_tokenizer else None
        vocab_size = self.checkpoint.config.vocab_size
        groups = boundary_groups(tokenizer, vocab_size) if words and tokenizer else None
        results = predict(self.engine, passages, stride, progress, groups=groups, past_end=groups is not None)
        return (Score(passage, scores, tokenizer) for passage, scores in zip(passages, results, strict=True))

    def _context_ids(self, contexts: Sequence[Text]) -> list[list[int]]:
        """Many texts may have the same context, so each distinct one is converted once."""
        config = self.checkpoint.config
        strings = list({context: None for context in contexts if isinstance(context, str) and context})
        converted: dict[str | int, list[int]] = {"": []}  # by the string, or by the ids' identity
        if strings:
            tokenizer = self.checkpoint.tokenizer
            for string, ids in zip(strings, tokenizer.encode_batch(strings), strict=True):
                check_token_ids(ids, config.vocab_size)
                converted[string] = _missing_start(tokenizer.prefix_ids, ids) + ids
        keys = [context if isinstance(context, str) else id(context) for context in contexts]
        for key, context in zip(keys, contexts, strict=True):
            if key not in converted:
                converted[key] = as_token_ids(context, config.vocab_size)[-config.context_length :].tolist()
        return [converted[key] for key in keys]

    def _text_ids(self, texts: Sequence[Text], contexts: list[list[int]], special: bool) -> list[TokenIds]:
        vocab_size = self.checkpoint.config.vocab_size
        ids: dict[int, TokenIds] = {}
        strings: dict[bool, dict[int, str]] = {}  # by whether they continue other text, and by index
        for index, (text, context) in enumerate(zip(texts, contexts, strict=True)):
            if isinstance(text, str):
                continues = not opens_document(self.checkpoint.tokenizer, context)
                strings.setdefault(continues, {})[index] = text
            else:
                ids[index] = as_token_ids(text, vocab_size)
        for continues, own in strings.items():
            encoded = self.checkpoint.tokenizer.encode_batch(list(own.values()), special, continues=continues)
            for index, tokens in zip(own, encoded, strict=True):
                check_token_ids(tokens, vocab_size)
                ids[index] = tokens
        return [ids[index] for index in range(len(texts))]


def _missing_start(start: tuple[int, ...], ids: TokenIds) -> list[int]:
    """The start tokens, unless the text spells them itself."""
    return [] if tuple(ids[: len(start)]) == start else list(start)


def _nothing_to_score(name: str, passage: Passage) -> ArgumentError:
    if not passage.given:
        return ArgumentError(f"nothing to score: {name} is empty")
    return ArgumentError(
        f"nothing to score: {name} is one token, and a first token is only given; "
        "add more text, or a context such as '<|endoftext|>'"
    )
