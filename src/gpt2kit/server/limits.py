"""How much one request, and all of them together, may ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from gpt2kit.errors import check_integer
from gpt2kit.server.errors import ApiError


@dataclass(frozen=True)
class Limits:
    """The server's limits. The last four need `HttpServer`: an ASGI application cannot close a connection.

    Args:
        max_body_bytes: The size of a request's body.
        max_body_seconds: The time to send it.
        max_choices: OpenAI's choices in one request: prompts times `n` or beams. It also limits the strings
            in the `choices` option, and the texts to classify.
        max_tokens: The highest `max_tokens`.
        max_logprobs: Log-probabilities in one answer.
        max_queue: Choices of all unfinished requests, running or waiting.
        max_connections: Open connections. One more closes the one that has been idle longest.
        max_idle_seconds: How long a connection may take to send a request's headers.
        max_unread_seconds: How long a client may leave its answer unread.
        max_shutdown_seconds: How long the requests in flight get after SIGTERM or Ctrl-C.
    """

    max_body_bytes: int = 2**20
    max_body_seconds: int = 30
    max_choices: int = 128
    max_tokens: int = 4096
    max_logprobs: int = 1_000_000
    max_queue: int = 512
    max_connections: int = 800
    max_idle_seconds: int = 10
    max_unread_seconds: int = 15
    max_shutdown_seconds: int = 20

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            check_integer(name, value, 1)


def check_limit(count: int, limit: int, what: str, param: str) -> None:
    """Refuses a `count` over `limit`. The message calls it `what`, and blames the field `param`."""
    if count > limit:
        raise ApiError(400, f"{what} is over the limit of {limit:,}: ask for fewer", param)


class AdmissionControl:
    """Counts the choices that are running or waiting, and refuses more than fit. For the event loop only."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.queued = 0

    @contextmanager
    def admit(self, count: int, what: str, param: str) -> Iterator[None]:
        """Counts `count` choices while the block runs. A refusal calls them `what`, and blames `param`."""
        limit = self._limits.max_queue
        # A request that is larger than the whole queue would be told to retry for ever.
        check_limit(count, min(self._limits.max_choices, limit), what, param)
        if self.queued + count > limit:
            message = f"the queue of {limit:,} has no room for this request: try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count
