"""The one form that every model takes between its files and an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpt2kit.config import GPTConfig
from gpt2kit.tokenizer import Tokenizer


@dataclass
class Checkpoint:
    """Cheap to make: tensors and the tokenizer are read when first asked for."""

    name: str  # the source, as the user would say it
    format: str
    config: GPTConfig
    tensors: Mapping[str, NDArray[np.float32]]  # exactly `config.tensor_shapes()`; may be read-only views
    load_tokenizer: Callable[[], Tokenizer]
    fingerprint: str | None = None  # changes whenever the weights may have; None if they are not in files
    labels: tuple[str, ...] = ()  # a classifier's, in the order of its head's rows
    template: Mapping[str, str] | None = None  # an instruction model's prompt formats

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()


def default_labels(config: GPTConfig) -> tuple[str, ...]:
    """What transformers calls the labels of a classifier that does not name them."""
    return tuple(f"LABEL_{i}" for i in range(config.n_labels))
