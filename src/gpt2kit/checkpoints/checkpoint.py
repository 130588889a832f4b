"""The one form that every model takes between its files and an engine."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from gpt2kit.checkpoints.tensors import Floats, LazyTensors
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError, NoTokenizerError
from gpt2kit.system.disk_cache import LazyMapping
from gpt2kit.system.locks import fork_safe_cached_property
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer, fit_to_model, stated_ids

PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")


class MissingOptionError(ArgumentError):
    """The files leave something open that the user must say with `option`."""

    def __init__(self, option: str, problem: str, advice: str) -> None:
        super().__init__(option, problem, advice)
        self.option = option

    def __str__(self) -> str:
        option, problem, advice = self.args
        return f"{problem}: pass {option} (--{option.replace('_', '-')}). {advice}"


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
        trained_by: Whose way of preparing a text a classifier expects. "gpt2kit" strips the text and composes
            its accents. "transformers" adds token types, and skips padding tokens at the end. "own code",
            such as the book's, does none of these.
        pad_to: The length to which a classifier's texts are cut or padded. 0 is no padding, and None means
            that its files do not say.
        template: An instruction model's prompt formats.
        generation_config: transformers' settings of that name. gpt2kit follows their token ids.
        unused_settings: The names of saved settings that are neither followed nor known to be harmless.
    """

    name: str
    format: str
    config: GPTConfig
    tensors: Mapping[str, Floats]
    load_tokenizer: Callable[[], Tokenizer]
    _: KW_ONLY
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    trained_by: Literal["gpt2kit", "transformers", "own code"] = "gpt2kit"
    pad_to: int | None = 0
    template: Mapping[str, str] | None = None
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    unused_settings: tuple[str, ...] = ()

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
        self.load_tokenizer = partial(copy.copy, tokenizer)  # a lambda could not be pickled
        for remembered in ("tokenizer", "has_tokenizer"):
            vars(self).pop(remembered, None)

    def fold_token_types(self) -> None:
        """Move the effect of a BERT tokenizer's `token_type_ids` into a transformers classifier's weights.

        Its Trainer and its pipeline pass them to the model. They are zeros, which GPT-2 looks up among its
        tokens, so token 0's embedding is added at every position. Adding it to the positions does the same.
        """
        tensors = self.tensors
        if not (
            self.config.n_labels and self.trained_by == "transformers" and isinstance(tensors, LazyTensors)
        ):
            return
        with suppress(CheckpointError):  # a tokenizer that cannot be read fails again when it is needed
            if self.has_tokenizer and self.tokenizer.gives_token_types:
                self.tensors = tensors.with_reader("pos_emb.weight", partial(_positions_and_token_0, tensors))
                tokenizer = copy.copy(self.tokenizer)
                tokenizer.gives_token_types = False
                self.set_tokenizer(tokenizer)

    def require_pad_to(self) -> int:
        """`pad_to`, or an error that asks for it. A label read at another position is wrong."""
        if self.pad_to is None:
            raise MissingOptionError(
                "pad_to",
                f"{self.name} is a classifier that does not say to what length its texts were padded",
                "The book uses train_dataset.max_length, which is 120 for its spam messages. "
                "Give 0 if the label was read at the text's own last token",
            )
        return self.pad_to

    def padded(self, tokens: list[int]) -> list[int]:
        """A classifier's `tokens`, cut to `pad_to` or filled up to it with end tokens, as the book does."""
        if not (length := self.require_pad_to()):
            return tokens
        if not self.eos_ids:
            raise CheckpointError(f"{self.name} has no end token to pad with: pass its own tokenizer")
        return tokens[:length] + [self.eos_ids[0]] * (length - len(tokens))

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
        return LazyMapping({name: partial(self._read_finite, name) for name in self.config.tensor_shapes()})

    def _read_finite(self, name: str) -> Floats:
        tensor = self.tensors[name]
        if not np.isfinite([tensor.min(), tensor.max()]).all():
            raise CheckpointError(f"{self.name} has NaN or infinite weights (in {name}): use another copy")
        return tensor


def _positions_and_token_0(tensors: LazyTensors) -> Floats:
    return tensors["pos_emb.weight"] + tensors["tok_emb.weight"][0]


def default_labels(config: GPTConfig) -> tuple[str, ...]:
    """What transformers calls the labels of a classifier that does not name them."""
    return tuple(f"LABEL_{i}" for i in range(config.n_labels))
