"""The models that are served: which one a request goes to, and loading and unloading them on demand."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import llamaaddon
from llamaaddon.engine import Engine, ModelCard, Stats
from llamaaddon.errors import DisposedError, LlamaError
from llamaaddon.server import _heap
from llamaaddon.server._errors import Refusal, log, shutting_down

Source: TypeAlias = Engine | Callable[[], Engine]

_KINDS = {"generative": "generative model", "embedding": "embedding model", "reranker": "reranker"}
_VERSION = llamaaddon.__version__
_AMPLE_CONTEXT = 32_768  # tokens; for more than these, no other model is unloaded
_FAILURES = (LlamaError, OSError, ValueError, TypeError, MemoryError)  # whose words may be shown


@dataclass(frozen=True)
class Served:
    """An Engine or a factory for `create_app`, with options for this name."""

    engine: Engine | Callable[[], Engine]
    lora: str | Path | tuple[str | Path, float] | None = None
    """An adapter, perhaps with its scale, for every request to this name."""
    preload: bool = False
    """Call the factory when the application starts, and do not start if the model fails to load."""
    idle_timeout: float | None = None
    """In place of the application's; `math.inf` is never."""
    card: ModelCard | None = None
    """From `Engine.describe`. Without it, only a model's name is known until it has been loaded."""


