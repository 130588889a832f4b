"""The one loop that generates, scores, embeds and classifies, with continuous batching.

A request is a list of sequences, and requests may join and leave between any two steps. In each step the
scheduler admits sequences, prefills their prompts, and has each kind of sequence advance in its own way.

Requests share the batch fairly. The one with the fewest places in it is admitted first, and when the
batch is full it preempts a sequence of the largest. That sequence waits, and later computes again what the
prefix cache has not kept. The request that has brought the least work is prefilled first. None of this
changes a result.

A stream that interleaves several sequences can go only as fast as the slowest, so none of them may wait for
a place. They hold one place between them. There may then be more sequences than a step has rows, and they
take turns.
"""

from array import array
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpt2kit.backends.protocol import Backend, Chunk, Floats, Scores
from gpt2kit.data.token_ids import check_token_ids
from gpt2kit.engine.block_manager import (
    BLOCK,
    BlockManager,
    KVCache,
    Prefix,
    PrefixCache,
    block_hashes,
    common_prefix_length,
)

_MOST_POSTPONED = 256  # sequences of one request that wait, in one step, for another to compute their prefix
_TOKENS_PER_SEARCH_ROW = 8  # a search ranks all of a row's logits, which takes as long as this many tokens
_Sequence = TypeVar("_Sequence", bound="Sequence")


class Engine:
    """A backend, with the pages and the prefix cache that all of one model's schedulers share."""

    def __init__(self, backend: Backend, prefix_cache: bool = True) -> None:
        self.backend = backend
        self.blocks = BlockManager(backend)
        self.prefix_cache = PrefixCache(self.blocks)
        self.keeps_prefixes = prefix_cache  # between calls; within one, they are always shared
        self.guard: Callable[[], None] = lambda: None  # is called for each request, and may refuse it

    def complete(self, sequences: Iterable[_Sequence]) -> Iterator[_Sequence]:
        """Runs sequences, and yields each, in order, when it has finished. They are taken as needed."""
        taken: deque[_Sequence] = deque()

        def noted() -> Iterator[_Sequence]:
            for sequence in sequences:
                taken.append(sequence)
                yield sequence

        scheduler = Scheduler(self)
        scheduler.add(None, noted())
        while scheduler:
            scheduler.step()
            while taken and taken[0].is_finished:
                yield taken.popleft()


@dataclass(eq=False)
class TokenGroups:
    """Sets of tokens whose probabilities are added up, as [groups, vocab_size] with 1 for a member."""

    members: Floats


class Scoring(NamedTuple):
    """Which log-probabilities of a prompt are wanted. Texts share scores only if this is equal."""

    first: int  # the first position whose prediction is scored. Each one's target is the token after it
    top: int  # how many of the likeliest tokens to report too
    groups: TokenGroups | None = None


