"""OpenAI's client, for Engines in this process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING

from llamaaddon.engine import Engine
from llamaaddon.server._models import Served
from llamaaddon.server.app import create_app

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_HOST = "llamaaddon.invalid"  # reserved, so a client that copies the URL without the transport reaches nobody


@contextlib.asynccontextmanager
async def connect(
    engines: Mapping[str, Engine | Callable[[], Engine] | Served],
    *,
    idle_timeout: float | None = 300,
    max_loaded: int | None = None,
) -> AsyncIterator[AsyncOpenAI]:
    """Use it with `async with`. The client reaches these Engines with no socket; see `create_app`.

    The caller is trusted: it may bring GBNF, and any number of requests. By default the client neither
    retries nor times out. Leaving the block cancels what still runs, and closes the Engines that it opened.
    """
    import httpx2
    import openai  # which takes a second, and `serve` does not need it

    from llamaaddon.server._transport import Transport

    app = create_app(
        engines,
        idle_timeout=idle_timeout,
        max_loaded=max_loaded,
        allowed_hosts=[_HOST],
        allow_grammars=True,
        max_body_size=sys.maxsize,
        max_requests=sys.maxsize,
        client_timeout=365 * 24 * 3600,
    )
    async with (
        app.router.lifespan_context(app),
        httpx2.AsyncClient(transport=Transport(app), trust_env=False) as http,
    ):
        yield openai.AsyncOpenAI(
            base_url=f"http://{_HOST}/v1", api_key="unused", http_client=http, max_retries=0, timeout=None
        )
