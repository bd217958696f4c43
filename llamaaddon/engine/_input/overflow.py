"""Which messages of a conversation to leave out, so that the rest fits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

_KEPT = ("system", "developer")
_RESULTS = ("tool", "function")


def omissions(roles: Sequence[str], sizes: Sequence[int], room: int) -> Iterator[list[int]]:
    """Ever more of the oldest messages, from none that could matter to all but the last turn's last step.

    Whole turns go first. The last one keeps what the user asked, and loses its oldest calls and results.

    `sizes` are rough counts of tokens, and `room` is what the prompt may take. The cuts lie half of that
    apart, counted from the start, so they stay where they are as the conversation grows.
    """
    turns = _turns(roles)
    last = turns[-1]
    steps = [at for at in range(last + 1, len(roles)) if roles[at] == "assistant" != roles[at - 1]]
    kept = [role in _KEPT or (role == "user" and at >= last) for at, role in enumerate(roles)]
    weights = [0 if is_kept else size for is_kept, size in zip(kept, sizes, strict=True)]
    before = [0, *itertools.accumulate(weights)]
    leading = sum(sizes[: len([*itertools.takewhile(_KEPT.__contains__, roles)])])
    asked = sum(size for at, size in enumerate(sizes[last:], last) if roles[at] == "user")

    def spaced(starts: list[int], fixed: int) -> list[int]:
        """After the last cut come closer ones, in case that the sizes are too low."""
        cuts: list[int] = []
        for stride in (max((room - fixed) // share, 1) for share in (2, 8)):
            firsts = {before[at] // stride: at for at in reversed(starts)}.values()
            cuts += sorted(at for at in firsts if not cuts or at > cuts[-1])
        return [*cuts, *starts[-1:]]

    cuts = [*dict.fromkeys([*spaced(turns, leading), *spaced(steps[1:], leading + asked)])]
    for cut in cuts:
        if before[-1] - before[cut] <= 2 * room or cut == cuts[-1]:
            yield [index for index in range(cut) if not kept[index]]


def _turns(roles: Sequence[str]) -> list[int]:
    """Where each begins: at a user's message, unless a call before it still waits for its result."""
    starts, awaits_result = [], False
    for index in range(len(roles) - 1, 0, -1):
        if roles[index] == "user" and not awaits_result:
            starts.append(index)
        awaits_result = roles[index] in _RESULTS or (awaits_result and roles[index] != "assistant")
    return [0, *reversed(starts)]
