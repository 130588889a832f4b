"""The model that `gpt2kit.load` gives: its public methods, each a thin caller of another package."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np

from gpt2kit.backends.protocol import Floats
from gpt2kit.chat import Message
from gpt2kit.checkpoints import Checkpoint
from gpt2kit.data.token_ids import Text, as_token_ids
from gpt2kit.engine.block_manager import PrefixCache
from gpt2kit.engine.decoding import Decoder, Decoding, Generation
from gpt2kit.engine.options import (
    DEFAULT_NEW_TOKENS,
    DEFAULT_REPLY_TOKENS,
    GenerationOptions,
    Options,
    RequestOptions,
)
from gpt2kit.engine.outputs import Completion
from gpt2kit.engine.request import Prompt, Request, as_list, chat_request, fit_prompt, text_vocabulary
from gpt2kit.engine.scheduler import Engine, Scheduler
from gpt2kit.engine.search import BeamSearch, ChoiceSearch
from gpt2kit.engine.single_pass import Logits
from gpt2kit.errors import ArgumentError
from gpt2kit.options import takes
from gpt2kit.system.pickling import Reloadable
from gpt2kit.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gpt2kit.embeddings import Layers, Pooling
    from gpt2kit.scoring import Score, ScoreOptions, Scorer


class _OptionsForSeveral(GenerationOptions):
    """For type checkers: the options of a call that gives a list of completions for each prompt."""

    num_return_sequences: int


class LanguageModel(Reloadable):
    """Generates and scores text. Safe to call from several threads. `gpt2kit.load` makes one."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, draft: bool = True) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.engine = engine
        self._decoder = Decoder(engine, draft)

    def __repr__(self) -> str:
        backend = self.engine.backend
        return f"LanguageModel({self.checkpoint.name!r}, {backend.precision} on {backend.device})"

    @property
    def fingerprint(self) -> str | None:
        """A hash of the files that the weights came from, if they did."""
        return self.checkpoint.fingerprint

    @property
    def tokenizer(self) -> Tokenizer:
        """Turns text into token ids and back."""
        return self.checkpoint.tokenizer

    @property
    def vocabulary(self) -> int:
        """How many token ids can be generated: all but those that only pad the embedding."""
        return text_vocabulary(self.checkpoint)

    @property
    def prefix_cache(self) -> PrefixCache:
        """The KV caches of recent texts. Its `clear` method empties it."""
        return self.engine.prefix_cache

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | list[int], max_new_tokens: int = ..., **options: Unpack[GenerationOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Iterable[Prompt], max_new_tokens: int = ..., **options: Unpack[GenerationOptions]
    ) -> list[Completion]: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | list[int], max_new_tokens: int = ..., **options: Unpack[_OptionsForSeveral]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Iterable[Prompt], max_new_tokens: int = ..., **options: Unpack[_OptionsForSeveral]
    ) -> list[list[Completion]]: ...
    @takes(RequestOptions)
    def generate(
        self,
        prompt: Prompt | Iterable[Prompt],
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        *,
        num_return_sequences: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Completion | list[Completion] | list[list[Completion]]:
        """Continue a prompt, or several together.

        Args:
            prompt: A string or a list of token ids, or a list of those.
            options: See `RequestOptions`.

        Returns:
            A `Completion`, or a list of them for a list of prompts. With `num_return_sequences`, a list
            stands in place of each `Completion`.
        """
        given = as_list(prompt)
        is_one = isinstance(given, str) or (bool(given) and isinstance(given[0], Integral))
        checked = _options(max_new_tokens, num_return_sequences, options)
        results = list(self._results(self.request([given] if is_one else given, checked)))
        return results[0] if is_one else results

    @overload
    def generate_each(
        self, prompts: Iterable[Prompt], max_new_tokens: int = ..., **options: Unpack[GenerationOptions]
    ) -> Iterator[Completion]: ...
    @overload
    def generate_each(
        self, prompts: Iterable[Prompt], max_new_tokens: int = ..., **options: Unpack[_OptionsForSeveral]
    ) -> Iterator[list[Completion]]: ...
    @takes(GenerationOptions)
    def generate_each(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        *,
        num_return_sequences: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Iterator[Completion] | Iterator[list[Completion]]:
        """As `generate` for a list, but yields each prompt's result, in order, as soon as it is ready."""
        if isinstance(prompts, str):  # each of its characters would be a prompt
            raise ArgumentError("generate_each takes a list of prompts: for one, use generate or stream")
        return self._results(self.request(prompts, _options(max_new_tokens, num_return_sequences, options)))

    @takes(GenerationOptions)
    def stream(
        self, prompt: Prompt, max_new_tokens: int = DEFAULT_NEW_TOKENS, **options: Unpack[GenerationOptions]
    ) -> Iterator[str]:
        """As `generate` for one prompt, but yields pieces of the text as they are made."""
        checked = Options.from_keywords({"max_new_tokens": max_new_tokens, **options})
        if checked.n_sequences > 1:
            raise ArgumentError("a stream is one text: leave num_return_sequences out, or use generate")
        _ = self.tokenizer  # without one there is no text, so this raises
        return self.stream_request(self.request([prompt], checked))

    @overload
    def chat(
        self, messages: Sequence[Message], max_new_tokens: int = ..., **options: Unpack[GenerationOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Message], max_new_tokens: int = ..., **options: Unpack[_OptionsForSeveral]
    ) -> list[Completion]: ...
    @takes(GenerationOptions)
    def chat(
        self,
        messages: Sequence[Message],
        max_new_tokens: int = DEFAULT_REPLY_TOKENS,
        *,
        num_return_sequences: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Completion | list[Completion]:
        """Write the assistant's next message, through the model's chat template or else a plain transcript.

        Args:
            messages: The conversation, as dicts with a "role" ("system", "user" or "assistant") and a
                "content". If it is too long for the window, its oldest turns are dropped.
            max_new_tokens: The most tokens in the reply.
            num_return_sequences: Give a list of this many replies.
            options: As for `generate`.

        Returns:
            The reply. Its `dropped_turns` says how many turns the model did not see.
        """
        checked = _options(max_new_tokens, num_return_sequences, options)
        (result,) = self._results(self.chat_request(messages, checked))
        return result

    def logits(self, token_ids: Iterable[int]) -> Floats:
        """The next-token logits after each of at most a window of ids, as float32 [tokens, vocabulary]."""
        if isinstance(token_ids, str):
            raise ArgumentError("expected token ids, not text: use tokenizer.encode first")
        tokens = as_token_ids(as_list(token_ids), self.config.vocab_size).tolist()
        fit_prompt(tokens, self.config.context_length, truncate=False)
        if not tokens:
            return np.empty((0, self.config.vocab_size), np.float32)
        (done,) = self.engine.complete([Logits(self.engine, tokens, outputs=len(tokens))])
        return done.logits

    @overload
    def score(  # type: ignore[overload-overlap]
        self, text: Text, context: Text = ..., stride: int | None = ..., **options: "Unpack[ScoreOptions]"
    ) -> "Score": ...
    @overload
    def score(
        self,
        text: Iterable[Text],
        context: Text | Iterable[Text] = ...,
        stride: int | None = ...,
        **options: "Unpack[ScoreOptions]",
    ) -> "list[Score]": ...
    def score(
        self,
        text: Text | Iterable[Text],
        context: Text | Iterable[Text] = "",
        stride: int | None = None,
        **options: "Unpack[ScoreOptions]",
    ) -> "Score | list[Score]":
        """Measure how likely the model finds a text of any length.

        Args:
            text: A string or token ids, or a list of those to score together.
            context: What comes before the text and is not scored: one for all the texts, or a list.
                Without one, the text's first token is given and not scored.
            stride: Tokens between the starts of windows, for a long text. Default: the whole window.
            words: False gives up `Score.words`, which takes one more prediction for each text.
            special: False reads `<|endoftext|>` in the text as plain characters.
            progress: Called with the number of tokens scored so far, and in all.

        Returns:
            A `Score`, or a list of them for a list of texts.
        """
        return self.scorer.score(text, context, stride, **options)

    @overload
    def embed(
        self,
        texts: "Text | Iterable[Text]",
        layer: "Layers" = ...,
        pooling: Literal["mean", "last"] = ...,
        stride: int | None = ...,
    ) -> Floats: ...
    @overload
    def embed(  # type: ignore[overload-overlap]
        self, texts: "Text", layer: "Layers" = ..., pooling: "Pooling" = ..., stride: int | None = ...
    ) -> Floats: ...
    @overload
    def embed(
        self,
        texts: "Iterable[Text]",
        layer: "Layers" = ...,
        pooling: "Pooling" = ...,
        stride: int | None = ...,
    ) -> list[Floats]: ...
    def embed(
        self,
        texts: "Text | Iterable[Text]",
        layer: "Layers" = -1,
        pooling: "Pooling" = "mean",
        stride: int | None = None,
    ) -> Floats | list[Floats]:
        """Turn texts of any length into vectors: the hidden states of one layer, or of several.

        Args:
            texts: A list of strings or of lists of token ids. For one text alone, the result is that text's.
            layer: As in transformers' `hidden_states`: 0 is the embeddings, and -1 is after the final norm.
                A list of layers, or "all", gives several from one pass.
            pooling: A vector for each text, from the "mean" of its tokens or from the "last"; or one for
                each "word" of `text.split()`, or each "token".
            stride: Tokens between the windows of a long text. Default: half a window.

        Returns:
            A float32 `[texts, width]` array. By word or token, a list with a `[words, width]` or
            `[tokens, width]` array for each text. With several layers, their axis comes before the width.
        """
        from gpt2kit.embeddings import Embedder

        return Embedder(self.engine, self.checkpoint, layer, pooling, stride).embed(texts)

    # What the methods above are made of, for the commands and the server.

    @property
    def scorer(self) -> "Scorer":
        """What `score` runs on. It is imported only now, so that generating starts sooner."""
        from gpt2kit.scoring import Scorer

        return Scorer(self.checkpoint, self.engine)

    def request(self, prompts: Iterable[Prompt], options: Options, score_prompt: bool = False) -> Request:
        """Checked prompts, ready for `complete`, `stream_request` or a scheduler."""
        return Request(self.checkpoint, prompts, options, score_prompt)

    def chat_request(self, messages: Sequence[Message], options: Options) -> Request:
        """As `request`, for the next message of a conversation."""
        return chat_request(self.checkpoint, messages, options)

    def sequences(self, request: Request) -> Iterator[Generation]:
        """What a scheduler must run to fill a request's outputs."""
        options, outputs = request.options, request.outputs
        if not options.max_new_tokens:
            return (Generation(self.engine, request, [output]) for output in outputs)
        if not options.choices and options.num_beams == 1:
            return (Decoding(self._decoder, request, output) for output in outputs)
        search = ChoiceSearch if options.choices else BeamSearch
        count = options.n_sequences  # one search gives all of a prompt's outputs
        return (search(self.engine, request, outputs[i : i + count]) for i in range(0, len(outputs), count))

    def complete(self, request: Request) -> Iterator[Completion]:
        """Runs a request, and yields its outputs' completions in order, each as soon as it is ready."""
        for sequence in self.engine.complete(self.sequences(request)):
            for output in sequence.outputs:
                yield output.completion()

    def stream_request(self, request: Request) -> Iterator[str]:
        """Runs a request that has one output, and yields its text as it comes."""
        (output,) = request.outputs
        scheduler = Scheduler(self.engine)
        scheduler.add(request, self.sequences(request))
        while scheduler:
            shown = len(output.pieces)
            scheduler.step()
            yield from filter(None, output.pieces[shown:])
        if output.error:
            raise output.error

    def _results(self, request: Request) -> Iterator[Any]:
        """For each prompt a completion, or a list of them if `num_return_sequences` was given."""
        completions = self.complete(request)
        count = request.options.num_return_sequences
        return (list(islice(completions, count)) for _ in request.prompts) if count else completions


def _options(max_new_tokens: int, num_return_sequences: int | None, keywords: GenerationOptions) -> Options:
    named = {"max_new_tokens": max_new_tokens, "num_return_sequences": num_return_sequences}
    return Options.from_keywords({**named, **keywords})
