"""The caller's values as plain data, which is all that a helper process can take."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import itertools
import operator
import pickle
import types
import uuid
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

from llamaaddon.errors import ContextFullError

MOST_BYTES = 16 * 2**20
MOST_ITEMS = 1_000_000  # of a generator, which may never end

Change: TypeAlias = Callable[[str], str]

_TIMES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone)
_SCALARS = (*_TIMES, decimal.Decimal, uuid.UUID, int, float, bool, type(None), type(PurePath()))
_CONTAINER_METHODS = ("__bool__", "__len__", "__iter__", "__getitem__")


def too_large() -> ContextFullError:
    return ContextFullError(f"the conversation is larger than the limit of {MOST_BYTES >> 20} MiB")


class Snapshot:
    """A value as it is now. Pickle copies plain data at the speed of C, and only the rest reaches our code.

    With `keeps_objects`, what is not data stays the caller's own object. Otherwise its text stands for it.
    """

    def __init__(self, value: object, name: str, keeps_objects: bool = False) -> None:
        pickler = _Pickler(file := _Bounded(), keeps_objects)
        try:
            pickler.dump(value)
        except (RecursionError, ValueError) as error:
            if isinstance(error, RecursionError) or "cyclic" in str(error):
                raise ValueError(f"a value in {name} contains itself, or is nested too deeply") from None
            raise ValueError(f"cannot read {name}: {error}") from error
        self.data, self._objects = file.getvalue(), pickler.objects
        self._is_opaque, self._attributes = pickler.is_opaque, pickler.attributes

    def __getstate__(self) -> dict[str, object]:
        return {"data": self.data, "_objects": []}

    def calls_back(self, words: Set[str]) -> bool:
        """Whether a template that reads this value, and has these words, may run the caller's code."""
        return self._is_opaque or not self._attributes.isdisjoint(words)

    def load(self) -> Any:
        objects = self._objects

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return objects.__getitem__ if name == _own.__name__ else super().find_class(module, name)

        return Unpickler(io.BytesIO(self.data)).load() if objects else pickle.loads(self.data)


class Record:
    """The fields of a dataclass, a model, a namespace or an Enum. Anything else is asked of its `origin`."""

    __slots__ = ("__dict__", "_origin", "_text")

    def __init__(self, fields: dict[str, Any], text: str, origin: Any) -> None:
        self.__dict__, self._text, self._origin = fields, text, origin

    def __getattr__(self, name: str) -> Any:
        return getattr(self._origin, name)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and (self._text, vars(self)) == (other._text, vars(other))

    def __hash__(self) -> int:
        return hash(self._text)

    def __bool__(self) -> bool:
        return self._origin is None or bool(self._origin)

    def __len__(self) -> int:
        return len(self._origin)

    def __iter__(self) -> Any:
        return iter(self._origin)

    def __getitem__(self, key: object) -> Any:
        return self._origin[key]


def fields_of(value: object) -> dict[str, Any]:
    """For JSON, in which a record is its fields."""
    if isinstance(value, Record):
        return vars(value)
    raise TypeError(f"{value!r:.60} cannot be written as JSON")


