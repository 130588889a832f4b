"""`gpt2kit.load`, and the model that it gives."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np

from gpt2kit.checkpoints import Checkpoint, Source, open_checkpoint
from gpt2kit.engines import create_engine
from gpt2kit.engines.protocol import Engine, Floats, Run, check_tokens
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.generation.options import DEFAULT_NEW_TOKENS, OptionKeywords, Options
from gpt2kit.generation.scheduler import Scheduler
from gpt2kit.generation.sequence import Completion, Prompt, SequenceState
from gpt2kit.generation.speculative import SpeculativeDecoder
from gpt2kit.generation.templates import apply_template
from gpt2kit.tokenizer import NO_TOKEN, Tokenizer

if TYPE_CHECKING:
    from torch import nn

    from gpt2kit.scoring import Score, ScoreOptions

Texts = str | Iterable[str]

_LOGITS_AT_ONCE = 128
_LONGEST_TOKEN = 128  # characters, in GPT-2's vocabulary


def load(
    source: "Source | nn.Module" = "124M",
    precision: str = "float32",
    device: str = "auto",
    engine: str = "auto",
    threads: int | None = None,
    *,
    draft: bool = True,
    n_heads: int | None = None,
    tokenizer: Source | Tokenizer | None = None,
) -> "LanguageModel":
    """Load a model to generate and score text with.

    Args:
        source: A size ("124M"), Hub id, folder or file, or a live module, whose weights are copied.
        precision: "float32" for the model's own answers, "int8" (CPU) or "bfloat16" (GPU).
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        engine: "auto", "numba" or "torch".
        threads: CPU threads. Default: the physical cores that the process may use.
        draft: Use speculative decoding. It changes the speed and the memory, never the text.
        n_heads: Attention heads, for a file that does not say.
        tokenizer: Where to find a tokenizer, for a file that has none.

    Returns:
        The model, on its engine.
    """
    if hasattr(source, "state_dict"):
        from gpt2kit.modules import checkpoint_of

        checkpoint = checkpoint_of(source, tokenizer)  # type: ignore[arg-type]
    else:
        checkpoint = open_checkpoint(source, n_heads=n_heads, tokenizer=tokenizer)
    if checkpoint.config.n_labels:
        raise ArgumentError(f"{checkpoint.name} is a classifier: use gpt2kit classify, or load_classifier")
    return LanguageModel(checkpoint, create_engine(checkpoint, precision, device, engine, threads), draft)


class LanguageModel:
    """Generates and scores text. Safe to call from several threads. `gpt2kit.load` makes one."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, draft: bool = True) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.engine = engine
        self._draft = draft

    def __repr__(self) -> str:
        return f"LanguageModel({self.checkpoint.name!r}, {self.engine.precision} on {self.engine.device})"

    @property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.tokenizer

    @cached_property
    def decoder(self) -> SpeculativeDecoder:
        # Ids past the tokenizer's are padding, which stands for no text.
        vocabulary = min(self.config.vocab_size, self.tokenizer.vocab_size)
        return SpeculativeDecoder(self.engine, vocabulary, self._draft)

    @overload
    def generate(
        self, prompt: str | list[int], max_new_tokens: int = ..., **options: Unpack[OptionKeywords]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Iterable[Prompt], max_new_tokens: int = ..., **options: Unpack[OptionKeywords]
    ) -> list[Completion]: ...
    def generate(
        self,
        prompt: Prompt | Iterable[Prompt],
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        **options: Unpack[OptionKeywords],
    ) -> Completion | list[Completion]:
        """Continue a prompt, or several together.

        Args:
            prompt: A string or a list of token ids, or a list of those.
            max_new_tokens: The most tokens to add. A full window restarts from its last three quarters.
            temperature: 0 is greedy. Default: 0, or 1 if another sampling option or a seed is given.
            top_k: Sample from this many of the likeliest tokens.
            top_p: Sample from the fewest tokens whose probabilities reach this (nucleus sampling).
            min_p: Drop tokens that are less than this share as likely as the best.
            frequency_penalty: Taken from a token's logit for each time that it has been generated.
            presence_penalty: Taken from a token's logit once it has been generated.
            logit_bias: Amounts to add to the logits, by token id.
            seed: Fixes the text, whether the prompt runs alone, streamed or in a batch.
            stop: A string or a list of them. The text ends before the first.
            ignore_eos: Go on past the end-of-text token.
            truncate: Keep the end of a prompt that is longer than the window, instead of refusing it.
            logprobs: Report each token's log-probability, with this many alternatives.
            input: The second field of an instruction model's template.
            raw: Skip an instruction model's template.

        Returns:
            A `Completion`, or a list of them for a list of prompts.
        """
        given = _as_list(prompt)
        if isinstance(given, str) or (given and isinstance(given[0], Integral)):
            return next(self.generate_each([given], max_new_tokens, **options))
        return list(self.generate_each(given, max_new_tokens, **options))

    def generate_each(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        **options: Unpack[OptionKeywords],
    ) -> Iterator[Completion]:
        """As `generate` for a list, but yields each result, in order, as soon as it is ready."""
        return self._complete(self.sequences(prompts, max_new_tokens=max_new_tokens, **options))

    def stream(
        self, prompt: Prompt, max_new_tokens: int = DEFAULT_NEW_TOKENS, **options: Unpack[OptionKeywords]
    ) -> Iterator[str]:
        """As `generate` for one prompt, but yields pieces of the text as they are made."""
        return self.follow(*self.sequences([prompt], max_new_tokens=max_new_tokens, **options))

    def logits(self, token_ids: Iterable[int]) -> Floats:
        """The next-token logits after each of at most a window of ids, as float32 [tokens, vocabulary]."""
        tokens = self._fitted(self._token_ids(token_ids), truncate=False)
        logits = np.empty((len(tokens), self.config.vocab_size), np.float32)
        cache = self.engine.new_cache(max(1, len(tokens)))
        for start in range(0, len(tokens), _LOGITS_AT_ONCE):
            part = tokens[start : start + _LOGITS_AT_ONCE]
            for row, (values, _) in enumerate(self.engine.logits([Run(cache, part, len(part))]), start):
                logits[row] = values
        return logits

    @overload
    def score(  # type: ignore[overload-overlap]
        self, text: str, context: str = ..., stride: int | None = ..., **options: "Unpack[ScoreOptions]"
    ) -> "Score": ...
    @overload
    def score(
        self, text: Texts, context: Texts = ..., stride: int | None = ..., **options: "Unpack[ScoreOptions]"
    ) -> "list[Score]": ...
    def score(
        self, text: Texts, context: Texts = "", stride: int | None = None, **options: "Unpack[ScoreOptions]"
    ) -> "Score | list[Score]":
        """Measure how likely the model finds a text of any length.

        Args:
            text: A text, or a list of texts to score together.
            context: What comes before the text and is not scored: one for all the texts, or a list.
                Without one, the text's first token is given and not scored.
            stride: Tokens between the starts of windows, for a long text. Default: the whole window.
            words: False gives up `Score.words`, which takes one more prediction for each text.
            special: False reads `<|endoftext|>` in the text as plain characters.
            progress: Called with the number of tokens scored so far, and in all.

        Returns:
            A `Score`, or a list of them for a list of texts.
        """
        from gpt2kit.scoring import score

        return score(self.engine, self.tokenizer, text, context=context, stride=stride, **options)

    def sequences(
        self, prompts: Iterable[Prompt], input: str = "", raw: bool = False, **keywords: Any
    ) -> list[SequenceState]:
        """Checked prompts, ready for `follow` or a `Scheduler`."""
        options = Options.from_keywords(keywords)
        prompts = list(prompts)
        sequences = []
        for number, prompt in enumerate(prompts, 1):
            try:
                tokens = self.prompt_tokens(prompt, options, input, raw)
            except ArgumentError as error:
                raise ArgumentError(f"prompt {number}: {error}") if len(prompts) > 1 else error from None
            sequences.append(SequenceState(tokens, options, self.tokenizer))
        return sequences

    def prompt_tokens(
        self, prompt: Prompt, options: Options, input: str = "", raw: bool = False
    ) -> list[int]:
        """What the model will read, or an error if it cannot run with these options."""
        if options.logit_bias:
            check_integer("a token id in logit_bias", max(options.logit_bias), 0, self.decoder.vocabulary - 1)
        template = self.checkpoint.template if isinstance(prompt, str) and not raw else None
        if input and not template:
            raise ArgumentError("input is the second field of an instruction template, and none is in use")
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

    def follow(self, sequence: SequenceState) -> Iterator[str]:
        """Runs one sequence, yielding its text."""
        scheduler = Scheduler(self.decoder)
        shown = 0
        scheduler.add(sequence)
        while scheduler:
            scheduler.step()
            yield from filter(None, sequence.pieces[shown:])
            shown = len(sequence.pieces)

    def _complete(self, sequences: list[SequenceState]) -> Iterator[Completion]:
        scheduler = Scheduler(self.decoder)
        scheduler.waiting.extend(sequences)
        sequences.reverse()
        while sequences:
            scheduler.step()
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
