"""A model's chat templates, as the Engine uses them."""

from __future__ import annotations

import functools
import itertools
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaaddon._core.model import Model
from llamaaddon._host import text_files
from llamaaddon.engine._input.chat import jobs
from llamaaddon.engine._input.chat.conversation import Conversation
from llamaaddon.engine._input.chat.helpers import Crash, Helpers, Limits
from llamaaddon.engine._input.chat.tokens import Tokenizer
from llamaaddon.types import StrPath

MOST_SOURCE = 500_000  # characters

_NONE = jobs.Changes()
_KEY = "tokenizer.chat_template"
_ADVICE = "pass chat_template= to the Engine, or use complete()"


@dataclass(frozen=True)
class Rendered:
    text: str
    tokens: list[int]  # a negative one is the complement of an image's index
    generation_prompt: str | None = None  # the end of `text` that opens the answer
    history_length: int | None = None  # how many of `tokens` come before that


@dataclass(frozen=True)
class Abilities:
    """What reaches the prompt: offered tools, and the calls and results in the history."""

    tools: bool
    calls: bool
    results: bool


class ChatTemplate:
    """`sources` is one template, or several by name. Its methods block, and any thread may call them."""

    def __init__(self, model: Model, sources: str | Mapping[str, str]) -> None:
        self.tokenizer = tokenizer = Tokenizer(model)
        names = {
            name: model.getTokenString(token) if token >= 0 else ""
            for name, token in (("bos_token", model.tokenBos()), ("eos_token", model.tokenEos()))
        }
        named = {"default": sources} if isinstance(sources, str) else dict(sources)
        self._forms = jobs.Forms(named, [*tokenizer.controls], [*tokenizer.user_defined], names)
        self._faults: dict[str, str | None] = {}
        self._helpers = Helpers(self._forms)

    def source(self, has_tools: bool) -> str:
        return self._forms.sources[self._forms.name_for(has_tools)]

    def fault(self, has_tools: bool = False) -> str | None:
        """Why the template does not compile, if it does not."""
        if (name := self._forms.name_for(has_tools)) not in self._faults:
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

    @functools.cached_property
    def abilities(self) -> Abilities:
        """Of the template that is used when tools are offered."""
        return Abilities(*map(bool, self.run(jobs.abilities, has_tools=True)))

    def run(self, job: Callable[..., Any], *arguments: object, has_tools: bool, size: int = 0) -> Any:
        """`job(forms, name, *arguments)` in a helper process, under the limits for `size` bytes of input."""
        return self._helpers.run(job, (self._usable(has_tools), *arguments), self._limits(has_tools, 0, size))

    def render(
        self,
        conversation: Conversation,
        changes: jobs.Changes = _NONE,
        check: Callable[[str], object] = len,
        splits: bool = False,
    ) -> Rendered:
        """`check` may refuse the text before it is tokenized. `splits` asks for the last two fields."""
        has_tools = conversation.has_tools or "tools" in changes.variables
        name = self._usable(has_tools)
        if "tools" in changes.variables and not self.abilities.tools:
            raise ValueError("the chat template would drop the tools")
        changes = changes._replace(image_tag=(tag := conversation.image_tag))
        snapshots, most = (conversation.messages, conversation.variables), 4_000_000 + 4 * conversation.size
        reply = self._helpers.run(
            jobs.render,
            (name, snapshots, changes, conversation.continues, splits, most),
            self._limits(has_tools, len(conversation.roles), conversation.size),
            conversation.snapshot.answer,
        )
        for key in reply["ignored_keys"]:
            warnings.warn(f"the chat template ignores the key {key} of a message", stacklevel=1)
        parts, user_defined, opening = reply["parts"], reply["user_defined"], reply["generation_prompt"]
        text, known = "".join(parts), dict[str, list[int]]()
        text = re.sub(rf"{tag}\d{{4}}", "<image>", text) if tag else text
        check(text)
        tokens = self.tokenizer.tokenize(parts, user_defined, known)
        if not splits:
            return Rendered(text, tokens)
        history = self.tokenizer.tokenize(_shortened(parts, len(opening)), user_defined, known)
        while history != tokens[: len(history)]:  # its last text may merge with what follows
            history.pop()
        return Rendered(text, tokens, opening, len(history))

    def close(self) -> None:
        """Ends the helper processes. Quick, and may be called twice."""
        self._helpers.close()

    def _usable(self, has_tools: bool) -> str:
        if fault := self.fault(has_tools):
            raise ValueError(f"{fault}: {_ADVICE}")
        return self._forms.name_for(has_tools)

    def _limits(self, has_tools: bool, messages: int, size: int) -> Limits:
        seconds = 1.5 + len(self.source(has_tools)) / 100_000 + messages / 500 + size / 2**20
        return Limits(seconds, 400 * 2**20 + 40 * size)


def _shortened(parts: list[str], count: int) -> list[str]:
    """Without the last `count` characters, and any marker that they reach into."""
    keep = sum(map(len, parts)) - count
    for index, end in enumerate(itertools.accumulate(map(len, parts))):
        if end > keep:
            return parts[:index] if index % 2 else [*parts[:index], parts[index][: keep - end]]
    return parts


def load_template(model: Model, override: StrPath | None) -> ChatTemplate | str:
    """The template, or why there is none. A bad override raises; a model's own compiles at first use."""
    if override is None:
        sources = {
            key[len(_KEY) + 1 :] or "default": source
            for key, source in model.getMetadata().items()
            if f"{key}.".startswith(f"{_KEY}.") and "messages" in source
        }
        return ChatTemplate(model, sources) if sources else f"this model has no chat template: {_ADVICE}"
    is_text = isinstance(override, str)
    source = str(override) if is_text else text_files.decode_text(Path(override).read_bytes(), str(override))
    if "messages" not in source:
        raise ValueError("chat_template must be a Jinja template that uses `messages`, or a Path to one")
    template = ChatTemplate(model, source)
    try:
        if fault := template.fault():
            raise ValueError(fault)
    except BaseException:
        template.close()
        raise
    return template
