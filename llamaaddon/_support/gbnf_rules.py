"""What a GBNF grammar's rules may do before reading a character: recurse, or branch without bound."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

from llamaaddon.errors import GrammarError

MAX_CHAIN = 256  # rules entered one inside another; llama.cpp's own limit
MAX_BRANCHES = 20_000  # ways into rules from one rule; llama.cpp follows each, in quadratic time

Symbol: TypeAlias = "Rule | None"  # None is any terminal


class Rule:
    """A named rule, or a group or repetition inside the rule `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.alternatives: list[list[Symbol]] = []

    def leading(self, may_be_empty: Callable[[Rule], bool]) -> Iterator[tuple[Rule, bool]]:
        """Each rule that can come first in this one, and whether it is also the last of its alternative."""
        for symbols in self.alternatives:
            for index, symbol in enumerate(symbols, 1):
                if symbol is not None:
                    yield symbol, index == len(symbols)
                if symbol is None or not may_be_empty(symbol):
                    break


def check_recursion(rules: list[Rule]) -> None:
    # llama.cpp refuses any cycle that it sees, but it sees only the rules that are empty outright.
    outright = {rule for rule in rules if [] in rule.alternatives}
    _walk({rule: list(rule.leading(outright.__contains__)) for rule in rules}, strict=True)
    # A cycle that it misses is harmless if it is a plain loop, as in ("a"*)*. Any other never ends.
    nullable = _nullable(rules)
    _walk({rule: list(rule.leading(nullable.__contains__)) for rule in rules}, strict=False)


def _nullable(rules: list[Rule]) -> set[Rule]:
    """The rules that can match the empty text."""
    waiting: dict[Symbol, list[tuple[Rule, set[Symbol]]]] = defaultdict(list)
    for rule in rules:
        for symbols in rule.alternatives:
            unproven = set(symbols)
            for symbol in unproven if None not in unproven else ():
                waiting[symbol].append((rule, unproven))
    found: set[Rule] = set()
    todo = [rule for rule in rules if [] in rule.alternatives]
    while todo:
        proven = todo.pop()
        found.add(proven)
        for rule, unproven in waiting.pop(proven, ()):
            unproven.discard(proven)
            if not unproven:
                todo.append(rule)
    return found


def _walk(edges: dict[Rule, list[tuple[Rule, bool]]], strict: bool) -> None:
    """Search depth first for cycles, counting the ways down from each rule."""
    branches: dict[Rule, int] = {}
    for start in edges:
        # For each rule on the path, how many steps on the way to it left something on the parser's stack.
        path = {start: 0}
        stack = [(start, iter(edges[start]))]
        while stack and start not in branches:
            rule, children = stack[-1]
            child, is_last = next(children, (None, True))
            if child is None:
                branches[rule] = 1 + sum(branches.get(child, 0) for child, _ in edges[rule])
                if branches[rule] > MAX_BRANCHES:
                    raise GrammarError(
                        f"the rule {rule.name!r} can begin in more ways than the limit of {MAX_BRANCHES}"
                    )
                stack.pop()
                del path[rule]
            elif child in path:
                if strict or not is_last or path[rule] > path[child]:
                    raise GrammarError(
                        f"left recursion: the rule {child.name!r} can reach itself before reading anything"
                    )
            elif child not in branches:
                if strict and len(stack) > MAX_CHAIN:
                    raise GrammarError(f"the rule {start.name!r} chains more than {MAX_CHAIN} rules")
                path[child] = path[rule] + (not is_last)
                stack.append((child, iter(edges[child])))
