"""A radix tree of everything that has been evaluated. No I/O.

A node is one run of cells. Sequences that hold it share those very cells, so a text that two of them
evaluated apart is two nodes.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from llamaaddon._core.model import MemoryKind
from llamaaddon.engine._requests import Item, Scope, Span, cells_in, common_length, positions_in

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MOST_OTHER_NODES, _MOST_OTHER_ITEMS = 32, 8192


class Checkpoint(NamedTuple):
    """What it takes, besides the cells, to go on from the end of a node."""

    state: NDArray[np.uint8] | None  # partial where cells are shared, and else whole
    logits: NDArray[np.float32] | None  # of the next token, at the end of a prompt

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


@dataclass(eq=False)
class Block:
    """Parked cells. They cannot be cut apart, so a node that is split leaves its block to both halves."""

    data: NDArray[np.uint8]
    cells: int
    users: int = 1


@dataclass(eq=False)
class Node:
    parent: Node | None
    items: list[Item]
    caller: str | None = None  # who alone may use it
    holders: set[Slot] = field(default_factory=set)  # each also holds every ancestor
    block: Block | None = None
    checkpoint: Checkpoint | None = None
    last_used: int = 0
    children: dict[Item, list[Node]] = field(default_factory=dict)  # by their first item

    def __post_init__(self) -> None:
        self.end: int
        self.end_position: int
        self.start: int = self.parent.end if self.parent else 0
        self.start_position: int = self.parent.end_position if self.parent else 0
        self.end, self.end_position = (
            self.start + len(self.items),
            self.start_position + positions_in(self.items),
        )
        self.cells = cells_in(self.items)

    @property
    def state(self) -> NDArray[np.uint8] | None:
        return self.checkpoint.state if self.checkpoint else None

    def upwards(self) -> Iterator[Node]:
        """Itself and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    @property
    def root(self) -> Node | None:
        return [*self.upwards()][-1].parent

    @property
    def forks(self) -> bool:
        return len(self.children) > 1 or len(self.offspring()) > 1

    def offspring(self) -> list[Node]:
        return [child for twins in self.children.values() for child in twins]


@dataclass(eq=False)
class Slot:
    """One sequence of the context. A request borrows it, and it keeps the cells until they are needed."""

    id: int
    node: Node | None = None  # as far as the index knows; None if it is empty
    length: int = 0  # the items that it holds, which for a running request may be more than that
    query: Query | None = None  # of the request that is running in it
    is_live: bool = True  # its state is the one after all of its items
    prompt_length: int = 0
    recent: deque[Node] = field(default_factory=lambda: deque(maxlen=2))  # its latest checkpoints


class Query:
    """A request, as the cache sees it."""

    def __init__(self, prompt: Sequence[Item], adapter: Hashable, scope: Scope | None) -> None:
        """Without a `scope`, nothing of it is cached."""
        self.tokens = list(prompt)  # grows as the request goes on
        self.prompt_length = len(prompt)
        self.adapter, self.scope = adapter, scope
        self.takes_logits = True  # cached ones can stand in for evaluating its last token

    @property
    def first_row(self) -> int:
        """The index of the first token whose logits are still wanted."""
        return len(self.tokens) - 1

    def shares_with(self, other: Query) -> int:
        """How many items one may take from the other."""
        if not (self.scope and other.scope and _tree_of(self) == _tree_of(other)):
            return 0
        shared = common_length(self.tokens, other.tokens)
        return shared if self.scope == other.scope else min(shared, self.scope.public, other.scope.public)


class Match(NamedTuple):
    node: Node | None = None  # in which it ends
    length: int = 0
    donor: Node | Slot | None = None  # whose state serves, if the model has one
    seen: int = 0  # how much has been evaluated before, usable or not


