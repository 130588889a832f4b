"""The application: which path leads where, and what the server says about its model."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from gpt2kit.checkpoints.sources import REPOSITORIES
from gpt2kit.classifier import Classifier
from gpt2kit.errors import PromptTooLongError
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.access import Access, AccessMiddleware, AdmissionControl, Limits
from gpt2kit.server.completions import GenerationEndpoint
from gpt2kit.server.engine_thread import EngineThread
from gpt2kit.server.responses import ApiError, Responder, json_response, quoted
from gpt2kit.server.schema import Body, ChatBody, ClassifyBody, CompletionBody, EmbeddingBody, InspectBody
from gpt2kit.server.single_pass import ClassificationEndpoint, EmbeddingEndpoint, InspectionEndpoint
from gpt2kit.server.workers import run_json

_Endpoint = Callable[[Any, Responder], Awaitable[None]]  # takes the parsed body
# Named here because the system's table of file types can be wrong, as it often is on Windows.
_FILE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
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
) -> Starlette:
    """Make an ASGI application that serves one model, for one process.

    The model is warmed up here, so that no request waits for a compiler.

    Args:
        model: What `gpt2kit.load` or `gpt2kit.load_classifier` gave.
        name: The model's name in the API. Default: its size, its Hub id, or the last part of its path.
        access: The API key, and the allowed hosts and origins. Default: no key, and loopback names only.
        limits: How much a request may ask for. Default: `Limits()`.

    Returns:
        The application. It needs the ASGI lifespan events.
    """
    access, limits = access or Access(), limits or Limits()
    card = ModelCard(model, name, limits)
    admission = AdmissionControl(limits)
    pages, uploads = _playground(), asyncio.Lock()
    thread = EngineThread(model.engine)
    shared = card.name, admission, thread
    posts: dict[str, tuple[type[Body], _Endpoint]] = {}
    if isinstance(model, LanguageModel):
        generation = GenerationEndpoint(model, *shared)
        posts["/v1/completions"] = (CompletionBody, generation.answer)
        posts["/v1/chat/completions"] = (ChatBody, generation.answer)
        posts["/v1/embeddings"] = (EmbeddingBody, EmbeddingEndpoint(model, *shared).answer)
        posts["/v1/inspect"] = (InspectBody, InspectionEndpoint(model, card.name, admission).answer)
    else:
        posts["/v1/classify"] = (ClassifyBody, ClassificationEndpoint(model, *shared).answer)

    async def post(request: Request) -> Response:
        schema, answer = posts[request.scope["path"]]

        async def handle(data: bytes, responder: Responder) -> None:
            body = await run_json(len(data), schema.parse, data)
            card.check(body.model)
            try:
                await answer(body, responder)
            except PromptTooLongError as error:  # LangChain knows it by the first words, LiteLLM by the next
                window = f"This model's maximum context length is {model.config.context_length} tokens"
                message = f"The prompt is too long. {window} ({error})"
                raise ApiError(400, message, code="context_length_exceeded") from None

        return Responder(handle, limits.max_body_bytes, limits.max_body_seconds, uploads)

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": [card.body]})

    async def show_model(request: Request) -> Response:
        card.check(request.path_params["name"])
        return json_response(card.body)

    async def health(_: Request) -> Response:
        status, code = ("ok", 200) if thread.is_alive else ("unhealthy", 503)
        return json_response({"status": status, "queue": admission.queued}, code)

    async def show_page(request: Request) -> Response:
        content, kind = pages[request.scope["path"]]
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    async def refuse(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):  # Starlette's own, for an unknown path or method
            asked = quoted(f"{request.method} {request.scope['path']}")
            message = f"there is no {asked}: {card.name} answers POST {', '.join(posts)}"
            error = ApiError(error.status_code, message, headers=error.headers)
        return error.response()

    handlers: Any = {ApiError: refuse, HTTPException: refuse}
    app = Starlette(lifespan=thread.lifespan, exception_handlers=handlers)
    app.state.limits = limits
    for path in posts:
        app.add_route(path, post, ["POST"])
    app.add_route("/v1/models", list_models)
    app.add_route("/v1/models/{name:path}", show_model)
    app.add_route("/health", health)
    for path in pages:
        app.add_route(path, show_page)
    app.add_middleware(AccessMiddleware, access=access, public_paths={"/health", *pages})
    if origins := access.allowed_origins:  # it is outermost, so that such a page can read a refusal too
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return app


def _playground() -> dict[str, tuple[bytes, str]]:
    """Each file's content and type, by its path. They are read now, so that no request reaches the disk."""
    return {
        "/" + file.name.removesuffix("index.html"): (file.read_bytes(), kind)
        for file in (files(__package__) / "playground").iterdir()
        if (kind := _FILE_TYPES.get(file.name.rpartition(".")[2]))
    }


class ModelCard:
    """Has the model's `name` in the API, and as `body` its entry in `/v1/models`."""

    def __init__(self, model: LanguageModel | Classifier, name: str | None, limits: Limits) -> None:
        checkpoint = model.checkpoint
        source = checkpoint.name
        path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 (links keep their names)
        is_path = os.path.exists(path) or os.path.exists(f"{path}.index")  # noqa: PTH110 (never raises)
        self.name = name or (path.name if is_path else source)  # clients need not learn where files are kept
        self._names = {self.name.lower(), source.lower()}
        if not is_path:
            repository = REPOSITORIES.get(source.lower(), source.lower())
            self._names.add(repository)
            self._names |= {size for size, known in REPOSITORIES.items() if known == repository}

        is_classifier = isinstance(model, Classifier)
        self.body = {
            "id": self.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "gpt2kit",
            "task": "classify" if is_classifier else "instruct" if checkpoint.template else "text",
            "context_length": checkpoint.config.context_length,
            "max_tokens": limits.max_tokens,
            "fingerprint": checkpoint.fingerprint,
            "eos_token_ids": checkpoint.eos_ids,
            "has_chat_template": not is_classifier and bool(checkpoint.chat_template or checkpoint.template),
            "labels": checkpoint.labels,
            "problem_type": model.problem_type if isinstance(model, Classifier) else None,
        }

    def check(self, name: str) -> None:
        """Refuses a request for another model. The name is only compared, and never opened as a path."""
        if name and name.lower() not in self._names:
            message = f"this server runs {self.name!r}, not {quoted(name)}: ask for that, or leave model out"
            raise ApiError(404, message, "model", "model_not_found")
