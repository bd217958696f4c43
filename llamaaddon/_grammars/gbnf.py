"""Checks GBNF before llama.cpp sees it: llama.cpp prints its errors to stderr and cannot be interrupted.

This only gives errors and enforces limits. Matching is llama.cpp's.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from llamaaddon._grammars.gbnf_rules import Rule, Symbol, check_rules
from llamaaddon._host import text_files
from llamaaddon._host.cancellation import stop_if_cancelled
from llamaaddon.errors import GrammarError

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 128
MAX_REPETITIONS = 2000  # llama.cpp reads a higher upper bound as "no bound"
MAX_EXPANSION = 1_000_000  # symbols, with every repetition written out

_BLANK = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[A-Za-z0-9-]+")
_FILE_NAME = re.compile(r"[^=#\n]+\.gbnf")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_NUMBER = re.compile(r"[0-9]+")
_PLAIN_TEXT = re.compile(r'[^"\\]+')
_ESCAPE = re.compile(r'\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|[trn\\"\[\]-])')
_TOKEN_IDS = re.compile(r"<\[([0-9]{1,20}(?:-[0-9]{1,20})?(?:,[0-9]{1,20}(?:-[0-9]{1,20})?)*)\]>")
_TOKEN_NAME = re.compile(r"<(?!\[)[^>]*>")
_COUNTS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Summary(NamedTuple):
    text: str  # what to give llama.cpp
    names_tokens: bool
    token_names: list[str]  # those given by spelling, which only a model can resolve
    negates_non_ascii: bool


def read(path: str) -> str:
    """A grammar file's text, whatever byte-order mark and line endings it was saved with."""
    with open(path, "rb") as file:
        data = file.read(4 * MAX_CHARACTERS + 8)
        if file.read(1):
            raise GrammarError(f"{path} is longer than the limit of {MAX_CHARACTERS} characters")
    return text_files.decode_text(data, path, GrammarError)


def check(text: str, root: str) -> Summary:
    """Raise `GrammarError` for a grammar that llama.cpp would refuse, misread or take too long over."""
    if len(text) > MAX_CHARACTERS:
        raise GrammarError(f"the grammar is longer than the limit of {MAX_CHARACTERS} characters")
    if _FILE_NAME.fullmatch(text):
        raise GrammarError(f"{text!r} is a file name, not GBNF text: pass it as a pathlib.Path")
    parser = _Parser(text)
    parser.parse()
    if root not in parser.named:
        raise GrammarError(f"the grammar has no root rule named {root!r}")
    check_rules(parser.rules)
    return Summary(parser.safe_text(), parser.names_tokens, parser.token_names, parser.negates_non_ascii)