def changed(value: Any, change: Change) -> Any:
    """A copy in which `change` has been applied to all text, keys too."""
    if isinstance(value, _TextMember):
        return _member(change(value.name), change(value))
    if isinstance(value, (str, PurePath)):
        return change(value) if isinstance(value, str) else PurePath(change(str(value)))
    if isinstance(value, (bytes, bytearray)):
        return change(value.decode("utf-8", "replace")).encode()
    if isinstance(value, dict):
        return {changed(key, change): changed(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return getattr(value, "_make", type(value))(changed(item, change) for item in value)
    if isinstance(value, datetime.timezone):  # its name is text
        return datetime.timezone(*changed(value.__getinitargs__(), change))  # type: ignore[attr-defined]
    if type(value) in (datetime.datetime, datetime.time) and isinstance(value.tzinfo, datetime.timezone):
        return value.replace(tzinfo=changed(value.tzinfo, change))
    if isinstance(value, Record):
        fields = {name: changed(item, change) for name, item in vars(value).items()}
        return Record(fields, change(str(value)), changed(value._origin, change))
    return value if type(value) in _SCALARS or isinstance(value, (int, float)) else _Changed(value, change)


def unchanged(value: object) -> object:
    """The caller's own object, where `value` stands for one. It decides what the sandbox allows."""
    return value._target if isinstance(value, _Changed) else value


class _Changed:
    """One of the caller's own objects, with a change to all text that comes out of it."""

    def __init__(self, target: Any, change: Change) -> None:
        self._target, self._change = target, change

    def __getattr__(self, name: str) -> Any:
        return changed(getattr(self._target, name), self._change)

    def __call__(self, /, *arguments: object, **named: object) -> Any:
        return changed(self._target(*arguments, **named), self._change)

    def __iter__(self) -> Iterator[Any]:
        return (changed(item, self._change) for item in self._target)

    def __repr__(self) -> str:
        return self._change(str(self._target))

    def _apply(self, operation: Callable[..., object], *operands: object) -> Any:
        return changed(operation(self._target, *map(unchanged, operands)), self._change)


_OPERATORS = ("eq", "lt", "le", "gt", "ge", "getitem", "contains", "add", "sub", "mul", "truediv")
for _each in (bool, int, float, len, hash, format, round, abs, *operator.attrgetter(*_OPERATORS)(operator)):
    setattr(_Changed, f"__{_each.__name__}__", functools.partialmethod(_Changed._apply, _each))


class _Reference(NamedTuple):
    number: int


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, keeps_objects: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # so that a cycle is an error, and what is shared counts each time
        self.objects: list[object] = []
        self.is_opaque = False  # one of them is no record, or is a container too
        self.attributes: set[str] = set()  # of the records, besides their fields
        self._keeps_objects = keeps_objects

    def reducer_override(self, value: Any) -> Any:
        is_scalar = type(value) in _SCALARS and type(getattr(value, "tzinfo", None)) in _SCALARS
        if is_scalar or (callable(value) and any(value is maker for maker in _MAKERS)):
            return NotImplemented
        if isinstance(value, _Reference):
            return _own, tuple(value)
        if isinstance(value, enum.Enum) and isinstance(value, (str, int)):
            return _member, (value.name, _plain(value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return _row, (type(value).__name__, value._fields, tuple(value))
        if (plain := _plain(value)) is not value:
            return _same, (plain,)
        fields, origin = _fields(value), None
        if self._keeps_objects:
            origin = _Reference(len(self.objects))
            self.objects.append(value)
            names = {*_attributes(type(value)), *getattr(value, "__dict__", ())}  # type: ignore[arg-type]
            self.is_opaque |= fields is None or not names.isdisjoint(_CONTAINER_METHODS)
            self.attributes |= {name for name in names if name[:1] != "_"} - set(fields or ())
        return (_same, (origin or str(value),)) if fields is None else (Record, (fields, str(value), origin))


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MOST_BYTES:
            raise too_large()
        return super().write(data)


def _plain(value: Any) -> object:
    """As a built-in type, or else itself."""
    if isinstance(value, (str, collections.UserString)):
        return str.__str__(value) if isinstance(value, str) else value.data
    if isinstance(value, (int, float)):
        return int.__int__(value) if isinstance(value, int) else float(value)
    if type(value) is datetime.datetime and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=datetime.timezone(offset, value.tzname() or ""))
    if isinstance(value, (Mapping, PurePath)):
        return dict(value) if isinstance(value, Mapping) else PurePath(value)
    if isinstance(value, (Sequence, Set, MappingView, Iterator)):
        return _items(value)
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "tolist") else value


def _items(value: Any) -> list[object]:
    if len(items := list(itertools.islice(value, MOST_ITEMS + 1))) > MOST_ITEMS:
        raise ValueError(f"a {type(value).__name__} has more than the limit of {MOST_ITEMS:,} items")
    return items


def _fields(value: Any) -> dict[str, Any] | None:
    """None unless it is a record."""
    if isinstance(value, enum.Enum):
        return {"name": value.name, "value": value.value}
    if callable(value):
        return None
    if dataclasses.is_dataclass(value):
        pairs = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif isinstance(value, types.SimpleNamespace) or hasattr(type(value), "model_fields"):
        pairs = [*vars(value).items(), *(getattr(value, "model_extra", None) or {}).items()]
    else:
        return None
    return {name: item for name, item in pairs if not name.startswith("_")}


@functools.lru_cache(maxsize=256)
def _attributes(kind: type) -> set[str]:
    """Without an Enum's members and Pydantic's deprecated methods, since templates have words like `json`."""
    names = set[str]()
    for base in kind.__mro__:
        is_pydantics = base.__name__ == "BaseModel" and base.__module__.startswith("pydantic")
        names |= {name for name in vars(base) if not is_pydantics or name.startswith("model_")}
    return names - set(getattr(kind, "__members__", ()))


class _TextMember(str):
    name: str


class _NumberMember(int):
    pass


def _member(name: str, value: str | int) -> object:
    """Of an Enum that is also a `str` or an `int`."""
    made = _TextMember(value) if isinstance(value, str) else _NumberMember(value)
    vars(made).update(name=name, value=value)
    return made


_row_class: Any = functools.lru_cache(maxsize=256)(functools.partial(collections.namedtuple, rename=True))


def _row(name: str, fields: tuple[str, ...], items: tuple[object, ...]) -> object:
    return _row_class(name, fields)(*items)


def _same(value: object) -> object:
    return value


def _own(number: int) -> object:
    """In a helper process, where the template does not use it."""
    return object()


_MAKERS = (*_SCALARS, Record, _member, _row, _same, _own)
