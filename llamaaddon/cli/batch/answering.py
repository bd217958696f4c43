"""Sends a batch's rows through the server's application, and shows how far it has come."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable

from pydantic_core import from_json
from rich import progress
from rich.console import Console
from starlette.types import ASGIApp, Message

from llamaaddon.cli.batch.ledger import Ledger, Pending
from llamaaddon.engine import Engine
from llamaaddon.server import create_app

_WAITING = 16  # rows beyond one for each sequence, so that the Engine never waits for us
_RECENT = 600  # seconds, whose speed gives the time left


def answer_all(ledger: Ledger, engine: Engine, name: str, sequences: int) -> None:
    app = create_app({name: engine}, allow_grammars=True, max_body_size=sys.maxsize)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        "left",
        console=Console(stderr=True),
        refresh_per_second=1,
        speed_estimate_period=_RECENT,
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("", total=ledger.total, completed=ledger.answered)

    async def run() -> None:
        async with app.router.lifespan_context(app):
            with bar:
                await _answer(ledger, app, sequences + _WAITING, lambda: bar.advance(task))

    asyncio.run(run())


async def _answer(ledger: Ledger, app: ASGIApp, at_once: int, advance: Callable[[], None]) -> None:
    rows = ledger.left()

    async def work() -> None:
        for row in rows:
            if row.fault:
                ledger.record(row)
            else:
                status, body = await _post(app, row)
                ledger.record(row, status, from_json(body))
            advance()

    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


async def _post(app: ASGIApp, row: Pending) -> tuple[int, bytes]:
    received, sent = asyncio.Queue[Message](), list[Message]()

    async def send(message: Message) -> None:
        sent.append(message)

    received.put_nowait({"type": "http.request", "body": row.body})
    scope = {"type": "http", "method": "POST", "path": row.url, "client": ("127.0.0.1", 0)}
    await app(scope | {"headers": [(b"content-type", b"application/json")]}, received.get, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])