class Slot:
    """One Engine, or one at a time from a factory. `name` is the first of those that share it."""

    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self.engine = source if isinstance(source, Engine) else None
        self.factory = None if isinstance(source, Engine) else source
        self.card: ModelCard | None = None
        self._describing = asyncio.Lock()
        self.idle_timeout = 0.0
        self.keep_alive: float | None = None  # a client's wish, which lasts as long as the load
        self.users = 0  # the requests that hold it, or wait for its load
        self.is_leaving = False  # another model needs its room, so new requests wait
        self.idle_since = 0.0
        self.loading: asyncio.Task[Refusal | None] | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.retired: Callable[[Stats], None] = lambda _: None  # gets the last stats of each Engine

    @property
    def kind(self) -> str | None:
        """None if it is not known yet. An Engine that its owner has not opened is refused."""
        try:
            return self.engine.kind if self.engine else self.card.kind if self.card else None
        except DisposedError:
            raise shutting_down() from None
        except RuntimeError as error:
            raise Refusal(f"{self.name}: {error}", status=503) from None

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if no further request comes."""
        patience = self.idle_timeout if self.keep_alive is None else self.keep_alive
        idle = 0 if self.users else time.monotonic() - self.idle_since
        return patience - idle if self.factory else math.inf

    async def described(self) -> ModelCard | None:
        async with self._describing:  # once, however many requests come first
            if self.card is None and self.engine:
                self.card = await _card_of(self.engine)
        return self.card


@dataclass(frozen=True)
class Model:
    name: str
    slot: Slot
    served: Served

    @property
    def digest(self) -> str:
        """It changes with the file, the adapter and our version."""
        card = self.slot.card
        file = (card.path, card.size, card.modified) if card else self.name
        return hashlib.sha256(repr((file, self.served.lora, _VERSION)).encode()).hexdigest()

    def require(self, kind: str | None) -> None:
        if kind and self.slot.kind not in (kind, None):
            raise Refusal(f"{self.name} is no {_KINDS[kind]}, which this route needs", "model")


class Models:
    def __init__(
        self, engines: Mapping[str, Source | Served], idle_timeout: float, max_loaded: float
    ) -> None:
        if not isinstance(engines, Mapping) or not engines:
            raise TypeError('engines must map at least one name to an Engine, as in {"chat": engine}')
        self.by_name: dict[str, Model] = {}
        slots: dict[Source, Slot] = {}
        for name, given in engines.items():
            served = _checked(name, given if isinstance(given, Served) else Served(given))
            slot = slots.setdefault(served.engine, Slot(name, served.engine))
            slot.card = slot.card or served.card
            patience = idle_timeout if served.idle_timeout is None else served.idle_timeout
            slot.idle_timeout = max(slot.idle_timeout, patience)
            self.by_name[name] = Model(name, slot, served)
        self.slots = [*slots.values()]
        self._max_loaded = max_loaded
        self._turn = asyncio.Lock()  # one load or unload at a time, so that each finds the memory settled
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_starting = self._is_closed = False

    def named(self, name: str) -> Model:
        """Ollama's clients add its default tag."""
        if not (model := self.by_name.get(name) or self.by_name.get(name.removesuffix(":latest"))):
            message = f"there is no model {name!r:.100} here; there is {', '.join(self.by_name)}"
            raise Refusal(message, "model", status=404, code="model_not_found")
        return model

    def chosen(self, name: str | None, kind: str | None) -> Model:
        """The one of that name, or else the only one of its kind. For any kind, a generative one is first."""
        if name:
            (model := self.named(name)).require(kind)
            return model
        models = [*self.by_name.values()]
        found = [model for model in models if model.slot.kind in (kind or "generative", None)]
        if not found and kind:
            raise Refusal(f"this server has no {_KINDS[kind]}", "model", status=404, code="model_not_found")
        first, *others = found = found or models
        if any((each.slot, each.served.lora) != (first.slot, first.served.lora) for each in others):
            names = ", ".join(model.name for model in found)
            raise Refusal(f"model is required, to choose between {names}", "model")
        return first

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """An Engine that was open already stays its owner's to close."""
        self._is_closed = False
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._close)
            for model in self.by_name.values():
                try:
                    _ = model.slot.kind
                except Refusal:
                    assert model.slot.engine
                    await stack.enter_async_context(model.slot.engine)
                if model.served.preload:
                    await self._preload(model)
            yield

    async def _preload(self, model: Model) -> None:
        self._is_starting = True
        try:
            async with self.lease(model) as engine:
                if model.served.lora:
                    await engine.complete([0], max_tokens=0, lora=model.served.lora)
        except Refusal as refusal:
            raise refusal.__cause__ or refusal from None
        finally:
            self._is_starting = False

    @contextlib.asynccontextmanager
    async def lease(self, model: Model, keep_alive: float | None = None) -> AsyncIterator[Engine]:
        """Its Engine, which is not unloaded meanwhile."""
        slot = model.slot
        await self._until(lambda: not slot.is_leaving)
        slot.users += 1
        try:
            while slot.engine is None:
                if self._is_closed:
                    raise shutting_down()
                if slot.loading is None or slot.loading.done():
                    slot.loading = self._start(self._load(slot))
                await asyncio.wait([loading := slot.loading])
                if not loading.cancelled() and (refusal := loading.result()):
                    raise refusal
            slot.keep_alive = slot.keep_alive if keep_alive is None else keep_alive
            await slot.described()
            if (engine := slot.engine) is None:
                raise shutting_down()
            yield engine
        finally:
            slot.users -= 1
            self._rest(slot)

    async def dismiss(self, slot: Slot) -> None:
        """Unload it now, or else when its requests have ended."""
        if slot.engine:
            slot.keep_alive = 0
            await asyncio.wait([self._start(self._expire(slot))])

    def _rest(self, slot: Slot) -> None:
        if slot.timer:
            slot.timer.cancel()
        slot.idle_since = time.monotonic()
        if slot.engine and not slot.users and slot.seconds_left < math.inf:
            loop = asyncio.get_running_loop()
            slot.timer = loop.call_later(slot.seconds_left + 0.01, lambda: self._start(self._expire(slot)))
        self._announce()

    async def _expire(self, slot: Slot) -> None:
        async with self._turn:
            if not slot.users and slot.seconds_left <= 0:
                await self._unload(slot)

    async def _load(self, slot: Slot) -> Refusal | None:
        """Once it reads weights it goes on alone, or a client with a short timeout would never be served."""
        assert slot.factory
        try:
            async with self._turn:
                if not isinstance(engine := await asyncio.to_thread(slot.factory), Engine):
                    raise TypeError(f"its factory must return an Engine, not {type(engine).__name__}")
                if not _is_current(slot.card):
                    slot.card = await _card_of(engine) or slot.card
                await self._make_room(slot, engine)
                if slot.users:
                    slot.engine = await engine.open()
                    self._rest(slot)
        except Exception as error:
            is_known = isinstance(error, _FAILURES)
            message = f"{slot.name} could not be loaded: {error if is_known else 'see the log'}"
            if not self._is_starting:  # which ends with this very error
                log.error("%s", message, exc_info=None if is_known else error)
            refusal = Refusal(message, status=503, code="model_not_loaded")
            refusal.__cause__ = error
            return refusal
        return None

    async def _make_room(self, slot: Slot, engine: Engine) -> None:
        """Busy models are waited for only if it cannot run beside them. Idle ones go if it runs worse."""
        while slot.users and (others := [each for each in self.slots if each.factory and each.engine]):
            fits, is_cramped = await asyncio.to_thread(_prospects, engine, slot.card)
            if not fits or len(others) >= self._max_loaded:
                # Under steady traffic none would ever be idle.
                (oldest := min(others, key=lambda each: each.idle_since)).is_leaving = True
                try:
                    await self._until(lambda: not all(each.users for each in (slot, *others)))
                finally:
                    oldest.is_leaving = False
                    self._announce()
            elif not is_cramped:
                return
            if not (slot.users and (idle := [each for each in others if not each.users])):
                return
            await self._unload(min(idle, key=lambda each: each.idle_since))

    async def _unload(self, slot: Slot) -> None:
        engine, slot.engine, slot.keep_alive = slot.engine, None, None
        if engine:
            slot.retired(engine.stats())
            _heap.pin_thresholds()
            await engine.close()

    async def _close(self) -> None:
        self._is_closed = True
        for task in (tasks := [*self._tasks]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(self._unload(slot) for slot in self.slots if slot.factory))

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


