"""How a model writes reasoning and calls: asked of llama.cpp once for each set of tools and settings."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from llamaaddon._chat import ChatTemplate
from llamaaddon._core.formats import library_path
from llamaaddon._formats import description
from llamaaddon._formats.description import ChatFormat, any_of
from llamaaddon._host.logger import logger
from llamaaddon.engine._input.tools import Toolbox

_CACHED = 32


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
        template = self._template
        specials = [
            [*each] for each in (template.tokenizer.user_defined | template.tokenizer.controls).items()
        ]
        request |= {"template": template.source(has_tools), "specials": specials}
        try:
            described = template.describe(path, request, has_tools, 8 * len(text))
            return ChatFormat(path, request, described)
        except ValueError as error:
            logger.warning("llama.cpp cannot tell how this model writes reasoning and calls: %s", error)
            return None
