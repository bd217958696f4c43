"""The life cycle of an addon object that holds one value, and no memory of llama.cpp's."""

from __future__ import annotations

from typing import Generic, TypeVar

from llamaaddon.errors import DisposedError

T = TypeVar("T")


class _Holder(Generic[T]):
    """The value never changes, so a call that has taken it needs no lease."""

    _value: T | None = None
    _disposed = False

    def _hold(self, value: T) -> None:
        self._refuse_if_disposed()
        self._value = value

    def _held(self) -> T:
        self._refuse_if_disposed()
        if self._value is None:
            raise RuntimeError(f"the {type(self).__name__} is not initialised: its init() must succeed first")
        return self._value

    def _drop(self) -> None:
        self._disposed, self._value = True, None

    def _refuse_if_disposed(self) -> None:
        if self._disposed:
            raise DisposedError(f"the {type(self).__name__} has been disposed of")
