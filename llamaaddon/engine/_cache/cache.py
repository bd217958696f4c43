"""Lends the context's sequences to requests, and moves conversations between its cells and RAM."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from llamaaddon._core.context import Context
from llamaaddon._core.model import MemoryKind
from llamaaddon._host import system
from llamaaddon.engine._cache import policy
from llamaaddon.engine._cache.headroom import Headroom
from llamaaddon.engine._cache.index import Block, Checkpoint, Index, Match, Node, Query, Slot, whole_pictures
from llamaaddon.engine._requests import Item, cells_in, positions_in

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BLOCK = 1024  # cells that are parked together


class Layout(NamedTuple):
    kind: MemoryKind
    slots: int  # where cells are shared, the context has one more sequence, through which blocks pass
    cells: int  # in all, besides the room for a block on its way
    cell_bytes: int  # that the host commits for a cell, when it is first used
    ram: int  # bytes for what is parked


class Cache:
    """All of it belongs to the context's worker, but any thread may read the counts."""

    def __init__(self, context: Context, layout: Layout) -> None:
        self._context, self.layout, self.kind = context, layout, layout.kind
        self.slots = [Slot(number) for number in range(layout.slots)]
        self.cells_used = self.parked_bytes = 0
        self._index, self._headroom = Index(self.kind), Headroom()
        self._scratch, self._no_state = layout.slots, context.save(0, True)
        self._committed = 0  # the most cells that have been in use
        self._overdrawn = 0  # bytes that were saved while memory was short, for which others must go
        self._clock = 0
        context.disable_rollback()

    def match(self, query: Query) -> Match:
        for slot in self.slots:
            self._record(slot)
        return self._index.match(query)

    def other_texts(self, query: Query) -> list[list[Item]]:
        """Of a running request's caller."""
        return self._index.other_texts(query, next(slot for slot in self.slots if slot.query is query))

    def fits(self, query: Query, match: Match, spare: int) -> bool:
        """Whether it can read all its tokens beside the running requests, and leave `spare` cells."""
        running = [slot for slot in self.slots if slot.query]
        if not (running and self.kind.shares_cells):
            return True
        held = {node for slot in running if slot.node for node in slot.node.upwards()}
        owed = sum(cells_in(slot.query.tokens[_recorded(slot) :]) for slot in running if slot.query)
        shared = next((node.end for node in match.node.upwards() if node in held), 0) if match.node else 0
        needed = cells_in(query.tokens[min(shared, match.length) :])
        cells = sum(node.cells for node in held) + owed + needed + spare
        return cells <= self.layout.cells and self._headroom.has(self._growth(cells))

    def acquire(self, query: Query, match: Match) -> Slot:
        """An idle slot, which then holds the match. If the context refuses that, it holds nothing."""
        self._clock += 1
        target = self._index.split(match.node, match.length) if match.node else None
        slot = self._slot_for(target, match.donor)
        state = None if match.donor is slot else self._state_of(match.donor)
        slot.query = query
        # A next turn has no more use for the answer that it replaces, but after a retry any may be chosen.
        keeps_tail = not _is_replaced(slot, target) or match.length >= len(query.tokens) - 1
        is_moved = False
        try:
            is_moved = self._move(slot, target, state, keeps_tail)
        finally:
            if not is_moved:
                slot.query = None
                self._retreat(slot, None, keeps_tail=False)
        slot.prompt_length = query.prompt_length
        self._settle(slot)
        return slot

    def logits(self, slot: Slot) -> NDArray[np.float32]:
        """Of a slot that has just been given all of its request's tokens."""
        assert slot.node and slot.node.checkpoint and slot.node.checkpoint.logits is not None
        return slot.node.checkpoint.logits

    def adopt(self, slot: Slot, state: bytes, cells: int, length: int) -> bool:
        """Fill an empty running slot with `length` items of a whole state of at most this many cells."""
        assert slot.query is not None
        context, position = self._context, positions_in(slot.query.tokens[:length])
        is_loaded = self.make_room(cells) and context.load(slot.id, state, False)
        is_loaded = is_loaded and context.trim(slot.id, position)
        if is_loaded and context.getSequenceKvCacheMaxPosition(slot.id) in range(position):
            self.advance(slot, length)
        else:
            context.trim(slot.id, 0)
        return slot.length > 0

    def whole_state(self, slot: Slot, most: int) -> NDArray[np.uint8] | None:
        """Unless it has more than `most` bytes, or memory is short."""
        size = self._context.state_size(slot.id, False)
        return self._context.save(slot.id, False) if size <= most and self._headroom.take(size) else None

    def advance(self, slot: Slot, length: int) -> None:
        """It now holds this many of its request's items."""
        assert slot.query is not None
        self.cells_used += cells_in(slot.query.tokens[slot.length : length])
        slot.length = length

    def checkpoint(
        self, slot: Slot, logits: NDArray[np.float32] | None = None, replaces: bool = False
    ) -> None:
        """Make the place where a running slot is one to come back to. It may replace its last one."""
        self._record(slot)
        if (node := slot.node) is None or node.end != slot.length:
            return
        state = self._save_state(slot) if self.kind.needs_checkpoints else None
        if state is None and (self.kind.needs_checkpoints or logits is None):
            return
        if replaces and slot.recent:
            self._index.set_checkpoint(slot.recent.pop(), None)
        self._index.set_checkpoint(node, Checkpoint(state, logits))
        slot.recent.append(node)
        policy.thin(self._index, node)
        self._settle(slot)

    def release(self, slot: Slot) -> None:
        """It keeps its cells, until they or the slot are needed."""
        self._record(slot)
        self._forget_unrecorded(slot)
        slot.query = None
        self._settle(slot)

    def make_room(self, cells: int, is_vital: bool = False) -> bool:
        """Evict idle conversations until this many more cells are free. False if that is not enough."""
        if not self.kind.shares_cells or self.cells_used + cells <= self._committed:
            return True
        if self._commit(self.cells_used + cells):
            return True
        is_done = self._evict_for(cells)
        if not is_done and is_vital and self.cells_used + cells <= self.layout.cells:
            self._overdrawn = self._index.bytes
            self._settle()
            is_done = self._commit(self.cells_used + cells, is_vital)
        self._settle()
        return is_done

    def repair(self, batch: Collection[Slot]) -> list[Slot]:
        """After a failed batch. Returns the running slots that have lost their state, to be released."""
        # A recurrent pass over several sequences also moves the states of those between them.
        harmed = self.slots if self.kind.recurrent and len(batch) > 1 else batch
        for slot in harmed:
            self._record(slot)
            self._forget_unrecorded(slot, is_damaged=True)
        return [slot for slot in harmed if slot.query and not slot.is_live]

    def wipe(self, batch: Collection[Slot]) -> None:
        """After a batch gave NaN: park what it did not touch, and zero the cells. No slot may be running."""
        for slot in sorted(self.slots, key=batch.__contains__):
            self._retreat(slot, None, keeps_tail=slot not in batch)
        self._context.wipe()
        self._committed = 0
        self._settle()

    def clear(self) -> None:
        """Give all its memory back. No slot may be running."""
        self._overdrawn = self._index.bytes
        self.wipe(self.slots)

    def _record(self, slot: Slot) -> None:
        """Tell the index what a running slot has evaluated since the last time."""
        if slot.query and slot.query.scope and slot.length > _recorded(slot):
            length = whole_pictures(slot.query.tokens, slot.length)
            slot.node = self._index.extend(slot.node, slot.query, length, slot)

    def _forget_unrecorded(self, slot: Slot, is_damaged: bool = False) -> None:
        if slot.query and slot.length > _recorded(slot):
            self.cells_used -= cells_in(slot.query.tokens[_recorded(slot) : slot.length])
            is_damaged = True
        if is_damaged:
            self._cut(slot, slot.node)

    def _settle(self, used: Slot | None = None) -> None:
        """Bring what is parked within its budget. Never while a conversation is on its way into cells."""
        for node in used.node.upwards() if used and used.node else ():
            node.last_used = self._clock
        spared = self._spared()
        exempt = sum(node.checkpoint.size for node in spared if node.checkpoint)
        budget = min(self.layout.ram + exempt, max(self._index.bytes - self._overdrawn, exempt))
        policy.evict(self._index, budget, spared, self._clock)
        if self._overdrawn:
            system.return_freed_memory()
        self.parked_bytes, self._overdrawn = self._index.bytes - exempt, 0

    def _spared(self) -> set[Node]:
        return {node for slot in self.slots for node in slot.recent}

    def _commit(self, cells: int, is_vital: bool = False) -> bool:
        """Whether the pool, and the host's memory, allow this many cells to be in use."""
        if cells > self.layout.cells or not self._headroom.take(self._growth(cells), is_vital):
            return False
        self._committed = max(self._committed, cells)
        return True

    def _growth(self, cells: int) -> int:
        return max(cells - self._committed, 0) * self.layout.cell_bytes

    def _may_save(self, size: int) -> bool:
        """When memory is short, the bytes take the place of those that are worth least."""
        if self._headroom.take(size):
            return True
        self._overdrawn += size
        return size <= self._index.bytes and self._headroom.take(size, is_vital=True)

    def _evict_for(self, cells: int) -> bool:
        while not self._commit(self.cells_used + cells):
            if not (idle := [slot for slot in self.slots if slot.node and not slot.query]):
                return False
            self._retreat(min(idle, key=lambda slot: slot.node.last_used if slot.node else 0), None)
        return True

    def _slot_for(self, target: Node | None, donor: Node | Slot | None) -> Slot:
        idle = [slot for slot in self.slots if not slot.query]
        heirs = [slot for slot in idle if _is_replaced(slot, target)]
        return (
            max(heirs, key=lambda slot: (slot is donor, -slot.length))
            if heirs
            else policy.cheapest_slot(idle, self._clock)
        )

    def _state_of(self, donor: Node | Slot | None) -> NDArray[np.uint8] | None:
        if isinstance(donor, Slot):
            return self._context.save(donor.id, self.kind.shares_cells)
        return donor.state if donor else None

    def _save_state(self, slot: Slot) -> NDArray[np.uint8] | None:
        size = self._context.state_size(slot.id, self.kind.shares_cells)
        return self._state_of(slot) if slot.is_live and self._may_save(size) else None

    def _move(
        self, slot: Slot, target: Node | None, state: NDArray[np.uint8] | None, keeps_tail: bool
    ) -> bool:
        """Without a `state`, the slot's own is rewound."""
        missing = (
            [*itertools.takewhile(lambda node: slot not in node.holders, target.upwards())] if target else []
        )
        fork = next((node for node in target.upwards() if slot in node.holders), None) if target else None
        self._retreat(slot, fork, keeps_tail, rewinds=state is None)
        for holder, run in itertools.groupby(reversed(missing), self._source_of):
            if not self._fetch(slot, holder, list(run)):
                return False
        if target and state is not None:
            if not self.kind.shares_cells:
                self._context.trim(slot.id, 0)
            if not self._context.load(slot.id, state, self.kind.shares_cells):
                return False
            slot.is_live = self._context.trim(slot.id, target.end_position)
        slot.recent.extend([target] if target and target.checkpoint else [])
        return slot.is_live

    def _source_of(self, node: Node) -> Slot | Block | None:
        return min(node.holders, key=lambda slot: slot.id) if node.holders else node.block

    def _fetch(self, slot: Slot, source: Slot | Block | None, nodes: list[Node]) -> bool:
        """Have the slot hold the nodes that come next."""
        context, positions = self._context, (nodes[0].start_position, nodes[-1].end_position)
        if isinstance(source, Block):
            is_loaded = self._evict_for(sum(node.cells for node in nodes))
            is_loaded = is_loaded and context.load(self._scratch, source.data, False)
            if is_loaded:
                context.share(self._scratch, slot.id, *positions)
            context.trim(self._scratch, 0)
            if not is_loaded:
                return False
        elif source and self.kind.shares_cells:
            context.share(source.id, slot.id, *positions)
        for node in nodes:
            self.cells_used += 0 if node.holders and self.kind.shares_cells else node.cells
            node.holders.add(slot)
        slot.node, slot.length = nodes[-1], nodes[-1].end
        return True

    def _retreat(self, slot: Slot, fork: Node | None, keeps_tail: bool = True, rewinds: bool = False) -> None:
        """Give up what the slot holds past `fork`, and park it."""
        if (last := slot.node) is not None and last is not fork:
            keeps_tail = keeps_tail and self.layout.ram > 0 and policy.own_cells(last) >= policy.WORTH_KEEPING
            if (
                keeps_tail
                and self.kind.has_state
                and last.end - policy.last_state(last) >= policy.WORTH_KEEPING
            ):
                logits = last.checkpoint.logits if last.checkpoint else None
                self._index.set_checkpoint(last, Checkpoint(self._save_state(slot), logits))
            left = list(itertools.takewhile(lambda node: node is not fork, last.upwards()))
            for node in left:
                node.holders.remove(slot)
                self.cells_used -= 0 if node.holders and self.kind.shares_cells else node.cells
                is_useless = not keeps_tail or (self.kind.has_state and node.state is None)
                if is_useless and not (node.holders or node.children):
                    self._index.remove(node)
            if self.kind.shares_cells:
                self._park(
                    slot, [node for node in reversed(left) if node in self._index.nodes and not node.holders]
                )
        if last is not fork or fork is None:
            self._cut(slot, fork, rewinds)
        slot.recent.clear()

    def _park(self, slot: Slot, nodes: list[Node]) -> None:
        """Copy their cells out of the slot. What there is no room for is forgotten."""
        room = self.layout.ram
        for node in nodes:
            while node.block is None:
                piece = self._index.split(node, node.start + _block_length(node))
                self._context.share(slot.id, self._scratch, piece.start_position, piece.end_position)
                self._drop_state(self._scratch)
                size = self._context.state_size(self._scratch, False)
                if (room := room - size) >= 0 and self._may_save(size):
                    self._index.set_block(
                        piece, Block(self._context.save_cells(self._scratch, self._no_state), piece.cells)
                    )
                self._context.trim(self._scratch, 0)
                if piece.block is None:
                    self._index.remove(piece)
                    return

    def _cut(self, slot: Slot, node: Node | None, rewinds: bool = False) -> None:
        """Remove the slot's cells past the node. Unless it `rewinds`, its state is lost."""
        slot.is_live = node is None or rewinds or not self.kind.needs_checkpoints
        if node and not slot.is_live:
            self._drop_state(slot.id)
        keeps_cells = node is not None and (slot.is_live or self.kind.shares_cells)
        self._context.trim(slot.id, node.end_position if node and keeps_cells else 0)
        slot.node, slot.length = node, node.end if node else 0

    def _drop_state(self, sequence: int) -> None:
        """A recurrent state would keep its cells from being trimmed, or be saved with them."""
        if self.kind.recurrent and self.kind.shares_cells:
            self._context.load(sequence, self._no_state, True)


def _recorded(slot: Slot) -> int:
    return slot.node.end if slot.node else 0


def _is_replaced(slot: Slot, target: Node | None) -> bool:
    """Whether a request that goes on from `target` is the slot's next turn, or a retry of its last."""
    if target is None or slot not in target.holders:
        return False
    return target.end >= slot.prompt_length - 1 or slot.length - target.end < policy.WORTH_KEEPING


def _block_length(node: Node) -> int:
    """About `BLOCK` cells' worth of its items, or a whole picture."""
    length = (
        bisect.bisect(
            range(1, min(len(node.items), BLOCK)), BLOCK, key=lambda count: cells_in(node.items[:count])
        )
        + 1
    )
    while whole_pictures(node.items, length) < length:
        length += 1
    return length
