"""Greedy decoding and sampling, made faster by speculative decoding.

Plain decoding runs a sequence's last token and samples the next: one reading of the weights for one token.
Speculative decoding adds cheap guesses, draft tokens, to the same pass, and keeps those up to the first wrong
one. A draft token is right only if it is the very token that the model samples there, so drafts change the
speed and never the text.

Drafts come from the backend's draft model, if it has one. Any other pass, the draft model's own too, takes
them from the text's own earlier tokens and predictions, and a bigram table (`kernels/draft_tree.py`).
"""

import hashlib
import math
from array import array
from time import perf_counter

import numpy as np

from gpt2kit.backends.protocol import Backend, Chunk, Sample, Sampling, Scores
from gpt2kit.engine.block_manager import Prefix, PrefixCache
from gpt2kit.engine.outputs import Logprob, Output, log_softmax
from gpt2kit.engine.request import Request
from gpt2kit.engine.scheduler import Engine, Scoring, Sequence
from gpt2kit.errors import Error
from gpt2kit.kernels.draft_tree import MOST_TOKENS, DraftTree, History, TreeLimits, draft_tree, new_history
from gpt2kit.kernels.sampling import SamplingParams

_NO_DRAFT = DraftTree([], [])
_COLDEST = 1e-20  # any lower temperature picks the same tokens, and its inverse would overflow
_LONGEST_DRAFT = 23
_ROWS_COST = 0.3  # what a backend's `memory_bound_rows` add to the time of a pass of one row
# What is assumed of a new model and machine, until they have been measured.
_PRIOR_DRAFT_COST = 0.2  # of a draft token, beside a pass of the model
_PRIOR_ACCEPTANCE = 0.97
_PRIOR_TOKENS = 10  # how many observed tokens that acceptance rate is worth
# How much of what was seen still counts after a step. It decays without drafts too, so they get another try.
_DECAY = 0.98
_IDLE_DECAY = 0.999
_TIMING_WEIGHT = 0.1  # of the latest step, in the draft model's cost


class Sampler:
    """One output's sampling rules.

    The noise that decides a token is a hash of the seed, the output and the step, so no random state is used
    up. The text therefore cannot depend on batching or drafts, and a draft model, which gets the same noise,
    usually picks the same token as the real one.
    """

    def __init__(self, request: Request, output: Output) -> None:
        options = request.options
        given = {
            name: value for name in SamplingParams._fields if (value := vars(options).get(name)) is not None
        }
        temperature = options.sampling_temperature
        given["temperature"] = max(temperature, _COLDEST) if temperature else 0.0
        given["top_k"] = min(options.top_k or 0, request.vocabulary)
        self.rules = SamplingParams(**given)
        # With a seed, each prompt gets what it would get alone. Without one, equal prompts must differ.
        stream = output.index if options.seed is None else output.index % options.n_sequences
        self._seed = b"%d,%d," % (request.seed, stream)

    def key(self, step: int) -> int:
        """Stands for the noise of the token that follows `step` generated ones."""
        return int.from_bytes(hashlib.blake2s(b"%s%d" % (self._seed, step), digest_size=4).digest())

    def params(self, step: int) -> SamplingParams:
        return self.rules._replace(key=self.key(step))


class Generation(Sequence):
    """One prompt, on its way to some of a request's outputs. By itself, it adds no tokens to them."""

    def __init__(self, engine: Engine, request: Request, outputs: list[Output]) -> None:
        config = engine.backend.config
        self.request = request
        self.options = request.options
        self.outputs = outputs
        top = min(self.options.logprobs or 0, config.vocab_size)
        super().__init__(
            engine, outputs[0].prompt, request.owner, Scoring(0, top) if request.score_prompt else None
        )
        self.prompt_length = len(self.tokens)
        self.has_last_pass = self.options.max_new_tokens > 0
        # The last new token is never run, so it needs no place.
        self.capacity = min(
            self.prompt_length + max(0, self.options.max_new_tokens - 1), config.context_length
        )
        self.reserved_bytes = engine.blocks.bytes_for(self.capacity)

    @classmethod
    def advance(cls, sequences: list) -> None:
        for output in (output for sequence in sequences for output in sequence.outputs):
            output.finish_reason = "length"

    @property
    def is_finished(self) -> bool:  # type: ignore[override]
        return self.outputs[0].finish_reason is not None

    def start(self, prefix: Prefix | None, length: int) -> None:
        super().start(prefix, length)
        for output in self.outputs:
            if not output.pieces:
                output.cached_tokens = length

    def add_scores(self, scores: Scores) -> None:
        super().add_scores(scores)
        for output in self.outputs:
            output.prompt_scores = self.scores

    def fail(self, error: Error) -> None:
        for output in self.outputs:
            output.fail(error)


