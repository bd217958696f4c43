"""The cache's last tier: which prompts are looked for on disk, and where they are stored."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import struct
from collections.abc import Mapping, Sequence
from concurrent import futures

from llamaaddon.engine._cache.cache import Cache
from llamaaddon.engine._cache.files import WORTH_STORING, Found, Owner, Store
from llamaaddon.engine._cache.index import Query, Slot, whole_pictures
from llamaaddon.engine._requests import Item, Scope, Span, positions_in

_STORED_AGAIN_AFTER = 1 / 16  # of a prompt being new: each time, the whole of it is written
_STRIDE = 256  # a state that cannot be rewound is also stored well before the prompt's end, at a multiple
_SHORTEST_DIGEST = 8  # words


class Lookup:
    """One request's dealings with the disk. There a token is a word, and a span or a caller a run of them."""

    def __init__(self, store: Store, query: Query, spans: Mapping[int, Span], cached: int) -> None:
        assert query.scope is not None
        self._store, self._items, self._scope = store, query.tokens[:], query.scope
        self._owner = Owner(query.adapter, query.scope.salt)
        self._words = b""
        is_plain = not spans and self._scope.caller is None
        self._ends = range(len(self._items) + 1) if is_plain else _ends(self._items, self._scope)
        self._states: list[tuple[int, memoryview]] = []
        self._stored, self._last = 0, query.first_row
        usable = self._ends[query.first_row]
        self.future = store.find(lambda: self._spell(spans)[: 4 * usable], self._owner, self._ends[cached])

    @property
    def found(self) -> Found:
        """Once the future is done."""
        return Found() if self.future.cancelled() or self.future.exception() else self.future.result()

    @property
    def usable(self) -> int:
        """The items that a state from the disk would give."""
        return self._count(self.found.usable) if self.found.state else 0

    def load(self, cache: Cache, slot: Slot, is_wanted: bool) -> None:
        found = self.found
        is_refused = is_wanted and not cache.adopt(slot, found.state, found.size, self.usable)
        self._stored = 0 if is_refused else self._count(found.stored)
        self.future = futures.Future()
        self.future.set_result(found._replace(state=b""))

    def places(self, marks: Sequence[int]) -> set[int]:
        """Where to `save` a prompt that cannot be rewound."""
        last = self._last
        wanted = {*marks, self._count(self.found.seen), last, (last - 64) // _STRIDE * _STRIDE}
        places = {whole_pictures(self._items, max(at, 0)) for at in wanted}
        return {at for at in places if at > self._stored and self._ends[at] >= WORTH_STORING}

    def save(self, cache: Cache, slot: Slot) -> None:
        if (state := cache.whole_state(slot, self._store.room())) is not None:
            self._states.append((slot.length, state.data))

    def store(self, cache: Cache, slot: Slot) -> None:
        """At the end of a prompt whose cells are sound."""
        if not self._words:
            return
        rewinds, length = cache.kind.rewinds, len(self._items)
        new = self._ends[length] - self._ends[self._stored]
        is_worth_it = new >= max(WORTH_STORING, _STORED_AGAIN_AFTER * self._ends[length])
        if is_worth_it and slot.length == length and rewinds(positions_in(self._items)):
            self.save(cache, slot)
        for length, state in self._states:
            floor = 0 if rewinds(positions_in(self._items[:length])) else self._ends[length]
            self._store.add(self._words[: 4 * self._ends[length]], self._owner, floor, state)

    def _count(self, words: int) -> int:
        return whole_pictures(self._items, bisect.bisect(self._ends, words) - 1)

    def _spell(self, spans: Mapping[int, Span]) -> bytes:
        """On the store's thread, since it may have to hash a projector's file."""
        parts, scope, start = [], self._scope, 0
        for at in sorted({*spans, min(scope.public, len(self._items)), len(self._items)}):
            parts.append(struct.pack(f"<{max(at - start, 0)}i", *self._items[start:at]))
            if at == scope.public < len(self._items):
                parts.append(_digest(ascii(scope.caller), _SHORTEST_DIGEST))
            if span := spans.get(at):
                projector = span.tile and self._store.digest(span.tile.picture.projector)
                parts.append(_digest(ascii((projector, span.key)), _size(span)))
            start = at + (at in spans)
        self._words = b"".join(parts)
        return self._words


def _size(item: Item) -> int:
    return max(item.cells, _SHORTEST_DIGEST) if isinstance(item, Span) else 1


def _ends(items: Sequence[Item], scope: Scope) -> Sequence[int]:
    """The words that each beginning takes."""
    sizes = (_size(item) + _SHORTEST_DIGEST * (at == scope.public) for at, item in enumerate(items))
    return [0, *itertools.accumulate(sizes)]


def _digest(text: str, words: int) -> bytes:
    """Negative words, which no token is."""
    data = bytearray(hashlib.shake_256(text.encode()).digest(4 * words))
    data[3::4] = bytes(byte | 0x80 for byte in data[3::4])
    return bytes(data)
