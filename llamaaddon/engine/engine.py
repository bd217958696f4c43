"""The Engine for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from llamaaddon._core.runtime import flush_log
from llamaaddon.binding.lifetime import dispose_of
from llamaaddon.engine._base import _Base
from llamaaddon.engine._input.chat import Messages
from llamaaddon.engine._input.generative import Generative
from llamaaddon.engine._input.pooled import Pooled
from llamaaddon.engine._input.requests import Preparation
from llamaaddon.engine._loading import load
from llamaaddon.engine.generation import Generation, _Pending
from llamaaddon.engine.options import Lora, RequestOptions
from llamaaddon.engine.results import Score
from llamaaddon.types import Integers

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Self, Unpack

R = TypeVar("R")


class Engine(_Base):
    """One model, serving any number of concurrent requests. `async with` loads it and frees it.

    `model` is any name that `resolve_model` takes. `sequences` requests run at once, and the rest wait in
    order. Each may use `context_size` tokens: by default the training size, at most 4096. `gpu_layers`
    is a number, or "auto" for as many as fit on `devices` (by default all) and the `rpc` workers, shared
    as `tensor_split` says. `speculate` guesses ahead from the text so far, and `draft` with a smaller
    model. `kv_type` quantizes the cache, for example "q8_0". `mmap=True` maps the weights, so that
    processes share them; by default they are copied where that is faster and there is room.
    `chat_template` is Jinja text, or a `Path`. `kernels="llama.cpp"` switches our CPU kernels off.
    Without `threads`, each physical core gets one, and fewer are used while the machine is busy.
    """

    def _set_up(self) -> None:
        self._opening, self._closing = asyncio.Lock(), asyncio.Lock()
        self._threads = ThreadPoolExecutor(thread_name_prefix="llamaaddon-input")

    async def open(self) -> Self:
        """Find, download or convert the model, and load it. Does nothing if it is open already."""
        async with self._opening:
            if self._begin_opening():
                try:
                    loaded = await asyncio.to_thread(load, self._settings, self._owner)
                    self._refuse_if_closed()
                except BaseException:
                    await dispose_of(self._owner.give_up())
                    raise
                self._loaded = loaded
                flush_log()
        return self

    async def close(self) -> None:
        """End unfinished requests with `DisposedError`, and free the model. Idempotent."""
        resources = self._begin_closing()
        async with self._closing:
            try:
                await dispose_of(resources)
            finally:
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
        **options: Unpack[RequestOptions],
    ) -> Generation:
        """Answer a user's text, or a list of `{"role": ..., "content": ...}`. Await it or iterate over it.

        `template_variables` go to the chat template, such as `tools` or `enable_thinking`. A prompt that
        cannot fit raises `ContextFullError`.
        """
        preparation = self._inputs(Generative, "chat").chat(messages, template_variables, options)
        return Generation(self._pending(preparation))

    def complete(self, prompt: str | Integers, **options: Unpack[RequestOptions]) -> Generation:
        """Continue a text or token ids, with no template. Await it or iterate over it.

        In text, the spelling of a control token becomes that token, and BOS is added if the model wants it.
        """
        return Generation(self._pending(self._inputs(Generative, "complete").complete(prompt, options)))

    async def score(
        self, context: str | Integers, continuation: str | Integers, *, lora: Lora | None = None
    ) -> Score:
        """The log-probability of each token of `continuation`, after `context`."""
        return await self._pending(
            self._inputs(Generative, "score").score(context, continuation, lora)
        ).result()

    async def embed(self, texts: str | Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """One unit vector for each text, as rows; a single text gives a single vector.

        A text longer than `context_size` raises `ContextFullError`, unless `truncate` allows cutting it.
        """
        preparation = self._inputs(Pooled, "embed", "an embedding model").embed(texts, truncate)
        vectors = await self._pending(preparation).result()
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    async def rank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """The raw relevance score of each document, in the order given. `truncate` cuts long documents."""
        preparation = self._inputs(Pooled, "rank", "a reranker").rank(query, documents, truncate)
        return await self._pending(preparation).result()

    def _pending(self, preparation: Preparation[R]) -> _Pending[R]:
        return _Pending(self._ticket(preparation), self._threads)
