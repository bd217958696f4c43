"""The Engine's public face."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from llamaaddon import _addon
from llamaaddon.binding.model import AddonModel
from llamaaddon.engine import loading
from llamaaddon.engine._input import chat
from llamaaddon.engine.encoders import Encoder
from llamaaddon.engine.generation import Generation
from llamaaddon.engine.generator import Generator
from llamaaddon.engine.options import Lora, RequestOptions, flag, strings
from llamaaddon.engine.results import Score
from llamaaddon.errors import DisposedError
from llamaaddon.models import DEFAULT_MODEL
from llamaaddon.types import Integers, Kernels, StrPath

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Self, Unpack

S = TypeVar("S", Generator, Encoder)


class Engine:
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

    def __init__(
        self,
        model: StrPath = DEFAULT_MODEL,
        *,
        sequences: int = 4,
        context_size: int | None = None,
        threads: int | None = None,
        gpu_layers: int | Literal["auto"] = "auto",
        devices: Sequence[str] | None = None,
        tensor_split: Sequence[float] | None = None,
        rpc: Sequence[str] | None = None,
        speculate: bool = False,
        draft: StrPath | None = None,
        kv_type: str | None = None,
        flash_attention: bool | None = None,
        mmap: bool | None = None,
        chat_template: StrPath | None = None,
        kernels: Kernels = "auto",
    ) -> None:
        for name, value in (("model", model), ("draft", draft or ""), ("chat_template", chat_template or "")):
            if not isinstance(value, (str, os.PathLike)):
                raise TypeError(f"{name} must be a str or an os.PathLike, not {type(value).__name__}")
        if context_size is not None:
            context_size = _addon._checked_integer(context_size, "context_size", 2, 1 << 24)
        if gpu_layers != "auto":
            gpu_layers = _addon._checked_integer(gpu_layers, 'gpu_layers, unless "auto",', -1, 2**31 - 1)
        mmap = None if mmap is None else flag({"mmap": mmap}, "mmap")
        _addon._choose_kernels(kernels)
        self._settings = loading.Settings(
            model,
            _addon._checked_integer(sequences, "sequences", 1, 256),
            context_size,
            gpu_layers,
            draft,
            flag({"speculate": speculate}, "speculate"),
            chat_template,
            {
                "devices": devices,
                "tensorSplit": tensor_split,
                "rpc": rpc,
                "useMmap": mmap,
                "kernels": kernels,
            },
            {"threads": threads, "kvCacheType": kv_type, "flashAttention": flash_attention},
        )
        self._cleanup = contextlib.AsyncExitStack()
        self._opening, self._closing = asyncio.Lock(), asyncio.Lock()
        self._loaded: loading.Loaded | None = None
        self._closed = False

    async def open(self) -> Self:
        """Find, download or convert the model, and load it. Does nothing if it is open already."""
        async with self._opening:
            self._refuse_if_closed()
            if self._loaded is None:
                async with contextlib.AsyncExitStack() as cleanup:
                    loaded = await loading.load(self._settings, cleanup)
                    self._refuse_if_closed()
                    self._loaded, self._cleanup = loaded, cleanup.pop_all()
        return self

    async def close(self) -> None:
        """End unfinished requests with `DisposedError`, and free the model. Idempotent."""
        self._closed, self._loaded = True, None
        async with self._closing:
            await self._cleanup.aclose()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def model(self) -> AddonModel:
        """The loaded model, for tokenizing, metadata and adapters."""
        return self._open().model

    @property
    def context_size(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._open().context_size

    def chat(
        self,
        messages: chat.Messages,
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Generation:
        """Answer a user's text, or a list of `{"role": ..., "content": ...}`. Await it or iterate over it.

        `template_variables` go to the chat template, such as `tools` or `enable_thinking`. A prompt that
        cannot fit raises `ContextFullError`.
        """
        generator = self._service(Generator, "chat", "a generative model")
        return generator.chat(chat.normalized(messages), dict(template_variables or {}), options)

    def complete(self, prompt: str | Integers, **options: Unpack[RequestOptions]) -> Generation:
        """Continue a text or token ids, with no template. Await it or iterate over it.

        In text, the spelling of a control token becomes that token, and BOS is added if the model wants it.
        """
        return self._service(Generator, "complete", "a generative model").complete(prompt, options)

    async def score(
        self, context: str | Integers, continuation: str | Integers, *, lora: Lora | None = None
    ) -> Score:
        """The log-probability of each token of `continuation`, after `context`."""
        return await self._service(Generator, "score", "a generative model").score(
            context, continuation, lora
        )

    async def embed(self, texts: str | Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """One unit vector for each text, as rows; a single text gives a single vector.

        A text longer than `context_size` raises `ContextFullError`, unless `truncate` allows cutting it.
        """
        encoder = self._service(Encoder, "embed", "an embedding model")
        vectors = await encoder.embed(strings(texts, "each text"), truncate)
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    async def rank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """The raw relevance score of each document, in the order given. `truncate` cuts long documents."""
        encoder = self._service(Encoder, "rank", "a reranker")
        if not isinstance(query, str):
            raise TypeError(f"query must be a str, not {type(query).__name__}")
        return await encoder.rank(query, strings(documents, "each document"), truncate)

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise DisposedError("the Engine has been closed")

    def _open(self) -> loading.Loaded:
        self._refuse_if_closed()
        if self._loaded is None:
            raise RuntimeError("the Engine is not open: use `async with`, or await its open()")
        return self._loaded

    def _service(self, service: type[S], action: str, needed: loading.Kind) -> S:
        loaded = self._open()
        if loaded.kind != needed or not isinstance(loaded.service, service):
            raise ValueError(f"{action} needs {needed}, but {self._settings.model} is {loaded.kind}")
        return loaded.service
