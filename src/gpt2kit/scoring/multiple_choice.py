"""Which choice does the model find likeliest? Items are asked as lm-evaluation-harness asks them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from gpt2kit.data.token_ids import Text
from gpt2kit.errors import DataError
from gpt2kit.scoring.items import Item
from gpt2kit.scoring.scorer import Scorer
from gpt2kit.scoring.windows import Progress


@dataclass(frozen=True)
class Answer:
    """A model's answers to one item, as indexes from 0. Of equally likely choices it takes the first."""

    row: int
    label: int
    predicted: int  # by the choice's log-probability
    predicted_norm: int  # by that over its characters
    predicted_token_norm: int  # by that over its tokens
    logprobs: list[float]


@dataclass(frozen=True)
class Accuracy:
    """How many items a model answered rightly, and their share, by each of `Answer`'s three rules."""

    items: int
    correct: int
    correct_norm: int
    correct_token_norm: int
    accuracy: float
    accuracy_norm: float
    accuracy_token_norm: float

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Accuracy":
        """The totals of one or more answers."""
        items = len(answers)
        plain = sum(answer.predicted == answer.label for answer in answers)
        norm = sum(answer.predicted_norm == answer.label for answer in answers)
        token_norm = sum(answer.predicted_token_norm == answer.label for answer in answers)
        return cls(items, plain, norm, token_norm, plain / items, norm / items, token_norm / items)


def answer_each(scorer: Scorer, items: Sequence[Item], progress: Progress | None = None) -> Iterator[Answer]:
    """The model's answer to each item, in order. An item's context is computed once for all its choices.

    A choice follows its context after a space. With no context, it opens a document.
    """
    [document_start] = scorer.document_contexts([""])
    texts: list[str] = []
    contexts: list[Text] = []
    for item in items:
        context = item.context.rstrip()
        space = f"{item.context[len(context) :]} " if context else ""  # tokens begin with their spaces
        texts += [space + choice for choice in item.choices]
        contexts += [context or document_start] * len(item.choices)
    scores = scorer.score_each([[passage] for passage in scorer.passages(texts, contexts)], progress=progress)
    for item in items:
        own = list(islice(scores, len(item.choices)))
        logprobs = np.array([score.logprob for score in own])
        n_tokens = [score.n_tokens for score in own]
        if not all(n_tokens):
            raise DataError(f"a choice in row {item.row} has no token for this model to score: lengthen it")
        yield Answer(
            row=item.row,
            label=item.label,
            predicted=int(logprobs.argmax()),
            predicted_norm=int((logprobs / [len(choice) or 1 for choice in item.choices]).argmax()),
            predicted_token_norm=int((logprobs / n_tokens).argmax()),
            logprobs=logprobs.tolist(),
        )
