"""What a helper process can be asked to do. A job takes what the helper holds, and returns JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llamaaddon._chat import plain_tools
from llamaaddon._chat.dialect import Dialect
from llamaaddon._chat.jinja import Compiled
from llamaaddon._chat.messages import Message, normalized, refuse_surrogates
from llamaaddon._chat.rendering import END, Part, Rendering, TooLong
from llamaaddon._chat.values import Snapshot
from llamaaddon._formats import library


@dataclass
class Templates:
    """A model's templates by name, and the spellings of its tokens. Each process compiles what it needs."""

    sources: dict[str, str]
    controls: list[str]
    user_defined: list[str]
    named_tokens: dict[str, str]  # such as `bos_token`
    _dialects: dict[str, Dialect] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type[Templates], tuple[object, ...]]:
        return Templates, (self.sources, self.controls, self.user_defined, self.named_tokens)

    def compile(self, name: str) -> Compiled:
        return Compiled(self.sources[name], self.controls, self.user_defined)

    def __getitem__(self, name: str) -> Dialect:
        if name not in self._dialects:
            compiled = self.compile(name)
            tagged = {key: compiled.markers.tag(text) for key, text in self.named_tokens.items()}
            self._dialects[name] = Dialect(compiled, tagged)
        return self._dialects[name]

    def name_for(self, has_tools: bool) -> str:
        wanted = ("tool_use", "default") if has_tools else ("default", "tool_use")
        return next(name for name in (*wanted, *self.sources) if name in self.sources)


class Changes(NamedTuple):
    """What the Engine does to the caller's conversation."""

    variables: Mapping[str, Any] = {}
    dropped: Sequence[int] = ()  # the indexes of messages
    described: list[dict[str, Any]] | None = None  # tools that the template ignores, for the system message
    is_plain: bool = False  # calls and results become ordinary text
    image_tag: str = ""
    # Further messages, in which case the prompt ends where the content of the last one would begin.
    appended: Sequence[Message] = ()


def describe(templates: Templates, path: str, request: dict[str, Any]) -> dict[str, Any]:
    return library.describe(path, request)


def first_violation(_: object, schema: str, text: str) -> str | None:
    from llamaaddon._grammars.schema_values import checked

    try:
        checked(schema, text)
    except ValueError as error:
        return str(error)
    return None


def check(templates: Templates, name: str) -> None:
    templates.compile(name)


def capabilities(templates: Templates, name: str) -> list[bool]:
    dialect = templates[name]
    return [dialect.renders_tools, dialect.renders_calls, dialect.renders_results]


def render(
    templates: Templates,
    name: str,
    given_messages: Snapshot,
    given_variables: Mapping[str, Snapshot],
    changes: Changes,
    meant: Sequence[str],
    continues: Part | None,
    most: int,
) -> dict[str, Any]:
    variables = {key: snapshot.load() for key, snapshot in given_variables.items()}
    try:
        dialect, whole, dropped = templates[name], normalized(given_messages.load()), set(changes.dropped)
        messages = [message for index, message in enumerate(whole) if index not in dropped]
        if changes.appended:
            messages += normalized([*changes.appended[:-1], changes.appended[-1] | {"content": END}])
        variables |= changes.variables
        if changes.is_plain:
            messages = plain_tools.spelled_out(messages)
        if changes.described:
            messages = plain_tools.with_offer(messages, changes.described, explains=changes.is_plain)
        if any("tool_calls" in message for message in messages) and not dialect.renders_calls:
            dialect = templates[templates.name_for(has_tools=True)]
        if unread := [name for name in meant if name not in dialect.compiled.variables]:
            raise ValueError(
                f"the chat template never reads the variable {unread[0]!r:.60}, so it would be lost"
            )
        user_defined = dialect.user_defined
        dialect = dialect.given(variables) if dialect.needs_variables else dialect
        rendering = Rendering(dialect, messages, variables, continues, most, changes.image_tag)
        parts = rendering.parts()
        if changes.appended:
            at = next((at for at, part in enumerate(parts) if END in part), 0)
            parts[at:] = [parts[at].rpartition(END)[0]]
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
    markers = {"user_defined": user_defined, "openers": dialect.openers}
    return {"parts": parts, "ignored_keys": rendering.ignored_keys, **markers}
