"""Clients that hog, idle or never read; a fault in the scheduler; and signals."""

import argparse
import signal
import socket
from contextlib import ExitStack, suppress
from time import perf_counter, sleep
from typing import Any

from benchmarks.serving.servers import Server, our_server, plain_stream, send
from gpt2kit.server import Limits
from gpt2kit.server.http_server import affordable_connections

LARGE = {"prompt": "Once upon a time", "n": 128, "max_tokens": 4096, "ignore_eos": True, "stream": True}
UNREAD = LARGE | {"logprobs": 20, "max_tokens": 350}  # as many log-probabilities as one answer may hold
IDLE_CONNECTIONS = 1100
FAULTY_SEED = 13013
# The usual limit on descriptors, and a scheduler that fails outside a step for one seed.
SETUP = f"""
import resource
from gpt2kit.generation.scheduler import Scheduler
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
add = Scheduler.add
Scheduler.add = lambda self, request: 1 / 0 if request.options.seed == {FAULTY_SEED} else add(self, request)
"""


def fault_server(model: str, precision: str) -> Any:
    return our_server(model, precision, SETUP)


def _report(is_met: bool, finding: str) -> bool:
    print(f"  {'ok   ' if is_met else 'FAULT'} {finding}", flush=True)
    return is_met


def _hold(stack: ExitStack, server: Server, body: dict[str, Any]) -> None:
    """Sends a request, waits until its answer begins, and reads no more."""
    connection = stack.enter_context(server.connect())
    send(connection, body)
    stack.enter_context(connection.getresponse())


def _seconds_until_empty(server: Server, most: float) -> float:
    start = perf_counter()
    while server.get("/health")["queue"] and perf_counter() < start + most:
        sleep(0.1)
    return perf_counter() - start


def small_beside_large(server: Server) -> bool:
    waits = []
    with ExitStack() as stack:
        _hold(stack, server, LARGE)
        for number in range(10):
            start = perf_counter()
            list(plain_stream(server, {"prompt": f"Question {number} is about", "max_tokens": 1}))
            waits.append(perf_counter() - start)
    return _report(
        max(waits) < 1, f"slowest first token of 10 small requests beside n=128: {max(waits):.2f} s"
    )


def unread_streams(server: Server) -> bool:
    _seconds_until_empty(server, 10)
    most = 4 * Limits.max_unread_seconds  # the sockets' buffers must fill first
    with ExitStack() as stack:
        for _ in range(4):
            _hold(stack, server, UNREAD)
        seconds = _seconds_until_empty(server, most)
    return _report(seconds < most, f"four streams that are never read left the queue after {seconds:.0f} s")


def idle_connections(server: Server) -> bool:
    affordable_connections(IDLE_CONNECTIONS)
    lines = len(server.logged())
    address = ("127.0.0.1", server.port)
    with ExitStack() as stack:
        start = perf_counter()
        idle = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(IDLE_CONNECTIONS)]
        asked = perf_counter()
        server.get("/health")
        health = perf_counter() - asked
        for connection in idle:
            with suppress(ConnectionError):
                connection.recv(1)
        seconds = perf_counter() - start
    lines = len(server.logged()) - lines
    finding = f"{len(idle):,} idle connections: /health in {health:.2f} s, all closed in {seconds:.0f} s"
    return _report(health < 1 and not lines, f"{finding}, {lines} lines logged")


def scheduler_fault(server: Server) -> bool:
    statuses = []
    for seed in (FAULTY_SEED, 1):
        with server.connect() as connection:
            send(connection, {"prompt": "a", "seed": seed})
            statuses.append(connection.getresponse().status)
    return _report(
        statuses == [500, 200], f"a fault put into the scheduler, and the next request: {statuses}"
    )


def stopped_by(server: Server, signals: list[signal.Signals], most: float, status: int) -> bool:
    lines = len(server.logged())
    with ExitStack() as stack:
        _hold(stack, server, UNREAD)
        start = perf_counter()
        for number in signals:
            server.process.send_signal(number)
            sleep(0.5)
        found = server.process.wait(60)
        seconds = perf_counter() - start
    said = server.logged()[lines:]
    finding = (
        f"{', '.join(each.name for each in signals)} with an unread stream: status {found} in {seconds:.1f} s"
    )
    return _report(
        seconds < most and found == status and len(said) == 2, f"{finding}, {len(said)} lines logged"
    )


def while_serving(server: Server) -> bool:
    checks = (small_beside_large, unread_streams, idle_connections, scheduler_fault)
    return [check(server) for check in checks] == [True] * len(checks)


def on_stopping(server: Server, model: str, precision: str) -> bool:
    """Ends `server`, and then another."""
    is_met = stopped_by(server, [signal.SIGTERM], Limits.max_shutdown_seconds + 3, status=0)
    with our_server(model, precision) as other:
        return stopped_by(other, [signal.SIGINT] * 2, 3, status=130) and is_met


def faults(options: argparse.Namespace, precision: str) -> bool:
    print(precision)
    with fault_server(options.model, precision) as server:
        return while_serving(server) & on_stopping(server, options.model, precision)
