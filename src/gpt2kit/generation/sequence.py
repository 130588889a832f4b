"""Greedy decoding and sampling: one sequence that grows a token at a time, or by verifying a draft."""

import math
from array import array

import numpy as np
from numpy.typing import NDArray

from gpt2kit.engines.prefix_cache import PrefixCache
from gpt2kit.engines.protocol import Engine, Logits, MultiStepRun, Run, SamplingParams
from gpt2kit.generation.logprobs import Logprob, log_softmax
from gpt2kit.generation.prefill import PromptState
from gpt2kit.generation.request import Output
from gpt2kit.kernels.draft_tree import DraftTree, TreeLimits, draft_tree
from gpt2kit.kernels.sampling import sample_token

NO_DRAFT = DraftTree([], [])


class SequenceState(PromptState):
    """`tokens` may run ahead of the output during a step; `publish` decides which of them count."""

    def __init__(self, engine: Engine, output: Output) -> None:
        super().__init__(engine, [output])
        self._output = output
        self._sampler = self.request.sampler(output.index)
        self._processors = self.request.processors or None
        self._first_generated = self.prompt_length - self.options.already_generated
        self._logprobs: list[Logprob] = []  # one for each new token, if the options ask
        self._move_window()

    @property
    def remaining(self) -> int:
        """How many more tokens may be generated."""
        return self.prompt_length + self.options.max_new_tokens - len(self.tokens)

    @property
    def room(self) -> int:
        """How many draft tokens could be of use, within the window and `max_new_tokens`."""
        return min(self.remaining - 1, self.window_start + self.capacity - len(self.tokens))

    @property
    def _n_generated(self) -> int:
        """How many of `tokens` are generated, counting those that the prompt says it ends with."""
        return len(self.tokens) - self._first_generated

    @property
    def needs_host(self) -> bool:
        """Whether the next step takes more than one token in and a sampled one out."""
        return self.unread > 1 or self._processors is not None or self.options.logprobs is not None

    def multi_step_run(self, most_steps: int) -> MultiStepRun:
        """The run that samples the next tokens, within the window and `max_new_tokens`."""
        steps = range(self._n_generated, self._n_generated + min(most_steps, self.room + 1))
        return self._sampler.multi_step_run(self.cache, self.tokens[-1], steps)

    def look_up_draft(self, bigrams: NDArray | None, most: int, least_chance: float) -> DraftTree:
        """Draft tokens from the text so far, and from a `TreeEngine`'s table. Without it, one branch."""
        limits = TreeLimits(self.request.vocabulary, min(most, self.room), least_chance, bigrams is not None)
        if limits.tokens <= 0:
            return NO_DRAFT
        keys = [self._sampler.key(self._n_generated + depth) for depth in range(limits.tokens)]
        return draft_tree(self.tokens, keys, self._sampler.temperature, bigrams, limits)

    def verify(self, draft: DraftTree) -> Run:
        """The run that predicts the next token, and the one after each draft token."""
        tokens = [*self.tokens[self.window_start + self.cache.length :], *draft.tokens]
        outputs = len(draft.tokens) + 1
        parents = draft.parents if draft.has_branches else ()
        if self.options.logprobs is not None:  # these need every logit
            return Run(self.cache, tokens, outputs, parents=parents)
        sampling = [self._params(path) for path in draft.paths]
        return Run(self.cache, tokens, outputs, self._sampler.top_k, sampling, parents)

    def accept(self, predictions: list[Logits], draft: DraftTree) -> list[int]:
        """Adds the tokens that `verify(draft)` led to. Gives the outputs that the KV cache should keep."""
        branch = [0]
        # With no token, the text may yet end before it gets here, so `publish` is the one to complain.
        while (token := self._sample(predictions[branch[-1]])) >= 0:
            self.tokens.append(token)
            if self.options.logprobs is not None:
                logprobs = log_softmax(predictions[branch[-1]].values)
                self._logprobs.append(Logprob.from_row(logprobs, token, self.options.logprobs))
            if (branch[-1], token) not in draft.children:
                return branch
            branch.append(draft.children[branch[-1], token])
        return branch[:-1]

    def rollback(self, length: int) -> list[int]:
        """Cuts `tokens` and the KV cache back to `length`, and gives the tokens that were cut."""
        cut = self.tokens[length:].tolist()
        del self.tokens[length:], self._logprobs[length - self.prompt_length :]
        self.cache.length = min(self.cache.length, length - 1 - self.window_start)
        return cut

    def publish(self) -> None:
        """Hands the step's tokens to the output, up to the first that ends the text."""
        output = self._output
        new_tokens = self.tokens[self.prompt_length + len(output.pieces) :]
        if not new_tokens:
            self.fail(self.request.processors.failure(self._is_every_token_banned()))
        for token in new_tokens:
            output.append(token, self._logprobs[len(output.pieces)] if self._logprobs else None)
            if output.finish_reason:
                return
        if self._move_window():
            self.cache.length = 0

    def stop(self, prefix_cache: PrefixCache) -> None:
        if self.is_started:  # a step that was interrupted may have left a draft model's keys and values
            self.rollback(self.prompt_length + len(self._output.pieces))
        super().stop(prefix_cache)

    def _sample(self, logits: Logits) -> int:
        """The next token, or -1 if there can be none."""
        values, ids = logits
        if ids is not None and len(ids) == 1:  # the engine has sampled it, or left no choice
            return ids.item() if math.isfinite(values.item()) else -1
        return sample_token(self._params(()), values, ids)

    def _params(self, path: tuple[int, ...]) -> SamplingParams:
        """What decides the token after these draft tokens."""
        step = self._n_generated + len(path)
        if self._processors is None:
            return self._sampler.params(step)
        tokens = np.frombuffer(self.tokens + array("i", path), np.int32)
        return self._sampler.params(step, self._processors.edits(tokens, step))

    def _is_every_token_banned(self) -> bool:
        scores = np.zeros(self.request.vocabulary, np.float32)
        return bool(
            np.isneginf(self.request.processors.apply(scores, np.array(self.tokens), self._n_generated)).all()
        )

    def _move_window(self) -> bool:
        """Restarts a full window from its last three quarters, and says whether it did.

        Positions are absolute, so a window cannot slide. Rare restarts keep the cost of a token flat.
        """
        excess = len(self.tokens) - self.window_start - self.capacity
        if excess <= 0:
            return False
        stride = self.capacity + 1 - max(1, self.capacity * 3 // 4)
        self.window_start += stride * math.ceil(excess / stride)  # a resumed text may need several
        self._output.truncated = True
        return True
