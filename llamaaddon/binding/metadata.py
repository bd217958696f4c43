"""A model's header, for planning the model before its weights are at hand."""

from __future__ import annotations

from collections.abc import Sequence

from llamaaddon._core import gguf_header
from llamaaddon._core.gguf_header import Source
from llamaaddon.binding.worker import complete
from llamaaddon.errors import DisposedError


class AddonGgufMetadata:
    """The header of a GGUF model, from which `AddonModel.init` can plan a `noAlloc` model."""

    _headers: list[gguf_header.Header] | None = None
    _disposed = False

    async def init(self, source: Sequence[Source]) -> None:
        """Read the header of each part of a model, from its path or from bytes that start with it.

        One path stands for all the parts. Raises `ModelLoadError` with the reason, and then changes nothing.
        """
        self._refuse_if_disposed()
        sources = gguf_header.checked(source)
        headers = await complete(lambda: gguf_header.read(sources))
        self._refuse_if_disposed()
        self._headers = headers

    async def dispose(self) -> None:
        """Free the header. Models that were planned from it are unaffected. Idempotent."""
        self._disposed, self._headers = True, None

    def _held(self) -> list[gguf_header.Header]:
        self._refuse_if_disposed()
        if self._headers is None:
            raise RuntimeError("the AddonGgufMetadata is not initialised: its init() must succeed first")
        return self._headers

    def _refuse_if_disposed(self) -> None:
        if self._disposed:
            raise DisposedError("the AddonGgufMetadata has been disposed of")
