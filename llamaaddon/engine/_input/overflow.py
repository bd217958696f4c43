"""Which turns of a conversation to leave out, so that the rest fits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

_KEPT = ("system", "developer")
_RESULTS = ("tool", "function")


def omissions(roles: Sequence[str], sizes: Sequence[int], room: int) -> Iterator[list[int]]:
    """Ever more of the oldest messages, from none that could matter to all but the last turn.

    `sizes` are rough counts of tokens, and `room` is what the prompt may take. The cuts lie half of that
    apart, counted from the start, so they stay where they are as the conversation grows.
    """
    turns = _turns(roles)
    weights = [0 if role in _KEPT else size for role, size in zip(roles, sizes, strict=True)]
    before = [0, *itertools.accumulate(weights)]
    fixed = sum(
        size for _, size in itertools.takewhile(lambda each: each[0] in _KEPT, zip(roles, sizes, strict=True))
    )
    stride = max((room - fixed) // 2, 1)
    cuts = [next(same) for _, same in itertools.groupby(turns, lambda turn: before[turn] // stride)]
    for cut in dict.fromkeys([*cuts, turns[-1]]):
        if before[-1] - before[cut] <= 2 * room or cut == turns[-1]:
            yield [index for index in range(cut) if roles[index] not in _KEPT]


def _turns(roles: Sequence[str]) -> list[int]:
    """Where each begins: at a user's message, unless a call before it still waits for its result."""
    starts, awaits_result = [], False
    for index in range(len(roles) - 1, 0, -1):
        if roles[index] == "user" and not awaits_result:
            starts.append(index)
        awaits_result = roles[index] in _RESULTS or (awaits_result and roles[index] != "assistant")
    return [0, *reversed(starts)]
