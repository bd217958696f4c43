"""Renders one conversation with one template, and loses nothing of it."""

from __future__ import annotations

import contextlib
import functools
import re
import secrets
from typing import Any, Literal, TypeAlias

from llamaaddon._chat import losses
from llamaaddon._chat.dialect import Dialect
from llamaaddon._chat.messages import REASONING, Message, with_image_parts
from llamaaddon._chat.polyfills import applied
from llamaaddon._chat.values import Change, changed

Part: TypeAlias = Literal["reasoning", "content"]

END = f"{secrets.randbelow(10**20):020}"  # stands where a prompt is to be cut off


class TooLong(Exception):
    """Not a `ValueError`, which a trial render would take for a refusal."""


class Rendering:
    """Raises `ValueError` if the template refuses the conversation, or drops part of it."""

    def __init__(
        self,
        dialect: Dialect,
        messages: list[Message],
        variables: dict[str, Any],
        continues: Part | None,
        most: int,
        image_tag: str = "",
    ) -> None:
        """`most` is the number of characters that the prompt may have."""
        self._image = re.compile(rf"({image_tag}\d{{4}})") if image_tag else None
        self._dialect, self._markers, self._most = dialect, dialect.compiled.markers, most
        self._defaults = dialect.defaults()
        self._messages, self._variables, self._continues = messages, variables, continues
        if continues:
            if "tool_calls" in messages[-1]:
                raise ValueError("continue_final_message cannot continue a message with tool_calls")
            self._variables = variables | {"add_generation_prompt": False}
        self._text = self._whole()
        self.ignored_keys: list[str] = []
        if dialect.compiled.reads_content:
            self.ignored_keys = losses.ignored_keys(dialect, messages, self._text, self._render)

    def parts(self) -> list[str]:
        """Text, a marker of the template's or an image's tag, text and so on."""
        render = self._continued if self._continues else functools.partial(self._render, self._messages)
        text = render(None) if self._continues else self._text
        parts = self._markers.parts(text, render, self._dialect.compiled.sparing)
        return [each for part in parts for each in self._image.split(part)] if self._image else parts

    def _whole(self) -> str:
        """Settles on the first polyfills with which the template takes all of the conversation."""
        dialect, messages, refusals = self._dialect, self._messages, []
        for polyfills in dialect.polyfills(messages, has_tools=bool(self._variables.get("tools"))):
            self._polyfills = polyfills
            try:
                text = self._render(messages)
                if dialect.compiled.reads_content:
                    losses.refuse_lost_text(dialect, messages, text, self._render)
                return text
            except ValueError as error:
                refusals.append(str(error))
        raise ValueError(refusals[0])

    def _render(self, messages: list[Message], change: Change | None = None, **settings: bool) -> str:
        messages = self._dialect.spelled(applied(self._polyfills, messages))
        if self._image and (sign := self._dialect.image_sign):
            # The template lays out an image as it knows how, and the tag then takes the place of its sign.
            typed, tags = with_image_parts(messages, self._image)
            with contextlib.suppress(ValueError):
                if len(texts := self._rendered(typed, change, settings).split(sign)) == len(tags) + 1:
                    return "".join(map(str.__add__, texts, [*tags, ""]))
        return self._rendered(messages, change, settings)

    def _rendered(self, messages: list[Message], change: Change | None, settings: dict[str, bool]) -> str:
        given = self._variables | {"messages": messages}
        if change:
            given = {name: changed(value, change) for name, value in given.items()}
        text = self._dialect.compiled.render(self._defaults | given | settings)
        if len(text) > self._most and len(self._markers.untag(text[: 30 * self._most])) > self._most:
            raise TooLong(f"the chat template wrote more than its limit of {self._most:,} characters")
        return text

    def _continued(self, change: Change | None) -> str:
        """The prompt up to the end of the last message, less any space there that the template trims."""
        *earlier, last = self._messages
        key = REASONING if self._continues == "reasoning" else "content"
        has_reasoning = key == REASONING or last.get(REASONING)
        if has_reasoning and END not in self._render([*earlier, last | {REASONING: END}]):
            return self._thinking(earlier, last, change or str)
        text = self._render([*earlier, last | {key: f"{last.get(key, '')}{END} "}], change)
        head, found, tail = text.rpartition(END)
        if not found:
            raise ValueError("continue_final_message: the chat template leaves out the last message")
        return head if tail.startswith(" ") else head.rstrip()

    def _thinking(self, earlier: list[Message], last: Message, change: Change) -> str:
        """For a template that drops all reasoning, though its model writes some."""
        if "think>" not in self._dialect.compiled.literals or not earlier:
            raise ValueError(f"the chat template would drop the {REASONING} of message {len(earlier)}")
        opening, closing = self._markers.tag("<think>"), self._markers.tag("</think>")
        text = self._render(earlier, change, add_generation_prompt=True)
        head, found, tail = text.rpartition(opening)
        if found and not tail.replace(closing, "").strip():
            text = head
        text += f"{opening}\n{change(last.get(REASONING, ''))}"
        return text if self._continues == "reasoning" else f"{text}\n{closing}\n\n{change(last['content'])}"
