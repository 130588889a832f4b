"""Clients that send nothing or read nothing, and stopping."""

import json
import signal
import socket
import time
from contextlib import ExitStack, suppress

from gpt2kit.server import Limits

ENDLESS = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True, "stream": True}
ROOMY = {"max_tokens": 10**9, "max_logprobs": 10**15}


def is_closed(connection):
    with suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def test_a_connection_without_a_whole_request_is_closed_and_a_running_one_is_not(serve, lm):
    server = serve(lm, limits=Limits(max_idle_seconds=1, **ROOMY))
    with (
        server.send_raw(json.dumps(ENDLESS | {"stream": False}).encode()),
        socket.create_connection(server.address, timeout=60) as silent,
        socket.create_connection(server.address, timeout=60) as slow,
    ):
        slow.sendall(b"GET /health HTTP/1.1\r\nHost: loc")
        assert is_closed(silent) and is_closed(slow)
        server.wait_for_queue(1)


def test_past_the_cap_the_connection_that_was_idle_longest_makes_room(serve, lm):
    server = serve(lm, limits=Limits(max_connections=4, max_idle_seconds=600, **ROOMY))
    with ExitStack() as stack:
        stack.enter_context(server.send_raw(json.dumps(ENDLESS).encode())).recv(1)
        idle = [stack.enter_context(socket.create_connection(server.address, timeout=60)) for _ in range(8)]
        assert all(map(is_closed, idle[:5]))
        server.wait_for_queue(1)


def test_a_client_that_does_not_read_is_dropped(serve, lm, caplog):
    server = serve(lm, limits=Limits(max_unread_seconds=1, **ROOMY))
    with server.send_raw(json.dumps(ENDLESS | {"n": 16, "logprobs": 20}).encode()):
        server.wait_for_queue(16)
        server.wait_for_queue(0)
    assert caplog.messages == ["gpt2kit: dropped a client that read nothing for 1 s"]


def test_clients_that_do_not_read_are_dropped_though_their_choices_overfill_the_batch(serve, lm, caplog):
    server = serve(lm, limits=Limits(max_unread_seconds=1, **ROOMY))
    with ExitStack() as stack:
        for _ in range(3):  # these hold most of the batch throughout
            stack.enter_context(server.send_raw(json.dumps(ENDLESS | {"n": 32, "stream": False}).encode()))
        server.wait_for_queue(96)
        for _ in range(2):
            stack.enter_context(server.send_raw(json.dumps(ENDLESS | {"n": 128, "logprobs": 20}).encode()))
        server.wait_until(lambda health: len(caplog.messages) == 2)
        server.wait_for_queue(96)
    assert caplog.messages == ["gpt2kit: dropped a client that read nothing for 1 s"] * 2


def test_a_client_that_falls_behind_is_waited_for_and_gets_the_whole_text(serve, watched, lm):
    model, steps = watched(lm), []
    server = serve(model, limits=Limits(max_unread_seconds=600, **ROOMY))
    length = 2500  # far more than the socket's buffers and the unsent groups hold, however fast it comes
    model.engine.before = lambda runs: steps.append(time.monotonic())
    options = {"logprobs": 20, "seed": 1, "ignore_eos": True}
    fields = {"prompt": "a", "max_tokens": length, "n": 4, "stream": True, **options}
    texts = [""] * 4
    with server.http.stream("POST", "/v1/completions", json=fields) as response:
        while not steps or time.monotonic() < steps[-1] + 0.5:
            time.sleep(0.05)
        assert len(steps) < length * 0.8
        expected = lm.generate("a", length, num_return_sequences=4, **options)
        for line in response.iter_lines():
            if line.startswith("data: {"):
                (choice,) = json.loads(line[6:])["choices"]
                texts[choice["index"]] += choice["text"]
    assert texts == [done.text for done in expected]


def test_sigterm_has_a_deadline(serve, lm, capsys):
    server = serve(lm, limits=Limits(max_shutdown_seconds=1, **ROOMY))
    with server.send_raw(json.dumps(ENDLESS).encode()) as connection:
        connection.recv(1)
        server.server.handle_exit(signal.SIGTERM, None)
        server.thread.join(30)
        assert not server.thread.is_alive()
    assert capsys.readouterr().err.splitlines() == [
        "gpt2kit: waiting up to 1 s for 1 request (Ctrl-C stops at once)",
        "gpt2kit: stopped, and dropped 1 request",
    ]


def test_small_writes_are_not_held_back(serve, lm):
    (connection,) = serve(lm).server.server_state.connections
    assert connection.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
