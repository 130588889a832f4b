"""The routes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from gpt2kit.classifier import Classifier
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.access import Access, AccessMiddleware
from gpt2kit.server.classification import ClassificationEndpoint
from gpt2kit.server.completions import GenerationEndpoints
from gpt2kit.server.encoding import json_response
from gpt2kit.server.errors import ApiError, quoted
from gpt2kit.server.generation_thread import GenerationThread
from gpt2kit.server.inspection import InspectionEndpoint
from gpt2kit.server.limits import AdmissionControl, Limits
from gpt2kit.server.model_card import ModelCard
from gpt2kit.server.responder import Responder
from gpt2kit.server.schema import Body, ChatBody, ClassifyBody, CompletionBody, InspectBody

_Endpoint = Callable[[Any, Responder], Awaitable[None]]  # takes the parsed body
# Named here because the system's table of file types can be wrong, as it often is on Windows.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(
    model: LanguageModel | Classifier,
    name: str | None = None,
    access: Access | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """Make an ASGI application that serves one model, for one process.

    The model is warmed up here, so that no request waits for a compiler.

    Args:
        model: What `gpt2kit.load` or `gpt2kit.load_classifier` gave.
        name: The model's name in the API. Default: its size, its Hub id, or the last part of its path.
        access: The API key and the allowed host names. Default: no key, and loopback names only.
        limits: How much a request may ask for. Default: `Limits()`.

    Returns:
        The application. It needs the ASGI lifespan events.
    """
    limits = limits or Limits()
    card = ModelCard(model, name, limits)
    admission = AdmissionControl(limits)
    pages = _playground()
    thread = None
    posts: dict[str, tuple[type[Body], _Endpoint]] = {}
    if isinstance(model, LanguageModel):
        thread = GenerationThread(model)
        generation = GenerationEndpoints(model, card.name, limits, admission, thread)
        posts["/v1/completions"] = (CompletionBody, generation.complete)
        posts["/v1/chat/completions"] = (ChatBody, generation.chat)
        posts["/v1/inspect"] = (InspectBody, InspectionEndpoint(model, card.name, admission).answer)
    else:
        posts["/v1/classify"] = (ClassifyBody, ClassificationEndpoint(model, card.name, admission).answer)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with thread.started() if thread else nullcontext():
            yield

    async def post(request: Request) -> Response:
        schema, answer = posts[request.scope["path"]]

        async def handle(data: bytes, responder: Responder) -> None:
            body = schema.parse(data)
            card.check(body.model)
            await answer(body, responder)

        return Responder(handle, limits)

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": [card.body]})

    async def show_model(request: Request) -> Response:
        card.check(request.path_params["name"])
        return json_response(card.body)

    async def health(_: Request) -> Response:
        if thread and not thread.is_alive:
            return json_response({"status": "unhealthy", "queue": admission.queued}, 503)
        return json_response({"status": "ok", "queue": admission.queued})

    async def show_page(request: Request) -> Response:
        content, kind = pages[request.scope["path"]]
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    async def refuse(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            asked = quoted(f"{request.method} {request.scope['path']}")
            message = f"there is no {asked}: {card.name} answers POST {', '.join(posts)}"
            error = ApiError(error.status_code, message, headers=error.headers)
        return error.response()

    # No /docs, whose pages load scripts from other sites.
    handlers: dict[Any, Any] = {ApiError: refuse, HTTPException: refuse}
    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers=handlers)
    app.state.limits = limits
    for path in posts:
        app.add_route(path, post, ["POST"])
    app.add_route("/v1/models", list_models)
    app.add_route("/v1/models/{name:path}", show_model)
    app.add_route("/health", health)
    for path in pages:
        app.add_route(path, show_page)
    app.add_middleware(AccessMiddleware, access=access or Access(), public_paths={"/health", *pages})
    return app


def _playground() -> dict[str, tuple[bytes, str]]:
    """Each file's content and type, by its path. A request never reaches the disk."""
    return {
        "/" + file.name.removesuffix("index.html"): (file.read_bytes(), kind)
        for file in (files(__package__) / "playground").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }
