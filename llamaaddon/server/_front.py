"""The application before the replicas: the routes and guards of `create_app`, with the work done elsewhere.

Ray's proxy cannot do this. It routes before it has read a body, and ends a lost stream without a word.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from prometheus_client import Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from llamaaddon.engine import Engine
from llamaaddon.server import _status
from llamaaddon.server._errors import Refusal
from llamaaddon.server._exchange import Endpoint, Exchange
from llamaaddon.server._fields import Fields
from llamaaddon.server._trail import trail_of
from llamaaddon.server.app import create_app

_PASSED_ON = (b"authorization", b"x-api-key", b"content-type", b"anthropic-version")


class Letter(NamedTuple):
    """A request on its way to a replica."""

    scope: dict[str, Any]
    body: bytes
    trail: list[int]


class Part(NamedTuple):
    """Of an answer. It holds whole events."""

    status: int
    headers: list[tuple[bytes, bytes]]
    data: bytes
    is_last: bool


class Replicas(Protocol):
    def ask(self, letter: Letter) -> AsyncGenerator[Part, None]:
        """Closing it cancels the work. A lost replica is a `Refusal`."""

    def ask_all(self, letter: Letter) -> Awaitable[dict[str, Part]]:
        """The whole answer of each that gives one, by its name."""

    def opened(self) -> contextlib.AbstractAsyncContextManager[None]:
        """At its end, running requests are refused."""


def create_front(replicas: Replicas, options: Mapping[str, Any]) -> Starlette:
    app = create_app({"any": Engine}, **options)
    app.router.lifespan_context = lambda _: replicas.opened()
    for index, route in enumerate(app.routes):
        assert isinstance(route, Route)
        if isinstance(route.app, Endpoint):
            route.app = dataclasses.replace(route.app, exchange=functools.partial(_Relay, replicas))
        elif _status.PAGES.get(route.path) is not _status.health:
            page: Callable[..., Any] = _metrics if route.path == "/metrics" else _page
            app.routes[index] = Route(route.path, functools.partial(page, replicas))
    return app


def _letter(request: Request, body: bytes = b"") -> Letter:
    """Without Host and Origin, which have been checked here."""
    scope = {name: request.scope.get(name) for name in ("type", "method", "path", "query_string", "client")}
    scope["root_path"] = request.scope.get("root_path", "")
    scope["headers"] = [(name, value) for name, value in request.headers.raw if name in _PASSED_ON]
    return Letter(scope, body, [])


class _Relay(Exchange):
    def __init__(self, replicas: Replicas, endpoint: Endpoint, request: Request, send: Send) -> None:
        super().__init__(endpoint, request, send)
        self._replicas = replicas

    def _parse(self, body: bytes) -> Fields:
        fields = super()._parse(body)
        self._letter = _letter(self._request, body)._replace(trail=trail_of(fields.given))
        return fields

    async def _answer(self, body: Fields) -> None:
        has_begun = False
        try:
            async with contextlib.aclosing(self._replicas.ask(self._letter)) as parts:
                async for part in parts:
                    if not has_begun:
                        await self._begin(part.status, part.headers)
                        has_begun = True
                    await self._write(part.data, more=not part.is_last)
        except Refusal as refusal:
            await (self._write(self._failure(refusal), more=False) if has_begun else self._refuse(refusal))

    def _failure(self, refusal: Refusal) -> bytes:
        protocol = self._endpoint.protocol
        if b"event-stream" not in protocol.stream_type:
            return to_json(protocol.error(refusal)) + b"\n"
        return b"event: error\ndata: %b\n\n" % to_json({"type": "error"} | protocol.error(refusal))


async def _page(replicas: Replicas, request: Request) -> Response:
    return _response([part async for part in replicas.ask(_letter(request))])


def _response(parts: list[Part]) -> Response:
    response = Response(b"".join(part.data for part in parts), parts[0].status)
    response.raw_headers = parts[0].headers
    return response


async def _metrics(replicas: Replicas, request: Request) -> Response:
    answers = await replicas.ask_all(_letter(request))
    if refusals := [part for part in answers.values() if part.status != 200]:
        return _response(refusals[:1])
    return Response(generate_latest(_Merged(answers)), media_type="text/plain; version=0.0.4")


@dataclasses.dataclass
class _Merged:
    """Every replica's samples, with a label that names it."""

    answers: dict[str, Part]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for replica, part in self.answers.items():
            for family in text_string_to_metric_families(part.data.decode()):
                merged = families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    merged.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        yield from families.values()
