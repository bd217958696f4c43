"""What a protocol's handler is given: the server's shared state, and one call of it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from llamaaddon.engine import Engine, image_size
from llamaaddon.server._errors import Refusal, log
from llamaaddon.server._fields import Fields
from llamaaddon.server._metrics import Metrics
from llamaaddon.server._models import Model, Models

_PIXELS_AT_ONCE = 1 << 26  # as many as one image may have


class Pixels:
    """A few kilobytes can decode to hundreds of megabytes, so requests take turns by their largest image."""

    def __init__(self) -> None:
        self._held, self._turn, self._freed = 0, asyncio.Lock(), asyncio.Event()

    async def take(self, count: int) -> None:
        async with self._turn:
            while self._held and self._held + count > _PIXELS_AT_ONCE:
                self._freed.clear()
                await self._freed.wait()
            self._held += count

    def give_back(self, count: int) -> None:
        self._held -= count
        self._freed.set()


@dataclass
class Service:
    models: Models
    metrics: Metrics
    allows_grammars: bool
    pixels: Pixels = field(default_factory=Pixels)
    created: int = field(default_factory=lambda: int(time.time()))
    _skipped: set[str] = field(default_factory=set)

    def skip_tool(self, kind: str) -> None:
        """Agents offer tools that the provider would run, and work without them. Each is logged once."""
        if kind not in self._skipped:
            self._skipped.add(kind)
            log.warning("a client offered %s, which only its provider runs; the model does not see it", kind)


class Call:
    """One POST. What it takes is given back when `stack` is closed."""

    model: Model
    engine: Engine

    def __init__(
        self, service: Service, body: Fields, address: str | None, stack: contextlib.AsyncExitStack
    ) -> None:
        self.service, self.body, self.address, self._stack = service, body, address, stack
        self.began = self.ready = time.monotonic()  # `ready` is when it got its model
        self._pixels = contextlib.ExitStack()

    def choose(self, kind: str | None) -> Model:
        return self.service.models.chosen(self.body.get("model", str), kind)

    async def lease(self, kind: str | None, keep_alive: float | None = None) -> Engine:
        """The request's model, loaded. Read the body first, so that a bad one loads nothing."""
        self.model = self.choose(kind)
        self.engine = await self._stack.enter_async_context(self.service.models.lease(self.model, keep_alive))
        self.model.require(kind)
        self.ready = time.monotonic()
        if images := self.body.notes.images:
            count = max([await _pixels_in(url, name) for name, url in images.items()])
            await self.service.pixels.take(count)
            self._stack.enter_context(self._pixels).callback(self.service.pixels.give_back, count)
        return self.engine

    def note_first_token(self) -> None:
        """The images have been encoded by now."""
        self._pixels.close()
        self.service.metrics.first_tokens.labels(self.model.slot.name).observe(time.monotonic() - self.ready)


async def _pixels_in(url: str, name: str) -> int:
    try:
        width, height = await asyncio.to_thread(image_size, url, name)
    except ValueError as error:
        raise Refusal(str(error), name) from None
    return width * height
