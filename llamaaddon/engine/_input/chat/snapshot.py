"""Copies the caller's values for a helper process, and answers its questions on what cannot be copied."""

from __future__ import annotations

import collections
import dataclasses
import enum
import io
import itertools
import os
import pickle
import types
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from pathlib import PurePath
from typing import Any

import jinja2.sandbox

from llamaaddon.engine._input.chat import stand_ins
from llamaaddon.errors import ContextFullError

MOST_BYTES = 16 * 2**20
MOST_ITEMS = 1_000_000  # of a generator, which may never end

_MAKERS = (str, int, float, list, dict, stand_ins.Remote, stand_ins.member, stand_ins.row)
_SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment()


def too_large() -> ContextFullError:
    return ContextFullError(f"the conversation is larger than the limit of {MOST_BYTES >> 20} MiB")


class Snapshot:
    """Pickle copies plain data at the speed of C. Only what is not plain reaches our code."""

    def __init__(self) -> None:
        self._objects: list[object] = []
        self._numbers: dict[int, int] = {}
        self._drained: dict[int, list[object]] = {}

    def take(self, value: object, name: str) -> bytes:
        pickler = _Pickler(file := _Bounded(), pickle.HIGHEST_PROTOCOL)
        pickler.snapshot = self
        pickler.fast = True  # so that a cycle is an error, and what is shared counts each time
        try:
            pickler.dump(value)
        except (RecursionError, ValueError) as error:
            if isinstance(error, RecursionError) or "cyclic" in str(error):
                raise ValueError(f"a value in {name} contains itself, or is nested too deeply") from None
            raise ValueError(f"cannot read {name}: {error}") from error
        return file.getvalue()

    def answer(self, question: Any) -> bytes:
        try:
            operation, arguments, named = question
            named = {key: self._received(item) for key, item in named.items()}
            outcome = None, _apply(operation, *self._received(arguments), **named)
            return self.take(outcome, "template_variables")
        except Exception as error:
            kind = next(n for n, failure in enumerate(stand_ins.FAILURES) if isinstance(error, failure))
            return pickle.dumps((kind, str(error) or type(error).__name__))

    def reduce(self, value: Any) -> tuple[object, tuple[object, ...]]:
        if isinstance(value, (str, int)):
            plain = str.__str__(value) if isinstance(value, str) else int.__int__(value)
            if isinstance(value, enum.Enum):
                return stand_ins.member, (value.name, plain)
            return type(plain), (plain,)
        if isinstance(value, float):
            return float, (float(value),)
        if isinstance(value, collections.UserString):
            return str, (value.data,)
        if isinstance(value, Mapping):
            return dict, (dict(value),)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return stand_ins.row, (type(value).__name__, value._fields, tuple(value))
        if isinstance(value, (Sequence, Set, MappingView)) and not isinstance(value, bytes):
            return list, (_items(value),)
        if (number := self._numbers.setdefault(id(value), len(self._objects))) == len(self._objects):
            self._objects.append(value)
            if isinstance(value, Iterator):
                self._drained[number] = _items(value)
        if number in self._drained:
            return list, (self._drained[number],)
        return stand_ins.Remote, (number, _fields(value))

    def _received(self, value: Any) -> Any:
        if isinstance(value, dict):
            return (
                self._objects[value["remote"]] if "remote" in value else dict(self._received(value["dict"]))
            )
        return [self._received(item) for item in value] if isinstance(value, list) else value


class _Pickler(pickle.Pickler):
    snapshot: Snapshot

    def reducer_override(self, value: Any) -> Any:
        is_ours = callable(value) and any(value is maker for maker in _MAKERS)
        return NotImplemented if is_ours else self.snapshot.reduce(value)


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MOST_BYTES:
            raise too_large()
        return super().write(data)


def _items(value: Any) -> list[object]:
    if len(items := list(itertools.islice(value, MOST_ITEMS + 1))) > MOST_ITEMS:
        raise ValueError(f"a {type(value).__name__} has more than the limit of {MOST_ITEMS:,} items")
    return items


def _fields(value: Any) -> dict[str, Any] | None:
    """Of an object that is only a record."""
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        pairs = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif isinstance(value, types.SimpleNamespace) or hasattr(type(value), "model_fields"):
        pairs = [*vars(value).items(), *(getattr(value, "model_extra", None) or {}).items()]
    else:
        return None
    return {name: item for name, item in pairs if not name.startswith("_")}


def _apply(operation: str, target: Any, /, *arguments: Any, **named: Any) -> object:
    if operation == "call":
        return target(*arguments, **named)
    if operation != "getattr":
        return stand_ins.OPERATIONS[operation](target, *arguments)
    (name,) = arguments
    if isinstance(target, os.PathLike) and not hasattr(PurePath, name):
        raise ValueError(f"a template may not use `{name}` of a path")
    if not _SANDBOX.is_safe_attribute(target, name, None):
        raise ValueError(f"a template may not use `{name}` of a {type(target).__name__}")
    return getattr(target, name)
