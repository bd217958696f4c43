"""What went wrong, as a status and the field at fault. Each protocol gives it a shape."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, TypeAlias

from llamaaddon.errors import ContextFullError, DisposedError, LlamaError, OverloadedError

Json: TypeAlias = dict[str, Any]

SUBJECT = ""  # stands for the prompt, or the texts, among the Engine's arguments
TOO_LONG = "context_length_exceeded"

log = logging.getLogger("llamaaddon.server")


class Refusal(Exception):
    """`param` is the field at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def with_its_field(self) -> str:
        """The message, for a protocol whose errors have nothing else."""
        return str(self) if (self.param or "") in str(self) else f"{self} (in {self.param})"


def overloaded(message: str) -> Refusal:
    return Refusal(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})


def shutting_down() -> Refusal:
    return Refusal("the model has been closed: the server is shutting down", status=503)


def refusal_for(error: Exception, sources: Mapping[str, str]) -> Refusal:
    """`sources` has the field that each of the Engine's arguments came from. The error loses its traceback:
    a `Generation` keeps its error, and through that would keep the body until cycles are next collected."""
    refusal = _refusal_for(error, sources.get(getattr(error, "argument", SUBJECT), sources.get(SUBJECT)))
    error.__traceback__ = None
    return refusal


def _refusal_for(error: Exception, field: str | None) -> Refusal:
    if isinstance(error, Refusal):
        return error
    message = str(error).replace("truncate=True", '"truncate": true')
    if isinstance(error, ContextFullError):  # clients know it by Anthropic's words
        counts = f"{error.needed} tokens > {error.available} maximum"
        return Refusal(f"prompt is too long: {counts}; {message}", field, code=TOO_LONG)
    if isinstance(error, (ValueError, TypeError, OverflowError)):
        return Refusal(message, field)
    if isinstance(error, OverloadedError):
        return overloaded(message)
    if isinstance(error, DisposedError):
        return shutting_down()
    log.error("a request failed", exc_info=error)
    return Refusal(message if isinstance(error, LlamaError) else "the server failed; see its log", status=500)
