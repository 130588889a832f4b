"""Labelling texts with a fine-tuned model. On the CPU, nothing here imports torch."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, overload

import numpy as np

from gpt2kit.checkpoints import Checkpoint, Source, open_checkpoint
from gpt2kit.engines import create_engine
from gpt2kit.engines.protocol import Engine, Run
from gpt2kit.errors import ArgumentError, CheckpointError

_TEXTS_AT_ONCE = 256
_CHARACTERS_PER_TOKEN = 256  # more than any token has, so a huge text need not be tokenised whole


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]  # of every label, in the model's order
    truncated: bool = False  # only the start of the text fitted the model's window


class Classifier:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self.checkpoint, self.engine, self.config = checkpoint, engine, checkpoint.config
        self.tokenizer, self.labels = checkpoint.tokenizer, checkpoint.labels

    @overload
    def predict(self, texts: str) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, texts: Iterable[str]) -> list[Prediction]: ...
    def predict(self, texts: str | Iterable[str]) -> Prediction | list[Prediction]:
        """A prediction for one text, or a list for several. No text's result depends on the others."""
        return next(self.predict_each([texts])) if isinstance(texts, str) else list(self.predict_each(texts))

    def predict_each(self, texts: Iterable[str]) -> Iterator[Prediction]:
        """As `predict`, but as they are made, in bounded memory."""
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise ArgumentError(f"texts must be a list of strings, not {type(texts).__name__}")
        window, numbered = self.config.context_length, enumerate(texts, 1)
        while batch := [self._tidied(text, number) for number, text in islice(numbered, _TEXTS_AT_ONCE)]:
            encoded = self.tokenizer.encode_batch(batch)
            outputs = self.engine.logits([Run(None, tokens[:window]) for tokens in encoded])
            for tokens, (logits, _) in zip(encoded, outputs, strict=True):
                odds = np.exp(logits.astype(np.float64) - logits.max())
                probabilities = dict(zip(self.labels, (odds / odds.sum()).tolist(), strict=True))
                yield Prediction(self.labels[logits.argmax()], probabilities, len(tokens) > window)

    def _tidied(self, text: object, number: int) -> str:
        """As in training. The label is read at the last token, so a stray line end there would change it."""
        if not isinstance(text, str) or not text.strip():
            problem = "is empty" if isinstance(text, str) else f"is a {type(text).__name__}, not a string"
            raise ArgumentError(f"text {number} {problem}: give some text to classify")
        return unicodedata.normalize(
            "NFC", text.strip()[: _CHARACTERS_PER_TOKEN * self.config.context_length]
        )


def load_classifier(
    source: Source,
    precision: str = "float32",
    device: str = "auto",
    engine: str = "auto",
    threads: int | None = None,
    **options: Any,
) -> Classifier:
    """What `finetune("classify", ...)` saved, or any GPT-2 classifier. `options`: `n_heads`, `tokenizer`."""
    checkpoint = open_checkpoint(source, **options)
    if not checkpoint.config.n_labels:
        raise CheckpointError(
            f"{checkpoint.name} is not a classifier: "
            "train one with 'gpt2kit finetune classify DATA --out FOLDER'"
        )
    return Classifier(checkpoint, create_engine(checkpoint, precision, device, engine, threads))