class Decoding(Generation):
    """One text that grows by a token or more in each step.

    During a step, `tokens` may run ahead of the output. `publish` decides which of them count.
    """

    def __init__(self, decoder: "Decoder", request: Request, output: Output) -> None:
        super().__init__(decoder.engine, request, [output])
        self._decoder = decoder
        self._output = output
        self._sampler = Sampler(request, output)
        self._processors = request.processors or None
        self._first_generated = self.prompt_length - self.options.already_generated
        self._logprobs: list[Logprob] = []  # one for each new token, if the options ask
        self._history = History()  # made when it first drafts
        self._history_memory: object = None
        self.has_asked_for_draft = False
        self.accepted = self.rejected = 0.0  # of the draft model's recent tokens
        self._move_window()

    @classmethod
    def advance(cls, sequences: "list[Decoding]") -> None:
        sequences[0]._decoder.advance(sequences)
        for sequence in sequences:
            sequence.publish()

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

    def chunk_with(self, draft: DraftTree) -> Chunk:
        """The chunk that predicts the next token, and the one after each draft token."""
        tokens = [*self.tokens[self.window_start + self.cache.length :], *draft.tokens]
        return Chunk(self.cache, tokens, len(draft.tokens) + 1, draft.parents if draft.has_branches else ())

    def sampling_after(self, path: tuple[int, ...], is_draft: bool) -> Sampling:
        """What decides the token after these draft tokens."""
        step = self._n_generated + len(path)
        edits = None
        if self._processors:
            edits = self._processors.edits(np.frombuffer(self.tokens + array("i", path), np.int32), step)
        wants_logits = self.options.logprobs is not None and not is_draft
        # Only the prediction after the text itself goes into the mean, since a draft may be wrong.
        history = History(self._history.bigrams) if path else self._history
        return Sampling(self._sampler.params(step), edits, wants_logits, history)

    def accept(self, samples: list[Sample], draft: DraftTree) -> list[int]:
        """Follows the draft for as long as it has the sampled tokens. Gives the outputs on that branch."""
        branch = [0]
        # With no token, the text may yet end before it gets here, so `publish` is the one to complain.
        while (sample := samples[branch[-1]]).token >= 0:
            self.tokens.append(sample.token)
            if sample.logits is not None:
                logprobs = log_softmax(sample.logits)
                self._logprobs.append(Logprob.from_row(logprobs, sample.token, self.options.logprobs))
            if (branch[-1], sample.token) not in draft.children:
                return branch
            branch.append(draft.children[branch[-1], sample.token])
        return branch[:-1]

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

    def look_up_draft(self, backend: Backend, most: int, least_chance: float) -> DraftTree:
        """Draft tokens from the text so far, and from the backend's bigram table. Without it, one branch."""
        table = backend.bigrams
        limits = TreeLimits(self.request.vocabulary, min(most, self.room), least_chance, table is not None)
        if limits.tokens <= 0:
            return _NO_DRAFT
        if not self._history.bigrams:
            self._history, self._history_memory = new_history(self.request.vocabulary)
        keys = [self._sampler.key(self._n_generated + depth) for depth in range(limits.tokens)]
        return draft_tree(self.tokens, keys, self._sampler.rules.temperature, table, self._history, limits)

    def next_steps(self, most: int) -> list[SamplingParams]:
        """How to sample the next few tokens, or none if the host must look at each one."""
        if self.unread > 1 or self._processors or self.options.logprobs is not None:
            return []
        return [self._sampler.params(self._n_generated + step) for step in range(min(most, self.room + 1))]

    def rollback(self, length: int) -> list[int]:
        """Cuts `tokens` and the KV cache back to `length`, and gives the tokens that were cut."""
        cut = self.tokens[length:].tolist()
        del self.tokens[length:], self._logprobs[length - self.prompt_length :]
        self.cache.length = min(self.cache.length, length - 1 - self.window_start)
        return cut

    def stop(self, prefix_cache: PrefixCache) -> None:
        # A step that was interrupted may have left a draft model's keys and values.
        self.rollback(self.prompt_length + len(self._output.pieces))
        self._history, self._history_memory = History(), None
        super().stop(prefix_cache)

    def _is_every_token_banned(self) -> bool:
        scores = np.zeros(self.request.vocabulary, np.float32)
        edited = self.request.processors.apply(scores, np.array(self.tokens), self._n_generated)
        return bool(np.isneginf(edited).all())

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


