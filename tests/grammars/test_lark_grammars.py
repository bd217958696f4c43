"""Grammars in Lark's syntax."""

import pytest

from llamaaddon import AddonGrammar, GrammarError

SUMS = """
start: sum
sum: term ("+" term)*
term: INT | "(" sum ")"
%import common.INT
"""


def test_a_recursive_grammar_matches_its_texts_alone():
    grammar = AddonGrammar.fromLark(SUMS)
    texts = {"1": True, "(1+(22+3))+4": True, "(1": False, "1+": False, "": False}
    assert {text: grammar.isTextCompatible(text) for text in texts} == texts


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("start: missing", "missing"),
        ("start: %json {}", "%json"),
        ("start: " + "(" * 30_000, "cannot enforce|nested"),
        (" " * 70_000, "limit"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_grammar_is_refused(text, words):
    with pytest.raises(GrammarError, match=words):
        AddonGrammar.fromLark(text)