class _Parser:
    """Builds the rules that llama.cpp would, with groups and repetitions as rules of their own."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.rules: list[Rule] = []
        self.named: dict[str, Rule] = {}
        self.first_use: dict[str, int] = {}
        self.expansion = 0
        self.names_tokens = self.negates_non_ascii = False
        self.token_names: list[str] = []
        self.token_sets: list[tuple[int, int]] = []

    def parse(self) -> None:
        if found := _NOT_TEXT.search(self.text):
            raise self.error(
                f"{'NUL' if found[0] == chr(0) else 'a lone surrogate'} is not allowed", found.start()
            )
        self.skip(True)
        if self.at == len(self.text):
            raise GrammarError("the grammar is empty")
        while self.at < len(self.text):
            self.definition()
        for name, rule in self.named.items():
            if not rule.alternatives:
                raise self.error(f"the rule {name!r} is undefined", self.first_use[name])
        if self.expansion + sum(rule.inlined_size() for rule in self.rules) > MAX_EXPANSION:
            raise GrammarError(f"the alternatives expand past the limit of {MAX_EXPANSION} symbols")

    def safe_text(self) -> str:
        """The text with each set of token ids `T` written as `(T|T)`.

        llama.cpp factors out what alternatives begin with, and aborts if that cuts such a set in two.
        """
        parts, done = [], 0
        for start, end in self.token_sets:
            parts.append(f"{self.text[done:start]}({self.text[start:end]}|{self.text[start:end]})")
            done = end
        return "".join(parts) + self.text[done:]

    def error(self, problem: str, at: int | None = None) -> GrammarError:
        at = self.at if at is None else at
        line, column = self.text.count("\n", 0, at) + 1, at - self.text.rfind("\n", 0, at)
        return GrammarError(f"line {line}, column {column}: {problem}")

    def expected(self, what: str) -> GrammarError:
        found = self.text[self.at : self.at + 20].partition("\n")[0]
        return self.error(f"expected {what}, found {repr(found) if found else 'the end of the line'}")

    def take(self, literal: str) -> bool:
        found = self.text.startswith(literal, self.at)
        self.at += len(literal) * found
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def skip(self, across_lines: bool) -> None:
        self.match(_BLANK_LINES if across_lines else _BLANK)

    def new_rule(self, name: str) -> Rule:
        self.rules.append(Rule(name))
        return self.rules[-1]

    def rule_named(self, name: re.Match[str]) -> Rule:
        if name[0] not in self.named:
            self.named[name[0]] = self.new_rule(name[0])
            self.first_use[name[0]] = name.start()
        return self.named[name[0]]

    def definition(self) -> None:
        name = self.match(_NAME)
        if not name and self.text.startswith("|", self.at):
            raise self.error(
                "a line cannot begin with |: wrap the rule in parentheses, or end the line before with |"
            )
        if not name:
            raise self.expected("a rule name")
        rule = self.rule_named(name)
        self.skip(False)
        if not self.take("::="):
            raise self.expected("::= (a name has only letters, digits and hyphens)")
        self.skip(True)
        self.alternatives(rule, 0)
        if self.at < len(self.text) and self.text[self.at] not in "\r\n":
            raise self.expected("the end of the rule")
        self.skip(True)

    def alternatives(self, rule: Rule, depth: int) -> None:
        rule.alternatives = [self.sequence(rule.name, depth)]
        while self.take("|"):
            self.skip(True)
            rule.alternatives.append(self.sequence(rule.name, depth))

    def sequence(self, name: str, depth: int) -> list[Symbol]:
        symbols: list[Symbol] = []
        last = 0  # where the item that a repetition would apply to starts
        weight = 1  # llama.cpp's measure of what repeating that item costs
        while True:
            stop_if_cancelled()
            start, rules_before = self.at, len(self.rules)
            if (item := self.item(name, depth)) is not None:
                last, weight = len(symbols), max(len(self.rules) - rules_before, 1)
                symbols += item
            elif counts := self.counts(depth > 0):
                if last == len(symbols):
                    raise self.error("nothing to repeat", start)
                weight *= counts[1] or counts[0] or 1
                if weight > MAX_REPETITIONS:
                    raise self.error(
                        f"nested repetitions multiply past the limit of {MAX_REPETITIONS}", start
                    )
                symbols[last:] = self.repeat(name, symbols[last:], *counts)
            else:
                return symbols
            self.skip(depth > 0)

    def item(self, name: str, depth: int) -> list[Symbol] | None:
        if self.take('"'):
            return self.literal()
        if self.take("["):
            return self.character_class()
        if self.take("."):
            return [None]
        if self.text.startswith(("!", "<"), self.at):
            return self.token(name)
        if reference := self.match(_NAME):
            return [self.rule_named(reference)]
        if not self.take("("):
            return None
        if depth == MAX_NESTING:
            raise self.error(f"parentheses are nested deeper than the limit of {MAX_NESTING}")
        group = self.new_rule(name)
        self.skip(True)
        self.alternatives(group, depth + 1)
        if not self.take(")"):
            raise self.expected("')'")
        return [group]

    def character(self, start: int) -> int:
        """Read one character of the literal or class that opened at `start`; escapes like \\n count as 0."""
        if self.at == len(self.text):
            raise self.error(f"this {self.text[start]} is never closed", start)
        if self.text[self.at] != "\\":
            self.at += 1
            return ord(self.text[self.at - 1])
        escape = self.match(_ESCAPE)
        if not escape:
            raise self.error(f"invalid escape {self.text[self.at : self.at + 2]}")
        return int(escape[1] or escape[2] or escape[3] or "0", 16)

    def literal(self) -> list[Symbol]:
        start, length = self.at - 1, 0
        while not self.take('"'):
            if plain := self.match(_PLAIN_TEXT):
                length += len(plain[0])
            else:
                self.character(start)
                length += 1
        return [None] * length

    def character_class(self) -> list[Symbol]:
        start, negated, highest = self.at - 1, self.take("^"), -1
        while not self.take("]"):
            highest = max(highest, self.character(start))
            if not self.text.startswith("-]", self.at) and self.take("-"):
                highest = max(highest, self.character(start))
        self.negates_non_ascii |= negated and highest > 0x7F
        return [None] if highest >= 0 else []

    def token(self, name: str) -> list[Symbol]:
        start = self.at
        self.take("!")
        self.names_tokens = True
        if spelled := self.match(_TOKEN_NAME):
            self.token_names.append(spelled[0])
        elif numbered := self.match(_TOKEN_IDS):
            for span in numbered[1].split(","):
                ids = [int(bound) for bound in span.split("-")]
                if ids != sorted(ids) or ids[-1] >= 1 << 32:
                    raise self.error(f"invalid token ids {span}", numbered.start())
            if not numbered[1].isdigit():
                self.token_sets.append((start, self.at))
                group = self.new_rule(name)
                group.alternatives = [[None], [None]]
                return [group]
        else:
            raise self.expected("a token, such as <think> or <[5]>")
        return [None]

    def counts(self, across_lines: bool) -> tuple[int, int | None] | None:
        for sign, counts in _COUNTS.items():
            if self.take(sign):
                return counts
        if not self.take("{"):
            return None
        least = most = self.count(across_lines)
        if least is None:
            raise self.expected("a number")
        if self.take(","):
            most = self.count(across_lines)
        if not self.take("}"):
            raise self.expected("'}'")
        if most is not None and most < least:
            raise self.error(f"a repetition of at least {least} and at most {most} is impossible")
        return least, most

    def count(self, across_lines: bool) -> int | None:
        self.skip(across_lines)
        digits = self.match(_NUMBER)
        if digits and (len(digits[0]) > 20 or int(digits[0]) > MAX_REPETITIONS):
            problem = f"a repetition count of {digits[0][:20]} is over the limit of {MAX_REPETITIONS}"
            raise self.error(problem, digits.start())
        self.skip(across_lines)
        return int(digits[0]) if digits else None

    def repeat(self, name: str, item: list[Symbol], least: int, most: int | None) -> list[Symbol]:
        optional = 1 if most is None else most - least
        self.expansion += len(item) * least + (len(item) + 3) * optional
        if self.expansion > MAX_EXPANSION:
            raise self.error(f"the repetitions expand past the limit of {MAX_EXPANSION} symbols")
        rest: list[Symbol] = []
        for _ in range(optional):
            rule = self.new_rule(name)
            rule.alternatives = [[*item, rule] if most is None else [*item, *rest], []]
            rest = [rule]
        return item * least + rest
