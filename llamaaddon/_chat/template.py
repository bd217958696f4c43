"""A model's chat templates, as the Engine uses them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaaddon._chat import jobs, preambles
from llamaaddon._chat.conversation import Conversation
from llamaaddon._chat.helpers import Crash, Helpers, Limits
from llamaaddon._chat.tokens import Tokenizer
from llamaaddon._core.model import Model
from llamaaddon._host import text_files
from llamaaddon.types import StrPath

MOST_SOURCE = 500_000  # characters

_NONE = jobs.Changes()
_KEY = "tokenizer.chat_template"
_ADVICE = "pass chat_template= to the Engine, or use complete()"


@dataclass(frozen=True)
class Rendered:
    text: str
    tokens: list[int]  # a negative one is the complement of an image's index
    boundaries: list[int]  # the lengths at which text follows a marker, as at the start of a message
    openers: frozenset[int]  # the control tokens that begin a turn, and so can be no part of an answer


@dataclass(frozen=True)
class Capabilities:
    """What reaches the prompt: offered tools, and the calls and results in the history."""

    tools: bool
    calls: bool
    results: bool


class ChatTemplate:
    """`sources` is one template, or several by name. Its methods block, and any thread may call them."""

    def __init__(
        self, model: Model, sources: str | Mapping[str, str], helpers: Helpers | None = None
    ) -> None:
        """`helpers` that have had no job may be handed over, so that their start is not waited for."""
        self.tokenizer = tokenizer = Tokenizer(model)
        names = {
            name: model.getTokenString(token) if token >= 0 else ""
            for name, token in (("bos_token", model.tokenBos()), ("eos_token", model.tokenEos()))
        }
        named = {"default": sources} if isinstance(sources, str) else dict(sources)
        if "tool_use" not in named and (calling := preambles.with_calls(named.get("default", ""))):
            named["tool_use"] = calling
        self._templates = jobs.Templates(named, [*tokenizer.controls], [*tokenizer.user_defined], names)
        self._words = {word for source in named.values() for word in re.findall(r"\w+", source[:MOST_SOURCE])}
        self._faults: dict[str, str | None] = {}
        self._capabilities: Capabilities | None = None
        self._helpers = helpers or Helpers(None)
        self._helpers.shared = self._templates

    def source(self, has_tools: bool) -> str:
        return self._templates.sources[self._templates.name_for(has_tools)]

    def fault(self, has_tools: bool = False) -> str | None:
        """Why the template does not compile, if it does not."""
        if (name := self._templates.name_for(has_tools)) not in self._faults:
            try:
                if len(self.source(has_tools)) > MOST_SOURCE:
                    raise ValueError(
                        f"the chat template is longer than the limit of {MOST_SOURCE:,} characters"
                    )
                self._helpers.run(jobs.check, (name,), self._limits(has_tools, 0, 0))
            except Crash:
                raise
            except ValueError as error:
                self._faults[name] = str(error)
            else:
                self._faults[name] = None
        return self._faults[name]

    @property  # a `cached_property` would wait for the helper under a lock that all templates share
    def capabilities(self) -> Capabilities:
        """Of the template that is used when tools are offered."""
        if self._capabilities is None:
            found = self._helpers.run(jobs.capabilities, (self._usable(True),), self._limits(True, 0, 0))
            self._capabilities = Capabilities(*map(bool, found))
        return self._capabilities

    def describe(self, library: str, request: dict[str, Any], has_tools: bool, size: int) -> Any:
        """Has llama.cpp's chat parser analyse the template, under the limits for `size` bytes of input."""
        self._usable(has_tools)
        return self._helpers.run(jobs.describe, (library, request), self._limits(has_tools, 0, size))

    def render(
        self,
        conversation: Conversation,
        changes: jobs.Changes = _NONE,
        check: Callable[[str], object] = len,
    ) -> Rendered:
        """`check` may refuse the text before it is tokenized."""
        has_tools = conversation.has_tools or "tools" in changes.variables
        name = self._usable(has_tools)
        if "tools" in changes.variables and not self.capabilities.tools:
            raise ValueError("the chat template would drop the tools")
        changes = changes._replace(image_tag=(tag := conversation.image_tag))
        given, most = (conversation.messages, conversation.variables), 4_000_000 + 4 * conversation.size
        limits = self._limits(has_tools, len(conversation.roles), conversation.size)
        continues = None if changes.appended else conversation.continues
        reply = self._helpers.run(
            jobs.render,
            (name, *given, changes, conversation.meant, continues, most),
            None if self._calls_back(conversation) else limits,
        )
        for key in () if changes.appended else reply["ignored_keys"]:
            warnings.warn(f"the chat template ignores the key {key} of a message", stacklevel=1)
        text = "".join(parts := reply["parts"])
        text = re.sub(rf"{tag}\d{{4}}", "<image>", text) if tag else text
        check(text)
        tokens, boundaries = self.tokenizer.tokenize(parts, reply["user_defined"], conversation.tokenized)
        controls = self.tokenizer.controls
        openers = frozenset(controls[each] for each in reply["openers"] if each in controls)
        return Rendered(text, tokens, boundaries, openers)

    def close(self) -> None:
        """Ends the helper processes. Quick, and may be called twice."""
        self._helpers.close()

    def _calls_back(self, conversation: Conversation) -> bool:
        """Whether the template may use a function or an object of the caller's, which no helper has."""
        words = self._words
        return any(name in words and one.calls_back(words) for name, one in conversation.variables.items())

    def _usable(self, has_tools: bool) -> str:
        if fault := self.fault(has_tools):
            raise ValueError(f"{fault}: {_ADVICE}")
        return self._templates.name_for(has_tools)

    def _limits(self, has_tools: bool, messages: int, size: int) -> Limits:
        return limits_for(self.source(has_tools), messages, size)


def limits_for(source: str, messages: int, size: int) -> Limits:
    return Limits(1.5 + len(source) / 100_000 + messages / 500 + size / 2**20, 400 * 2**20 + 40 * size)


def load_template(
    model: Model, override: StrPath | None, helpers: Helpers | None = None
) -> ChatTemplate | str:
    """The template, or why there is none. A bad override raises; a model's own compiles at first use."""
    if override is None:
        sources = {
            key[len(_KEY) + 1 :] or "default": source
            for key, source in model.getMetadata().items()
            if f"{key}.".startswith(f"{_KEY}.") and "messages" in source
        }
        if sources:
            return ChatTemplate(model, sources, helpers)
        if helpers:
            helpers.close()
        return f"this model has no chat template: {_ADVICE}"
    is_text = isinstance(override, str)
    source = str(override) if is_text else text_files.decode_text(Path(override).read_bytes(), str(override))
    if "messages" not in source:
        raise ValueError("chat_template must be a Jinja template that uses `messages`, or a Path to one")
    template = ChatTemplate(model, source, helpers)
    try:
        if fault := template.fault():
            raise ValueError(fault)
    except BaseException:
        template.close()
        raise
    return template
