"""Decides where each stream's draft comes from and how long it is, by its chances and its costs."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llamaaddon.engine._drafts.costs import HOPELESS, Costs
from llamaaddon.engine._drafts.drafter import Bar, Drafter, Stream
from llamaaddon.engine._drafts.lookup import Lookup
from llamaaddon.engine._drafts.predictor import Predictor
from llamaaddon.engine._drafts.rollback import Rollback

FULL_STEP = 32  # tokens, past which a step has no room for drafts
_LONGEST_RUN = 16  # of one stream's tokens; up to here our kernels give each the logits that it gets alone
_LONGEST_PREDICTION = 8
_PATIENCE = 4  # steps
_REPEATABLE_RUN = 4


class _Offer(NamedTuple):
    stream: Stream
    drafter: Drafter
    chances: list[float]


class _Plan(NamedTuple):
    speed: float  # over a plain step's
    lengths: dict[int, int]  # by the offer's index
    offers: list[_Offer]
    bar: Bar | None = None


class Speculation(NamedTuple):
    """What an Engine has to speculate with."""

    predictor: Predictor | None = None
    batches_well: bool = True  # or else a second token in a step costs most of what the first does
    is_exact: bool = False  # a lone stream gets the same logits with drafts as without


class Speculator:
    def __init__(self, given: Speculation, lookup: Lookup, rollback: Rollback) -> None:
        self.costs, self.rollback = Costs(0.25 if given.batches_well else 0.6), rollback
        self.is_exact = given.is_exact
        self._lookup, self._predictor = lookup, given.predictor
        self._longest_prediction = rollback.snapshots or _LONGEST_PREDICTION

    def plan(
        self, streams: Sequence[Stream], repeats_at: int | None, make_room: Callable[[int], bool]
    ) -> tuple[list[list[int]], int]:
        """Each stream's draft, and how many steps may go by before the next look.

        A batch's shape shows in the last digits of its logits, and a run of steps ends by the clock. So an
        answer that must repeat has fixed places to look for a draft; `repeats_at` is its length.
        """
        since = (repeats_at or 0) % _REPEATABLE_RUN
        if not since or _are_drafting(streams):
            drafts = self.drafts(streams, repeats_at is not None, make_room)
            if _are_drafting(streams):
                return drafts, 1
        return [[]] * len(streams), sys.maxsize if repeats_at is None else _REPEATABLE_RUN - since

    def drafts(
        self, streams: Sequence[Stream], repeatable: bool, make_room: Callable[[int], bool]
    ) -> list[list[int]]:
        """Those that promise the most tokens a second. If `repeatable`, no clock has a say."""
        quotes = [_Offer(each, self._lookup, self._lookup.chances(each, _room(each))) for each in streams]
        plan = self._best(quotes, repeatable)
        if self._predictor:
            mixed = self._best([self._likelier(self._predictor, quote) for quote in quotes], repeatable)
            plan = mixed if mixed.speed > plan.speed else plan
        for stream in streams:
            stream.patience = _PATIENCE if plan.lengths else max(stream.patience - 1, 0)
        is_timed = not repeatable and all(stream.unread == 1 for stream in streams)
        if not plan.lengths or (is_timed and self.costs.lacks_a_plain_step(len(streams))):
            return [[]] * len(streams)
        drafts = self._carry_out(plan, make_room)
        made = [drafts.get(stream, []) for stream in streams]
        common = min(map(len, made)) if self.rollback.is_recurrent else None
        return [draft[:common] for draft in made]

    def _likelier(self, predictor: Predictor, quote: _Offer) -> _Offer:
        chances = predictor.chances(quote.stream, min(_room(quote.stream), self._longest_prediction))
        return (
            _Offer(quote.stream, predictor, chances) if sum(chances[:3]) > sum(quote.chances[:3]) else quote
        )

    def _best(self, offers: list[_Offer], repeatable: bool) -> _Plan:
        """Costs are in plain tokens, of which a step has one for each stream."""
        count, rollback = len(offers), self.rollback
        in_step = rollback.is_recurrent and count > 1  # each other length would take a pass of its own
        ranked = _ranked(offers, in_step)[: max(FULL_STEP - sum(each.stream.unread for each in offers), 0)]
        price = self.costs.assumed if repeatable else self.costs.measured
        round_cost = count * self._round_share(count, repeatable) if ranked else 0
        tokens, rounds, missed, resent, best, taken = float(count), 0, 0.0, 0.0, 1.0, 0
        for drafted, (_, depth, index) in enumerate(ranked, 1):
            stream, drafter, chances = offers[index]
            tokens += chances[depth]
            rounds = max(rounds, depth + 1) if drafter is self._predictor else rounds
            miss = (chances[depth - 1] if depth else 1) - chances[depth]
            missed, resent = missed + miss, resent + miss * (stream.unread + depth)
            cost = count + drafted * price(count, drafted) + rounds * round_cost
            if rollback.resends(stream.unread + depth + 1):
                cost += resent * price(count, drafted) + in_step * count * min(missed, 1)
            if tokens / cost > best and not (in_step and drafted % count):
                best, taken = tokens / cost, drafted
        lengths = Counter(index for _, _, index in ranked[:taken])
        is_flexible = taken and not in_step and not rollback.resends(2)
        bar = Bar(best * price(count, taken), best * round_cost) if is_flexible else None
        return _Plan(best, lengths, offers, bar)

    def _round_share(self, streams: int, repeatable: bool) -> float:
        if self._predictor is None:
            return 0
        rounds = self._predictor.rounds
        return rounds.assumed if repeatable else rounds.measured(streams, self.costs.plain_step)

    def _carry_out(self, plan: _Plan, make_room: Callable[[int], bool]) -> dict[Stream, list[int]]:
        limits: dict[Drafter, dict[Stream, int]] = {}
        spare = FULL_STEP - sum(plan.lengths.values()) - sum(offer.stream.unread for offer in plan.offers)
        for index, length in plan.lengths.items():
            stream, drafter, chances = plan.offers[index]
            if plan.bar and drafter is self._predictor:  # it may go on while it is confident
                length = min(length + spare // len(plan.lengths), len(chances))
            limits.setdefault(drafter, {})[stream] = length
        every = {stream: length for each in limits.values() for stream, length in each.items()}
        at_risk = [
            stream for stream, length in every.items() if self.rollback.resends(stream.unread + length)
        ]
        drafts: dict[Stream, list[int]] = {}
        if make_room(sum(every.values())) and self.rollback.save(at_risk):
            for drafter, own in limits.items():
                drafts |= drafter.propose(own, plan.bar)
        return drafts


def _room(stream: Stream) -> int:
    return max(min(stream.room, _LONGEST_RUN - stream.unread), 0)


def _ranked(offers: list[_Offer], in_step: bool) -> list[tuple[float, int, int]]:
    """Each token that could be drafted, as a key, its depth and its offer, in the order of taking them."""
    if in_step:
        is_even = len({offer.stream.unread for offer in offers}) == 1
        depths = range(min(len(offer.chances) for offer in offers) * is_even)
        return [(depth, depth, index) for depth in depths for index in range(len(offers))]
    return sorted(
        (-chance, depth, index)
        for index, offer in enumerate(offers)
        for depth, chance in enumerate(offer.chances)
        if chance > HOPELESS
    )


def _are_drafting(streams: Sequence[Stream]) -> bool:
    return any(stream.patience for stream in streams)
