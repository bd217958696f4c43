"""Regex grammars against Python's `re`."""

import itertools
import re

import pytest
from addon.sampling.small_models import tiny
from grammars.random_text import random_texts
from hypothesis import given, settings
from hypothesis import strategies as st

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


PATTERNS = st.recursive(
    st.sampled_from(["a", "B", "1", "", ".", r"\n", "[ab]", "[^a]", r"\d", r"\W", r"[^\s1]", r"[\s\S]"]),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("{}|{}".format, inner, inner)
        | st.builds(
            "({}{}){}".format,
            st.sampled_from(["", "?:", "?i:", "?s:"]),
            inner,
            st.sampled_from(["", "*", "+", "?", "{2}", "{,2}", "*?"]),
        )
    ),
    max_leaves=5,
)
TEXTS = ["".join(letters) for length in range(4) for letters in itertools.product("ab1\n", repeat=length)]


@settings(max_examples=80)
@given(PATTERNS)
def test_ascii_text_is_compatible_exactly_when_it_passes_fullmatch(pattern):
    grammar = AddonGrammar.fromRegex(pattern)
    assert list(filter(grammar.isTextCompatible, TEXTS)) == [
        text for text in TEXTS if re.fullmatch(pattern, text)
    ]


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


def test_pythons_private_parser_gives_the_nodes_that_are_read():
    [(kind, (least, most, [(inner, code)]))], flags = parse("(?i)a{2,}")
    assert (kind.name, least, repr(most), inner.name, code) == ("MAX_REPEAT", 2, "MAXREPEAT", "LITERAL", 97)
    assert flags == re.IGNORECASE | re.UNICODE
