"""`gpt2kit.load`, and the model that it gives."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from gpt2kit.checkpoints import Checkpoint, open_checkpoint
from gpt2kit.engines import create_engine
from gpt2kit.engines.protocol import Engine, Floats, Run, check_tokens
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.generation.options import DEFAULT_NEW_TOKENS, Options
from gpt2kit.generation.scheduler import Scheduler
from gpt2kit.generation.sequence import Completion, Prompt, Sequence
from gpt2kit.generation.speculative import SpeculativeDecoder
from gpt2kit.generation.templates import apply_template
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer

if TYPE_CHECKING:
    from torch import nn

_LOGITS_AT_ONCE = 128
_LONGEST_TOKEN = 128  # characters, in GPT-2's vocabulary


def load(
    source: "str | os.PathLike[str] | nn.Module" = "124M",
    precision: str = "float32",
    device: str = "auto",
    engine: str = "auto",
    threads: int | None = None,
    *,
    draft: bool = True,
    n_heads: int | None = None,
    tokenizer: Any = None,
) -> "LanguageModel":
    """Load a size, Hub id, folder or file, or a copy of a live module's weights."""
    if hasattr(source, "state_dict"):
        from gpt2kit.modules import checkpoint_of

        checkpoint = checkpoint_of(source, tokenizer)  # type: ignore[arg-type]
    else:
        checkpoint = open_checkpoint(source, n_heads=n_heads, tokenizer=tokenizer)
    if checkpoint.config.n_labels:
        raise ArgumentError(
            f"{checkpoint.name} is a classifier: use gpt2kit classify, or gpt2kit.load_classifier"
        )
    return LanguageModel(checkpoint, create_engine(checkpoint, precision, device, engine, threads), draft)


