"""The extension's checks of arguments. Each error names the argument, its value and what is allowed."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from llamaaddon import _addon
from llamaaddon.errors import ContextFullError

E = TypeVar("E", bound=Exception)

integer = _addon._checked_integer
path = _addon._path
merge_options = _addon._merge_options


def flag(value: object, name: str) -> bool:
    """Above the Addon classes, 0 and 1 are flags too."""
    return _addon._checked_flag(bool(value) if value in (0, 1) else value, name)


def kernels(asked: object) -> str:
    """The name that the `kernels` option comes to."""
    return _addon._choose_kernels(asked)[0]


def blamed(error: E, name: str) -> E:
    """The error, with the argument at fault as its `argument`, unless it has one already."""
    vars(error).setdefault("argument", name)
    return error


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, ContextFullError) as error:
        blamed(error, name)
        raise
