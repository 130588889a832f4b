"""JSON for responses and events."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

# All ASCII, because some clients split an event stream at Unicode's own line separators too.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def event(body: Any) -> bytes:
    """A server-sent event that holds `body` as JSON."""
    return f"data: {_encode(body)}\n\n".encode()
