"""The awaitable members of models and adapters."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
from typing import TYPE_CHECKING

from llamaaddon import _addon
from llamaaddon._core import arguments, footprint
from llamaaddon._core.gguf_header import hollow_model
from llamaaddon._core.model import load_lora, read, warn_of_an_unused_gpu
from llamaaddon._core.worker import worker_of
from llamaaddon._host import rpc
from llamaaddon.binding.lifetime import dispose_of
from llamaaddon.binding.metadata import AddonGgufMetadata
from llamaaddon.binding.worker import run
from llamaaddon.errors import ModelLoadError
from llamaaddon.types import MemoryBreakdown, ModelOptions, StrPath

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Self, Unpack

    from llamaaddon._core.tokenizer import Tokenize


class AddonModel(_addon.AddonModel):
    """A GGUF model. The constructor only records its arguments; `await init()` or `async with` loads it."""

    def __init__(
        self, modelPath: StrPath, params: ModelOptions | None = None, **options: Unpack[ModelOptions]
    ) -> None:
        super().__init__(modelPath, params, **options)
        rpc.addresses(self._worker_addresses)

    async def init(self, source: AddonGgufMetadata | None = None) -> bool:
        """Load the model. Returns False only after `abortActiveModelLoad()`.

        Raises `FileNotFoundError`, `ModelLoadError` with the reason, or `BackendError` for a device or a
        worker. Warns if `gpuLayers` were asked for and none was offloaded. After a cancel it can be retried.
        A `noAlloc` model can be planned from a `source` instead of its path, which may then be "".
        """
        if not isinstance(source, AddonGgufMetadata | None):
            raise TypeError(f"source must be an AddonGgufMetadata, not {type(source).__name__}")
        if source is not None and not self._is_outline:
            raise ValueError("a source has no weights, so the model must be created with noAlloc=True")
        headers = None if source is None else source._held()
        loop = asyncio.get_running_loop()
        failures: list[Exception] = []
        loading = True

        def deliver(fraction: float) -> None:
            try:
                if loading and not failures:
                    self._on_progress(fraction)
            except Exception as error:
                failures.append(error)
                self._set_abort(True)

        def report(fraction: float) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deliver, fraction)

        def load() -> _addon._Load | None:
            importlib.import_module("numpy")  # here, so that the first `tokenize` does not stall the loop
            with hollow_model(headers) if headers else contextlib.nullcontext() as path:
                return read(self, None if self._on_progress is None else report, path)

        try:
            loaded = await run(worker_of(self), load, [self], undo=lambda _: self._adopt(None))
        finally:
            loading = False
            if failures:
                self._set_abort(False)
        if failures:
            self._adopt(None)
            raise failures[0]
        ready = self._adopt(loaded)
        if ready and loaded is not None:
            warn_of_an_unused_gpu(self)
        return ready

    def tokenize(self, text: str, specialTokens: bool = False) -> NDArray[np.uint32]:
        """The tokens of `text`, with no BOS or EOS added.

        With `specialTokens`, the spelling of a control token becomes that token; otherwise it stays text.
        """
        if isinstance(text, str) and text:
            return self._tokenizer(self, text, arguments.flag(specialTokens, "specialTokens"))
        return super().tokenize(text, specialTokens)

    @functools.cached_property
    def _tokenizer(self) -> Tokenize:
        from llamaaddon._core.tokenizer import tokenizer_for

        return tokenizer_for(self)

    def getMemoryBreakdown(self) -> MemoryBreakdown:
        """What the weights take, mapped or not; with `noAlloc`, what they would take."""
        return footprint.of_model(self)

    async def loadLora(self, lora: _addon.AddonModelLora) -> None:
        """Read an adapter that was created for this model. It applies to no context until `setLoras`."""
        if not isinstance(lora, _addon.AddonModelLora):
            raise TypeError(f"lora must be an AddonModelLora, not {type(lora).__name__}")
        await run(worker_of(self), lambda: load_lora(self, lora), [self])

    async def dispose(self) -> None:
        """Free the model, after its contexts, samplers, grammar states and adapters. Idempotent."""
        await dispose_of([self])

    async def __aenter__(self) -> Self:
        if not await self.init():
            raise ModelLoadError(f"loading {self._file} was aborted")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.dispose()


class AddonModelLora(_addon.AddonModelLora):
    """A GGUF adapter. `AddonModel.loadLora` reads it, and `AddonContext.setLoras` applies it."""

    async def dispose(self) -> None:
        """Free the adapter and take it out of every context that uses it. Idempotent."""
        await dispose_of([self])
