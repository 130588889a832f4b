"""Refusals and failures, in OpenAI's error shape."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from gpt2kit.errors import ArgumentError, Error, MissingExtraError
from gpt2kit.generation.prompts import PromptTooLongError
from gpt2kit.server.encoding import json_response

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_log = logging.getLogger("gpt2kit.server")


@dataclass(eq=False)
class ApiError(Error):
    """An HTTP status, and the fields of OpenAI's error object. `param` names the field at fault."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    """What to tell the client."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, MissingExtraError):
        return ApiError(404, str(error), code="missing_extra")
    if isinstance(error, ArgumentError):
        return ApiError(400, str(error))
    return server_failure(error)


def server_failure(error: Exception) -> ApiError:
    """For a fault that is not the request's. It is logged, and its details stay here."""
    _log.error("a request failed: %s", error, exc_info=None if isinstance(error, Error) else error)
    return ApiError(500, "the server could not finish this request: its log has the cause")


def quoted(text: str) -> str:
    """A client's own words, short enough for a message."""
    return repr(text if len(text) <= 80 else text[:80] + "...")
