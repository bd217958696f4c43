"""How a model writes reasoning and calls: asked of llama.cpp once for each set of tools and settings."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from llamaaddon._chat import ChatTemplate, with_reasoning
from llamaaddon._core.formats import library_path
from llamaaddon._formats import description
from llamaaddon._formats.description import ChatFormat, any_of
from llamaaddon._host.logger import logger
from llamaaddon.engine._input.tools import Toolbox

_CACHED = 32
_OPENED = re.compile(r"([<\[])([\w:]*(?i:think|thought|reason)[\w:]*[>\]])\s*\Z")


class FormatCache:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._known: dict[tuple[bool, str], ChatFormat | None] = {}

    @functools.cached_property
    def control(self) -> re.Pattern[str]:
        return re.compile(any_of(self._template.tokenizer.controls))

    def get(
        self, toolbox: Toolbox | None, parallel: bool, settings: Mapping[str, Any], last_role: str
    ) -> ChatFormat | None:
        """None if llama.cpp cannot use the template, or this build lacks its parser. It blocks."""
        if (path := library_path()) is None:
            return None
        request = description.request(
            "",
            specials={},
            tools=toolbox.definitions if toolbox else (),
            tool_choice=toolbox.choice if toolbox else "auto",
            parallel=parallel,
            variables=settings,
            messages=[{"role": last_role}],
        )
        key = toolbox is not None, json.dumps(request)
        known = self._known
        found = known[key] if key in known else self._described(path, request, *key)
        self._known = dict(
            [*(each for each in self._known.items() if each[0] != key), (key, found)][-_CACHED:]
        )
        return found

    def _described(self, path: str, request: dict[str, Any], has_tools: bool, text: str) -> ChatFormat | None:
        template, source = self._template, self._template.source(has_tools)
        specials = template.tokenizer.user_defined | template.tokenizer.controls

        def format_of(source: str) -> ChatFormat:
            whole = request | {"template": source, "specials": [*map(list, specials.items())]}
            return ChatFormat(path, whole, template.describe(path, whole, has_tools, 8 * len(text)))

        try:
            format = format_of(source)
        except ValueError as error:
            logger.warning("llama.cpp cannot tell how this model writes reasoning and calls: %s", error)
            return None
        if tags := _unspelled_thinking(format, source, specials):
            with contextlib.suppress(ValueError):
                other = format_of(with_reasoning(source, *tags))
                return other if other.thinking and other.call_marker == format.call_marker else format
        return format


def _unspelled_thinking(format: ChatFormat, source: str, specials: Collection[str]) -> tuple[str, str] | None:
    """The tags of reasoning that the prompt opens or the vocabulary has, and the template never closes."""
    opened = _OPENED.search(format.generation_prompt)
    start, end = (opened[0].rstrip(), f"{opened[1]}/{opened[2]}") if opened else ("<think>", "</think>")
    # A parser that names tokens was written for this very model.
    may_think = opened or (start in specials and end in specials and not format.tokens)
    return (start, end) if may_think and not format.thinking and (opened or end not in source) else None
