"""What a helper process can be asked to do. Each job takes the model's `Forms`, and returns JSON's types."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llamaaddon._formats import library
from llamaaddon.engine._input.chat import plain_tools
from llamaaddon.engine._input.chat.messages import normalized, refuse_surrogates
from llamaaddon.engine._input.chat.rendering import Form, Rendering, TooLong


@dataclass
class Forms:
    """A model's templates by name, and the spellings of its tokens. Each process compiles what it needs."""

    sources: dict[str, str]
    controls: list[str]
    user_defined: list[str]
    names: dict[str, str]
    _compiled: dict[str, Form] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Form:
        if name not in self._compiled:
            self._compiled[name] = Form(self.sources[name], self.controls, self.user_defined, self.names)
        return self._compiled[name]

    def name_for(self, has_tools: bool) -> str:
        wanted = ("tool_use", "default") if has_tools else ("default", "tool_use")
        return next(name for name in (*wanted, *self.sources) if name in self.sources)


class Changes(NamedTuple):
    """What the Engine does to the caller's conversation."""

    variables: Mapping[str, Any] = {}
    dropped: Sequence[int] = ()  # the indexes of messages
    described: list[dict[str, Any]] | None = (
        None  # tools for the system message, since the template ignores them
    )
    is_plain: bool = False  # calls and results become ordinary text
    image_tag: str = ""


def describe(forms: Forms, name: str, path: str, request: dict[str, Any]) -> dict[str, Any]:
    return library.describe(path, request)


def check(forms: Forms, name: str) -> None:
    forms[name]


def abilities(forms: Forms, name: str) -> list[bool]:
    dialect = forms[name].dialect
    return [dialect.renders_tools, dialect.renders_calls, dialect.renders_results]


def render(
    forms: Forms,
    name: str,
    snapshots: tuple[bytes, bytes],
    changes: Changes,
    continues: bool,
    splits: bool,
    most: int,
) -> dict[str, Any]:
    given, variables = map(pickle.loads, snapshots)
    try:
        form, whole, dropped = forms[name], normalized(given), set(changes.dropped)
        messages = [message for index, message in enumerate(whole) if index not in dropped]
        variables |= changes.variables
        if changes.is_plain:
            messages = plain_tools.spelled_out(messages)
        if changes.described:
            messages = plain_tools.with_offer(messages, changes.described, explains=changes.is_plain)
        if any("tool_calls" in message for message in messages) and not form.dialect.renders_calls:
            form = forms[forms.name_for(has_tools=True)]
        user_defined = form.user_defined
        rendering = Rendering(form, messages, variables, continues, most, changes.image_tag)
        parts = rendering.parts()
        opening = rendering.generation_prompt() if splits and not continues else ""
        try:
            "".join(parts).encode()
        except UnicodeEncodeError:
            for number, message in enumerate(whole):
                refuse_surrogates(message, f"message {number}")
            for key, value in variables.items():
                refuse_surrogates(value, f"the template's variable {key!r}")
            refuse_surrogates(parts, "the prompt")
    except RecursionError:
        raise ValueError("a value in the conversation is nested too deeply") from None
    except (TooLong, TypeError) as error:
        raise ValueError(str(error)) from None
    reply = {"parts": parts, "user_defined": user_defined, "generation_prompt": opening}
    return reply | {"ignored_keys": rendering.ignored_keys}