class Index:
    def __init__(self, kind: MemoryKind) -> None:
        self.kind = kind
        self.nodes: set[Node] = set()  # without the roots
        self.bytes = 0  # of blocks and checkpoints
        self._roots: dict[Hashable, Node] = {}

    def match(self, query: Query) -> Match:
        """The longest usable beginning; on a tie, one that is in cells."""
        if query.scope is None or (root := self._roots.get(_tree_of(query))) is None:
            return Match()
        ends = list(_ends(root, query.tokens, query.scope))
        matches = [self._usable(node, length, query) for node, length in ends]
        best = max(matches, key=lambda match: (match.length, bool(match.node and match.node.holders)))
        return best._replace(seen=max(length for _, length in ends))

    def _usable(self, last: Node, seen: int, query: Query) -> Match:
        has_logits = last.checkpoint is not None and last.checkpoint.logits is not None
        is_whole = query.takes_logits and has_logits and seen == last.end == len(query.tokens)
        most = seen if is_whole else whole_pictures(query.tokens, min(seen, query.first_row))
        for node in (node for node in last.upwards() if node.start < most):
            length = min(node.end, most)
            if not self.kind.has_state:
                return Match(node, length)
            if donor := self._donor(node, length):
                return Match(node, length, donor)
        return Match()

    def _donor(self, node: Node, length: int) -> Node | Slot | None:
        """The state after `length` items; or a later one that can be rewound."""
        ahead = [node]
        while ahead:
            node = ahead.pop()
            if node.end > length and not self.kind.rewinds(node.end_position):
                continue
            for slot in node.holders:
                if slot.node is node and slot.length == node.end and slot.is_live:
                    return slot
            if node.state is not None:
                return node
            ahead += node.offspring() if self.kind.rewinds(node.end_position) else ()
        return None

    def other_texts(self, query: Query, slot: Slot) -> list[list[Item]]:
        """The latest runs of items that the query could take over, were they its own, and the slot lacks."""
        root, room, runs = self._roots.get(_tree_of(query)), _MOST_OTHER_ITEMS, dict[Node, list[Item]]()
        for node in heapq.nlargest(_MOST_OTHER_NODES, self.nodes, key=attrgetter("last_used", "end")):
            is_allowed = query.scope and node.caller == query.scope.caller and node.root is root
            if is_allowed and slot not in node.holders and room > 0:
                runs[node] = node.items[-room:]
                room -= len(node.items)
        return [*reversed(runs.values())]

    def extend(self, node: Node | None, query: Query, length: int, slot: Slot) -> Node | None:
        """Record that the slot, which holds `node`, has gone on to `length` items. Returns its new node."""
        assert query.scope is not None
        for end in min(query.scope.public, length), length:
            if end <= (start := node.end if node else 0):
                continue
            items, caller = query.tokens[start:end], query.scope.owner(start)
            if node and node.caller == caller and len(node.holders) == 1 and _is_bare(node):
                node.items += items
                node.end, node.end_position = end, node.end_position + positions_in(items)
                node.cells += cells_in(items)
                continue
            parent = node or self._roots.setdefault(_tree_of(query), Node(None, []))
            node = Node(parent, items, caller, {slot}, last_used=parent.last_used)
            parent.children.setdefault(items[0], []).append(node)
            self.nodes.add(node)
        return node

    def split(self, node: Node, length: int) -> Node:
        """The node that ends after `length` items: this one, or its new parent."""
        if length == node.end:
            return node
        assert node.parent is not None and node.start < length < node.end
        items, node.items = node.items[: length - node.start], node.items[length - node.start :]
        head = Node(node.parent, items, node.caller, set(node.holders), node.block, None, node.last_used)
        twins = node.parent.children[items[0]]
        twins[twins.index(node)], head.children[node.items[0]] = head, [node]
        node.parent, node.start, node.start_position = head, length, head.end_position
        node.cells -= head.cells
        if node.block:
            node.block.users += 1
        self.nodes.add(head)
        return head

    def remove(self, node: Node) -> Node:
        """With all that follows it, and what led only to it and cannot be resumed. Returns what is left."""
        parent = node.parent
        assert parent is not None and not node.holders
        while self.kind.has_state and parent.parent and not (parent.holders or parent.forks):
            if parent.state is not None:
                break
            node, parent = parent, parent.parent
        (twins := parent.children[node.items[0]]).remove(node)
        if not twins:
            del parent.children[node.items[0]]
        if parent.parent is None and not parent.children:
            self._roots = {tree: root for tree, root in self._roots.items() if root.children}
        gone = [node]
        while gone:
            self.nodes.remove(node := gone.pop())
            self.set_block(node, None)
            self.set_checkpoint(node, None)
            gone += node.offspring()
            node.children = {}
        return parent

    def set_block(self, node: Node, block: Block | None) -> None:
        if node.block:
            node.block.users -= 1
            self.bytes -= 0 if node.block.users else node.block.data.nbytes
        node.block = block
        self.bytes += block.data.nbytes if block else 0

    def set_checkpoint(self, node: Node, checkpoint: Checkpoint | None) -> None:
        self.bytes += (checkpoint.size if checkpoint else 0) - (
            node.checkpoint.size if node.checkpoint else 0
        )
        node.checkpoint = checkpoint


def whole_pictures(items: Sequence[Item], length: int) -> int:
    """The longest beginning within `length` that can be cut off. Cells go by position, and a grid has one."""
    while length and isinstance(last := items[length - 1], Span) and not last.positions:
        length -= 1
    return length


def _tree_of(query: Query) -> Hashable:
    return query.adapter, query.scope and query.scope.salt


def _is_bare(node: Node) -> bool:
    return not (node.children or node.block or node.checkpoint)


def _ends(root: Node, items: list[Item], scope: Scope) -> Iterator[tuple[Node, int]]:
    """Each place at which a path leaves the items, as a node and a length."""
    ahead = [root]
    while ahead:
        node = ahead.pop()
        limit = min(node.end, scope.public) if node.start < scope.public else node.end
        length = node.start + common_length(node.items, items[node.start : limit])
        twins = node.children.get(items[length], ()) if length == node.end < len(items) else ()
        if following := [child for child in twins if child.caller == scope.owner(length)]:
            ahead += following
        else:
            yield node, length
