"""The life of `llamaaddon serve`: binding, loading, running uvicorn, and ending on a signal."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import uvicorn
from starlette.applications import Starlette

from llamaaddon.cli import terminal

_LAST_WORDS = 2  # seconds, for telling clients that their answers were cut off
_SPARE_FILES = 256  # for models, helper processes and the cache
_MOST_CONNECTIONS = 8192
_KEEP_ALIVE = 75  # seconds; longer than clients and proxies keep a connection, so that they close it first


class Listener(socket.socket):
    """It stays below the limit on open files, past which nothing could be accepted or loaded."""

    def __init__(self, family: socket.AddressFamily) -> None:
        super().__init__(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
        self.most = (
            min(files - min(_SPARE_FILES, files // 2), _MOST_CONNECTIONS) if files > 0 else _MOST_CONNECTIONS
        )
        self.make_room: Callable[[], bool] = lambda: False  # True if there may soon be some
        self._accepted: list[socket.socket] = []

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._accepted) >= self.most:
            self._accepted = [each for each in self._accepted if each.fileno() >= 0]
        if len(self._accepted) >= self.most:
            if not self.make_room():
                super().accept()[0].close()
            raise BlockingIOError
        connection, address = super().accept()
        self._accepted.append(connection)
        return connection, address


@contextlib.contextmanager
def bound(family: socket.AddressFamily, address: tuple[Any, ...]) -> Iterator[Listener]:
    """Before the models are fetched, so that a port in use is reported at once. It does not listen yet."""
    with Listener(family) as listener:
        if hasattr(socket, "AF_UNIX"):  # on Windows this would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError as error:
            raise OSError(f"cannot listen on port {address[1]} of {address[0]}: {error.strerror}") from None
        yield listener


def run(
    app: Starlette,
    kinds: Mapping[str, str],
    listener: Listener,
    client_timeout: float,
    shutdown_timeout: float,
    access_log: bool,
) -> None:
    config = uvicorn.Config(
        app,
        http="h11",  # httptools does not bound the size of headers
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=access_log,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
    )
    _show_log("llamaaddon.server", logging.WARNING)
    _show_log("uvicorn.error", logging.WARNING)
    if access_log:
        _show_log("uvicorn.access", logging.INFO)
    # On asyncio's own loop: in a crowd, uvloop makes new connections wait several times as long.
    asyncio.run(_Server(config, listener, kinds, client_timeout, shutdown_timeout).live(app))


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        listener: Listener,
        kinds: Mapping[str, str],
        client_timeout: float,
        shutdown_timeout: float,
    ) -> None:
        super().__init__(config)
        self._listener, self._kinds, self._models = listener, kinds, contextlib.AsyncExitStack()
        self._client_timeout, self._shutdown_timeout = client_timeout, shutdown_timeout
        self._deadlines: dict[tuple[Any, Any, float], float] = {}
        listener.make_room = self._drop_idle_connections

    async def live(self, app: Starlette) -> None:
        async with self._models:
            await self._models.enter_async_context(app.router.lifespan_context(app))
            # Having ended, uvicorn raises the signal again for the handler that it found.
            signal.signal(signal.SIGTERM, self.handle_exit)
            await self.serve([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port, *_ = self._listener.getsockname()
        models = "".join(f"  {name} ({kind})\n" for name, kind in self._kinds.items())
        terminal.write(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}/v1\n{models}")

    def _drop_idle_connections(self) -> bool:
        """Those that have been silent the longest. False if every connection has a request."""
        self._drop_stalled_connections()
        idle = [state[0] for state in sorted(self._deadlines, key=self._deadlines.__getitem__)]
        for connection in idle[: self._listener.most // 8 + 1]:
            connection.transport.abort()
        return bool(idle) or len(self.server_state.connections) < self._listener.most

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            self._drop_stalled_connections()
        return await super().on_tick(counter)

    def _drop_stalled_connections(self) -> None:
        """The application sees only requests. uvicorn waits for ever for their headers, for the rest of a
        refused body, and for a client to take the last bytes before a close."""
        now, earlier, self._deadlines = time.monotonic(), self._deadlines, {}
        connection: Any
        for connection in list(self.server_state.connections):
            request, transport = connection.cycle, connection.transport
            if request is None or transport.is_closing():
                patience = self._client_timeout
            elif request.response_complete:
                patience = _KEEP_ALIVE + self._client_timeout
            else:
                continue
            state = connection, request, patience
            self._deadlines[state] = earlier.get(state, now + patience)
            if now > self._deadlines[state]:
                transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closing an Engine ends its requests with an error that their clients can read."""
        ending = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([ending], timeout=self._shutdown_timeout)
        await self._models.aclose()
        await asyncio.wait([ending], timeout=_LAST_WORDS)
        for connection in list(self.server_state.connections):  # uvicorn's own limit would answer with 500
            connection.transport.abort()
        await ending


def _show_log(name: str, level: int) -> None:
    logging.getLogger(name).addHandler(logging.StreamHandler())
    logging.getLogger(name).setLevel(level)
