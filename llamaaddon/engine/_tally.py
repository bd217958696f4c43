"""Counts an Engine's requests, and refuses one that would have too many before it."""

from __future__ import annotations

import threading
from collections import Counter, deque

from llamaaddon.engine._output.outputs import Output
from llamaaddon.engine.results import Stats, Usage
from llamaaddon.errors import OverloadedError


class Account:
    """What one request has used. It keeps the output only while that is being written."""

    def __init__(self, width: int) -> None:
        self.width = width  # the sequences that it can use at once
        self.output: Output | None = None
        self._final: tuple[Usage, bool] | None = None

    def read(self) -> tuple[Usage, bool]:
        """Its usage, and whether it has had a turn."""
        output = self.output
        return self._final or ((output.usage, output.has_begun) if output else (Usage(0, 0, 0), False))

    def close(self) -> None:
        self._final, self.output = self.read(), None


class Tally:
    def __init__(self, sequences: int, max_waiting: int | None) -> None:
        self._sequences, self._max_waiting = sequences, max_waiting
        self._lock = threading.RLock()  # re-entrant, for a signal handler
        self._present: dict[Account, int] = {}
        self._width = 0  # of all that are present
        self._gone: deque[tuple[Account, str]] = deque()
        self._totals = Counter[str]()

    def enter(self, account: Account) -> None:
        with self._lock:
            self._settle()
            if self._max_waiting is not None and self._width >= self._sequences + self._max_waiting:
                self._totals["refused"] += 1
                raise OverloadedError(
                    f"the Engine is overloaded: its {self._sequences} sequences are taken, "
                    f"and max_waiting is {self._max_waiting}"
                )
            self._present[account] = width = min(account.width, self._sequences)
            self._width += width

    def leave(self, account: Account, how: str) -> None:
        """`how` names a field of `Stats`. No lock is taken: a collected stream leaves from any point."""
        account.close()
        self._gone.append((account, how))

    def stats(self) -> Stats:
        with self._lock:
            self._settle()
            totals = self._totals.copy()
            for account in self._present:
                totals["running" if _add(totals, account) else "waiting"] += 1
        return Stats(**totals)

    def _settle(self) -> None:
        while self._gone:
            account, how = self._gone.popleft()
            if account in self._present:
                self._width -= self._present.pop(account)
                self._totals[how] += 1
                _add(self._totals, account)


def _add(totals: Counter[str], account: Account) -> bool:
    """Only a request that has had a turn counts. Returns whether it has."""
    usage, has_begun = account.read()
    if has_begun:
        totals["prompt_tokens"] += usage.prompt_tokens
        totals["cached_tokens"] += usage.cached_tokens
        totals["completion_tokens"] += usage.completion_tokens
        totals["cache_hits"] += usage.cached_tokens > 0
    return has_begun
