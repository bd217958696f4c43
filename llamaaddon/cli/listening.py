"""The life of `llamaaddon serve`: binding, loading, running uvicorn, and ending on a signal."""

from __future__ import annotations

import asyncio
import logging
import math
import signal
import socket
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
        timeout_graceful_shutdown=math.ceil(shutdown_timeout) + _LAST_WORDS,
    )
    for name, level in {
        "llamaaddon.server": "ERROR",
        "uvicorn.error": "WARNING",
        "uvicorn.access": "INFO",
    }.items():
        if access_log or name != "uvicorn.access":
            logging.getLogger(name).addHandler(logging.StreamHandler())
            logging.getLogger(name).setLevel(level)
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
            server = _Server(config, engines, shutdown_timeout)
            # Having ended, uvicorn raises the signal again for the handler that it found.
            signal.signal(signal.SIGTERM, server.handle_exit)
            server.run([listener])
        finally:
            asyncio.run(_close(engines))


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, engines: Mapping[str, Engine], shutdown_timeout: float
    ) -> None:
        super().__init__(config)
        self._engines, self._shutdown_timeout = engines, shutdown_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port, *_ = (sockets or [])[0].getsockname()
        models = "".join(f"  {name} ({engine.kind})\n" for name, engine in self._engines.items())
        terminal.write(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}/v1\n{models}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closing an Engine ends its requests with an error that their clients can read."""
        ending = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([ending], timeout=self._shutdown_timeout)
        await _close(self._engines)
        await ending


async def _open(engines: Mapping[str, Engine]) -> None:
    for engine in engines.values():
        await engine.open()


async def _close(engines: Mapping[str, Engine]) -> None:
    await asyncio.gather(*(engine.close() for engine in engines.values()))
