"""What a template sees in place of the caller's objects, whose classes the helper process does not have."""

from __future__ import annotations

import collections
import functools
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from llamaaddon.engine._input.chat.serving import asking

Change: TypeAlias = Callable[[str], str]

# What a template may do to an object, besides reading its public attributes and calling it.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (str, repr, format, bool, int, float, len, round, abs, iter)},
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge", "getitem", "contains")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
}
FAILURES = (AttributeError, LookupError, TypeError, Exception)  # Jinja tells these apart


class Remote:
    """An object that stayed in the caller's process. Its fields came along; the rest is asked for."""

    def __init__(self, number: int, fields: dict[str, Any] | None, change: Change | None = None) -> None:
        self._number, self._fields, self._change = number, fields, change

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._fields and name in self._fields:
            return self._fields[name]
        return self._ask("getattr", name)

    def __call__(self, /, *arguments: object, **named: object) -> Any:
        return self._ask("call", *arguments, **named)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._ask("iter")))

    def __hash__(self) -> int:
        return self._number

    def _ask(self, operation: str, /, *arguments: object, **named: object) -> Any:
        question = [operation, _sent([self, *arguments]), {key: _sent(item) for key, item in named.items()}]
        failure, value = pickle.loads(asking.get()(question))
        if failure is not None:
            raise FAILURES[failure](value)
        return changed(value, self._change) if self._change else value


for _name in OPERATIONS.keys() - {"iter"}:
    setattr(Remote, f"__{_name}__", functools.partialmethod(Remote._ask, _name))


def _sent(value: object) -> object:
    """As JSON, in which an object is {"remote": number} or {"dict": pairs}."""
    if isinstance(value, Remote):
        return {"remote": value._number}
    if isinstance(value, dict):
        return {"dict": [[_sent(key), _sent(item)] for key, item in value.items()]}
    if isinstance(value, (list, tuple, set, frozenset, Iterator)):
        return [_sent(item) for item in value]
    return value if isinstance(value, (str, int, float, type(None))) else str(value)


class _Text(str):
    pass


class _Number(int):
    pass


def member(name: str, value: str | int) -> object:
    """Of an Enum that is also a `str` or an `int`."""
    made = _Text(value) if isinstance(value, str) else _Number(value)
    vars(made).update(name=name, value=value)
    return made


_row_class: Any = functools.lru_cache(maxsize=256)(functools.partial(collections.namedtuple, rename=True))


def row(name: str, fields: tuple[str, ...], items: tuple[object, ...]) -> object:
    return _row_class(name, fields)(*items)


def fields_of(value: object) -> dict[str, Any]:
    """For JSON, in which a dataclass or a model is its fields."""
    if isinstance(value, Remote) and value._fields is not None:
        return value._fields
    raise TypeError(f"{value!r:.60} cannot be written as JSON")


def changed(value: Any, change: Change) -> Any:
    """A copy in which `change` has been applied to all text, keys too."""
    if isinstance(value, str):
        is_member = isinstance(value, _Text)
        return member(change(vars(value)["name"]), change(value)) if is_member else change(value)
    if isinstance(value, (bytes, bytearray)):
        return change(value.decode("utf-8", "replace")).encode()
    if isinstance(value, dict):
        return {changed(key, change): changed(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return getattr(value, "_make", type(value))(changed(item, change) for item in value)
    if isinstance(value, Remote):
        fields = value._fields and {name: changed(item, change) for name, item in value._fields.items()}
        return Remote(value._number, fields, change)
    return value
