"""The ASGI application: which route does what, and what stands before them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llamaaddon.engine import Engine
from llamaaddon.server._errors import Refusal
from llamaaddon.server._exchange import Endpoint, Handler, Room
from llamaaddon.server._guard import Guard, Key, as_host, as_origin
from llamaaddon.server._routes import chat, completions, pooled, responses, status, tokens
from llamaaddon.server._service import Service

_POSTED: dict[str, Handler] = {
    "/v1/chat/completions": chat.answer,
    "/v1/completions": completions.answer,
    "/v1/responses": responses.answer,
    "/v1/embeddings": pooled.embed,
    "/v1/rerank": pooled.rerank,
    "/rerank": pooled.rerank,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def create_app(
    engines: Mapping[str, Engine],
    *,
    api_key: str | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    allow_grammars: bool = False,
    max_body_size: int = 16 << 20,
    max_requests: int = 512,
    client_timeout: float = 60,
) -> Starlette:
    """An ASGI application that serves each Engine under its name.

    Run alone, it opens the Engines that are not open yet, and closes those at the end. Mounted in another
    application it gets no such events, so open them there. `allowed_hosts` are the names by which it may be
    reached beside localhost, and `allowed_origins` the web pages that may call it; "*" is any.
    `allow_grammars` lets requests bring GBNF. A body has at most `max_body_size` bytes, and `max_requests`
    are held at once. A client has `client_timeout` seconds to send its body, and to take each part of its
    answer.
    """
    limits = {"max_body_size": max_body_size, "max_requests": max_requests, "client_timeout": client_timeout}
    for name, limit in limits.items():
        if not isinstance(limit, (int, float)) or not 0 < limit < math.inf:
            raise ValueError(f"{name} must be a number above 0, not {limit!r}")
    if isinstance(allowed_hosts, str) or isinstance(allowed_origins, str):
        raise TypeError("allowed_hosts and allowed_origins must be lists of texts, not one text")
    service, key = Service(engines, allow_grammars), Key(api_key)
    room = Room(max_requests, max_body_size, client_timeout)
    pages = status.Pages(service, key)
    routes = [
        *(
            Route(path, Endpoint(handler, service, key, room), methods=["POST"])
            for path, handler in _POSTED.items()
        ),
        Route("/health", pages.health),
        Route("/v1/health", pages.health),
        Route("/v1/models", pages.models),
        Route("/v1/models/", pages.models),  # which the next would take for an empty name
        Route("/v1/models/{name:path}", pages.model),
        Route("/metrics", pages.metrics),
    ]
    hosts, origins = [*map(as_host, allowed_hosts)], [*map(as_origin, allowed_origins)]
    middleware = [Middleware(Guard, hosts, origins)]
    if origins:
        middleware.append(
            Middleware(CORSMiddleware, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        )
    return Starlette(
        routes=routes,
        middleware=middleware,
        exception_handlers={Refusal: _refuse, HTTPException: _refuse},
        lifespan=lambda _: service.opened(),
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        path = request.scope["path"]
        meant = "/v1" + path.removeprefix(request.scope.get("root_path", "")).removeprefix("/v1/v1")
        is_misplaced = error.status_code == 404 and meant in (*_POSTED, "/v1/models")
        hint = "; a client's base URL ends in /v1, once" if is_misplaced else ""
        message = f"{error.detail}: {request.method} {path:.200}{hint}"
        error = Refusal(message, status=error.status_code, headers=error.headers)
    assert isinstance(error, Refusal)
    return error.response()