class LanguageModel:
    """Generates and scores text. Safe to call from several threads. `docs/api.md` lists the options."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, draft: bool = True) -> None:
        self.checkpoint, self.config, self.engine, self._draft = checkpoint, checkpoint.config, engine, draft

    def __repr__(self) -> str:
        return f"LanguageModel({self.checkpoint.name!r}, {self.engine.precision} on {self.engine.device})"

    @property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.tokenizer

    @cached_property
    def decoder(self) -> SpeculativeDecoder:
        # Ids past the tokenizer's are padding, which stands for no text.
        return SpeculativeDecoder(
            self.engine, min(self.config.vocab_size, self.tokenizer.vocab_size), self._draft
        )

    @overload
    def generate(self, prompt: str | list[int], max_new_tokens: int = ..., **options: Any) -> Completion: ...
    @overload
    def generate(
        self, prompt: Iterable[Prompt], max_new_tokens: int = ..., **options: Any
    ) -> list[Completion]: ...
    def generate(self, prompt: Any, max_new_tokens: int = DEFAULT_NEW_TOKENS, **options: Any) -> Any:
        """Continue a prompt (a string or a list of token ids), or each of a list of them, run together."""
        prompt = _as_list(prompt)
        if isinstance(prompt, str) or (prompt and isinstance(prompt[0], Integral)):
            return next(self.generate_each([prompt], max_new_tokens, **options))
        return list(self.generate_each(prompt, max_new_tokens, **options))

    def generate_each(
        self, prompts: Iterable[Prompt], max_new_tokens: int = DEFAULT_NEW_TOKENS, **options: Any
    ) -> Iterator[Completion]:
        """The prompts' completions in order, each as soon as it is ready. All prompts are checked first."""
        return self._complete(self.sequences(prompts, max_new_tokens=max_new_tokens, **options))

    def stream(
        self, prompt: Prompt, max_new_tokens: int = DEFAULT_NEW_TOKENS, **options: Any
    ) -> Iterator[str]:
        """Pieces of text as they are made. They join to what `generate` gives."""
        return self.follow(*self.sequences([prompt], max_new_tokens=max_new_tokens, **options))

    def logits(self, token_ids: Iterable[int]) -> Floats:
        """The next-token logits after each token, as [tokens, vocabulary]."""
        tokens = self._fitted(self._token_ids(token_ids), truncate=False)
        logits = np.empty((len(tokens), self.config.vocab_size), np.float32)
        cache = self.engine.new_cache(max(1, len(tokens)))
        for start in range(0, len(tokens), _LOGITS_AT_ONCE):
            part = tokens[start : start + _LOGITS_AT_ONCE]
            for row, (values, _) in enumerate(self.engine.logits([Run(cache, part, len(part))]), start):
                logits[row] = values
        return logits

    def score(self, text: Any, context: Any = "", stride: int | None = None, **options: Any) -> Any:
        """How likely a text of any length is, or each of a list of texts. See `docs/scoring.md`."""
        from gpt2kit.scoring import score

        return score(self.engine, self.tokenizer, text, context=context, stride=stride, **options)

    def sequences(
        self, prompts: Iterable[Prompt], input: str = "", raw: bool = False, **keywords: Any
    ) -> list[Sequence]:
        """Checked prompts, ready for `follow` or a `Scheduler`."""
        options, prompts, sequences = Options.from_keywords(keywords), list(prompts), []
        for number, prompt in enumerate(prompts, 1):
            try:
                sequences.append(
                    Sequence(self.prompt_tokens(prompt, options, input, raw), options, self.tokenizer)
                )
            except ArgumentError as error:
                raise ArgumentError(f"prompt {number}: {error}") if len(prompts) > 1 else error from None
        return sequences

    def prompt_tokens(
        self, prompt: Prompt, options: Options, input: str = "", raw: bool = False
    ) -> list[int]:
        """What the model will read, or an error if it cannot run with these options."""
        if options.logit_bias:
            check_integer("a token id in logit_bias", max(options.logit_bias), 0, self.decoder.vocabulary - 1)
        template = self.checkpoint.template if isinstance(prompt, str) and not raw else None
        if input and not template:
            raise ArgumentError(
                "input is the second field of an instruction model's template: none is in use"
            )
        if isinstance(prompt, str):
            text = apply_template(template, prompt, input) if template else prompt
            # No more than this could fit, so the rest need not be tokenised.
            longest = 8 * _LONGEST_TOKEN * self.config.context_length
            if len(text) > max(longest, 10**6) and not options.truncate:
                raise _too_long(f"{len(text):,} characters", self.config.context_length)
            text = text[-longest:] if options.truncate else text
            prompt = self.tokenizer.encode(text)
        if tokens := self._fitted(self._token_ids(prompt), options.truncate):
            return tokens
        if self.tokenizer.eos_id == NO_TOKEN:
            raise ArgumentError("this model has no end-of-text token to start from: give it a prompt")
        return self._token_ids([self.tokenizer.eos_id])

    def follow(self, sequence: Sequence) -> Iterator[str]:
        """Runs one sequence, yielding its text."""
        batch, shown = Scheduler(self.decoder), 0
        batch.add(sequence)
        while batch:
            batch.step()
            yield from filter(None, sequence.pieces[shown:])
            shown = len(sequence.pieces)

    def _complete(self, sequences: list[Sequence]) -> Iterator[Completion]:
        batch = Scheduler(self.decoder)
        batch.waiting.extend(sequences)
        sequences.reverse()
        while sequences:
            batch.step()
            while sequences and sequences[-1].finish_reason:
                yield sequences.pop().completion()

    def _token_ids(self, token_ids: Any) -> list[int]:
        tokens = _as_list(token_ids)
        if isinstance(tokens, str):
            raise ArgumentError("expected token ids, not text: use tokenizer.encode first")
        for kind in set(map(type, tokens)):
            if kind is bool or not issubclass(kind, Integral):
                raise ArgumentError(f"token ids must be whole numbers, not {kind.__name__}")
        check_tokens(tokens, self.config.vocab_size)
        return tokens

    def _fitted(self, tokens: list[int], truncate: bool) -> list[int]:
        if len(tokens) > self.config.context_length and not truncate:
            raise _too_long(f"{len(tokens)} tokens", self.config.context_length)
        return tokens[-self.config.context_length :]


def _too_long(size: str, window: int) -> ArgumentError:
    remedy = "shorten it, or generate with truncate to keep its end"
    return ArgumentError(f"the prompt has {size} and the model's window is {window} tokens: {remedy}")


def _as_list(prompt: Any) -> Any:
    """A string as it is; an array, tensor or other collection as a list."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, bytes | bytearray | dict | set) or not isinstance(prompt, Iterable):
        raise ArgumentError(f"a prompt must be a string or a list of token ids, not {type(prompt).__name__}")
    return list(prompt)
