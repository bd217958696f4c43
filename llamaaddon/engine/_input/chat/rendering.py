"""Renders one conversation with one template, in a form that loses nothing."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from llamaaddon.engine._input.chat import losses
from llamaaddon.engine._input.chat.dialect import Dialect
from llamaaddon.engine._input.chat.jinja import Compiled
from llamaaddon.engine._input.chat.markers import looks_like_marker
from llamaaddon.engine._input.chat.messages import REASONING, Message, with_image_parts
from llamaaddon.engine._input.chat.rewrites import REWRITES, Rewrite, remarks_into_reasoning, renaming
from llamaaddon.engine._input.chat.stand_ins import Change, changed

_END = f"{secrets.randbelow(10**20):020}"  # of a message that is continued
_MOST_REWRITES = 2  # to get past what a template raises


class TooLong(Exception):
    """Not a `ValueError`, since no rewrite would help."""


class Form:
    """One of a model's templates, and what has been learnt of it."""

    def __init__(
        self, source: str, controls: Sequence[str], user_defined: Sequence[str], names: Mapping[str, str]
    ) -> None:
        self.compiled = Compiled(source, controls, user_defined)
        self.reads_content = "content" in source
        self._unspelled = set(filter(looks_like_marker, user_defined)) - set(self.compiled.spelled)
        self._names = {name: self.compiled.markers.tag(text) for name, text in names.items()}

    def defaults(self) -> dict[str, Any]:
        now = datetime.now()  # once, so that the renders of one conversation agree
        given = {"documents": None, "add_generation_prompt": True}
        return {**given, **self._names, "strftime_now": lambda layout: now.strftime(layout)}

    @functools.cached_property
    def dialect(self) -> Dialect:
        return Dialect(self.compiled, self.defaults())

    @functools.cached_property
    def user_defined(self) -> list[str]:
        """The user-defined markers that the template spells, or is seen to put together."""
        if assembled := sorted(one for one in self._unspelled if one in self.dialect.samples):
            self.compiled.markers.add(assembled)
        return [*self.compiled.spelled, *assembled]


class Rendering:
    """Raises `ValueError` if the template refuses the conversation, or drops part of it, in every form."""

    def __init__(
        self,
        form: Form,
        messages: list[Message],
        variables: dict[str, Any],
        continues: bool,
        most: int,
        image_tag: str = "",
    ) -> None:
        """`most` is the number of characters that the prompt may have."""
        self._image = re.compile(rf"({image_tag}\d{{4}})") if image_tag else None
        self._form, self._markers, self._most = form, form.compiled.markers, most
        self._defaults = form.defaults() | {"tools": form.dialect.no_tools}
        self._messages, self._variables, self._continues = messages, variables, continues
        if continues:
            if "tool_calls" in messages[-1]:
                raise ValueError("continue_final_message cannot continue a message with tool_calls")
            self._variables = variables | {"add_generation_prompt": False}
        has_calls = any("tool_calls" in one for one in messages)
        self._remarks_are_reasoning = has_calls and form.dialect.remarks_are_reasoning
        self._rewrites: Sequence[Rewrite] = ()
        self.ignored_keys: list[str] = []
        self._text = self._fit()

    def parts(self) -> list[str]:
        """Text, a marker of the template's or an image's tag, text and so on."""
        render = self._continued if self._continues else functools.partial(self._render, self._messages)
        text = render(None) if self._continues else self._text
        parts = self._markers.parts(text, render, self._form.compiled.sparing)
        return [each for part in parts for each in self._image.split(part)] if self._image else parts

    def generation_prompt(self) -> str:
        """What the template adds to open the answer."""
        try:
            before = self._render(self._messages, add_generation_prompt=False)
        except ValueError:
            return ""
        text, before = self._markers.untag(self._text), self._markers.untag(before)
        if text.startswith(before):
            return text[len(before) :]
        shared = sum(itertools.takewhile(bool, map(str.__eq__, text, before)))
        starts = itertools.accumulate(map(len, self.parts()), initial=0)
        for start, end in itertools.islice(itertools.pairwise(starts), 1, None, 2):
            shared = start if start < shared < end else shared  # a marker is not cut in two
        return text[shared:]

    def _fit(self) -> str:
        """Chooses the rewrites."""
        messages, render, text = self._messages, self._render, self._accepted()
        if not self._form.reads_content:  # a template that works from its variables alone
            return text
        spares = self._remarks_are_reasoning
        suspects = losses.untraced(messages, text, render, spares)
        if losses.lost_piece(messages, text, render, suspects):
            for rewrite in self._useful:
                kept = self._rewrites
                if not suspects or rewrite in kept:
                    continue
                self._rewrites = [one for one in self._useful if one is rewrite or one in kept]
                with contextlib.suppress(ValueError):
                    other = render(messages)
                    if len(left := losses.untraced(messages, other, render, spares)) < len(suspects):
                        kept, text, suspects = self._rewrites, other, left
                self._rewrites = kept
        if lost := losses.lost_piece(messages, text, render, suspects):
            raise ValueError(f"the chat template would drop {lost}")
        self.ignored_keys = losses.lost_keys(messages, text, render)
        return text

    def _accepted(self) -> str:
        """Finds the fewest rewrites with which the template does not raise."""
        try:
            return self._render(self._messages)
        except ValueError:
            for count in range(1, _MOST_REWRITES + 1):
                for self._rewrites in itertools.combinations(self._useful, count):  # noqa: B020
                    with contextlib.suppress(ValueError):
                        return self._render(self._messages)
            raise

    @functools.cached_property
    def _useful(self) -> list[Rewrite]:
        rewrites = [remarks_into_reasoning, *REWRITES] if self._remarks_are_reasoning else [*REWRITES]
        if any(one["role"] == "tool" for one in self._messages):
            rewrites.append(renaming("tool", self._form.dialect.result_role))
        return [rewrite for rewrite in rewrites if rewrite(self._messages) != self._messages]

    def _render(self, messages: list[Message], change: Change | None = None, **settings: bool) -> str:
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        messages = self._form.dialect.spelled(messages)
        if self._image and (sign := self._form.dialect.image_sign):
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
        text = self._form.compiled.render(self._defaults | given | settings)
        if len(text) > self._most and len(self._markers.untag(text[: 30 * self._most])) > self._most:
            raise TooLong(f"the chat template wrote more than its limit of {self._most:,} characters")
        return text

    def _continued(self, change: Change | None) -> str:
        """The prompt up to the end of the last message, less any space there that the template trims."""
        *earlier, last = self._messages
        text = self._render([*earlier, last | {"content": f"{last['content']}{_END} "}], change)
        head, found, tail = text.rpartition(_END)
        if not found:
            raise ValueError("continue_final_message: the chat template leaves out the last message")
        if last.get(REASONING) and self._render([*earlier, last | {REASONING: _END}]).count(_END) == 0:
            return self._after_thinking(earlier, last, change or str)
        return head if tail.startswith(" ") else head.rstrip()

    def _after_thinking(self, earlier: list[Message], last: Message, change: Change) -> str:
        """For a template that drops all reasoning, though its model writes some."""
        if "</think>" not in self._form.compiled.literals or not earlier:
            raise ValueError(f"the chat template would drop the {REASONING} of message {len(earlier)}")
        opening, closing = self._markers.tag("<think>"), self._markers.tag("</think>")
        text = self._render(earlier, change, add_generation_prompt=True)
        head, found, tail = text.rpartition(opening)
        if found and not tail.replace(closing, "").strip():
            text = head
        return f"{text}{opening}\n{change(last[REASONING])}\n{closing}\n\n{change(last['content'])}"
