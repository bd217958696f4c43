"""The ASGI application: which route does what, and what stands before them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from llamaaddon.engine import Engine
from llamaaddon.server import _status
from llamaaddon.server._errors import Refusal
from llamaaddon.server._exchange import Endpoint, Exchange, Page, Room
from llamaaddon.server._guard import Guard, Key, as_host, as_origin
from llamaaddon.server._metrics import Metrics
from llamaaddon.server._models import Models, Served, check_timeout
from llamaaddon.server._protocols.anthropic import ANTHROPIC
from llamaaddon.server._protocols.ollama import OLLAMA, library
from llamaaddon.server._protocols.openai import OPENAI
from llamaaddon.server._service import Service

_PROTOCOLS = (OPENAI, ANTHROPIC, OLLAMA)


def create_app(
    engines: Mapping[str, Engine | Callable[[], Engine] | Served],
    *,
    idle_timeout: float | None = 300,
    max_loaded: int | None = None,
    api_key: str | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    allow_grammars: bool = False,
    max_body_size: int = 16 << 20,
    max_requests: int = 512,
    client_timeout: float = 60,
) -> Starlette:
    """An ASGI application that serves each Engine under its name.

    A factory is called for its first request. Its Engine is closed after `idle_timeout` idle seconds (None is
    never), or when another needs its memory or would be one more than `max_loaded`. Names that have the same
    Engine or factory share one load.

    Run alone, it opens the Engines that are not open yet, and at the end closes those and the factories'.
    Mounted in another application it gets no such events, so enter `app.router.lifespan_context(app)` there.
    `allowed_hosts` are the names by which it may be reached beside localhost, and `allowed_origins` the web
    pages that may call it; "*" is any. `allow_grammars` lets requests bring GBNF. A body has at most
    `max_body_size` bytes, and `max_requests` are held at once. A client has `client_timeout` seconds to send
    its body, and to take each part of its answer.
    """
    limits = {"max_body_size": max_body_size, "max_requests": max_requests, "client_timeout": client_timeout}
    for name, limit in (limits | ({} if max_loaded is None else {"max_loaded": max_loaded})).items():
        if not isinstance(limit, (int, float)) or not 0 < limit < math.inf:
            raise ValueError(f"{name} must be a number above 0, not {limit!r}")
    check_timeout(idle_timeout := math.inf if idle_timeout is None else idle_timeout, "idle_timeout")
    if isinstance(allowed_hosts, str) or isinstance(allowed_origins, str):
        raise TypeError("allowed_hosts and allowed_origins must be lists of texts, not one text")
    models, key = Models(engines, idle_timeout, max_loaded or math.inf), Key(api_key)
    service = Service(models, Metrics(models.slots), allow_grammars)
    room = Room(max_requests, max_body_size, client_timeout)

    async def show(page: Page, needs_key: bool, request: Request) -> Response:
        if needs_key:
            key.check(request.headers)
        return await page(service, request)

    routes = [
        Route(path, Endpoint(protocol, handler, service, key, room, Exchange), methods=["POST"])
        for protocol in _PROTOCOLS
        for path, handler in protocol.handlers.items()
    ]
    pages = _status.PAGES | {path: page for each in _PROTOCOLS for path, page in each.pages.items()}
    for path, page in pages.items():
        routes.append(Route(path, functools.partial(show, page, page is not _status.health)))
    hosts, origins = [*map(as_host, allowed_hosts)], [*map(as_origin, allowed_origins)]
    middleware = [Middleware(Guard, hosts, origins, response_for)]
    if origins:
        middleware.append(
            Middleware(CORSMiddleware, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        )
    return Starlette(
        routes=routes,
        middleware=middleware,
        exception_handlers={Refusal: _refuse, HTTPException: _refuse},
        lifespan=lambda _: models.opened(),
    )


def _route(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def response_for(scope: Scope, refusal: Refusal) -> Response:
    """In the shape that the caller expects, even if it has missed every route."""
    if _route(scope).startswith("/api/"):
        return OLLAMA.response(refusal)
    is_anthropic = _route(scope).startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    return (ANTHROPIC if is_anthropic else OPENAI).response(refusal)


async def _refuse(request: Request, error: Exception) -> Response:
    if reason := library.REFUSED.get(_route(request.scope)):
        error = Refusal(reason, status=403)
    elif isinstance(error, HTTPException):
        hint = _hint(_route(request.scope)) if error.status_code == 404 else ""
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}{hint}"
        error = Refusal(message, status=error.status_code, headers=error.headers)
    assert isinstance(error, Refusal)
    return response_for(request.scope, error)


def _hint(route: str) -> str:
    if "/v1" + route.removeprefix("/v1/v1") in (*OPENAI.handlers, *OPENAI.pages):
        return "; a client's base URL ends in /v1, once"
    if route.removeprefix("/v1") in (*ANTHROPIC.handlers, *OLLAMA.handlers, *OLLAMA.pages):
        return "; this client's base URL has no /v1"
    return ""
