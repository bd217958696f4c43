"""Checks finished output against the rules of a schema that generating could not enforce.

A schema is as untrusted as a template, since one pattern can keep `re` busy for ever. So a helper does it.
"""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Any

from llamaaddon._chat import Helpers, Limits, first_violation
from llamaaddon._core.arguments import blamed
from llamaaddon.engine.results import Result
from llamaaddon.errors import GrammarError

_SECONDS = 3  # of processor time, with that of importing the validator


class Validator:
    """Its methods block, and any thread may call them. The first starts the helper."""

    def __init__(self) -> None:
        self._helpers = Helpers(None, "validator", sys.path, starts_at_once=False)

    def close(self) -> None:
        self._helpers.close()

    def reviewed(self, result: Result, schema: str | None, strict_tools: Mapping[str, Any]) -> Result:
        """Raises for a call that breaks its tool's schema. A text gets its `violation` of `schema`."""
        candidates = [self._reviewed(each, schema, strict_tools) for each in result.candidates]
        others = candidates if vars(result)["_candidates"] else None
        return dataclasses.replace(candidates[0], usage=result.usage, _candidates=others)

    def _reviewed(self, result: Result, schema: str | None, strict_tools: Mapping[str, Any]) -> Result:
        for call in result.tool_calls:
            parameters = strict_tools.get(call.name)
            if parameters and (
                problem := self._violation(json.dumps(parameters), json.dumps(call.arguments))
            ):
                raise blamed(GrammarError(f"in a call of the strict tool {call.name}, {problem}"), "tools")
        is_whole = vars(result)["_reader"] is json.loads
        violation = self._violation(schema, result.text) if schema and is_whole else None
        return dataclasses.replace(result, violation=violation)

    def _violation(self, schema: str, text: str) -> str | None:
        size = len(schema) + len(text)
        limits = Limits(_SECONDS + size / 100_000, 400 * 2**20 + 100 * size)
        try:
            problem: str | None = self._helpers.run(first_violation, (schema, text), limits)
        except ValueError as error:
            return f"the output cannot be checked: {error}"
        return problem
