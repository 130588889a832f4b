"""The sockets: listening, and uvicorn with limits on idle connections, on unread answers and on stopping.

uvicorn lacks those. Its keep-alive timeout starts only after a response, its `limit_concurrency` closes no
connection, and its shutdown timeout cancels each request with a traceback.
"""

import asyncio
import errno
import gc
import logging
import math
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from time import monotonic
from types import FrameType
from typing import Any

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.server.access import KEY_VARIABLE, Limits
from gpt2kit.system.terminal import counted, print_to_stderr

_BACKLOG = 2048  # connections that the kernel holds until we accept them
# A connection is counted a few turns of the event loop after it is accepted, so few are accepted at once.
_ACCEPTS_AT_ONCE = 32
_SPARE_DESCRIPTORS = 4 * _ACCEPTS_AT_ONCE + 64  # for those, and for the process's own files
_SEND_BUFFER_BYTES = 2**17  # left alone, it grows to megabytes for a client that does not read
_log = logging.getLogger("gpt2kit.server")


class _Connection(H11Protocol):
    """One client's connection, which is closed when it has waited too long for the client."""

    def __init__(self, limits: Limits, idle: dict[Any, asyncio.TimerHandle], **arguments: Any) -> None:
        """All connections share `idle`. It maps those that have no request to their timers, oldest first."""
        super().__init__(**arguments)
        self._limits = limits
        self._idle = idle
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        own = transport.get_extra_info("socket")
        with suppress(OSError):  # the client may have gone already
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # send small events at once
            own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` hears of every unsent byte
        self._start_idling()
        if len(self.connections) > self._limits.max_connections:
            oldest = next(iter(self._idle))  # this one, if all the others are busy
            oldest._stop_idling()
            oldest.transport.abort()
            self.connections.discard(oldest)

    def handle_events(self) -> None:
        super().handle_events()
        if self.has_request():
            self._stop_idling()

    def on_response_complete(self) -> None:
        self._start_idling()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_write_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_idling()
        self._stop_write_timer()

    def has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _start_idling(self) -> None:
        self._stop_idling()
        self._idle[self] = self.loop.call_later(self._limits.max_idle_seconds, self.transport.close)

    def _stop_idling(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _check_reading(self, unsent_before: float = math.inf) -> None:
        """While bytes wait to be sent, this runs again and again. It drops a client that has taken none."""
        seconds = self._limits.max_unread_seconds
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._write_timer = self.loop.call_later(seconds, self._check_reading, unsent)
        else:
            _log.warning("gpt2kit: dropped a client that read nothing for %d s", seconds)
            self.transport.abort()

    def _stop_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()


class HttpServer(uvicorn.Server):
    """Serves an application from `create_app` on a listening socket: `HttpServer(app).run([listener])`.

    The first signal stops new connections and waits for the requests in flight. A second, or the deadline,
    drops them.
    """

    def __init__(self, app: Starlette) -> None:
        self._limits: Limits = app.state.limits
        self.signals: list[int] = []
        config = uvicorn.Config(
            app,
            http=partial(_Connection, self._limits, {}),  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_level="error",  # its warnings are a line for each malformed request
            access_log=False,  # a URL can hold a prompt
            server_header=False,
            backlog=_ACCEPTS_AT_ONCE,
            timeout_keep_alive=self._limits.max_idle_seconds,
        )
        super().__init__(config)

    def take_over_process(self) -> None:
        """For a process that does nothing else: from now on, signals stop the server."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        gc.freeze()  # so that no collection stalls the streams to walk through the libraries' objects
        gc.set_threshold(2000)  # Python 3.13's own; the command line raised it for a quick start
        # While a worker prepares large requests, it must leave Python, and all cores but one, to the engine.
        sys.setswitchinterval(0.001)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.signals.append(sig)
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has cut the kernel's queue to _ACCEPTS_AT_ONCE

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._limits.max_shutdown_seconds
        deadline = monotonic() + seconds
        if count := self._requests_in_flight():
            print_to_stderr(
                f"gpt2kit: waiting up to {seconds} s for {counted(count, 'request')} (Ctrl-C stops at once)"
            )
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and len(self.signals) < 2 and monotonic() < deadline:
            await asyncio.wait([closing], timeout=0.05)
        if count := self._requests_in_flight():
            print_to_stderr(f"gpt2kit: stopped, and dropped {counted(count, 'request')}")
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing

    def _requests_in_flight(self) -> int:
        connections: set[Any] = self.server_state.connections
        return sum(connection.has_request() for connection in connections)


def affordable_connections(wanted: int) -> int:
    """Raise the process's limit on descriptors for `wanted` connections, and give how many fit under it."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_DESCRIPTORS
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - _SPARE_DESCRIPTORS, allowed // 4)


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    """Take the port before the model loads, so that a mistake shows at once. Early clients are queued."""
    check_integer("port", port, 0, 65535)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ArgumentError(f"{host!r} is not an address: give --host one such as 127.0.0.1") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not ip_address(address[0]).is_loopback and not has_key:
        raise ArgumentError(f"other machines can reach {host}, so it needs an API key: set {KEY_VARIABLE}")
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ArgumentError(f"port {port} is in use: choose another with --port") from None
        reason = error.strerror.partition(" (")[0] if error.strerror else error
        message = f"cannot listen on {host} port {port} ({reason}): check --host and --port"
        raise ArgumentError(message) from None


def url_of(listener: socket.socket) -> str:
    """Where a client on this machine finds it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
