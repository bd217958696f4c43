"""What drafting and verifying have cost on this machine."""

from __future__ import annotations

from collections import defaultdict, deque
from statistics import median_low

HOPELESS = 0.03  # a chance that no machine makes worth a try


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

    @property
    def plain_step(self) -> float | None:
        """Seconds, if one has been timed."""
        return median_low(self._plain) if self._plain else None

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
            self._medians[size] = max(typical, HOPELESS)


class Rounds:
    """What a network takes to draft one more token for each stream, as a share of a step."""

    _TRUSTED = 256  # questions, after which a time that put drafting off is tried again

    def __init__(self, assumed: float) -> None:
        self.assumed = assumed
        self._seconds: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=9))
        self._age = 0

    def observe(self, streams: int, seconds: float) -> None:
        self._seconds[streams.bit_length()].append(seconds)
        self._age = 0

    def measured(self, streams: int, step: float | None) -> float:
        self._age += 1
        if self._age > self._TRUSTED:
            self._seconds.clear()
        shares = [seconds / step for seconds in self._seconds[streams.bit_length()]] if step else []
        return median_low([*shares, self.assumed])


def _size(streams: int, drafted: int) -> tuple[int, int]:
    return streams.bit_length(), drafted.bit_length()