class Sequence:
    """What the scheduler runs: some tokens, and a KV cache to fill with them.

    The scheduler prefills all but the last token. What happens after that is up to a subclass's `advance`.
    A sequence that is stopped early can start again.
    """

    rows = 1  # that it takes of every decoding step. With 0, it is a single pass over all its tokens
    has_last_pass = True  # `advance` runs the model, and so can take the end of the prompt along
    is_shared = True  # its KV cache goes into the prefix cache
    can_share = True  # it may use other sequences' KV caches, and they may ask for its own
    reserved_bytes = 0  # the most that its KV caches can take, if it lasts for more than a step
    is_finished = False

    def __init__(
        self, engine: Engine, tokens: Iterable[int], owner: Hashable = None, scoring: Scoring | None = None
    ) -> None:
        """Sequences share prefixes only if they have the same `owner`."""
        self.engine = engine
        self.tokens = array("i", tokens)
        self.owner = owner
        self.scoring = scoring
        self.needs_scores = scoring is not None  # until the whole prompt has been scored
        self.scores: Scores | None = None
        self.cache = KVCache()
        self.window_start = 0  # the place in `tokens` of the cache's first token
        self._hashes: list[int] = []

    @classmethod
    def advance(cls, sequences: list[Any]) -> None:
        """One step of these sequences, which are all of this class."""
        raise NotImplementedError

    @property
    def unread(self) -> int:
        """How many tokens are not in the cache."""
        return len(self.tokens) - self.window_start - self.cache.length

    @property
    def next_work(self) -> int:
        """For a single pass: how many tokens would take as long as its next step."""
        return self.unread

    @property
    def first_needed(self) -> int:
        """The first position in the window whose output is needed. Earlier ones only fill the cache."""
        return (
            self.scoring.first
            if self.scoring and self.needs_scores
            else len(self.tokens) - self.window_start - 1
        )

    def chunk(self, count: int, outputs: int = 0) -> Chunk:
        """The next `count` tokens. If they are all that will ever run, they need no pages."""
        first = self.window_start + self.cache.length
        needs_pages = self.rows or self.is_shared or self.cache.length
        return Chunk(
            self.cache if needs_pages else None, self.tokens[first : first + count].tolist(), outputs
        )

    def start(self, prefix: Prefix | None, length: int) -> None:
        """Takes its first `length` tokens from a cached text."""
        self.cache = self.engine.blocks.fork(prefix.cache, length) if prefix and length else KVCache()
        if self.scoring and self.needs_scores:
            self.scores = None
            if prefix and prefix.scores and (rows := length - self.scoring.first) > 0:
                self.add_scores(Scores._make(part[:rows] for part in prefix.scores))

    def add_scores(self, scores: Scores) -> None:
        if self.scores:
            scores = Scores._make(map(np.concatenate, zip(self.scores, scores, strict=True)))
        self.scores = scores

    def stop(self, prefix_cache: PrefixCache) -> None:
        """Gives up its pages."""
        self.share(prefix_cache)
        self.cache = KVCache()

    # Sharing prefixes. A text's scores can be shared too, so each of its scored blocks has a second key.

    def wanted_keys(self) -> list[Hashable]:
        """The keys of the longest prefix that it could take from another text."""
        hashes = self._block_hashes(len(self.tokens) - self.window_start - 1)
        unscored = self.first_needed // BLOCK
        return [*hashes[:unscored], *((hashed, self.scoring) for hashed in hashes[unscored:])]

    def offered_keys(self, length: int) -> list[Hashable]:
        """The keys by which others can find its first `length` tokens."""
        hashes = self._block_hashes(length)
        scored = hashes[self.scoring.first // BLOCK :] if self.scoring and not self.window_start else []
        return [*hashes, *((hashed, self.scoring) for hashed in scored)]

    def reusable_length(self, other: "Prefix | Sequence") -> int:
        """How many tokens it could take from a cached text, or from a sequence once that has run.

        A hash only finds the other text. This compares their tokens, so it is exact.
        """
        if other.owner != self.owner:
            return 0
        tokens = other.tokens if isinstance(other, Prefix) else other.tokens[other.window_start :]
        common = common_prefix_length(self.tokens[self.window_start :], tokens)
        length = min(common, self.first_needed)
        if self.needs_scores and other.scoring == self.scoring:
            scored = len(other.scores.logprobs) if isinstance(other, Prefix) and other.scores else common
            # Two scores are the same only if their targets, the next tokens, are too.
            length = max(length, min(common - 1, self.first_needed + scored))
        return length

    def share(self, prefix_cache: PrefixCache) -> None:
        """Offers what has been computed so far to other sequences."""
        length = min(self.cache.length, len(self.tokens) - self.window_start)  # a beam may have added more
        if self.is_shared and length >= BLOCK:
            tokens = self.tokens[self.window_start : self.window_start + length]
            cache = self.engine.blocks.fork(self.cache, length)
            prefix = Prefix(tokens, self.owner, self.offered_keys(length), cache)
            if self.scores and not self.window_start:
                prefix.scoring, prefix.scores = self.scoring, self.scores
            prefix_cache.store(prefix)

    def _block_hashes(self, length: int) -> list[int]:
        if self.can_share and (len(self._hashes) < length // BLOCK or self.window_start):
            self._hashes = block_hashes(self.tokens[self.window_start :], self.owner)
        return self._hashes[: length // BLOCK]


@dataclass(eq=False)
class _Queue:
    """What is left of one request."""

    later: Iterator[Sequence]  # those that have not been looked at yet
    interleaved: int  # how many of its first unfinished sequences must all keep going
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)  # oldest first; the interleaved ones, in turn
    is_paused: bool = False
    work: int = 0  # in tokens: the prompts that have been admitted, and the steps of its searches

    def has_waiting(self) -> bool:
        if not self.waiting and (sequence := next(self.later, None)):
            self.waiting.append(sequence)
        return bool(self.waiting)

    @property
    def n_places(self) -> int:
        """Its places in the batch: one for all its interleaved sequences, and one for each of the rest."""
        if not self.running or not self.running[0].rows:  # the sequences of one request are all of one kind
            return 0
        return 1 + max(0, len(self.running) - self.interleaved)

    @property
    def needs_place(self) -> bool:
        """Whether its next sequence would take one more place in the batch."""
        return bool(self.waiting[0].rows) and not 0 < len(self.running) < self.interleaved

    @property
    def indivisible_work(self) -> int:
        """In tokens, the work of its next step if that is a search's or a single pass, and else 0."""
        if not self.running or self.running[0].rows == 1:
            return 0
        if not self.running[0].rows:
            return sum(sequence.next_work for sequence in self.running)
        return _TOKENS_PER_SEARCH_ROW * sum(search.rows for search in self.running if search.unread <= 1)


@dataclass
class _Intake:
    """What one request brings to the step that is being planned."""

    tokens: int  # that are not in a KV cache yet
    own_bytes: int = 0  # of the new pages of sequences that finish in this step
    prefix_bytes: int = 0  # of the longest cached prefix that one of them will store again with its own text
    postponed: list[Sequence] = field(default_factory=list)


class Scheduler:
    """For one thread at a time. It is true while a step has something to do.

    Args:
        engine: The model's.
        prefill_tokens: How many tokens of prompts a step runs while others decode. It runs twice as many for
            a request that is alone and not decoding yet. Default: what suits the backend.
    """

    def __init__(self, engine: Engine, prefill_tokens: int | None = None) -> None:
        self._engine = engine
        self._backend = engine.backend
        self._prefix_cache = engine.prefix_cache if engine.keeps_prefixes else PrefixCache(engine.blocks)
        self._prefill_tokens = prefill_tokens or engine.backend.prefill_tokens
        self._queues: dict[Any, _Queue] = {}
        self._cache_budget = 0  # bytes; found out when two sequences first run together
        self._small_bytes = engine.blocks.bytes_for(engine.backend.config.context_length // 2)
        self._allowance = 0  # tokens of indivisible work that may run now. Below 0, it is a debt

    def __bool__(self) -> bool:
        return any(not queue.is_paused for queue in self._queues.values())

    @property
    def requests(self) -> list[Any]:
        """Those that have not finished."""
        return list(self._queues)

    @property
    def running(self) -> list[Any]:
        """Those that took part in the last step. If it raised, cancel them."""
        return [request for request, queue in self._queues.items() if queue.running and not queue.is_paused]

    def add(self, request: Hashable, sequences: Iterable[Sequence], interleaved: int = 1) -> None:
        """Queues some sequences.

        Args:
            request: Any name for them, to cancel or pause them by.
            sequences: They are taken as needed.
            interleaved: The caller reads this many of the first unfinished ones in turn, a token at a time.
        """
        self._engine.guard()
        queue = _Queue(iter(sequences), interleaved)
        if queue.has_waiting():
            self._queues[request] = queue

    def cancel(self, request: Hashable) -> None:
        """Drops whatever is left of a request."""
        if queue := self._queues.pop(request, None):
            for sequence in queue.running:
                sequence.stop(self._prefix_cache)

    def pause(self, request: Hashable, paused: bool = True) -> None:
        """Leaves a request out of the steps, or takes it back. A paused one is preempted first."""
        if queue := self._queues.get(request):
            queue.is_paused = paused

    def step(self) -> dict[Sequence, Any]:
        """Admits, prefills and advances sequences. Gives those that have advanced, with their requests."""
        queues = [queue for queue in self._queues.values() if not queue.is_paused]
        self._admit([queue for queue in queues if queue.has_waiting()])
        queues = self._take_turns(queues)
        decoding = self._share_rows(queues)
        is_alone = not decoding and len(queues) == 1
        prefilled = self._prefill(queues, budget=self._prefill_tokens * (2 if is_alone else 1))

        request_of = {one: request for request, queue in self._queues.items() for one in queue.running}
        advanced = {sequence: request_of[sequence] for sequence in decoding + prefilled}
        by_kind: dict[type[Sequence], list[Sequence]] = {}
        for sequence in advanced:
            sequence.needs_scores = False
            by_kind.setdefault(type(sequence), []).append(sequence)
        for kind, sequences in by_kind.items():
            kind.advance(sequences)

        for sequence in prefilled:
            if not sequence.is_finished:
                sequence.share(self._prefix_cache)
        if finished := [sequence for sequence in advanced if sequence.is_finished]:
            self._remove(finished)
        return advanced

    def _take_turns(self, queues: list[_Queue]) -> list[_Queue]:
        """The requests that take part in this step.

        A long prompt can be spread over many steps, but a step of 64 beams cannot, nor can a window that is
        classified. Such work gets the same allowance in each step as prompts do. A piece that is larger still
        runs whole, and the next piece then waits until later steps have paid off the excess.
        """
        costs = {queue: cost for queue in queues if (cost := queue.indivisible_work)}
        chosen = [queue for queue in queues if queue.running and queue not in costs]
        allowance = min(self._allowance, 0) + self._prefill_tokens if chosen else 2 * self._prefill_tokens
        for place, queue in enumerate(sorted(costs, key=lambda queue: queue.work)):
            if allowance < (costs[queue] if place else 1):
                break
            chosen.append(queue)
            allowance -= costs[queue]
            if queue.n_places:  # a single pass was counted when it was admitted
                queue.work += costs[queue]
        self._allowance = allowance
        return chosen

    def _share_rows(self, queues: list[_Queue]) -> list[Sequence]:
        """The sequences that are past their prompts, as many as a step has rows for.

        Each request gets one row, and then each gets a second, and so on until the rows run out.
        """
        ready = ([sequence for sequence in queue.running if sequence.unread <= 1] for queue in queues)
        in_turn = [sequence for turn in zip_longest(*ready) for sequence in turn if sequence]
        n_rows = max(self._backend.max_batch, len(queues))
        left_out = set([sequence for sequence in in_turn if sequence.rows][n_rows:])
        for queue in queues:  # of its interleaved sequences, those that were left out go first next time
            first = queue.running[: queue.interleaved]
            queue.running[: queue.interleaved] = sorted(first, key=lambda sequence: sequence not in left_out)
        return [sequence for sequence in in_turn if sequence not in left_out]

    def _admit(self, wanting: list[_Queue]) -> None:
        """Starts sequences, each time from the request that has the fewest places.

        If another sequence is about to compute a sequence's prefix, it is postponed, and in a later step it
        finds that prefix in the cache.
        """
        wanting = [queue for queue in wanting if not self._has_whole_batch(queue)]
        if not wanting:
            return
        blocks = self._engine.blocks
        computing: dict[Hashable, Sequence] = {}  # by the keys that they will offer
        for queue in self._queues.values():
            for sequence in queue.running:
                if sequence.unread > 1 and not queue.is_paused:
                    computing |= dict.fromkeys(sequence.offered_keys(len(sequence.tokens)), sequence)
        intakes = {queue: _Intake(sum(sequence.unread for sequence in queue.running)) for queue in wanting}

        while wanting:
            queue = min(wanting, key=lambda queue: (queue.n_places, not self._is_small(queue.waiting[0])))
            sequence, intake = queue.waiting[0], intakes[queue]
            keys = sequence.wanted_keys()
            prefix = self._prefix_cache.find(keys)
            cached = sequence.reusable_length(prefix) if prefix else 0
            leader = computing.get(keys[cached // BLOCK]) if cached // BLOCK < len(keys) else None

            if leader and sequence.reusable_length(leader) >= cached + BLOCK:
                if not leader.is_shared:  # it will now need pages, and a place in the prefix cache
                    intake.own_bytes += 0 if leader.cache.length else self._own_bytes(leader, 0)
                    intake.prefix_bytes = max(intake.prefix_bytes, blocks.bytes_for(leader.cache.length))
                leader.is_shared = self._prefix_cache.has_seen_sharing = True
                intake.postponed.append(queue.waiting.popleft())
            elif queue.running and self._has_enough(intake, self._own_bytes(sequence, cached)):
                wanting.remove(queue)
                continue
            elif self._make_room(queue, sequence):
                queue.running.append(queue.waiting.popleft())
                sequence.start(prefix, cached)
                queue.work += sequence.unread
                intake.tokens += sequence.unread
                intake.own_bytes += self._own_bytes(sequence, cached) if cached else 0
                if sequence.unread > 1:
                    computing |= dict.fromkeys(sequence.offered_keys(len(sequence.tokens)), sequence)
            else:  # the batch is full, but single passes and interleaved sequences need no place in it
                wanting = [other for other in wanting if other is not queue and not other.needs_place]
                continue
            # A later sequence must not overtake an interleaved one, or it might take that one's place.
            is_held_up = len(intake.postponed) == (1 if queue.interleaved > 1 else _MOST_POSTPONED)
            if is_held_up or self._has_whole_batch(queue) or not queue.has_waiting():
                wanting.remove(queue)
        for queue, intake in intakes.items():
            queue.waiting.extendleft(reversed(intake.postponed))

    def _has_whole_batch(self, queue: _Queue) -> bool:
        """Whether one more of its sequences would take more rows than a batch has."""
        rows = queue.running[0].rows if queue.running else 0
        return (len(queue.running) + 1) * rows > self._backend.max_batch

    def _own_bytes(self, sequence: Sequence, cached: int) -> int:
        """The new pages of a sequence that finishes in one step. Others have reserved theirs."""
        shared = cached - cached % self._backend.page_size
        return 0 if sequence.rows else self._engine.blocks.bytes_for(len(sequence.tokens) - shared)

    def _has_enough(self, intake: _Intake, next_bytes: int) -> bool:
        """A step takes no more pages than the prefix cache holds, so what it stores is there for the next."""
        has_pages = intake.prefix_bytes + intake.own_bytes + next_bytes <= self._prefix_cache.max_bytes
        return intake.tokens >= 2 * self._prefill_tokens or not has_pages

    def _make_room(self, queue: _Queue, sequence: Sequence) -> bool:
        """Preempts sequences of larger or paused requests, if need be. Says whether there is room now."""
        while sequence.rows and not self._has_room(queue):
            holders = (queue for queue in self._queues.values() if queue.n_places)
            largest = max(holders, key=lambda queue: (queue.is_paused, queue.n_places))
            if not largest.is_paused and largest.n_places <= queue.n_places + 1:
                return not queue.running and self._has_spare_place(sequence)
            largest.waiting.appendleft(largest.running.pop())
            largest.waiting[0].stop(self._prefix_cache)
        return True

    def _is_small(self, sequence: Sequence) -> bool:
        """Whether it will never fill more than half a window, and so will soon be done."""
        return sequence.reserved_bytes <= self._small_bytes

    def _has_spare_place(self, sequence: Sequence) -> bool:
        """A few small sequences may join a full batch, so that they need not wait for large ones to end."""
        running = [other for queue in self._queues.values() if queue.n_places for other in queue.running]
        return self._is_small(sequence) and sum(map(self._is_small, running)) < self._backend.max_batch // 8

    def _has_room(self, queue: _Queue) -> bool:
        """Whether the batch has memory for a request's next sequence, and a place if it needs one."""
        holders = [holder for holder in self._queues.values() if holder.n_places]
        if not holders:
            return True
        self._cache_budget = self._cache_budget or self._engine.blocks.available_bytes() // 2
        reserved = sum(sequence.reserved_bytes for holder in holders for sequence in holder.running)
        has_memory = reserved + queue.waiting[0].reserved_bytes <= self._cache_budget
        is_full = sum(holder.n_places for holder in holders) >= self._backend.max_batch
        return has_memory and not (is_full and queue.needs_place)

    def _prefill(self, queues: list[_Queue], budget: int) -> list[Sequence]:
        """Runs about `budget` tokens of prompts, and gives the sequences whose prompts are done."""
        order = {
            sequence: (queue.work, sequence.unread > self._prefill_tokens and sequence.rows > 0)
            for queue in queues
            for sequence in queue.running
            if sequence.unread > 1
        }
        chunks = []
        scored: dict[Hashable, list[tuple[Sequence, int]]] = {}  # by their `top` and `groups`
        done = []
        for sequence in sorted(order, key=order.__getitem__):  # small requests first, and then short prompts
            if budget <= 0:
                break
            count = min(budget, sequence.unread - 1) if sequence.rows else sequence.unread - 1
            budget -= count
            if is_whole := count == sequence.unread - 1:
                done.append(sequence)
            if sequence.scoring and sequence.needs_scores:
                scored.setdefault(sequence.scoring[1:], []).append((sequence, count))
            elif not (is_whole and sequence.has_last_pass):
                chunks.append(sequence.chunk(count))
            # Otherwise `advance` takes the rest of the prompt along, which saves one reading of the weights.
        if chunks:
            with self._engine.blocks.appending(chunks):
                self._backend.logits(chunks)
        for alike in scored.values():
            self._score(alike)
        return done

    def _score(self, counts: list[tuple[Any, int]]) -> None:
        """Runs so many tokens of each sequence, and gives it the scores of the tokens that follow them."""
        chunks = []
        targets: list[int] = []
        for sequence, count in counts:
            end = sequence.cache.length + count
            first = min(end, max(sequence.cache.length, sequence.scoring.first))
            chunks.append(sequence.chunk(count, outputs=end - first))
            targets += sequence.tokens[first + 1 : end + 1]
        _, top, groups = counts[0][0].scoring
        members = groups.members if groups else np.zeros((0, self._backend.config.n_outputs), np.float32)
        check_token_ids(targets, self._backend.config.n_outputs)
        with self._engine.blocks.appending(chunks):
            scores = self._backend.logprobs(chunks, targets, top, members)
        row = 0
        for (sequence, _), chunk in zip(counts, chunks, strict=True):
            sequence.add_scores(Scores._make([part[row : row + chunk.outputs] for part in scores]))
            row += chunk.outputs

    def _remove(self, finished: list[Sequence]) -> None:
        for sequence in finished:
            sequence.stop(self._prefix_cache)
        for request, queue in list(self._queues.items()):
            queue.running = [sequence for sequence in queue.running if not sequence.is_finished]
            if not queue.running and not queue.has_waiting():
                del self._queues[request]
        if not self._queues:
            self._engine.blocks.shrink(self._prefix_cache)
