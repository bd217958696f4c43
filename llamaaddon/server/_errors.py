"""What went wrong, as a status and OpenAI's error object."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from starlette.responses import JSONResponse

from llamaaddon.engine import ChatOptions
from llamaaddon.errors import ContextFullError, DisposedError, GrammarError, LlamaError, OverloadedError

Json: TypeAlias = dict[str, Any]

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The fields that a word in one of the Engine's messages may stand for, beside the field of that name.
_FIELDS = {
    "schema": ("response_format", "text", "json_schema", "grammar"),
    "template_variables": ("chat_template_kwargs",),
    "tool": ("tools",),
    "message": ("messages", "input"),
    "document": ("documents",),
    "reasoning": ("reasoning_budget", "reasoning_effort"),
    "repeat_penalty": ("repetition_penalty",),
    "penalty_window": ("repeat_last_n",),
    "dry_strength": ("dry_multiplier",),
}
_SUBJECTS = ("messages", "prompt", "input", "documents", "content", "tokens")
# Any other word is prose, even if the request has such a field: "user", or the "n" of a quoted line break.
_NAMES = {*ChatOptions.__annotations__, *_FIELDS, *_SUBJECTS, "query", "suffix"} - {"n", "content", "tokens"}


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
        self.param, self.status, self.code, self._headers = param, status, code, headers

    def described(self) -> Json:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def response(self) -> JSONResponse:
        return JSONResponse({"error": self.described()}, self.status, self._headers)


def overloaded(message: str) -> Refusal:
    return Refusal(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})


def refusal_for(error: Exception, fields: Collection[str]) -> Refusal:
    """`fields` are those that the request had. The error loses its traceback: a `Generation` keeps its
    error, and through that would keep the request's body until the next collection of cycles."""
    refusal = _refusal_for(error, fields)
    error.__traceback__ = None
    return refusal


def _refusal_for(error: Exception, fields: Collection[str]) -> Refusal:
    if isinstance(error, Refusal):
        return error
    message = str(error).replace("truncate=True", '"truncate": true')
    if isinstance(error, ContextFullError):
        return Refusal(message, _culprit(error, fields), code="context_length_exceeded")
    if isinstance(error, (ValueError, TypeError, OverflowError)):
        return Refusal(message, _culprit(error, fields))
    if isinstance(error, OverloadedError):
        return overloaded(message)
    if isinstance(error, DisposedError):
        return Refusal("the model has been closed: the server is shutting down", status=503)
    logging.getLogger("llamaaddon.server").error("a request failed", exc_info=error)
    return Refusal(message if isinstance(error, LlamaError) else "the server failed; see its log", status=500)


def _culprit(error: Exception, fields: Collection[str]) -> str | None:
    """The first field that the message speaks of, or else the request's main one."""
    words = [word for word in re.findall(r"\w+", str(error)[:200]) if word in _NAMES]
    if isinstance(error, ContextFullError):
        words = [word for word in ("document", "query") if word in words]
    elif isinstance(error, GrammarError):  # its message quotes the schema, whose words mean nothing here
        words = [*(word for word in words if word in ("tool", "logit_bias")), "schema", "tool"]
    names = (name for word in (*words, *_SUBJECTS) for name in (word, *_FIELDS.get(word, ())))
    return next((name for name in names if name in fields), None)
