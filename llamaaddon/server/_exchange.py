"""One POST, from its body to the last byte of its answer. No protocol is known here."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from llamaaddon.server._errors import Json, Refusal, overloaded, refusal_for
from llamaaddon.server._fields import Fields, growth_of
from llamaaddon.server._guard import Key
from llamaaddon.server._job import Job
from llamaaddon.server._service import Call, Service

Handler: TypeAlias = Callable[[Call], Awaitable[Json | list[Json] | Job]]
Page: TypeAlias = Callable[[Service, Request], Awaitable[Response]]

_BODIES_AT_ONCE = 16  # of the largest size
_PART = 1 << 16  # bytes in one write, which is about what a connection holds for a client that does not read
_JSON = (b"content-type", b"application/json")
_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@dataclass(frozen=True)
class Protocol:
    handlers: Mapping[str, Handler]  # of POST, by path
    pages: Mapping[str, Page]  # of GET
    error: Callable[[Refusal], Json]
    stream_type: bytes = b"text/event-stream; charset=utf-8"
    needs_content_type: bool = True  # even from a caller that is no web page

    def response(self, refusal: Refusal) -> Response:
        return JSONResponse(self.error(refusal), refusal.status, refusal.headers)


@dataclass
class Room:
    """What all requests together may hold. An Engine's queue does not see those that are sent or read."""

    max_requests: int
    max_body_size: int
    client_timeout: float
    requests: int = 0
    size: int = 0


@dataclass(frozen=True)
class Endpoint:
    protocol: Protocol
    handler: Handler
    service: Service
    key: Key
    room: Room
    exchange: Callable[[Endpoint, Request, Send], Exchange]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self.exchange(self, Request(scope, receive), send)
        self.room.requests += 1
        try:
            await exchange.run()
        finally:
            self.room.requests -= 1
            self.room.size -= exchange.size


class Exchange:
    def __init__(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        self._endpoint, self._room, self._request, self._send = endpoint, endpoint.room, request, send
        self.size = 0
        self._writing_since: float | None = None

    async def run(self) -> None:
        try:
            self._admit()
            reply = self._answer(await asyncio.wait_for(self._read(), self._room.client_timeout))
        except ClientDisconnect:
            return
        except asyncio.TimeoutError:
            message = f"the body did not arrive within {self._room.client_timeout:g} seconds"
            reply = self._refuse(Refusal(message, status=408, headers={"Connection": "close"}))
        except Refusal as refusal:
            reply = self._refuse(refusal)
        await self._while_the_client_listens(reply)

    async def _while_the_client_listens(self, reply: Coroutine[object, object, None]) -> None:
        """Nothing else cancels a handler whose client has left, or has stopped reading."""
        work, leaving = asyncio.create_task(reply), asyncio.create_task(self._until_gone())
        try:
            while not (work.done() or leaving.done() or self._is_stalled()):
                pause = self._room.client_timeout / 4
                await asyncio.wait((work, leaving), timeout=pause, return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if work.cancel():
                await asyncio.wait([work])
        if not work.cancelled():
            with contextlib.suppress(OSError):  # how some servers say that the client has left
                work.result()

    def _admit(self) -> None:
        headers = self._request.headers
        self._endpoint.key.check(headers)
        # A web page can send the other types without asking first.
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        if not is_json and (self._endpoint.protocol.needs_content_type or "origin" in headers):
            raise Refusal("send the header `Content-Type: application/json`", "Content-Type", status=415)
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal("the body must not be compressed", "Content-Encoding", status=415)
        if (length := headers.get("content-length", "")).isdecimal():
            self._check_size(float(length))
        if self._room.requests > self._room.max_requests:
            raise overloaded(f"the server holds {self._room.max_requests} requests already")

    def _check_size(self, size: float) -> None:
        if size > self._room.max_body_size:
            raise Refusal(f"the body is larger than {self._room.max_body_size:,} bytes", status=413)

    async def _read(self) -> Fields:
        parts = []
        async for part in self._request.stream():
            parts.append(part)
            self._check_size(self.size + len(part))
            self._hold(len(part))
        body = b"".join(parts)
        self._hold(growth_of(body))
        return self._parse(body)

    def _parse(self, body: bytes) -> Fields:
        return Fields.parse(body)

    def _hold(self, size: int) -> None:
        """A request that is alone always has room, since no later try would find more."""
        self.size += size
        self._room.size += size
        if self._room.size > max(_BODIES_AT_ONCE * self._room.max_body_size, self.size):
            raise overloaded("the server holds too many large requests already")

    async def _until_gone(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    def _is_stalled(self) -> bool:
        since = self._writing_since
        return since is not None and time.monotonic() - since > self._room.client_timeout

    async def _answer(self, body: Fields) -> None:
        client, sources = self._request.client, body.notes.sources
        async with contextlib.AsyncExitStack() as stack:
            try:
                reply = await self._endpoint.handler(
                    Call(self._endpoint.service, body, client.host if client else None, stack)
                )
                if isinstance(reply, Job):
                    await (await stack.enter_async_context(contextlib.aclosing(reply))).accepted()
                    reply = reply if reply.writer.streams else await reply.whole()
                ready = reply if isinstance(reply, Job) else to_json(reply, inf_nan_mode="null")
            except Exception as error:
                await stack.aclose()
                return await self._refuse(refusal_for(error, sources))
            if isinstance(ready, Job):
                return await self._stream(ready, sources)
        del reply  # a slow reader holds only the bytes
        await self._begin(200, [_JSON, (b"content-length", b"%d" % len(ready))])
        await self._write(ready, more=False)

    async def _stream(self, job: Job, sources: Mapping[str, str]) -> None:
        await self._begin(200, [(b"content-type", self._endpoint.protocol.stream_type), *_UNBUFFERED])
        async with contextlib.aclosing(job.stream()) as pieces:
            while True:
                try:
                    data = await anext(pieces)
                except StopAsyncIteration:
                    return await self._write(b"", more=False)
                except Exception as error:
                    return await self._write(job.writer.failure(refusal_for(error, sources)), more=False)
                if data:
                    await self._write(data)

    async def _refuse(self, refusal: Refusal) -> None:
        response = self._endpoint.protocol.response(refusal)
        await self._begin(refusal.status, response.raw_headers)
        await self._write(bytes(response.body), more=False)

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._endpoint.service.metrics.responses.labels(status).inc()
        self._writing_since = time.monotonic()
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers]})
        self._writing_since = None

    async def _write(self, data: bytes, more: bool = True) -> None:
        for start in range(0, len(data) or 1, _PART):
            self._writing_since, end = time.monotonic(), start + _PART
            part = {
                "type": "http.response.body",
                "body": data[start:end],
                "more_body": more or end < len(data),
            }
            await self._send(part)
        self._writing_since = None
