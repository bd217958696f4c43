"""Drafts from a network, a token at a time: what a draft head and a draft model share."""

from __future__ import annotations

import bisect
import functools
import time
from abc import abstractmethod
from collections.abc import Mapping
from operator import or_
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from llamaaddon._core.context import Context
from llamaaddon.engine._drafts.costs import Rounds
from llamaaddon.engine._drafts.drafter import Acceptance, Bar, Drafter, Stream, outcomes
from llamaaddon.engine._drafts.shortlist import Shortlist

Logits = NDArray[np.float32]
_CONFIDENCES = (0.3, 0.5, 0.7, 0.9)  # between these, acceptance is learned apart
_EXPECTED = (0.35, 0.5, 0.65, 0.8, 0.93)


class _Rates:
    def __init__(self) -> None:
        self.overall = Acceptance(0.75)
        self.by_confidence = [Acceptance(expected) for expected in _EXPECTED]


class _Track:
    def __init__(self, rates: _Rates, vocabulary: int) -> None:
        self.rates, self.shortlist = rates, Shortlist(vocabulary)
        self.length = 0
        self.guessed: list[int] = []  # at the tokens from `length` on
        self.guess_rates: list[Acceptance] = []


class Predictor(Drafter):
    """It takes time, so it drafts only when asked to, and stops where it loses confidence."""

    def __init__(self, context: Context, vocabulary: int, share: float) -> None:
        """A round is assumed to take this `share` of a step."""
        self.rounds = Rounds(share)
        self._context, self._vocabulary, self._rates = context, vocabulary, _Rates()
        self._tracks: WeakKeyDictionary[Stream, _Track] = WeakKeyDictionary()

    @abstractmethod
    def _next_logits(self, drafts: Mapping[Stream, list[int]]) -> list[Logits | None]:
        """After each stream's tokens and its draft, which is empty at first and then grows by one."""

    def chances(self, stream: Stream, most: int) -> list[float]:
        if (track := self._tracks.get(stream)) is None:
            rates = _Rates() if stream.must_repeat else self._rates
            track = self._tracks[stream] = _Track(rates, self._vocabulary)
        written, overall = stream.query.tokens[track.length :], track.rates.overall
        for is_hit, rate, item in zip(
            outcomes(track.guessed, written), track.guess_rates, written, strict=False
        ):
            if is_hit or not track.shortlist.lacked(item):  # the shortlist learns from those itself
                rate.note(is_hit)
                overall.note(is_hit)
        if not track.guessed:
            overall.note(0, 0, kept=0.995)  # old misses fade, so that it gets another try
        track.shortlist.add(written)
        track.length, track.guessed, track.guess_rates = len(stream.query.tokens), [], []
        return [overall.value**depth for depth in range(1, most + 1)]

    def propose(self, limits: Mapping[Stream, int], bar: Bar | None) -> dict[Stream, list[int]]:
        """Whether a token is kept never depends on which it is, or rejection sampling would be biased."""
        tracks = {stream: self._tracks[stream] for stream in limits}
        self._context.shortlist(functools.reduce(or_, [each.shortlist.groups() for each in tracks.values()]))
        for stream in limits:
            stream.sampler.forget_proposals()
        drafts: dict[Stream, list[int]] = {stream: [] for stream in limits}
        chances, least = dict.fromkeys(limits, 1.0), bar or Bar(0, 0)
        while chances:
            started, gain = time.perf_counter(), 0.0
            rows = self._next_logits({stream: drafts[stream] for stream in chances})
            for stream, row in zip(list(chances), rows, strict=True):
                chance = chances.pop(stream) * self._guess(stream, row)
                if chance > least.token:
                    drafts[stream].append(tracks[stream].guessed[-1])
                    next_chance = chance * tracks[stream].rates.overall.value
                    if len(drafts[stream]) < limits[stream] and next_chance > least.token:
                        chances[stream], gain = chance, gain + next_chance - least.token
            if all(row is not None for row in rows):
                self.rounds.observe(len(rows), time.perf_counter() - started)
            if gain < least.round:
                break
        return drafts

    def _guess(self, stream: Stream, row: Logits | None) -> float:
        """Add a token to those guessed, and return its chance."""
        token, confidence = (-1, 0) if row is None else stream.sampler.propose(row, not stream.must_repeat)
        if token < 0:
            return 0
        track = self._tracks[stream]
        track.guessed.append(token)
        track.guess_rates.append(rate := track.rates.by_confidence[bisect.bisect(_CONFIDENCES, confidence)])
        return rate.value
