"""The Engine for asyncio."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from llamaaddon._chat import Messages
from llamaaddon._core.lifetime import abort
from llamaaddon._core.runtime import flush_log
from llamaaddon.binding.worker import complete
from llamaaddon.engine._agent import Agent
from llamaaddon.engine._base import _Base
from llamaaddon.engine._input.generative import Generative
from llamaaddon.engine._input.options import scope
from llamaaddon.engine._input.pooled import Pooled
from llamaaddon.engine._requests import Preparation
from llamaaddon.engine.generation import Generation, Request, _Pending
from llamaaddon.engine.options import ChatOptions, Lora, RequestOptions
from llamaaddon.engine.results import RenderedPrompt, Score, Transcript
from llamaaddon.types import Integers

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Self, Unpack

R = TypeVar("R")


class Engine(_Base):
    """One model, serving any number of concurrent requests. `async with` loads it and frees it.

    `model` is any name that `resolve_model` takes. `sequences` requests run at once, and the rest wait in
    order. Each may use `context_size` tokens: by default the trained length, or what the free
    memory allows. More than the model takes is an error, unless `cap_context_size` lowers it. `gpu_layers`
    is a number, or "auto" for as many as fit on `devices` (by default all) and the `rpc` workers, shared
    as `tensor_split` says. `cpu_experts` is how many layers keep their experts on the CPU.
    Where the model allows it, the Engine drafts tokens from the text so far
    and with its head: `speculate=False` switches that off, and `draft` names a head or a smaller model.
    `kv_type` quantizes the cache, for example "q8_0". `mmap=True` maps the weights, so that
    processes share them; by default they are copied where that is faster and there is room.
    `chat_template` is Jinja text, or a `Path`. `kernels="llama.cpp"` switches our CPU kernels off.
    Without `threads`, each physical core gets one, and fewer are used while the machine is busy.
    Past `max_waiting` waiting requests, a new one raises `OverloadedError`. Conversations that leave the
    context are parked in `cache_ram` bytes, by default a quarter of the free memory. `cache_dir` also keeps
    prompts on disk, within `cache_size` bytes. `projector` names the file that encodes images, if it is
    not the model's own, and `image_tokens` is the most that one image may take.
    """

    def _set_up(self) -> None:
        self._opening, self._closing = asyncio.Lock(), asyncio.Lock()
        # Quick preparations stay in order on one thread, and no slow one is ever before them.
        self._quick, self._threads = (ThreadPoolExecutor(count, "llamaaddon-input") for count in (1, 8))

    async def open(self) -> Self:
        """Find, download or convert the model, and load it. Does nothing if it is open already."""
        async with self._opening:
            if self._begin_opening():
                try:
                    loading = self._quick.submit(contextvars.copy_context().run, self._load, self._owner)
                    loaded = await asyncio.wrap_future(loading)
                    self._refuse_if_closed()
                except BaseException:
                    abort(self._owner.give_up())
                    await complete(self._owner.dispose)
                    raise
                self._loaded = loaded
                flush_log()
        return self

    async def close(self) -> None:
        """End unfinished requests, or `open`, with `DisposedError`, and free the model. Idempotent."""
        finish = self._begin_closing()
        async with self._closing:
            try:
                await complete(finish)
            finally:
                self._quick.shutdown(wait=False)
                self._threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def chat(
        self,
        messages: Messages,
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generation:
        """Answer a user's text, or a list of `{"role": ..., "content": ...}`. Await it or iterate over it.

        `template_variables` go to the chat template, such as `documents`. A prompt that cannot
        fit raises `ContextFullError`.
        """
        preparation = self._inputs(Generative, "chat").chat(messages, template_variables, options)
        return Generation(self._pending(preparation))

    def render(
        self,
        messages: Messages,
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Request[RenderedPrompt]:
        """The prompt that `chat` would read with the same arguments, even if it is too long for that."""
        inputs = self._inputs(Generative, "render")
        return Request(self._pending(inputs.render(messages, template_variables, options)))

    def run(
        self,
        messages: Messages,
        *,
        max_steps: int = 8,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Coroutine[Any, Any, Transcript]:
        """Chat, call the functions in `tools` that the model asks for, and go on until it answers.

        Of a function's failure the model learns the type, or the text of a `ToolError`. After `max_steps`
        answers with calls, `finish_reason` is "tool_calls". Plain functions run on threads, and async ones
        on this loop.
        """
        return self._run(Agent(messages, max_steps, options), dict(template_variables or {}))

    async def _run(self, agent: Agent, variables: Mapping[str, Any]) -> Transcript:
        self._inputs(Generative, "run")
        await _on_a_thread(agent.check)
        with agent.keeping_messages():
            for options in agent.steps():
                for call in agent.take(
                    await self.chat(agent.messages, template_variables=variables, **options)
                ):
                    try:
                        outcome = await _on_a_thread(agent.function_for(call))
                        outcome = await outcome if inspect.isawaitable(outcome) else outcome
                    except Exception as error:
                        outcome = error
                    agent.report(call, outcome)
        return agent.transcript()

    def complete(
        self,
        prompt: str | Integers,
        *,
        suffix: str | None = None,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Generation:
        """Continue a text or token ids, with no template. Await it or iterate over it.

        In text, the spelling of a control token becomes that token unless `parse_special` is False, and BOS
        is added if the model wants it. With `suffix`, the model writes what belongs between the two, and
        both stay plain text.
        """
        preparation = self._inputs(Generative, "complete").complete(prompt, suffix, parse_special, options)
        return Generation(self._pending(preparation))

    def classify(
        self,
        messages: Messages,
        labels: Iterable[str],
        *,
        template_variables: Mapping[str, Any] | None = None,
        lora: Lora | None = None,
        cache_salt: str | None = None,
        user: str | None = None,
    ) -> Request[dict[str, float]]:
        """How likely each label is to be the whole answer, given that one of them is. Best first."""
        inputs = self._inputs(Generative, "classify")
        return Request(
            self._pending(inputs.classify(messages, labels, template_variables, lora, cache_salt, user))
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
    ) -> Request[Score]:
        """The log-probability of each token of `continuation`, after `context`.

        Texts are read as by `complete`.
        """
        return Request(
            self._pending(
                self._inputs(Generative, "score").score(
                    context, continuation, parse_special, lora, scope(cache_salt, user), top_logprobs
                )
            )
        )

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Request[NDArray[np.float32]]:
        """One unit vector for each text, as rows; a single text gives a single vector.

        A text longer than `context_size` raises `ContextFullError`, unless `truncate` allows cutting it:
        at the model's `max_seq_length`, unless `context_size` was given. Before each text goes `prompt`, or
        the model's own of the name `prompt_name`, such as "query" or "document", or else its default one.
        """
        preparation = self._inputs(Pooled, "embed", "embedding").embed(texts, truncate, prompt_name, prompt)
        return Request(self._pending(preparation))

    def rank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> Request[NDArray[np.float32]]:
        """The relevance score of each document, in the order given. `truncate` cuts long documents.

        It is the model's raw logit, or with two labels the log-odds of the relevant one. For Qwen3's
        rerankers, which end in a softmax, it is the probability of "yes".
        """
        preparation = self._inputs(Pooled, "rank", "reranker").rank(query, documents, truncate)
        return Request(self._pending(preparation))

    def _pending(self, preparation: Preparation[R]) -> _Pending[R]:
        return _Pending(self._ticket(preparation), self._threads if preparation.is_slow else self._quick)


async def _on_a_thread(function: Callable[[], R]) -> R:
    """One of its own, since the caller's function may block for as long as it likes."""

    def call() -> R:
        try:
            return function()
        except StopIteration as error:  # which a future cannot hold
            raise RuntimeError("the function raised StopIteration") from error

    threads = ThreadPoolExecutor(1, "llamaaddon-tool")
    try:
        return await asyncio.wrap_future(threads.submit(contextvars.copy_context().run, call))
    finally:
        threads.shutdown(wait=False)
