"""The addon's renderer: llama.cpp's own Jinja, in the same kind of helper process as a chat template."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Mapping

from llamaaddon._chat.helpers import Helpers
from llamaaddon._chat.template import MOST_SOURCE, limits_for
from llamaaddon._core import formats
from llamaaddon._formats import library
from llamaaddon.errors import BackendError

# All the renderers of a process share their helpers, which end with the last of them.
_shared: weakref.WeakValueDictionary[int, Helpers] = weakref.WeakValueDictionary()


class AddonJinjaRenderer:
    """A template for llama.cpp's Jinja. Compiling and rendering block, and any thread may do either.

    They raise `ValueError` if the template fails, or passes the limits on a chat template's time and memory.
    """

    def __init__(self, template: str) -> None:
        if not isinstance(template, str):
            raise TypeError(f"template must be a str, not {type(template).__name__}")
        if len(template) > MOST_SOURCE:
            raise ValueError(f"the template is longer than the limit of {MOST_SOURCE:,} characters")
        self._template = template
        self._run("null", 0)

    def render(self, items: Mapping[str, object] | None = None) -> str:
        """The text for these variables, which must be data that JSON can hold. Nothing is escaped."""
        if not isinstance(items, Mapping | None):
            raise TypeError(f"items must be a mapping, not {type(items).__name__}")
        try:
            variables = json.dumps(dict(items or {}), allow_nan=False)
            json.loads(variables, parse_int=_check_range)
        except RecursionError:
            raise ValueError("items are nested too deeply") from None
        return self._run(variables, variables.count("{"))

    def _run(self, variables: str, objects: int) -> str:
        if (path := formats.library_path()) is None:
            raise BackendError(formats.MISSING)
        self._helpers = _shared.get(os.getpid()) or _shared.setdefault(os.getpid(), Helpers(path))
        limits = limits_for(self._template, objects, len(variables))
        return str(self._helpers.run(library.render, (self._template, variables), limits))


def _check_range(digits: str) -> None:
    if not -(2**63) <= int(digits) < 2**63:
        raise ValueError(f"an integer in items must fit in 64 bits, and {digits[:60]} does not")
