"""The one generation loop, with continuous batching: requests may join and leave between any two steps.

Requests share the batch fairly. The one with the fewest running sequences is admitted and prefilled first,
and when the batch is full it preempts a sequence of the largest. That sequence waits, and later computes
again what the prefix cache has not kept. None of this changes a text.
"""

from collections import deque
from dataclasses import dataclass, field

from gpt2kit.engines.prefix_cache import Owner, PrefixCache
from gpt2kit.engines.protocol import Engine
from gpt2kit.generation.beam_search import BeamSearch
from gpt2kit.generation.choices import ChoiceSearch
from gpt2kit.generation.multi_step import MultiStepDecoder
from gpt2kit.generation.prefill import PromptState
from gpt2kit.generation.request import Output, Request
from gpt2kit.generation.search import Search, advance_searches
from gpt2kit.generation.sequence import SequenceState
from gpt2kit.generation.speculative import SpeculativeDecoder

PREFILL_TOKENS = 1024


@dataclass
class _Queue:
    """What is left of one request."""

    waiting: deque[PromptState]
    running: list[PromptState] = field(default_factory=list)  # oldest first
    is_paused: bool = False


def _states(engine: Engine, request: Request) -> list[PromptState]:
    options = request.options
    outputs = request.outputs
    if not options.choices and options.num_beams == 1:
        return [SequenceState(engine, output) for output in outputs]
    search = ChoiceSearch if options.choices else BeamSearch
    count = options.n_sequences
    return [search(engine, outputs[first : first + count]) for first in range(0, len(outputs), count)]


