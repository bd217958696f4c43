"""The event loop's side of a request: awaiting it, streaming it, and cancelling it when nobody listens."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from functools import cached_property
from typing import Any, Generic, TypeVar

from llamaaddon import _addon
from llamaaddon.engine._loop.runner import Runner
from llamaaddon.engine.requests import Request
from llamaaddon.engine.results import Result

R = TypeVar("R")


class Ticket(Generic[R]):
    """A request that is prepared and submitted when it is first waited for."""

    def __init__(self, runner: Runner, prepare: Callable[[], Awaitable[Request[R]]]) -> None:
        self.request: Request[R] | None = None
        self._runner = runner
        self._prepare = prepare
        self._preparing = asyncio.Lock()
        self._cancelled = False

    def cancel(self) -> None:
        if self.request is None or self.request.outcome is None:
            self._cancelled = True
        if self.request is not None:
            self._runner.cancel(self.request)

    async def result(self) -> R:
        request = await self.wait(None)
        if isinstance(request.outcome, BaseException):
            raise request.outcome
        assert request.outcome is not None
        return request.outcome

    async def wait(self, piece: int | None) -> Request[R]:
        """Until the request has ended, or has a piece with this index. Leaving early cancels it."""
        try:
            request = self.request or await self._submit()
            request.streams |= piece is not None

            def is_ready() -> bool:
                has_piece = piece is not None and piece < len(request.pieces)
                return has_piece or request.outcome is not None or self._cancelled

            while not is_ready():
                future = asyncio.get_running_loop().create_future()
                request.waiters.append(future)
                if not is_ready():  # the worker may have looked for waiters just before
                    await future
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
            self.cancel()
            raise
        _addon._flush_log()
        self._refuse_if_cancelled()
        return request

    async def _submit(self) -> Request[R]:
        async with self._preparing:
            if self.request is None:
                self._refuse_if_cancelled()
                request = await self._prepare()
                self._refuse_if_cancelled()
                self.request = request
                if request.outcome is not None:
                    return request
                self._runner.submit(request)
                try:
                    await asyncio.sleep(0)  # lets requests that start together share their first batch
                finally:
                    self._runner.start()
            return self.request

    def _refuse_if_cancelled(self) -> None:
        if self._cancelled:
            raise RuntimeError("this request was cancelled before it finished; make a new one")


class _Pieces:
    """The iterator of one `async for`. `break` drops it, which cancels the request there and then."""

    def __init__(self, ticket: Ticket[Result]) -> None:
        self._ticket = ticket
        self._next = 0

    def __aiter__(self) -> _Pieces:
        return self

    async def __anext__(self) -> str:
        request = await self._ticket.wait(self._next)
        if self._next == len(request.pieces):
            await self._ticket.result()
            raise StopAsyncIteration
        self._next += 1
        return request.pieces[self._next - 1]

    async def aclose(self) -> None:
        self._ticket.cancel()

    def __del__(self) -> None:
        if self._ticket.request is not None:
            self._ticket.cancel()


class Generation(Coroutine[Any, Any, Result]):
    """Await it for the `Result`, or iterate over it for the text as it comes. Either starts the work.

    Cancelling the task, a timeout, `break` and `aclose()` all stop the request and free its sequence.
    """

    def __init__(self, ticket: Ticket[Result]) -> None:
        self._ticket = ticket

    @property
    def result(self) -> Result:
        """The result, once the stream has ended."""
        outcome = self._ticket.request and self._ticket.request.outcome
        if not isinstance(outcome, Result):
            raise RuntimeError("there is no result: the stream has not ended, or it failed or was cancelled")
        return outcome

    def __aiter__(self) -> AsyncIterator[str]:
        return vars(self).pop("_pieces", None) or _Pieces(self._ticket)

    def __anext__(self) -> Awaitable[str]:
        return self._pieces.__anext__()

    async def aclose(self) -> None:
        """Cancel the request, if it has not ended."""
        self._ticket.cancel()

    def __await__(self) -> Generator[Any, None, Result]:
        return self._ticket.result().__await__()

    @cached_property
    def _pieces(self) -> _Pieces:
        return _Pieces(self._ticket)

    # With the rest of the coroutine protocol, `asyncio.create_task` takes it too.

    @cached_property
    def _coroutine(self) -> Coroutine[Any, Any, Result]:
        return self._ticket.result()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()
