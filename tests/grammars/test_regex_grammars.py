"""Regex grammars against Python's `re`."""

import json
import re

import pytest
from addon.sampling.small_models import tiny
from grammars.random_text import random_texts

from llamaaddon import AddonGrammar, GrammarError
from llamaaddon._grammars.patterns import parse


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{3}-\d{4}",
        r"^(yes|no)$",
        r"^a$|^b\Z",
        r"\w{4}\W{4}\s{2}\S{4}\D{4}",
        r"[^\w\s]{8}[^\W\d]{4}",
        r"(?u)\w{4}\d{2}\s",
        r"(?i)straße [k-s]{6}[^a-z]{4}",
        r"(?x) a \  b  # a comment",
        r"(?P<year>19|20)\d\d/x{,2}y{}",
        r".{6}(?s:.{6})",
        r"[a&b~\-\]^]{6}\<\>\0\N{BULLET}",
        r"[\ud7f0-\udfff]😀+?",
        "",
    ],
    ids=ascii,
)
def test_output_passes_fullmatch(pattern):
    texts = list(random_texts(tiny(), AddonGrammar.fromRegex(pattern), range(15)))
    assert len(texts) == 15
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


def test_shorthand_classes_give_ascii_unless_unicode_is_asked_for():
    patterns = [r"\w", r"\W", r"(?u)\w", r"(?u:\w)", r"[\w\W]", r"(?a)\W"]
    assert [
        pattern for pattern in patterns if AddonGrammar.fromRegex(pattern).isTextCompatible("é")
    ] == patterns[2:]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(?=a)a", "lookahead"),
        ("(?<!a)b", "lookbehind"),
        (r"(a)\1", "backreference"),
        ("(a)?(?(1)b|c)", "conditional"),
        (r"\bword", "word boundary"),
        ("a^b", "anchor"),
        ("(a$)+", "anchor"),
        ("a\ud800", "lone surrogate at position 1"),
        ("a(b", "missing \\).*position 1"),
        (r"\p{L}", r"bad escape \\p"),
        ("a{99999999999}", "too large"),
        (r"[^\s\S]", "no text satisfies"),
        ("(" * 5000 + ")" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:16],
)
def test_what_cannot_be_enforced_is_refused_by_name(pattern, message, capfd):
    with pytest.raises(GrammarError, match=message):
        AddonGrammar.fromRegex(pattern)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        (r"^\w\W\s\S$", ["aé\ufeff\x1c"], ["éé  ", "aé\x1ca"]),
        ("^a.$", ["ab", "a😀"], ["a\r", "a\u2028", "ab\n"]),
        (r"^\p{Lu}\P{L}[\p{Script=Greek}\d]$", ["É1λ", "A 1"], ["é1λ", "Éaλ", "É1a"]),
        (r"^\u{1F600}\ud83d\ude00\cJ\0[\b]$", ["😀😀\n\0\b"], ["u"]),
        (r"^(?<year>\d\d)[^]$", ["19\n"], ["19"]),
        (r"^[\w-.]+\/\-\e$", ["a-./-e"], [",/-e"]),
        (r"^a{,2}[[&&]$", ["a{,2}[", "a{,2}&"], ["aa["]),
        (r"^a$|[]", ["a"], ["b"]),
        (r"(?i)\Aab\Z", ["aB"], ["abc"]),
    ],
)
def test_a_schemas_pattern_is_read_as_ecma_262(pattern, allowed, refused):
    grammar = AddonGrammar.fromJsonSchema({"type": "string", "pattern": pattern})
    texts = allowed + refused
    assert [
        text for text in texts if grammar.isTextCompatible(json.dumps(text, ensure_ascii=False))
    ] == allowed


def test_ignoring_case_adds_what_python_adds():
    texts = ["k", "K", "\u212a", "\u017f", "ß", "ẞ", "İ", "\u0131", "i", "ς", "Σ", "日", "1"]
    for pattern in (
        "(?i)k",
        "(?i)[^s]",
        "(?ia)[a-z]",
        "(?i)[h-t]",
        "(?i)ß",
        "(?i)\u03c3|日",
        r"(?iu)[^\W\dk]",
    ):
        grammar = AddonGrammar.fromRegex(pattern)
        assert list(filter(grammar.isTextCompatible, texts)) == list(
            filter(re.compile(pattern).fullmatch, texts)
        )


def test_pythons_private_parser_gives_the_nodes_that_are_read():
    [(kind, (least, most, [(inner, code)]))], flags = parse("(?i)a{2,}")
    assert (kind.name, least, repr(most), inner.name, code) == ("MAX_REPEAT", 2, "MAXREPEAT", "LITERAL", 97)
    assert flags == re.IGNORECASE | re.UNICODE
