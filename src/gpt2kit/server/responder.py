"""One POST: a bounded body in, then JSON or events out, for as long as the client is there."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gpt2kit.server.encoding import event, json_response
from gpt2kit.server.errors import ApiError, as_api_error
from gpt2kit.server.limits import Limits

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Responder(Response):
    """Runs `handle` on the body, and cancels it if the connection drops."""

    def __init__(self, handle: Callable[[bytes, "Responder"], Awaitable[None]], limits: Limits) -> None:
        super().__init__()
        self._handle = handle
        self._limits = limits
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.client_address: str | None = scope["client"][0] if scope.get("client") else None
        self._send = send
        self._respond = lambda response: response(scope, receive, send)
        try:
            body = await self._read_body(Request(scope, receive))
        except ClientDisconnect:
            return
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._work(body))
            watch = tasks.create_task(_disconnection(receive))
            work.add_done_callback(lambda _: watch.cancel())
            watch.add_done_callback(lambda _: work.cancel())

    async def send_json(self, build: Callable[[], Any], is_large: bool = False) -> None:
        """A large answer is put together in a thread, so that other clients' streams go on."""
        if is_large:
            response = await asyncio.to_thread(lambda: json_response(build()))
        else:
            response = json_response(build())
        await self._respond(response)

    async def send_events(self, events: bytes, is_last: bool) -> None:
        if not self._is_streaming:  # not before now, so that an early failure still has its own status
            self._is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await self._send({"type": "http.response.body", "body": events, "more_body": not is_last})

    async def _read_body(self, request: Request) -> bytes:
        # A page on another site can post forms and plain text without asking first, but not JSON.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the body must be JSON: send the header Content-Type: application/json")
        body = bytearray()
        seconds = self._limits.max_body_seconds
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(seconds):
                async for part in request.stream():
                    body += part
                    self._check_size(len(body))
        except TimeoutError:
            message = f"the body did not arrive within {seconds} seconds: send it again"
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_body_bytes):
            raise ApiError(413, f"the body is over the limit of {limit:,} bytes: send less in each request")

    async def _work(self, body: bytes) -> None:
        try:
            await self._handle(body, self)
        except Exception as error:
            failure = as_api_error(error)
            failure.__traceback__ = failure.__context__ = None  # a cycle through them would keep the body
            if self._is_streaming:
                await self.send_events(event(failure.body()), is_last=True)
            else:
                await self._respond(failure.response())


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
