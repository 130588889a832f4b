"""The one form that every model takes between its files and an engine."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gpt2kit.checkpoints.special_tokens import fit_to_model, stated_ids
from gpt2kit.checkpoints.tensors import Floats, LazyTensors
from gpt2kit.checkpoints.tokenizer_files.tokenizer_folder import NoTokenizerError
from gpt2kit.config import GPTConfig
from gpt2kit.errors import CheckpointError
from gpt2kit.system.locks import fork_safe_cached_property
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer

PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")


@dataclass
class Checkpoint:
    """A model, ready to be run or saved. Its tensors and tokenizer are read when first asked for.

    Attributes:
        name: The source, as the user would say it.
        format: The kind of file that it came from.
        config: Its sizes and switches.
        tensors: Exactly those of `config.tensor_shapes()`. They may be read-only views.
        load_tokenizer: Gives the tokenizer as its own files describe it.
        labels: A classifier's, in the order of its head's rows.
        problem_type: One of PROBLEM_TYPES, if a classifier's files say which.
        tidies_text: Whether a classifier was trained on stripped and NFC-normalised texts, as gpt2kit's are.
        template: An instruction model's prompt formats.
        generation_config: transformers' settings of that name. gpt2kit follows their token ids.
    """

    name: str
    format: str
    config: GPTConfig
    tensors: Mapping[str, Floats]
    load_tokenizer: Callable[[], Tokenizer]
    _: KW_ONLY
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    tidies_text: bool = True
    template: Mapping[str, str] | None = None
    generation_config: Mapping[str, Any] = field(default_factory=dict)

    @fork_safe_cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, with this model's start and end tokens. Raises NoTokenizerError if there is none."""
        return fit_to_model(self.load_tokenizer(), self.config.vocab_size, self.generation_config)

    @fork_safe_cached_property
    def has_tokenizer(self) -> bool:
        """False for a model that can only be run on token ids."""
        try:
            return self.tokenizer is not None
        except NoTokenizerError:
            return False

    def set_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Use `tokenizer` from now on, in place of the model's own."""
        self.load_tokenizer = partial(_itself, tokenizer)
        for remembered in ("tokenizer", "has_tokenizer"):
            vars(self).pop(remembered, None)

    @property
    def bos_id(self) -> int:
        """The token that a document starts from, or NO_TOKEN."""
        if self.has_tokenizer:
            return self.tokenizer.bos_id
        stated = stated_ids(self.generation_config, "bos_token_id", self.config.vocab_size)
        return stated[0] if stated else NO_TOKEN

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """Every token that ends generation."""
        if self.has_tokenizer:
            return self.tokenizer.eos_ids
        return tuple(stated_ids(self.generation_config, "eos_token_id", self.config.vocab_size))

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that turns a conversation into the model's text, if it has one."""
        return self.tokenizer.chat_template if self.has_tokenizer else None

    @property
    def fingerprint(self) -> str | None:
        """A hash that changes whenever `tensors` may have. None if they are not read from files."""
        return self.tensors.fingerprint if isinstance(self.tensors, LazyTensors) else None

    @property
    def finite_tensors(self) -> Mapping[str, Floats]:
        """`tensors`, as an engine reads them: one that holds NaN or infinity raises CheckpointError."""
        shapes = self.config.tensor_shapes()
        return LazyTensors({name: partial(self._read_finite, name) for name in shapes}, shapes)

    def _read_finite(self, name: str) -> Floats:
        tensor = self.tensors[name]
        if not np.isfinite([tensor.min(), tensor.max()]).all():
            raise CheckpointError(f"{self.name} has NaN or infinite weights (in {name}): use another copy")
        return tensor


def _itself(tokenizer: Tokenizer) -> Tokenizer:  # a lambda would keep a model from being pickled
    return tokenizer


def default_labels(config: GPTConfig) -> tuple[str, ...]:
    """What transformers calls the labels of a classifier that does not name them."""
    return tuple(f"LABEL_{i}" for i in range(config.n_labels))
