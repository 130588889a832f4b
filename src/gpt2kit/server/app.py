"""The routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from gpt2kit.classifier import Classifier
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.card import ModelCard
from gpt2kit.server.classification import Classification
from gpt2kit.server.completions import Completions
from gpt2kit.server.encoding import json_response
from gpt2kit.server.errors import ApiError, quoted
from gpt2kit.server.exchange import Exchange
from gpt2kit.server.guard import Access, Guard
from gpt2kit.server.limits import Limits, Places
from gpt2kit.server.schema import ClassifyBody, CompletionBody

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
    """An ASGI application for one process. The model is run once here, so no request waits for a compiler."""
    limits = limits or Limits()
    card, places, pages = ModelCard(model.checkpoint, name), Places(limits), _playground()
    service: Any
    if isinstance(model, LanguageModel):
        service = Completions(model, card.name, limits, places)
        endpoint, parse, started = "/v1/completions", CompletionBody.parse, service.scheduler.started
    else:
        service = Classification(model, card.name, places)
        endpoint, parse, started = "/v1/classify", ClassifyBody.parse, nullcontext  # type: ignore[assignment]

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with started():
            yield

    async def handle(data: bytes, exchange: Exchange) -> None:
        body = parse(data)
        card.check(body.model)
        await service.answer(body, exchange)

    async def answer(_: Request) -> Response:
        return Exchange(handle, limits)

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": [card.body]})

    async def show_model(request: Request) -> Response:
        card.check(request.path_params["name"])
        return json_response(card.body)

    async def health(_: Request) -> Response:
        return json_response({"status": "ok", "queue": places.taken})

    async def show_page(request: Request) -> Response:
        content, kind = pages[request.scope["path"]]
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    async def refuse(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            asked = quoted(f"{request.method} {request.scope['path']}")
            message = f"there is no {asked}: {card.name} answers POST {endpoint}"
            error = ApiError(error.status_code, message, headers=error.headers)
        return error.response()

    # No /docs, whose pages load scripts from other sites.
    app = FastAPI(
        lifespan=lifespan, openapi_url=None, exception_handlers={ApiError: refuse, HTTPException: refuse}
    )
    app.add_route(endpoint, answer, ["POST"])
    app.add_route("/v1/models", list_models)
    app.add_route("/v1/models/{name:path}", show_model)
    app.add_route("/health", health)
    for path in pages:
        app.add_route(path, show_page)
    app.add_middleware(Guard, access=access or Access(), public_paths={"/health", *pages})
    return app


def _playground() -> dict[str, tuple[bytes, str]]:
    """Each file's content and type, by its path. A request never reaches the disk."""
    return {
        "/" + file.name.removesuffix("index.html"): (file.read_bytes(), kind)
        for file in (files(__package__) / "playground").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }
