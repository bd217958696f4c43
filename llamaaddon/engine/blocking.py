"""The Engine for code that may block: scripts, notebooks and threads."""

from __future__ import annotations

import inspect
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from llamaaddon._chat import Messages
from llamaaddon._core import arguments
from llamaaddon._core.runtime import flush_log
from llamaaddon._host.cancellation import CTRL_C_SECONDS
from llamaaddon.binding.worker import awaited
from llamaaddon.engine._agent import Agent
from llamaaddon.engine._base import _Base
from llamaaddon.engine._input.generative import Generative
from llamaaddon.engine._input.options import scope
from llamaaddon.engine._input.pooled import Pooled
from llamaaddon.engine._requests import Preparation
from llamaaddon.engine._ticket import QUEUED, Ticket
from llamaaddon.engine.options import ChatOptions, Lora, RequestOptions
from llamaaddon.engine.results import Event, RenderedPrompt, Result, Score, TextDelta, Transcript, Usage
from llamaaddon.types import Integers

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Self, Unpack

R = TypeVar("R")


def _release(locks: list[threading.Lock]) -> None:
    for lock in locks:
        lock.release()


def _wait(ticket: Ticket[R], index: int | None) -> Ticket[R]:
    """Until the request has ended, or has an event with this index. Ctrl-C cancels it."""
    try:
        if ticket.arrive():
            while ticket.submit():
                pass
        while not ticket.has(index):
            (woken := threading.Lock()).acquire()
            if ticket.watch(index, (_release, woken)):
                while not woken.acquire(timeout=CTRL_C_SECONDS):
                    pass
    except BaseException:
        ticket.cancel()
        raise
    return ticket


class Stream:
    """The text of a running request, as it comes. Leaving a loop over it, or dropping it, cancels that."""

    def __init__(self, ticket: Ticket[Result]) -> None:
        self._ticket, self._next = ticket, 0
        ticket.refuse_unless_it_streams()
        try:
            _wait(ticket, QUEUED).raise_if_refused()
        except BaseException:
            ticket.cancel()
            raise

    @property
    def result(self) -> Result:
        """The result, once the stream has ended."""
        return self._ticket.result_of_stream()

    @property
    def usage(self) -> Usage:
        """The tokens so far, also after a cancel or a failure."""
        return self._ticket.usage

    def events(self) -> Iterator[Event]:
        """Every event from the first on, as `Generation.events` gives them."""
        try:
            for index in itertools.count():
                if (event := _wait(self._ticket, index).event(index)) is None:
                    return
                yield event
        finally:
            self.close()

    def close(self) -> None:
        """Cancel the request, if it has not ended. Any thread may call it, and a `with` block does."""
        self._ticket.cancel()

    def __next__(self) -> str:
        while event := _wait(self._ticket, self._next).event(self._next):
            self._next += 1
            if isinstance(event, TextDelta) and event.text and event.candidate == 0:
                return event.text
        raise StopIteration

    def __iter__(self) -> Iterator[str]:
        try:
            while text := next(self, ""):
                yield text
        finally:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if vars(self):  # Ctrl-C may come before `__init__`
            self.close()


class SyncEngine(_Base):
    """`Engine`, with the same options and methods, blocking. `with` loads the model and frees it.

    Any number of threads may call it at once, and their requests share batches. Ctrl-C cancels the request.
    """

    def _set_up(self) -> None:
        self._opening = threading.Lock()

    def open(self) -> Self:
        """Find, download or convert the model, and load it. Does nothing if it is open already."""
        with self._opening:
            if self._begin_opening():
                try:
                    self._loaded = self._load(self._owner)
                    self._refuse_if_closed()
                except BaseException:
                    self._loaded = None
                    self._owner.dispose()
                    raise
                finally:
                    flush_log()
        return self

    def close(self) -> None:
        """End unfinished requests with `DisposedError`, and free the model. As `Engine.close`."""
        self._begin_closing()()
        flush_log()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[False] = False,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Result: ...

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[True],
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream: ...

    def chat(
        self,
        messages: Messages,
        *,
        stream: bool = False,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Result | Stream:
        """As `Engine.chat`. With `stream=True` it returns as soon as the request has been submitted."""
        return self._generate(
            self._inputs(Generative, "chat").chat(messages, template_variables, options), stream
        )

    @overload
    def complete(
        self,
        prompt: str | Integers,
        *,
        suffix: str | None = None,
        parse_special: bool = True,
        stream: Literal[False] = False,
        **options: Unpack[RequestOptions],
    ) -> Result: ...

    @overload
    def complete(
        self,
        prompt: str | Integers,
        *,
        suffix: str | None = None,
        parse_special: bool = True,
        stream: Literal[True],
        **options: Unpack[RequestOptions],
    ) -> Stream: ...

    def complete(
        self,
        prompt: str | Integers,
        *,
        suffix: str | None = None,
        parse_special: bool = True,
        stream: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Result | Stream:
        """As `Engine.complete`, and `stream` as for `chat`."""
        return self._generate(
            self._inputs(Generative, "complete").complete(prompt, suffix, parse_special, options), stream
        )

    def render(
        self,
        messages: Messages,
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> RenderedPrompt:
        """As `Engine.render`."""
        return self._result(self._inputs(Generative, "render").render(messages, template_variables, options))

    def run(
        self,
        messages: Messages,
        *,
        max_steps: int = 8,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Transcript:
        """As `Engine.run`. Plain functions run on this thread, and each async one on a loop of its own."""
        (agent := Agent(messages, max_steps, options)).check()
        with agent.keeping_messages():
            for step in agent.steps():
                for call in agent.take(
                    self.chat(agent.messages, template_variables=template_variables, **step)
                ):
                    try:
                        outcome = agent.function_for(call)()
                        outcome = awaited(outcome) if inspect.isawaitable(outcome) else outcome
                    except Exception as error:
                        outcome = error
                    agent.report(call, outcome)
        return agent.transcript()

    def classify(
        self,
        messages: Messages,
        labels: Iterable[str],
        *,
        template_variables: Mapping[str, Any] | None = None,
        lora: Lora | None = None,
        cache_salt: str | None = None,
        user: str | None = None,
    ) -> dict[str, float]:
        """As `Engine.classify`."""
        return self._result(
            self._inputs(Generative, "classify").classify(
                messages, labels, template_variables, lora, cache_salt, user
            )
        )

    def score(
        self,
        context: str | Integers,
        continuation: str | Integers,
        *,
        parse_special: bool = True,
        lora: Lora | None = None,
        cache_salt: str | None = None,
        user: str | None = None,
        top_logprobs: int | None = None,
    ) -> Score:
        """As `Engine.score`."""
        return self._result(
            self._inputs(Generative, "score").score(
                context, continuation, parse_special, lora, scope(cache_salt, user), top_logprobs
            )
        )

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> NDArray[np.float32]:
        """As `Engine.embed`."""
        preparation = self._inputs(Pooled, "embed", "embedding").embed(texts, truncate, prompt_name, prompt)
        return self._result(preparation)

    def rank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """As `Engine.rank`."""
        return self._result(self._inputs(Pooled, "rank", "reranker").rank(query, documents, truncate))

    def _generate(self, preparation: Preparation[Result], stream: bool) -> Result | Stream:
        return (
            Stream(self._ticket(preparation))
            if arguments.flag(stream, "stream")
            else self._result(preparation)
        )

    def _result(self, preparation: Preparation[R]) -> R:
        return _wait(self._ticket(preparation), None).result()
