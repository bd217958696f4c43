"""Disposing of objects, in two steps: `abort` is quick, and `free` waits for work to stop."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from llamaaddon import _addon
from llamaaddon._addon import _Resource as Resource
from llamaaddon._core.worker import Worker
from llamaaddon.errors import DisposedError

R = TypeVar("R", bound=Resource)

CLOSED = "the Engine has been closed"

live_models = _addon._live_models
is_inherited = Resource._is_inherited  # by a forked child
refuse_if_inherited = Resource._check_process


def abort(resources: Sequence[Resource]) -> None:
    """Refuse new work, fail queued work and abort running work, also in what depends on them."""
    for resource in resources:
        resource._dispose()


def free(resources: Sequence[Resource]) -> None:
    for resource in resources:
        free(resource._live_dependants())
        if not resource._is_inherited():  # a forked child has none of its parent's threads
            if worker := getattr(resource, "_worker", None):
                worker.join()
            resource._collect()


def dispose(resources: Sequence[Resource]) -> None:
    abort(resources)
    free(resources)


class Owner:
    """Objects that one thread creates, and that another may give up at any moment. It keeps none alive."""

    def __init__(self) -> None:
        self._resources: list[weakref.ref[Resource]] = []
        self._closers: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._given_up = False
        self._process = os.getpid()

    def keep(self, resource: R) -> R:
        """Call it before the object takes any memory."""
        self._resources.append(weakref.ref(resource))
        self.refuse_if_given_up()
        return resource

    def close_with(self, closer: Callable[[], None]) -> None:
        """Have `dispose` call this method, if its object is still alive."""
        self._closers.append(weakref.WeakMethod(closer))
        self.refuse_if_given_up()

    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def dispose(self) -> None:
        """Blocks."""
        dispose(self.give_up())
        for reference in [] if self.is_inherited() else self._closers:
            if closer := reference():
                closer()

    def refuse_if_given_up(self) -> None:
        if self._given_up:
            raise DisposedError(CLOSED)

    def give_up(self) -> list[Resource]:
        """Returns what is to be disposed of."""
        self._given_up = True
        return [resource for reference in self._resources if (resource := reference()) is not None]


@atexit.register
def _stop_at_exit() -> None:
    """A daemon thread that is still computing when the libraries unload would crash the process."""
    Worker.exiting = True
    dispose(live_models())
