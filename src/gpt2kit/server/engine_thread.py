"""Continuous batching for the server. No other file of the server uses the scheduler.

One thread steps the scheduler for all requests. The event loop sends it commands through a queue, and it
wakes the event loop through each request's `Job`, so nothing here needs a lock.
"""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from time import monotonic
from typing import Any

from gpt2kit.engine.scheduler import Engine, Scheduler, Sequence
from gpt2kit.server.responses import ApiError, server_failure

PREFILL_CHUNK = 128  # prompt tokens in one step, so that running streams keep their pace
# Waking the event loop and the client takes a core from the engine, so tokens are flushed in groups.
# The more streams there are, the more a flush costs, and the longer the interval to the next.
_MIN_FLUSH_SECONDS = 0.04
_MAX_FLUSH_SECONDS = 0.2
_FLUSH_SECONDS_PER_STREAM = 0.008
_MAX_UNREAD_FLUSHES = 8  # backpressure: a stream that is this far ahead of its client is paused


class Job:
    """One request's work for the engine. A subclass says what to run, and keeps the results."""

    is_streamed = False  # it is woken at every flush, and not only when `record` asks
    interleaved = 1  # as for `Scheduler.add`

    def __init__(self) -> None:
        # Holds None for news, an error, or a function that resumes a paused job when the reader reaches it.
        self.inbox: asyncio.Queue[Exception | Callable[[], None] | None] = asyncio.Queue()

    def sequences(self) -> Iterable[Sequence]:
        """What to run. After a failed step it is called again, for new sequences with the same results."""
        raise NotImplementedError

    def record(self, sequence: Any) -> bool:
        """Keeps what a step gave to a sequence, and says whether the event loop should hear of it at once."""
        raise NotImplementedError

    async def wait(self) -> None:
        """For the event loop: returns when more may have been recorded."""
        message = await self.inbox.get()
        if isinstance(message, Exception):
            raise message
        if message:
            message()


class EngineThread:
    """Runs all jobs on one scheduler. Its public methods are for the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._new_scheduler = partial(Scheduler, engine, prefill_tokens=PREFILL_CHUNK)
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        # The rest is the thread's alone.
        # The first scheduler runs the batch. Each of the others retries one job of a failed step.
        self._schedulers = [self._new_scheduler()]
        self._jobs: set[Job] = set()
        self._next_flush = 0.0

    @property
    def is_alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """Runs the thread for as long as the application runs."""
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="gpt2kit-engine", daemon=True)
        self._thread.start()
        try:
            yield
        finally:
            self._commands.put(None)
            self._thread.join()

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Adds the job to the batch. Leaving the block cancels whatever is left of it."""
        if not self.is_alive:
            raise ApiError(503, "the server can no longer run its model: restart it")
        self._commands.put(partial(self._add, job))
        try:
            yield
        finally:
            self._commands.put(partial(self._remove, job))

    def _run(self) -> None:
        while True:
            try:
                while not any(self._schedulers) or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    command()
                self._schedulers[1:] = [retry for retry in self._schedulers[1:] if retry.requests]
                for scheduler in filter(None, self._schedulers.copy()):
                    self._step(scheduler)
            except Exception as error:
                self._reset(error)

    def _add(self, job: Job, scheduler: int = 0) -> None:
        self._jobs.add(job)
        self._schedulers[scheduler].add(job, job.sequences(), job.interleaved)

    def _remove(self, job: Job) -> None:
        for scheduler in self._schedulers:
            scheduler.cancel(job)
        self._jobs.discard(job)

    def _pause(self, job: Job, paused: bool) -> None:
        for scheduler in self._schedulers:
            scheduler.pause(job, paused)

    def _send(self, jobs: Iterable[Job], message: Exception | Callable[[], None] | None = None) -> None:
        def deliver(receivers: list[Job]) -> None:
            for job in receivers:
                job.inbox.put_nowait(message)

        self._loop.call_soon_threadsafe(deliver, list(jobs))

    def _step(self, scheduler: Scheduler) -> None:
        try:
            advanced = scheduler.step()
        except Exception as error:
            self._retry_separately(scheduler, error)
        else:
            self._flush(advanced)

    def _retry_separately(self, scheduler: Scheduler, error: Exception) -> None:
        """A failed step does not say whose fault it was, so its jobs start again, each alone.

        They repeat themselves token for token, and only the one that fails by itself gets the error.
        """
        suspects = scheduler.running or scheduler.requests
        for job in suspects:
            self._remove(job)
            if len(suspects) == 1:
                self._send([job], error)
            else:
                self._schedulers.append(self._new_scheduler())
                self._add(job, scheduler=-1)

    def _reset(self, error: Exception) -> None:
        """After a fault outside a step, no scheduler can be trusted: all their jobs fail."""
        self._send(self._jobs, server_failure(error))
        self._jobs.clear()
        self._schedulers = [self._new_scheduler()]

    def _flush(self, advanced: dict[Sequence, Job]) -> None:
        is_due = monotonic() >= self._next_flush
        if is_due:
            interval = max(_MIN_FLUSH_SECONDS, _FLUSH_SECONDS_PER_STREAM * len(advanced))
            self._next_flush = monotonic() + min(interval, _MAX_FLUSH_SECONDS)
        woken = set()
        for sequence, job in advanced.items():
            if job.record(sequence) or (is_due and job.is_streamed):
                woken.add(job)
        if woken:
            self._send(woken)
        for job in woken:
            if job.inbox.qsize() >= _MAX_UNREAD_FLUSHES:
                self._pause(job, True)
                self._send([job], partial(self._commands.put, partial(self._pause, job, False)))
