"""Locks that are safe across `os.fork`, which multiprocessing and PyTorch's data loaders call.

A forked child has only the thread that forked. A lock that another thread held would stay locked for
ever, and what it guards would stay half changed. So a fork first takes every lock, and both processes
then release them.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from threading import RLock
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_FIRST_TIMEOUT_SECONDS = 0.01

_locks: WeakSet[RLock] = WeakSet()
_registry_lock = RLock()  # guards `_locks`
_held_for_fork: list[ExitStack] = []


def fork_safe_lock() -> RLock:
    """A reentrant lock that no other thread holds at a fork. Hold it for a step of work, not while idle."""
    lock = RLock()
    hold_across_fork(lock)
    return lock


def hold_across_fork(lock: RLock) -> None:
    """Make every fork wait for `lock`, which may be another library's."""
    with _registry_lock:
        _locks.add(lock)


class fork_safe_cached_property(functools.cached_property[T]):  # noqa: TID251
    """A `cached_property` that no other thread is computing at a fork.

    A child would hang on the lock that Python 3.11's own holds, or on that of a module half imported.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        super().__init__(compute)
        self._lock = fork_safe_lock()

    if not TYPE_CHECKING:  # to editors, the base class's overloads give the type

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            with self._lock:
                return super().__get__(instance, owner)


def _acquire_all() -> None:
    """Take every lock, without knowing in which order other threads nest them.

    A lock that does not come may be held by a thread that waits for one that we have. So we release
    them all, and start again from that one.
    """
    contended: list[RLock] = []
    timeout = _FIRST_TIMEOUT_SECONDS
    while True:
        with ExitStack() as held:
            for lock in _all_locks(first=contended):
                if not lock.acquire(timeout=timeout):
                    break
                held.callback(lock.release)
            else:
                _held_for_fork.append(held.pop_all())
                return
        contended = [lock, *contended]
        timeout *= 2  # until it outlasts the longest step


def _all_locks(first: list[RLock]) -> Iterator[RLock]:
    yield from first
    yield _registry_lock
    yield from _locks  # read only once the registry's lock is held


def _release_all() -> None:
    if _held_for_fork:  # it is empty if Ctrl-C ended the wait
        _held_for_fork.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
