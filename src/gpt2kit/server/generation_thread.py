"""Continuous batching for the server: one thread steps the scheduler, and requests come and go by queue."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import NamedTuple

from gpt2kit.generation.scheduler import Scheduler
from gpt2kit.generation.sequence import Logprob, SequenceState
from gpt2kit.generation.speculative import SpeculativeDecoder

_PREFILL_CHUNK = 128  # prompt tokens in one step, so that running streams keep their pace
# Waking the event loop and the client takes a core from the engine, so tokens are flushed in groups.
# The more streams there are, the more a flush costs, and the longer the interval to the next.
_MIN_FLUSH_SECONDS = 0.04
_MAX_FLUSH_SECONDS = 0.2
_FLUSH_SECONDS_PER_STREAM = 0.008


class Delta(NamedTuple):
    """What one choice has gained since its last delta."""

    choice: int
    text: str
    tokens: list[int]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob] | None
    finish_reason: str | None


@dataclass(eq=False)
class GenerationRequest:
    """Each of `factories` makes one choice's sequence afresh, the same every time."""

    factories: list[Callable[[], SequenceState]]
    stream: bool  # if not, a choice has one delta, when it has finished
    outputs: asyncio.Queue[list[Delta] | Exception] = field(default_factory=asyncio.Queue)


@dataclass(eq=False)
class _Choice:
    request: GenerationRequest
    index: int
    scheduler: Scheduler
    sent: int = 0  # tokens


class GenerationThread:
    """Runs all requests in one batch. Its methods are for the event loop."""

    def __init__(self, decoder: SpeculativeDecoder) -> None:
        self._new_scheduler = partial(Scheduler, decoder, _PREFILL_CHUNK)
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # The rest is the thread's alone, once it has started.
        self._scheduler = self._new_scheduler()
        self._retries: list[Scheduler] = []
        self._choices: dict[SequenceState, _Choice] = {}
        self._next_flush = 0.0

    def warm_up(self, sequences: Iterable[SequenceState]) -> None:
        """Runs each sequence to its end, before the thread starts."""
        for sequence in sequences:
            self._scheduler.add(sequence)
            while self._scheduler:
                self._scheduler.step()

    @contextmanager
    def started(self) -> Iterator[None]:
        """Runs the thread until the block is left."""
        self._loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, name="gpt2kit-generation", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._commands.put(None)
            thread.join()

    @contextmanager
    def running(self, request: GenerationRequest) -> Iterator[None]:
        """Adds the request to the batch. Leaving the block cancels whatever is left of it."""
        self._commands.put(partial(self._add, request))
        try:
            yield
        finally:
            self._commands.put(partial(self._cancel, request))

    def _run(self) -> None:
        while True:
            while not self._choices or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                command()
            self._retries = [scheduler for scheduler in self._retries if scheduler]
            for scheduler in self._retries or [self._scheduler]:
                try:
                    self._flush(scheduler.step())
                except Exception as error:
                    self._recover(scheduler, error)

    def _add(self, request: GenerationRequest) -> None:
        for index in range(len(request.factories)):
            self._start(_Choice(request, index, self._scheduler))

    def _start(self, choice: _Choice) -> None:
        sequence = choice.request.factories[choice.index]()
        self._choices[sequence] = choice
        choice.scheduler.add(sequence)

    def _cancel(self, request: GenerationRequest) -> None:
        for sequence in [sequence for sequence, choice in self._choices.items() if choice.request is request]:
            self._choices.pop(sequence).scheduler.cancel(sequence)

    def _recover(self, scheduler: Scheduler, error: Exception) -> None:
        """A failed step does not say whose fault it was, so its sequences start again, each alone.

        They repeat themselves token for token, and only the one that fails by itself gets the error.
        """
        suspects = list(scheduler.running or scheduler.waiting)
        requests = {self._choices[sequence].request for sequence in suspects}
        if len(requests) == 1:
            (request,) = requests
            self._cancel(request)
            self._loop.call_soon_threadsafe(request.outputs.put_nowait, error)
            return
        for sequence in suspects:
            scheduler.cancel(sequence)
            choice = self._choices.pop(sequence)
            choice.scheduler = self._new_scheduler()
            self._retries.append(choice.scheduler)
            self._start(choice)

    def _flush(self, advanced: list[SequenceState]) -> None:
        """A choice's first and last tokens go at once; the others wait until a flush is due."""
        is_due = monotonic() >= self._next_flush
        if is_due:
            interval = max(_MIN_FLUSH_SECONDS, _FLUSH_SECONDS_PER_STREAM * len(advanced))
            self._next_flush = monotonic() + min(interval, _MAX_FLUSH_SECONDS)
        deltas: dict[GenerationRequest, list[Delta]] = {}
        for sequence in advanced:
            choice = self._choices[sequence]
            has_unsent = choice.request.stream and len(sequence.pieces) > choice.sent
            if sequence.finish_reason or (has_unsent and (is_due or not choice.sent)):
                deltas.setdefault(choice.request, []).append(_delta(sequence, choice))
                choice.sent = len(sequence.pieces)
            if sequence.finish_reason:
                del self._choices[sequence]
        if deltas:
            self._loop.call_soon_threadsafe(_deliver, deltas)


def _delta(sequence: SequenceState, choice: _Choice) -> Delta:
    return Delta(
        choice=choice.index,
        text="".join(sequence.pieces[choice.sent :]),
        tokens=sequence.tokens[sequence.prompt_length + choice.sent :].tolist(),
        logprobs=sequence.logprobs[choice.sent :],
        prompt_logprobs=sequence.prompt_logprobs,
        finish_reason=sequence.finish_reason,
    )


def _deliver(deltas: dict[GenerationRequest, list[Delta]]) -> None:
    for request, own in deltas.items():
        request.outputs.put_nowait(own)
