"""Renders a conversation with the model's Jinja template, as transformers does, and tokenizes it safely."""

from __future__ import annotations

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from llamaaddon._core.model import Model, tokens_with
from llamaaddon._host import text_files
from llamaaddon.types import StrPath

Messages: TypeAlias = str | Sequence[Mapping[str, Any]]

_UNKNOWN, _CONTROL, _STRIPS_LEFT, _STRIPS_RIGHT = 1, 8, 128, 256  # token attributes


class Conversation:
    """The arguments of a call, as they were when it was made."""

    def __init__(self, messages: Messages, variables: Mapping[str, Any] | None) -> None:
        self.messages, self.variables = normalized(messages), dict(variables or {})


class ChatTemplate:
    """Raises `ValueError` if `source` is not a template."""

    def __init__(self, model: Model, source: str) -> None:
        self._model = model
        self._template = _compile(source)
        self._names = {
            name: model.getTokenString(token) if token >= 0 else ""
            for name, token in (("bos_token", model.tokenBos()), ("eos_token", model.tokenEos()))
        }
        self._controls = {
            model.getTokenString(token): token for token in tokens_with(model, _CONTROL | _UNKNOWN)
        }
        spellings = sorted(filter(None, self._controls), key=len, reverse=True)
        self._spelling = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._disguise = f"{secrets.randbelow(10**24):024}"  # digits pass through any filter unchanged

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render({**defaults, **self._names, **variables, "messages": messages})
        except Exception as error:
            raise ValueError(f"the chat template refused these messages: {error}") from error

    def close(self) -> None:
        """The Engine is closing. Quick, and may be called twice."""

    def tokenize(self, conversation: Conversation) -> list[int]:
        """Only the template's own control tokens become tokens. Their spellings in messages stay text."""
        hidden: list[str] = []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{self._disguise}{len(hidden) - 1:09}"

        def disguised(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {disguised(key): disguised(item) for key, item in value.items()}
            if isinstance(value, (list, tuple)):
                return [disguised(item) for item in value]
            return self._spelling.sub(hide, value) if isinstance(value, str) else value

        text = self.render(disguised(conversation.messages), disguised(conversation.variables))
        if not hidden:
            tokens: list[int] = self._model.tokenize(text, True).tolist()
            return tokens

        parts = self._spelling.split(text)  # text, control token, text, ...
        for index in range(1, len(parts), 2):
            attributes = self._model.getTokenAttributes(self._controls[parts[index]])
            if attributes & _STRIPS_LEFT:
                parts[index - 1] = parts[index - 1].rstrip()
            if attributes & _STRIPS_RIGHT:
                parts[index + 1] = parts[index + 1].lstrip()
        tokens = []
        for index, part in enumerate(parts):
            plain = re.sub(self._disguise + r"(\d{9})", lambda found: hidden[int(found[1])], part)
            tokens += [self._controls[part]] if index % 2 else self._model.tokenize(plain, False).tolist()
        return tokens


def load_template(model: Model, override: StrPath | None) -> ChatTemplate | str:
    """The template, or why `chat` cannot be used. A bad override raises; a bad model still completes."""
    if override is not None:
        is_text = isinstance(override, str)
        source = (
            str(override) if is_text else text_files.decode_text(Path(override).read_bytes(), str(override))
        )
        if "messages" not in source:
            raise ValueError("chat_template must be a Jinja template that uses `messages`, or a Path to one")
        return ChatTemplate(model, source)
    source = model.getMetadata().get("tokenizer.chat_template", "")
    try:
        if "messages" in source:
            return ChatTemplate(model, source)
        problem = "this model has no chat template"
    except ValueError as error:
        problem = str(error)
    return f"{problem}: pass chat_template= to the Engine, or use complete()"


def normalized(messages: Messages) -> list[dict[str, Any]]:
    """A checked copy of the conversation, with content given in text parts joined."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise TypeError(f"messages must be a str or a list of messages, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty")
    return [_message(message, number) for number, message in enumerate(messages)]


def _message(message: object, number: int) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise TypeError(f"message {number} must be a dict with a role and content, not {message!r:.60}")
    if not isinstance(message.get("role"), str):
        raise ValueError(f"message {number} has no role")
    content = message.get("content")
    if isinstance(content, (list, tuple)):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"message {number} has a part that is not text, and only text is supported")
        return {**message, "content": "".join(part["text"] for part in content)}
    if content is None and "tool_calls" not in message:
        raise ValueError(f"message {number} has no content")
    if not isinstance(content, (str, type(None))):
        raise TypeError(f"the content of message {number} must be text, not {type(content).__name__}")
    return dict(message)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise, strftime_now=lambda layout: datetime.now().strftime(layout)
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is invalid, at line {error.lineno}: {error.message}") from None


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # Jinja's own would escape HTML


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training; here it only passes them through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
