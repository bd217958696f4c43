"""The exceptions that llamaaddon raises. Wrong arguments get the built-in ones.

An Engine's error about a sampling option, the tools or a constraint has that keyword as its `argument`.
"""

from __future__ import annotations

from collections.abc import Sequence

__all__ = [
    "BackendError",
    "ContextBusyError",
    "ContextFullError",
    "DecodeError",
    "DisposedError",
    "GrammarError",
    "LlamaError",
    "ModelLoadError",
    "OverloadedError",
    "StateFileError",
    "ToolError",
]


class LlamaError(Exception):
    """The base of every error in this module."""


class ModelLoadError(LlamaError, RuntimeError):
    """A model, an adapter or a context could not be found, converted or loaded."""


class DisposedError(LlamaError, RuntimeError):
    """The object, or the model that it belongs to, has been disposed of."""


class ContextBusyError(LlamaError, RuntimeError):
    """A synchronous call would touch a context, sampler or grammar state that is in use."""


class DecodeError(LlamaError, RuntimeError):
    """A batch was not evaluated; each of its sequences is unchanged or empty.

    `code` is llama.cpp's: 1 no room, 2 aborted, -1 invalid batch, -2 out of memory, -3 compute failed.
    """

    def __init__(self, message: str, code: int = -1) -> None:
        super().__init__(message)
        self.code = code


class ContextFullError(DecodeError):
    """The tokens do not fit in the sequence's share of the context. `code` is 1.

    `needed` and `available` count tokens. For a text so long that it was not read whole, `needed` is the
    least that it may take. From an `AddonContext`, `sequence` is the one that is full; if several are, or
    they share a `unifiedCache`, it is the longest.
    """

    def __init__(
        self, message: str, code: int = 1, *, needed: int = 0, available: int = 0, sequence: int | None = None
    ) -> None:
        super().__init__(message, code)
        self.needed, self.available, self.sequence = needed, available, sequence


class OverloadedError(LlamaError, RuntimeError):
    """`max_waiting` requests are waiting already. Nothing was queued, and a later try may succeed."""


class StateFileError(LlamaError, RuntimeError):
    """A saved state cannot be restored; the sequence is as it was.

    `tokens` holds the file's tokens when they are intact, so that they can be evaluated again.
    """

    def __init__(self, message: str, tokens: Sequence[int] | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens


class BackendError(LlamaError, RuntimeError):
    """A device, a back end or a remote worker cannot be used."""


class GrammarError(LlamaError, ValueError):
    """A grammar, schema or regex is invalid or past a limit, or it refuses a token."""


class ToolError(LlamaError, ValueError):
    """Raise it from a tool to tell the model what went wrong. Of other exceptions it learns only the type."""