def _checked(name: object, served: Served) -> Served:
    if not (name and isinstance(name, str) and name.isprintable()):
        raise ValueError(f"a model's name must be printable text, not {name!r}")
    if not (isinstance(served.engine, Engine) or callable(served.engine)):
        raise TypeError(f"{name} must be an Engine or make one, not be a {type(served.engine).__name__}")
    if served.idle_timeout is not None:
        check_timeout(served.idle_timeout, f"the idle_timeout of {name}")
    if served.lora and served.card and served.card.kind != "generative":
        raise ValueError(f"{name} has an adapter, which needs a generative model")
    return served


def check_timeout(seconds: object, name: str) -> None:
    if not (isinstance(seconds, (int, float)) and seconds >= 0):
        raise ValueError(f"{name} must be 0 or more seconds, not {seconds!r}")


def _is_current(card: ModelCard | None) -> bool:
    return card is not None and card.path.exists() and card.path.stat().st_mtime == card.modified


async def _card_of(engine: Engine) -> ModelCard | None:
    """A model can run without one: its file may have gone, or be newer than our reader."""
    with contextlib.suppress(*_FAILURES):
        return await asyncio.to_thread(engine.describe)
    return None


def _prospects(engine: Engine, card: ModelCard | None) -> tuple[bool, bool]:
    """Whether it fits in the memory that is free, and whether it would lose context or GPU layers there."""
    estimate, wanted = engine.estimate(), min(card.context_size if card else 0, _AMPLE_CONTEXT)
    is_partial = estimate["offloaded_layers"] < estimate["layers"] or estimate["cpu_experts"] > 0
    is_split = len(estimate["devices"]) > 1 and is_partial
    return estimate["fits"], is_split or estimate["context_size"] < wanted