class Scheduler:
    """For one thread at a time. It is true while a step has something to do.

    Args:
        decoder: Has the engine.
        prefix_cache: Where prompts find what others have computed.
        prefill_tokens: The most tokens of prompts in one step, or half the most if nothing is decoding.
    """

    def __init__(
        self, decoder: SpeculativeDecoder, prefix_cache: PrefixCache, prefill_tokens: int = PREFILL_TOKENS
    ) -> None:
        self._decoder = decoder
        self._engine = decoder.engine
        self._multi_step = MultiStepDecoder(decoder.engine)
        self._prefix_cache = prefix_cache
        self._prefill_tokens = prefill_tokens
        self._queues: dict[Request, _Queue] = {}
        self._cache_budget = 0  # bytes; found out when two sequences first run together

    def __bool__(self) -> bool:
        return any(not queue.is_paused for queue in self._queues.values())

    @property
    def requests(self) -> list[Request]:
        """Those that have not finished."""
        return list(self._queues)

    @property
    def running(self) -> list[Request]:
        """Those that took part in the last step. If it raised, cancel them."""
        return [request for request, queue in self._queues.items() if queue.running and not queue.is_paused]

    def add(self, request: Request) -> None:
        """Queues a request. Its outputs fill as `step` is called."""
        if request.outputs:
            self._queues[request] = _Queue(deque(_states(self._engine, request)))

    def cancel(self, request: Request) -> None:
        """Drops whatever is left of a request."""
        if queue := self._queues.pop(request, None):
            for state in queue.running:
                state.stop(self._prefix_cache)

    def pause(self, request: Request, paused: bool = True) -> None:
        """Leaves a request out of the steps, or takes it back. A paused one is preempted first."""
        if queue := self._queues.get(request):
            queue.is_paused = paused

    def step(self) -> list[Output]:
        """Prefills prompts and decodes. Gives the outputs that may have new tokens or have finished."""
        queues = [queue for queue in self._queues.values() if not queue.is_paused]
        self._admit(queues)
        queues.sort(key=lambda queue: len(queue.running))
        batch = self._start([state for queue in queues for state in queue.running])
        decoding = [state for state in batch if state.unread <= 1]
        prefilled = self._prefill([state for state in batch if state.unread > 1], bool(decoding))
        self._decode(decoding + prefilled)

        for state in prefilled:
            if not state.is_finished:
                state.share(self._prefix_cache)
        outputs = []
        for state in decoding + prefilled:
            if state.is_finished:
                self._remove(state)
            if state.is_finished or isinstance(state, SequenceState):
                outputs += state.outputs
        return outputs

    def _admit(self, queues: list[_Queue]) -> None:
        """Moves sequences into the batch, each time from the request that has the fewest there."""
        while wanting := [queue for queue in queues if queue.waiting and not self._has_whole_batch(queue)]:
            smallest = min(wanting, key=lambda queue: len(queue.running))
            if self._has_room(smallest.waiting[0]):
                smallest.running.append(smallest.waiting.popleft())
                continue
            holders = (queue for queue in self._queues.values() if queue.running)
            largest = max(holders, key=lambda queue: (queue.is_paused, len(queue.running)))
            if not largest.is_paused and len(largest.running) <= len(smallest.running) + 1:
                return
            largest.waiting.appendleft(largest.running.pop())
            largest.waiting[0].stop(self._prefix_cache)

    def _has_whole_batch(self, queue: _Queue) -> bool:
        return bool(queue.running) and len(queue.running) * queue.running[0].rows >= self._engine.max_batch

    def _has_room(self, state: PromptState) -> bool:
        reserved = [other.reserved_bytes for queue in self._queues.values() for other in queue.running]
        if not reserved:
            return True
        self._cache_budget = self._cache_budget or self._engine.available_bytes() // 2
        has_memory = sum(reserved) + state.reserved_bytes <= self._cache_budget
        return has_memory and len(reserved) < self._engine.max_batch

    def _start(self, admitted: list[PromptState]) -> list[PromptState]:
        """Gives those that have a KV cache now. The others wait for an earlier one to run their prefix."""
        if all(state.is_started for state in admitted):
            return admitted
        prefilling: list[tuple[bytes, Owner]] = []
        for state in admitted:
            if not state.is_started:
                match = state.find_prefix(self._prefix_cache)
                if self._prefix_cache.should_wait(state.packed(), match, prefilling, state.request.owner):
                    continue
                state.start(self._prefix_cache, match)
            if state.unread > 1:
                prefilling.append((state.packed(), state.request.owner))
        return [state for state in admitted if state.is_started]

    def _prefill(self, states: list[PromptState], is_decoding: bool) -> list[PromptState]:
        """Runs a step's worth of prompts, in chunks. Gives those that can decode now."""
        if not states:
            return []
        budget = self._prefill_tokens if is_decoding else 2 * self._prefill_tokens
        runs = []
        ready = []
        for state in sorted(states, key=self._prefill_order):
            count = min(budget, state.unread - 1)
            is_whole = count == state.unread - 1
            if state.needs_scoring:
                state.prefill_and_score(count)
            elif not is_whole or not state.options.max_new_tokens:
                runs.append(state.prefill(count))
            # Otherwise the decoding pass takes the rest of the prompt along, which saves reading the weights.
            if is_whole:
                ready.append(state)
            budget -= count
            if not budget:
                break
        if runs:
            self._engine.logits(runs)
        return ready

    def _prefill_order(self, state: PromptState) -> tuple[int, bool]:
        """Small requests first, and then short prompts."""
        return len(self._queues[state.request].running), state.unread > self._prefill_tokens

    def _decode(self, states: list[PromptState]) -> None:
        sequences = []
        searches = []
        for state in states:
            if not state.options.max_new_tokens:
                for output in state.outputs:
                    output.finish_reason = "length"
            elif isinstance(state, SequenceState):
                sequences.append(state)
            elif isinstance(state, Search):
                searches.append(state)
        if sequences and not self._multi_step.advance(sequences):
            self._decoder.advance(sequences)
        for sequence in sequences:
            sequence.publish()
        advance_searches(self._engine, searches)

    def _remove(self, state: PromptState) -> None:
        queue = self._queues[state.request]
        queue.running.remove(state)
        if not queue.running and not queue.waiting:
            del self._queues[state.request]
        state.stop(self._prefix_cache)
