"""What a `$ref` points to, within one document. Nothing is ever fetched."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any
from urllib.parse import unquote, urljoin

from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import GrammarError

_DATA = ("const", "enum", "default", "examples", "example")
_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")


class References:
    """A `$ref` below an inner `$id` is made absolute, in place, so that each means the same anywhere."""

    def __init__(self, root: Any, any_references: bool) -> None:
        self._root, self._base = root, ""
        self._named: dict[str, Any] = {"": root}
        draft = re.search(r"draft-0(\d)", str(root.get("$schema"))) if isinstance(root, dict) else None
        self.draft = int(draft[1]) if draft else 2020
        self.resolve = functools.cache(self._resolve)
        if any_references and isinstance(root, dict):
            self._index()

    def _index(self) -> None:
        inner = []
        todo: list[tuple[Any, str]] = [(self._root, "")]
        while todo:
            stop_if_cancelled()
            schema, base = todo.pop()
            if isinstance(schema, list):
                todo += [(item, base) for item in schema if isinstance(item, dict)]
                continue
            base = self._name(schema, base)
            if base != self._base and isinstance(schema.get("$ref"), str):
                inner.append((schema, _joined(base, schema["$ref"])))
            for keyword, value in schema.items():
                if isinstance(value, (dict, list)) and keyword not in _DATA:
                    todo.append(
                        ([*value.values()] if keyword in _NAMED and isinstance(value, dict) else value, base)
                    )
        for schema, absolute in inner:
            # Generators give every part an id, and still write pointers from the top.
            with contextlib.suppress(GrammarError):
                self.resolve(absolute)
                schema["$ref"] = absolute

    def _name(self, schema: dict[str, Any], base: str) -> str:
        """Record the names that a schema gives itself, and return the base for what is in it."""
        for keyword in ("id", "$id"):
            if isinstance(name := schema.get(keyword), str):
                address = _joined(base, name).removesuffix("#")
                self._named.setdefault(address, schema)
                if schema is self._root or keyword == "$id" or self.draft <= 4:
                    base = address.partition("#")[0]
        if schema is self._root:
            self._base, self._named[base] = base, schema
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := schema.get(keyword), str):
                self._named.setdefault(f"{base}#{name}", schema)
        return base

    def _resolve(self, reference: str) -> Any:
        document, _, fragment = reference.partition("#")
        if not document or document not in self._named:
            document = _joined(self._base, document)
        if document not in self._named:
            raise GrammarError(
                f"the schema's '$ref' {reference[:200]!r} is not a pointer into it, like '#/$defs/name'; "
                "other documents are never fetched"
            )
        try:
            if fragment[:1] not in ("", "/"):
                return self._named[f"{document}#{fragment}"]
            target = self._named[document]
            for step in unquote(fragment).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
            return target
        except (LookupError, TypeError, ValueError):
            raise GrammarError(f"the schema's '$ref' {reference[:200]!r} points to nothing") from None


def _joined(base: str, reference: str) -> str:
    if reference[:1] in ("", "#"):  # urljoin would drop a base such as urn:a
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
