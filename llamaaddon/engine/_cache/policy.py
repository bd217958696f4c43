"""Where checkpoints are taken, and what goes first when room is short. No I/O."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterable

from llamaaddon.engine._cache.index import Index, Node, Slot

WORTH_KEEPING = 16  # tokens, which cost about as much to read again as to save
_SPACING = 128  # tokens between the checkpoints of one prompt: each ends a batch, and copies a state
_SHORTEST_OPENING = 4  # tokens
_MOST_IN_A_PROMPT = 16
_LONGEST_GAP = 2048  # tokens, unless the prompt is so long that this would make too many
_MOST_ON_A_PATH = 32
_MOST_NODES = 8192


def checkpoint_places(
    start: int, seen: int, end: int, wanted: Iterable[int], boundaries: Iterable[int], batch: int = 0
) -> set[int]:
    """In a prompt that is read from `start` to `end`: those `wanted`, and some messages' `boundaries`.

    Later prompts are likely to leave it where it leaves those `seen` before, above all at its start.
    A long `batch` means that every pass is dear, however few its tokens, so the prompt pauses less often.
    """
    is_dear = batch > 4 * _SPACING
    wanted = {*wanted, *[seen] * (seen - start >= (WORTH_KEEPING if start else _SHORTEST_OPENING))}
    places = {at for at in wanted if start < at < end}
    spacing = max(_SPACING, batch // 4, (end - start) // _MOST_IN_A_PROMPT)
    last = start
    for at in boundaries:
        is_first = last == 0 and at >= 2 * WORTH_KEEPING  # the end of the system prompt
        if (is_first or at >= last + spacing) and all(abs(at - other) >= WORTH_KEEPING for other in places):
            places.add(last := at)
    before_end = end - 2 * _SPACING  # another question about the same text leaves it late
    is_near = any(-_SPACING < at - before_end <= _SPACING for at in places)
    if before_end >= start + _SPACING and not (is_near or is_dear):
        places.add(before_end)
    stride = max(_LONGEST_GAP, batch, -(-2 * spacing // _LONGEST_GAP) * _LONGEST_GAP)
    for before, after in itertools.pairwise(sorted({start, *places, end})):
        places.update(range(before + stride, after - (WORTH_KEEPING if is_dear else spacing), stride))
    return {at for at in places if at <= end - WORTH_KEEPING or at in wanted}


def lacks_a_checkpoint(node: Node | None) -> bool:
    """Whether its last one is far back, as after a long answer."""
    return node is not None and node.end - last_state(node) >= _SPACING


def thin(index: Index, last: Node) -> None:
    """On the path to a new checkpoint, drop the one whose loss leaves the smallest gap."""
    path = [node for node in last.upwards() if node.checkpoint]
    if len(path) > (_MOST_ON_A_PATH if index.kind.has_state else 1):
        ends = [*(node.end for node in path), 0]
        older = range(2 if index.kind.has_state else 1, len(path))
        # Where conversations part, it serves several.
        at = min(older, key=lambda at: (path[at].forks, ends[at - 1] - ends[at + 1]))
        index.set_checkpoint(path[at], None)


def own_cells(node: Node) -> int:
    """Those at the end of a path that no other goes through."""
    chain = itertools.takewhile(lambda each: not each.forks, node.upwards())
    return sum(each.cells for each in chain) if not node.children else 0


def last_state(node: Node) -> int:
    """The length of the last checkpoint on its path."""
    return next((each.end for each in node.upwards() if each.state is not None), 0)


def cheapest_slot(slots: Iterable[Slot], now: int) -> Slot:
    """For a request to take over: what costs little to read again, or has not been used for long."""
    return min(slots, key=lambda slot: own_cells(slot.node) / _age(slot.node, now) if slot.node else -1)


def evict(index: Index, budget: int, spared: Collection[Node], now: int) -> None:
    """Drop what saves the fewest tokens for its bytes and age, but no checkpoint of the `spared`."""
    if index.bytes <= budget and len(index.nodes) <= _MOST_NODES:
        return
    budget, most_nodes = budget - budget // 16, _MOST_NODES - _MOST_NODES // 16  # so that this is rare
    offers = [(_worth(index, node, now), id(node), node) for node in index.nodes if _can_give(node, spared)]
    heapq.heapify(offers)
    while offers and (index.bytes > budget or len(index.nodes) > most_nodes):
        offered, _, node = heapq.heappop(offers)
        if node not in index.nodes or not (_is_loose(node) or index.bytes > budget):
            continue
        if (
            _can_give(node, spared) and _worth(index, node, now) <= offered
        ):  # or it has lost a neighbour since
            node = _drop(index, node)
        if node in index.nodes and _can_give(node, spared):
            heapq.heappush(offers, (_worth(index, node, now), id(node), node))


def _is_loose(node: Node) -> bool:
    return not (node.holders or node.children)


def _can_give(node: Node, spared: Collection[Node]) -> bool:
    return bool(_is_loose(node) or (node.holders and node.block) or (node.checkpoint and node not in spared))


def _worth(index: Index, node: Node, now: int) -> float:
    if node.holders and node.block:  # a copy of what is in cells
        return 0
    size = node.checkpoint.size if node.checkpoint else 0
    if _is_loose(node) and node.block:
        size += node.block.data.nbytes * node.cells // node.block.cells
    saved = node.cells if _is_loose(node) else 1
    if node.state is not None and node.parent:
        saved = node.end - last_state(node.parent)
    return saved / max(size, 1) / _age(node, now)


def _drop(index: Index, node: Node) -> Node:
    """Returns the node that may have more to give."""
    if node.holders and node.block:
        index.set_block(node, None)
    elif not _is_loose(node):
        index.set_checkpoint(node, None)
    else:
        return index.remove(node)
    return node


def _age(node: Node, now: int) -> int:
    return now - node.last_used + 1
