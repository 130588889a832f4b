"""Forks while other threads work. They run in a new interpreter, which has none of pytest's threads."""

import os

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

FORK_WHILE = """
import os, signal, sys, threading, time

def fork_while(works, check, times):
    '''Each work repeats in a thread. `check` must be true in every child, and no process may hang.'''
    def repeat(work):
        while not stop.is_set():
            work()

    signal.alarm(200)
    stop = threading.Event()
    threads = [threading.Thread(target=repeat, args=(work,), daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for _ in range(times):
        time.sleep(0.005)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(0 if check() else 1)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    for thread in threads:
        thread.join()
"""

NESTED_LOCKS = """
from gpt2kit.system.locks import fork_safe_lock

class Account:
    def __init__(self):
        self.outer, self.inner = fork_safe_lock(), fork_safe_lock()
        self.balance = 0

    def borrow_and_repay(self):
        with self.outer:
            self.balance += 1
            time.sleep(0.002)
            with self.inner, fork_safe_lock():
                time.sleep(0.002)
            self.balance -= 1
        time.sleep(0)

    def is_settled(self):
        with self.outer, self.inner:
            return self.balance == 0

accounts = [Account() for _ in range(3)]
works = [account.borrow_and_repay for account in accounts]
fork_while(works, lambda: all(account.is_settled() for account in accounts), times=8)
with accounts[0].outer:  # the forking thread may hold one itself
    fork_while([], accounts[0].is_settled, times=1)
"""


def test_a_child_finds_nested_locks_free_and_their_state_whole():
    run_python("-c", FORK_WHILE + NESTED_LOCKS)


PROPERTY = """
from gpt2kit.system.locks import fork_safe_cached_property

class Slow:
    @fork_safe_cached_property
    def value(self):
        time.sleep(0.01)
        return object()

slow = Slow()
assert slow.value is slow.value
fork_while([lambda: (Slow().value, time.sleep(0.001))], lambda: Slow().value, times=3)
"""


def test_a_child_computes_a_property_that_another_thread_was():
    run_python("-c", FORK_WHILE + PROPERTY)


GENERATION = """
import gpt2kit

lm = gpt2kit.load(sys.argv[1], engine=sys.argv[2], device="cpu", threads=2)
expected = lm.generate("Hello", 20, seed=1)
works = [lambda: lm.generate("Hello there", 50), lambda: lm.score("Hello there, again")]
fork_while(works, lambda: lm.generate("Hello", 20, seed=1) == expected, times=8)
"""


@pytest.mark.parametrize("engine", ["numba", "torch"])
def test_a_child_generates_although_other_threads_were(tiny_folder, engine):
    run_python("-c", FORK_WHILE + GENERATION, tiny_folder, engine)
