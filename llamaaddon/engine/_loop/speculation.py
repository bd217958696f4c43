"""Decides how many tokens each stream drafts, from their chances and from what steps have cost."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from llamaaddon.engine._loop.drafters import Drafter, DraftModel, ModelDrafter, PromptLookup
from llamaaddon.engine._requests import Item

FULL_STEP = 32  # tokens, past which a step has no room for drafts
_LONGEST_RUN = 16  # of one stream's tokens; up to here our kernels give each the logits that it gets alone
_HOPELESS = 0.03  # a chance that no machine makes worth a try


class Costs:
    """What a drafted token adds to a step, as a share of what one of the step's own tokens costs."""

    _FRESH = 64  # steps for which the time of a plain one is fit to compare with
    _FORGOTTEN = 256  # plain steps in a row, after which a price that put drafting off is tried again

    def __init__(self, assumed: float) -> None:
        self._assumed = assumed  # for a lone stream
        self._plain: deque[float] = deque(maxlen=5)  # seconds
        self._streams = self._age = 0  # of those
        self._idle = 0  # plain steps in a row
        self._samples: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=9))
        self._medians: dict[tuple[int, int], float] = {}

    def assumed(self, streams: int, drafted: int) -> float:
        return 1 - (1 - self._assumed) ** streams

    def measured(self, streams: int, drafted: int) -> float:
        """Until this many drafted tokens have been timed, each is taken to cost what it does among fewer."""
        if known := self._medians.get(_size(streams, drafted)):
            return known
        return self.measured(streams, drafted // 2) if drafted > 1 else self.assumed(streams, drafted)

    def lacks_a_plain_step(self, streams: int) -> bool:
        return streams != self._streams or self._age >= self._FRESH

    def observe(self, streams: int, drafted: int, seconds: float) -> None:
        if self.lacks_a_plain_step(streams):
            self._plain.clear()
        self._age, self._idle = self._age + 1, 0 if drafted else (self._idle + 1) % self._FORGOTTEN
        if not (drafted or self._idle):
            self._samples.clear()
            self._medians.clear()
        if not drafted:
            self._plain.append(seconds)
            self._streams, self._age = streams, 0
        elif self._plain:
            samples = self._samples[size := _size(streams, drafted)]
            samples.append((seconds / max(median_low(self._plain), 1e-9) - 1) * streams / drafted)
            typical = median_low([*samples, self.measured(streams, drafted)])
            self._medians[size] = max(typical, _HOPELESS)


def _size(streams: int, drafted: int) -> tuple[int, int]:
    return streams.bit_length(), drafted.bit_length()


class Stream(NamedTuple):
    drafter: Drafter
    unread: int  # its own tokens in this step
    room: int  # for a draft


class Speculator:
    _PATIENCE = 4  # steps
    _SEEDED_RUN = 4

    def __init__(
        self, model: DraftModel | None = None, batches_well: bool = True, is_exact: bool = False
    ) -> None:
        """Unless the model `batches_well`, a second token in a step costs most of what the first does.

        If it `is_exact`, a lone stream gets the same logits with drafts as without.
        """
        self.is_exact = is_exact
        self.costs = Costs(0.25 if batches_well else 0.6)
        self._model = model
        self._asked = 0  # the drafted tokens that were wanted for this step

    def drafter(self, tokens: list[Item], is_alone: bool, last: Drafter | None) -> Drafter:
        """For a stream that has had `last` so far."""
        if self._model and is_alone:
            return last if isinstance(last, ModelDrafter) else ModelDrafter(tokens, self._model)
        return last if isinstance(last, PromptLookup) else PromptLookup(tokens)

    def plan(self, streams: Sequence[Stream], seeded_at: int | None) -> tuple[list[list[int]], int]:
        """Each stream's draft, and how many steps may go by before the next look.

        A batch's shape shows in the last digits of its logits, and a run of steps ends by the clock. So a
        seeded answer, which is `seeded_at` that many tokens, has fixed places to look for a draft.
        """
        since = (seeded_at or 0) % self._SEEDED_RUN
        if not since or _are_drafting(streams):
            drafts = self.drafts(streams, repeatable=seeded_at is not None)
            if _are_drafting(streams):
                return drafts, 1
        return [[]] * len(streams), sys.maxsize if seeded_at is None else self._SEEDED_RUN - since

    def drafts(self, streams: Sequence[Stream], repeatable: bool = False) -> list[list[int]]:
        """Those that promise the most tokens a second. If `repeatable`, no clock has a say."""
        offers = [
            (-chance, index)
            for index, (drafter, unread, room) in enumerate(streams)
            for chance in drafter.chances(max(min(room, _LONGEST_RUN - unread), 0))
            if chance > _HOPELESS
        ]
        offers.sort()
        del offers[max(FULL_STEP - sum(stream.unread for stream in streams), 0) :]
        price, count = self.costs.assumed if repeatable else self.costs.measured, len(streams)
        tokens, best, taken = float(count), 1.0, 0
        for drafted, (loss, _) in enumerate(offers, 1):
            tokens -= loss
            if (speed := tokens / (count + drafted * price(count, drafted))) > best:
                best, taken = speed, drafted
        for drafter, _, _ in streams:
            drafter.patience = self._PATIENCE if taken else max(drafter.patience - 1, 0)
        is_timed = not repeatable and all(stream.unread == 1 for stream in streams)
        self._asked = 0 if is_timed and self.costs.lacks_a_plain_step(count) else taken
        lengths = Counter(index for _, index in offers[: self._asked])
        return [each.drafter.propose(lengths[at]) if at in lengths else [] for at, each in enumerate(streams)]

    def observe(self, streams: int, drafted: int, seconds: float) -> None:
        """Of a step in which each stream had one token of its own."""
        if drafted or not self._asked:  # or else a draft model has spent it on reading the prompt
            self.costs.observe(streams, drafted, seconds)


def _are_drafting(streams: Sequence[Stream]) -> bool:
    return any(stream.drafter.patience for stream in streams)
