"""The life of `llamaaddon serve`: binding, loading, running uvicorn, and ending on a signal."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Mapping
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from llamaaddon.cli import terminal
from llamaaddon.engine import Engine

_LAST_WORDS = 2  # seconds, for telling clients that their answers were cut off
_KEEP_ALIVE = 75  # seconds; longer than clients and proxies keep a connection, so that they close it first


def run(
    app: ASGIApp,
    engines: Mapping[str, Engine],
    family: socket.AddressFamily,
    address: tuple[Any, ...],
    client_timeout: float,
    shutdown_timeout: float,
    access_log: bool,
) -> None:
    config = uvicorn.Config(
        app,
        loop="asyncio",  # in a crowd, uvloop makes new connections wait several times as long
        http="h11",  # httptools does not bound the size of headers
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=access_log,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
    )
    _show_log("llamaaddon.server", logging.ERROR)
    _show_log("uvicorn.error", logging.WARNING)
    if access_log:
        _show_log("uvicorn.access", logging.INFO)
    # Bound before the models load, so that a port in use is reported at once.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        if hasattr(socket, "AF_UNIX"):  # on Windows this would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError as error:
            raise OSError(f"cannot listen on port {address[1]} of {address[0]}: {error.strerror}") from None
        try:
            asyncio.run(_open(engines))
            server = _Server(config, engines, client_timeout, shutdown_timeout)
            # Having ended, uvicorn raises the signal again for the handler that it found.
            signal.signal(signal.SIGTERM, server.handle_exit)
            server.run([listener])
        finally:
            asyncio.run(_close(engines))


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        engines: Mapping[str, Engine],
        client_timeout: float,
        shutdown_timeout: float,
    ) -> None:
        super().__init__(config)
        self._engines = engines
        self._client_timeout, self._shutdown_timeout = client_timeout, shutdown_timeout
        self._deadlines: dict[object, float] = {}

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port, *_ = (sockets or [])[0].getsockname()
        models = "".join(f"  {name} ({engine.kind})\n" for name, engine in self._engines.items())
        terminal.write(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}/v1\n{models}")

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
        await _close(self._engines)
        await asyncio.wait([ending], timeout=_LAST_WORDS)
        for connection in list(self.server_state.connections):  # uvicorn's own limit would answer with 500
            connection.transport.abort()
        await ending


def _show_log(name: str, level: int) -> None:
    logging.getLogger(name).addHandler(logging.StreamHandler())
    logging.getLogger(name).setLevel(level)


async def _open(engines: Mapping[str, Engine]) -> None:
    for engine in engines.values():
        await engine.open()


async def _close(engines: Mapping[str, Engine]) -> None:
    await asyncio.gather(*(engine.close() for engine in engines.values()))
