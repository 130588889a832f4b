"""The thread that owns the batch, and what passes between it and the event loop."""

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
from gpt2kit.generation.sequence import Logprob, Sequence
from gpt2kit.generation.speculative import SpeculativeDecoder

_PROMPT_ROWS = 128  # of prompts in one step, so that running streams keep their pace
# Waking the event loop and the client takes a core from the engine, so tokens travel in bunches.
# The more streams there are, the more a bunch costs, and the longer the gap to the next.
_LEAST_GAP, _GAP_PER_STREAM, _MOST_GAP = 0.04, 0.008, 0.2  # seconds


class Update(NamedTuple):
    """What one choice has gained since its last update."""

    choice: int
    text: str
    tokens: list[int]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob] | None
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    """One request. Each of `starts` makes a choice's sequence afresh, the same every time."""

    starts: list[Callable[[], Sequence]]
    streams: bool  # if not, a choice has one update, when it has finished
    news: asyncio.Queue[list[Update] | Exception] = field(default_factory=asyncio.Queue)


@dataclass(eq=False)
class _Choice:
    job: Job
    index: int
    batch: Scheduler
    sent: int = 0  # pieces


class GenerationThread:
    def __init__(self, decoder: SpeculativeDecoder) -> None:
        self._decoder = decoder
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # The rest is the thread's alone, once it has started.
        self._batch = Scheduler(decoder, prompt_rows=_PROMPT_ROWS)
        self._retries: list[Scheduler] = []
        self._choices: dict[Sequence, _Choice] = {}
        self._next_send = 0.0

    def rehearse(self, sequences: Iterable[Sequence]) -> None:
        """Runs each to its end, before the thread starts."""
        for sequence in sequences:
            self._batch.add(sequence)
            while self._batch:
                self._batch.step()

    @contextmanager
    def started(self) -> Iterator[None]:
        self._loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._work, name="gpt2kit-batch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            thread.join()

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """On leaving, whatever is left of the job leaves the batch."""
        self._inbox.put(partial(self._add, job))
        try:
            yield
        finally:
            self._inbox.put(partial(self._cancel, job))

    def _work(self) -> None:
        while True:
            while not self._choices or not self._inbox.empty():
                if (command := self._inbox.get()) is None:
                    return
                command()
            self._retries = [batch for batch in self._retries if batch]
            for batch in self._retries or [self._batch]:
                try:
                    self._send(batch.step())
                except Exception as error:
                    self._recover(batch, error)

    def _add(self, job: Job) -> None:
        for index in range(len(job.starts)):
            self._start(_Choice(job, index, self._batch))

    def _start(self, choice: _Choice) -> None:
        sequence = choice.job.starts[choice.index]()
        self._choices[sequence] = choice
        choice.batch.add(sequence)

    def _cancel(self, job: Job) -> None:
        for sequence in [sequence for sequence, choice in self._choices.items() if choice.job is job]:
            self._choices.pop(sequence).batch.cancel(sequence)

    def _recover(self, batch: Scheduler, error: Exception) -> None:
        """A failed step does not say whose fault it was, so its sequences start again, each alone.

        They repeat themselves token for token, and only the one that fails by itself gets the error.
        """
        suspects = list(batch.running or batch.waiting)
        jobs = {self._choices[sequence].job for sequence in suspects}
        if len(jobs) == 1:
            (job,) = jobs
            self._cancel(job)
            self._loop.call_soon_threadsafe(job.news.put_nowait, error)
            return
        for sequence in suspects:
            batch.cancel(sequence)
            choice = self._choices.pop(sequence)
            choice.batch = Scheduler(self._decoder, prompt_rows=_PROMPT_ROWS)
            self._retries.append(choice.batch)
            self._start(choice)

    def _send(self, advanced: list[Sequence]) -> None:
        """First and last tokens go at once; the others wait for the next bunch."""
        is_due = (now := monotonic()) >= self._next_send
        if is_due:
            self._next_send = now + min(max(_LEAST_GAP, _GAP_PER_STREAM * len(advanced)), _MOST_GAP)
        news: dict[Job, list[Update]] = {}
        for sequence in advanced:
            choice = self._choices[sequence]
            if sequence.finish_reason:
                del self._choices[sequence]
            elif not (
                choice.job.streams and (is_due or not choice.sent) and len(sequence.pieces) > choice.sent
            ):
                continue
            news.setdefault(choice.job, []).append(_update(sequence, choice))
            choice.sent = len(sequence.pieces)
        if news:
            self._loop.call_soon_threadsafe(_deliver, news)


def _update(sequence: Sequence, choice: _Choice) -> Update:
    return Update(
        choice.index,
        "".join(sequence.pieces[choice.sent :]),
        sequence.tokens[sequence.prompt_length + choice.sent :].tolist(),
        sequence.logprobs[choice.sent :],
        sequence.prompt_logprobs,
        sequence.finish_reason,
    )


def _deliver(news: dict[Job, list[Update]]) -> None:
    for job, updates in news.items():
        job.news.put_nowait(updates)
