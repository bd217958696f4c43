"""A model's header, for planning the model before its weights are at hand."""

from __future__ import annotations

from collections.abc import Sequence

from llamaaddon._core import gguf_header
from llamaaddon._core.gguf_header import Source
from llamaaddon.binding.holder import _Holder
from llamaaddon.binding.worker import complete


class AddonGgufMetadata(_Holder[list[gguf_header.Header]]):
    """The header of a GGUF model, from which `AddonModel.init` can plan a `noAlloc` model."""

    async def init(self, source: Sequence[Source]) -> None:
        """Read the header of each part of a model, from its path or from bytes that start with it.

        One path stands for all the parts. Raises `ModelLoadError` with the reason, and then changes nothing.
        """
        self._refuse_if_disposed()
        sources = gguf_header.checked(source)
        self._hold(await complete(lambda: gguf_header.read(sources)))

    async def dispose(self) -> None:
        """Free the header. Models that were planned from it are unaffected. Idempotent."""
        self._drop()
