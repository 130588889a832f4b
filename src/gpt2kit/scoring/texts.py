"""Scoring strings: one, or many together."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack

from gpt2kit.engines.protocol import Engine
from gpt2kit.errors import ArgumentError
from gpt2kit.scoring.result import Score
from gpt2kit.scoring.windows import Passage, Progress, predict
from gpt2kit.scoring.words import boundary_groups, score_words
from gpt2kit.tokenizer import Tokenizer


class ScoreOptions(TypedDict, total=False):
    """The keyword arguments of `score_each`."""

    words: bool
    special: bool
    progress: Progress | None


def score(
    engine: Engine,
    tokenizer: Tokenizer,
    text: str | Iterable[str],
    context: str | Iterable[str] = "",
    stride: int | None = None,
    **options: Unpack[ScoreOptions],
) -> Score | list[Score]:
    """A text's `Score`, or a list of them for a list of texts. The options are `score_each`'s."""
    scores = list(score_each(engine, tokenizer, _strings("text", text), context, stride, **options))
    return scores[0] if isinstance(text, str) else scores


def score_each(
    engine: Engine,
    tokenizer: Tokenizer,
    texts: list[str],
    context: str | Iterable[str] = "",
    stride: int | None = None,
    *,
    words: bool = True,
    special: bool = True,
    progress: Progress | None = None,
) -> Iterator[Score]:
    """Scores in order, as they finish. All the texts are checked before any is run.

    `context` comes before every text, or is a list with one for each. `words=False` saves the one more
    prediction per text that `Score.words` needs. `special=False` spells out a text's `<|endoftext|>`.
    """
    # Each side is tokenised alone, so that no token can straddle the join.
    contexts = tokenizer.encode_batch(_strings("context", context))
    if isinstance(context, str):
        contexts *= len(texts)
    elif len(contexts) != len(texts):
        raise ArgumentError(
            f"{len(contexts)} contexts for {len(texts)} texts: give one string, or one for each"
        )
    encoded = tokenizer.encode_batch(texts, special)
    passages = [
        Passage(before, tokens) if before else Passage(tokens[:1], tokens[1:])
        for before, tokens in zip(contexts, encoded, strict=True)
    ]
    for index, passage in enumerate(passages):
        if not passage.text:
            raise _nothing_to_score("the text" if len(texts) == 1 else f"texts[{index}]", encoded[index])

    groups = boundary_groups(tokenizer, engine.config.vocab_size) if words else None
    results = predict(engine, passages, stride=stride, groups=groups, past_end=words, progress=progress)
    for text, before, tokens, passage, result in zip(
        texts, contexts, encoded, passages, results, strict=True
    ):
        logprobs = result.logprobs[: len(passage.text)].tolist()
        given = 0 if before else len(tokenizer.token_bytes(tokens[0]))
        scored = text.encode(errors="surrogatepass")[given:]
        opens_document = before[-1:] == [tokenizer.eos_id]
        find_words = partial(
            score_words, tokenizer, text, tokens, logprobs, result.group_logprobs, opens_document
        )
        n_words = len(scored.decode(errors="replace").split())
        yield Score(list(passage.text), logprobs, n_words, len(scored), find_words if words else None)


def _strings(name: str, value: Any) -> list[str]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    items = list(value) if is_list else [value]
    for index, item in enumerate(items):
        if not isinstance(item, str):
            found = f"but item {index} is" if is_list else "not"
            raise ArgumentError(
                f"{name} must be a string or a list of strings, {found} {type(item).__name__}"
            )
    return items


def _nothing_to_score(name: str, tokens: list[int]) -> ArgumentError:
    if not tokens:
        return ArgumentError(f"nothing to score: {name} is empty")
    return ArgumentError(
        f"nothing to score: {name} is one token, and a first token is only given; "
        "add more text, or a context such as '<|endoftext|>'"
    )
