"""What a GBNF grammar's rules may do before reading a character: recurse, or branch without bound."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import GrammarError

MAX_CHAIN = 256  # rules entered one inside another; llama.cpp's own limit
MAX_BRANCHES = 10_000  # ways to go on from one place; llama.cpp follows each, in quadratic time
MAX_OPTIONAL_RUN = 500  # optional items in a row; llama.cpp's time is cubic in them
MAX_SEARCH = 500_000_000  # symbols read by llama.cpp's search for left recursion, which forgets its results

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

    def inlined_size(self) -> int:
        """The symbols that llama.cpp may copy in: it does so when four or more alternatives are all names."""
        named = [symbols[0] for symbols in self.alternatives if len(symbols) == 1 and symbols[0] is not None]
        if len(named) < max(len(self.alternatives), 4):
            return 0
        return sum(len(rule.alternatives[0]) for rule in named if len(rule.alternatives) == 1)


_Edges: TypeAlias = dict[Rule, list[tuple[Rule, bool]]]


def check_rules(rules: list[Rule]) -> None:
    """Raise `GrammarError` for left recursion, and for rules that llama.cpp would take too long over."""
    # llama.cpp refuses any cycle that it sees, but it sees only the rules that are empty outright.
    outright = {rule for rule in rules if [] in rule.alternatives}
    seen = {rule: list(rule.leading(outright.__contains__)) for rule in rules}
    seen_order = _leaves_first(seen, strict=True)
    # A cycle that it misses is harmless if it is a plain loop, as in ("a"*)*. Any other never ends.
    nullable = _nullable(rules)
    real = {rule: list(rule.leading(nullable.__contains__)) for rule in rules}
    _check_branches(_leaves_first(real, strict=False), nullable)
    _check_search(seen_order, seen)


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


def _leaves_first(edges: _Edges, strict: bool) -> list[Rule]:
    """The rules, each after those that it can begin with. Unless `strict`, plain loops are let through."""
    done: dict[Rule, None] = {}
    for start in edges:
        stop_if_cancelled()
        # For each rule on the path, how many steps on the way to it left something on the parser's stack.
        path = {start: 0}
        stack = [(start, iter(edges[start]))]
        while start not in done:
            rule, children = stack[-1]
            child, is_last = next(children, (None, True))
            if child is None:
                done[rule] = None
                stack.pop()
                del path[rule]
            elif child in path:
                if strict or not is_last or path[rule] > path[child]:
                    raise GrammarError(
                        f"left recursion: the rule {child.name!r} can reach itself before reading anything"
                    )
            elif child not in done:
                path[child] = path[rule] + (not is_last)
                stack.append((child, iter(edges[child])))
    return list(done)


def _check_search(order: list[Rule], edges: _Edges) -> None:
    chain: dict[Rule, int] = {}
    cost: dict[Rule, int] = {}
    total = 0
    for rule in order:
        chain[rule] = max((chain[child] + 1 for child, _ in edges[rule]), default=0)
        cost[rule] = sum(map(len, rule.alternatives)) + 10 + sum(cost[child] for child, _ in edges[rule])
        total += cost[rule]
        if chain[rule] > MAX_CHAIN:
            raise GrammarError(f"the rule {rule.name!r} chains more rules than the limit of {MAX_CHAIN}")
        if total > MAX_SEARCH:
            raise GrammarError(f"too many rules begin with large rules: {rule.name!r} is past the limit")


def _check_branches(order: list[Rule], nullable: set[Rule]) -> None:
    """Count the terminals that can come next at the start of each rule, and then at each place inside it."""
    ways: dict[Symbol, int] = {None: 1}

    def check(rule: Rule, count: int) -> None:
        if count > MAX_BRANCHES:
            raise GrammarError(
                f"the rule {rule.name!r} can go on in more ways than the limit of {MAX_BRANCHES}"
            )

    for rule in order:
        count = 0
        for symbols in rule.alternatives:
            for symbol in symbols:
                count += ways.get(symbol, 0)
                if symbol not in nullable:
                    break
        check(rule, count)
        ways[rule] = max(count, 1)
    for rule in order:
        for symbols in rule.alternatives:
            run = count = 0
            for symbol in symbols:
                count += ways[symbol]
                check(rule, count)
                run, count = (run + 1, count) if symbol in nullable else (0, 0)
                if run > MAX_OPTIONAL_RUN:
                    raise GrammarError(
                        f"the rule {rule.name!r} has more optional items in a row than the limit of "
                        f"{MAX_OPTIONAL_RUN}: write x{{0,n}} instead"
                    )
