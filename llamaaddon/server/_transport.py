"""Calls an ASGI application for an HTTP client. The client's own `ASGITransport` holds a stream back until
its end, and so can neither show nor cancel an answer part way."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

import httpx2
from starlette.types import ASGIApp, Message


class Transport(httpx2.AsyncBaseTransport):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._running: set[asyncio.Task[None]] = set()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        reply = _Reply(self._app, request)
        self._running.add(reply.task)
        reply.task.add_done_callback(self._running.discard)
        try:
            start = await reply.next()
        except BaseException:
            await reply.aclose()
            raise
        return httpx2.Response(start["status"], headers=start["headers"], stream=reply)

    async def aclose(self) -> None:
        await _cancel(*self._running)


class _Reply(httpx2.AsyncByteStream):
    def __init__(self, app: ASGIApp, request: httpx2.Request) -> None:
        self._request = request
        self._sent: asyncio.Queue[Message | None] = asyncio.Queue()  # None once the application has ended
        self.task = asyncio.create_task(self._call(app))
        self.task.add_done_callback(lambda _: self._sent.put_nowait(None))

    async def _call(self, app: ASGIApp) -> None:
        request, received = self._request, asyncio.Queue[Message]()
        received.put_nowait({"type": "http.request", "body": request.content})
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
            "client": ("127.0.0.1", 0),
        }
        await app(scope, received.get, self._sent.put)

    async def next(self) -> Message:
        patience = self._request.extensions.get("timeout", {}).get("read")
        try:
            message = await asyncio.wait_for(self._sent.get(), patience)
        except asyncio.TimeoutError:
            raise httpx2.ReadTimeout(f"nothing came for {patience:g} s", request=self._request) from None
        if message is None:
            cause = None if self.task.cancelled() else self.task.exception()
            raise httpx2.ReadError("the answer was cut short", request=self._request) from cause
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            message = await self.next()
            yield message.get("body", b"")
            if not message.get("more_body"):
                return

    async def aclose(self) -> None:
        await _cancel(self.task)


async def _cancel(*tasks: asyncio.Task[None]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running)
