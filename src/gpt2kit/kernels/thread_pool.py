"""The threads that run a job's steps, one step at a time.

The calling thread leads: it deals a step's tasks out in equal ranges, works, and waits until all
are done. Whoever finishes takes tasks from the end of another's range, so a thread that is asleep
or has lost its core holds up nothing but the task in its hands. Numba's own threading layers are
not used, so it makes no difference which one is installed, or what torch does with it.
"""

import os
import threading
from functools import cache
from typing import Any

import numpy as np

from gpt2kit.kernels import records as r
from gpt2kit.kernels import simd as v
from gpt2kit.kernels.attention import attend
from gpt2kit.kernels.compiler import entry_point, kernel
from gpt2kit.kernels.linear import project, projection_tasks
from gpt2kit.kernels.logits import choose, narrow, rescore, summarise
from gpt2kit.kernels.maths import Pointer
from gpt2kit.kernels.norm import ROWS_PER_TASK, embed, gather, prepare
from gpt2kit.system.memory import aligned_zeros

# The board that threads share. Words that different threads write lie 128 bytes apart.
_APART = 16
_JOB, _STEP, _DONE, _RANGES = 0, 1, _APART, 2 * _APART
_END = 1 << 32  # a range is `next + end * _END`

_PATIENCE = 8_000  # looks at the board, about 0.2 ms, before offering the core to others
_DOZE = 40_000  # looks with no job, before a worker goes to sleep


@kernel
def _rows(job: Any, step: Any) -> int:
    return job.outputs if step.outputs_only else job.rows


@kernel
def _count_tasks(job: Any, step: Any) -> int:
    if step.operation == r.PROJECT:
        return projection_tasks(step, _rows(job, step))
    if step.operation == r.PREPARE:
        return (_rows(job, step) + ROWS_PER_TASK - 1) // ROWS_PER_TASK
    if step.operation == r.ATTEND:
        return job.n_runs * step.heads
    if step.operation == r.EMBED:
        return job.n_runs
    return 1 if step.operation == r.GATHER else job.outputs


@kernel
def _claim(board: Pointer, thread: int, threads: int) -> int:
    """A task that is now this thread's, or -1."""
    for offset in range(threads):
        place = board + _RANGES + _APART * ((thread + offset) % threads)
        while True:
            tasks = v.atomic_load(place)
            first, end = tasks & (_END - 1), tasks // _END
            if first >= end:
                break
            left, task = (tasks - _END, end - 1) if offset else (tasks + 1, first)
            if v.compare_and_swap(place, tasks, left):
                return task
    return -1


@entry_point
def _work(board_address: int, thread: int, threads: int, job_address: int) -> None:
    """Thread 0 runs the job and returns. The others help with any job, and return when none comes."""
    board = v.longs(board_address)
    next_step = dealt = finished = idle = 0
    if thread == 0:
        v.atomic_store(board + _DONE, 0)
        v.atomic_store(board + _JOB, job_address)

    while True:
        task = _claim(board, thread, threads)
        if task >= 0:
            job, step = r.job_at(board[_JOB]), r.step_at(board[_STEP])
            scratch = job.scratch + thread * job.scratch_bytes
            if step.operation == r.PROJECT:
                project(step, task, _rows(job, step), scratch)
            elif step.operation == r.PREPARE:
                prepare(step, task, _rows(job, step), scratch)
            elif step.operation == r.ATTEND:
                attend(job, step, task, scratch)
            elif step.operation == r.EMBED:
                embed(job, step, task)
            elif step.operation == r.GATHER:
                gather(job, step)
            elif step.operation == r.NARROW:
                narrow(job, step, task, scratch)
            elif step.operation == r.RESCORE:
                rescore(job, step, task)
            elif step.operation == r.CHOOSE:
                choose(job, step, task, scratch)
            else:
                summarise(job, step, task, scratch)
            finished, idle = finished + 1, 0
        elif finished:
            v.atomic_add(board + _DONE, finished)
            finished = 0
        elif thread == 0 and v.atomic_load(board + _DONE) == dealt:
            job = r.job_at(job_address)
            if next_step == job.n_steps:
                v.atomic_store(board + _JOB, 0)
                return
            board[_STEP] = job.steps + next_step * r.STEP_BYTES
            tasks = _count_tasks(job, r.step_at(board[_STEP]))
            next_step, dealt, idle = next_step + 1, dealt + tasks, 0
            for other in range(threads):
                start, end = -(-tasks * other // threads), -(-tasks * (other + 1) // threads)
                if start < end:
                    v.atomic_store(board + _RANGES + _APART * other, start + end * _END)
        else:
            idle += 1
            if idle % _PATIENCE == 0:
                v.yield_core()
                if idle >= _DOZE and not v.atomic_load(board + _JOB):
                    return
            v.pause()


class Team:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._board = aligned_zeros(_RANGES + _APART * threads, np.int64)
        self._address = self._board.ctypes.data
        self._turn = threading.Lock()
        self._alarms = [threading.Lock() for _ in range(1, threads)]
        no_steps = np.zeros(1, r.JOB)
        _work(self._address, 0, threads, no_steps.ctypes.data)  # compiles here, where Ctrl-C can reach it
        for thread, alarm in enumerate(self._alarms, 1):
            alarm.acquire()
            threading.Thread(target=self._help, args=(thread, alarm), name="gpt2kit", daemon=True).start()

    def _help(self, thread: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            _work(self._address, thread, self._threads, 0)

    def run(self, job_address: int) -> None:
        with self._turn:
            for alarm in self._alarms:
                if alarm.locked():
                    alarm.release()
            _work(self._address, 0, self._threads, job_address)


# Engines share a team, so that two models in one process take turns on the cores.
team_of = cache(Team)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team_of.cache_clear)  # threads do not survive a fork