class Decoder:
    """Advances one model's sequences. It measures what the draft model costs, and how often it is right."""

    def __init__(self, engine: Engine, drafts: bool = True) -> None:
        self.engine = engine
        self._backend = engine.backend
        self._drafts = drafts
        self._draft_model: Backend | None = None
        self._log_cost = 0.0  # of the draft model's measured cost over the assumed one

    def advance(self, sequences: list[Decoding]) -> None:
        """Adds one token or more to each sequence."""
        if self._backend.max_steps > 1 and self._take_steps_on_device(sequences):
            return
        if not self._drafts:
            self._verify(self._backend, sequences, [_NO_DRAFT] * len(sequences))
            return
        draft_model = self._draft_model_for(sequences)
        length = self._best_length(draft_model, sequences) if draft_model else 0
        if not (draft_model and length):
            self._look_up_and_verify(self._backend, sequences)
            self._decay(sequences, _IDLE_DECAY)
            return

        started = perf_counter()
        drafts = self._draft(draft_model, sequences, length)
        drafted = perf_counter()
        accepted = self._verify(self._backend, sequences, drafts)
        measured = (drafted - started) / max(perf_counter() - drafted, 1e-9)

        self._decay(sequences, _DECAY)
        for sequence, draft, count in zip(sequences, drafts, accepted, strict=True):
            sequence.accepted += count
            sequence.rejected += count < len(draft.tokens)
        drafting, verifying = self._costs(draft_model, sequences, max(1, *(len(d.tokens) for d in drafts)))
        error = math.log(max(measured, 1e-9) * verifying / drafting)
        self._log_cost += _TIMING_WEIGHT * min(max(error, -1), 1)  # bounded, as a pause says nothing of cost

    def _verify(self, backend: Backend, sequences: list[Decoding], drafts: list[DraftTree]) -> list[int]:
        """One pass, which adds a token or more to each sequence. Gives how much of each draft was right."""
        pairs = list(zip(sequences, drafts, strict=True))
        is_draft = backend is not self._backend
        chunks = [sequence.chunk_with(draft) for sequence, draft in pairs]
        sampling = [
            sequence.sampling_after(path, is_draft) for sequence, draft in pairs for path in draft.paths
        ]
        with self.engine.blocks.appending(chunks):
            samples = backend.sample(chunks, sampling, sequences[0].request.vocabulary)

        accepted = []
        for (sequence, draft), chunk in zip(pairs, chunks, strict=True):
            branch = sequence.accept(samples[: chunk.outputs], draft)
            del samples[: chunk.outputs]
            # The cache now has the whole draft. Only the branch that was right stays, with no gaps.
            root = sequence.cache.length - chunk.outputs
            for depth, output in enumerate(branch):
                if output > depth:
                    backend.move_position(sequence.cache, root + output, root + depth)
            sequence.cache.length = root + len(branch)
            accepted.append(max(0, len(branch) - 1))
        return accepted

    def _look_up_and_verify(self, backend: Backend, sequences: list[Decoding]) -> None:
        """One pass, with as many looked-up draft tokens as add little to its time."""
        spare = min(MOST_TOKENS, backend.memory_bound_rows * 4 // 3 // len(sequences) - 1)
        drafts = [_NO_DRAFT] * len(sequences)
        if spare > 0:
            least_chance = _ROWS_COST / backend.memory_bound_rows * len(sequences)
            drafts = [sequence.look_up_draft(backend, spare, least_chance) for sequence in sequences]
        self._verify(backend, sequences, drafts)

    def _draft(self, draft_model: Backend, sequences: list[Decoding], length: int) -> list[DraftTree]:
        """The draft model adds tokens to the sequences themselves, and those are then taken back out."""
        starts = [len(sequence.tokens) for sequence in sequences]
        ends = [start + min(length, sequence.room) for sequence, start in zip(sequences, starts, strict=True)]
        for _ in range(length):  # a pass adds a token or more, unless every token is banned
            if not (behind := [s for s, end in zip(sequences, ends, strict=True) if len(s.tokens) < end]):
                break
            self._look_up_and_verify(draft_model, behind)
        drafts = [s.rollback(start)[: s.room] for s, start in zip(sequences, starts, strict=True)]
        return [DraftTree(tokens, list(range(len(tokens)))) for tokens in drafts]

    def _take_steps_on_device(self, sequences: list[Decoding]) -> bool:
        """Multi-step decoding: a GPU samples several tokens of each sequence before the host looks at any.

        Its step can be shorter than the host's own work on a batch. It takes all the sequences or none, since
        one that took single steps beside the others would wait for all of theirs. Says which it did.
        """
        steps = [sequence.next_steps(self._backend.max_steps) for sequence in sequences]
        if not all(steps):
            return False
        chunks = [
            Chunk(s.cache, [s.tokens[-1]] * len(own), 0) for s, own in zip(sequences, steps, strict=True)
        ]
        with self.engine.blocks.appending(chunks):
            sampled = self._backend.sample_steps(chunks, steps, sequences[0].request.vocabulary)
        for sequence, tokens in zip(sequences, sampled, strict=True):
            sequence.tokens.extend(tokens[: tokens.index(-1)] if -1 in tokens else tokens)
            sequence.rollback(len(sequence.tokens))  # of the steps that gave no token
        return True

    def _draft_model_for(self, sequences: list[Decoding]) -> Backend | None:
        """The draft model, if there is one and the sequences are ready for it."""
        if any(sequence.unread > 1 for sequence in sequences) or not any(s.room for s in sequences):
            return None
        if not self._draft_model and (new := [s for s in sequences if not s.has_asked_for_draft]):
            # Only at the start of a text, since making a draft model may take seconds.
            self._draft_model = self._backend.draft(max(sequence.remaining for sequence in new))
            for sequence in new:
                sequence.has_asked_for_draft = True
        return self._draft_model

    def _decay(self, sequences: list[Decoding], factor: float) -> None:
        for sequence in sequences:
            sequence.accepted *= factor
            sequence.rejected *= factor
        self._log_cost *= factor

    def _best_length(self, draft_model: Backend, sequences: list[Decoding]) -> int:
        """The draft length that gives most tokens for the time; 0 where drafting does not pay."""
        accepted = sum(sequence.accepted for sequence in sequences)
        observed = accepted + sum(sequence.rejected for sequence in sequences)
        acceptance = (accepted + _PRIOR_ACCEPTANCE * _PRIOR_TOKENS) / (observed + _PRIOR_TOKENS)
        best = 0
        best_rate = expected_tokens = 0.0
        for length in range(min(_LONGEST_DRAFT, max(sequence.room for sequence in sequences)) + 1):
            expected_tokens += acceptance**length
            rate = expected_tokens / sum(self._costs(draft_model, sequences, length))
            if rate < best_rate:
                break
            best, best_rate = length, rate
        return best

    def _costs(self, draft_model: Backend, sequences: list[Decoding], length: int) -> tuple[float, float]:
        """The time to draft `length` tokens a sequence, and to verify them, in readings of the weights."""
        count = len(sequences)
        cache_bytes = sum(self.engine.blocks.bytes_for(sequence.cache.length + 1) for sequence in sequences)
        caches = cache_bytes / self._backend.weight_bytes
        per_token = _PRIOR_DRAFT_COST * _pass_cost(count, draft_model) + caches / 2
        verifying = _pass_cost(count * (length + 1), self._backend) + caches
        return length * per_token * math.exp(self._log_cost), verifying


def _pass_cost(rows: int, backend: Backend) -> float:
    """Level while memory is the limit, and then in proportion to the rows."""
    return (1 + (rows / backend.memory_bound_rows) ** 5) ** (1 / 5)
