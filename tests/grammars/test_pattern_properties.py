"""Any pattern, also a mistyped one, is refused with `GrammarError` or agrees with Python's `re`."""

import itertools
import json
import re
import warnings

from addon.sampling.small_models import tiny
from grammars.fuzzing import fuzzed
from grammars.random_text import random_texts
from hypothesis import strategies as st

from llamaaddon import AddonGrammar, GrammarError

ATOMS = ["a", "B", "1", "", ".", r"\n", "[ab]", "[^a]", r"\d", r"\W", r"[^\s1]", r"[\s\S]", "é", "[-/-9]"]
PATTERNS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("{}|{}".format, inner, inner)
        | st.builds(
            "({}{}){}".format,
            st.sampled_from(["", "?:", "?i:", "?s:"]),
            inner,
            st.sampled_from(["", "*", "+", "?", "{2}", "{0,2}", "*?"]),
        )
    ),
    max_leaves=5,
)
TYPOS = [
    *'()[]{}|\\^$*+?-,/"\0\n😀\ud800',
    "(?=",
    "(?<n>",
    r"\p{Nd}",
    r"\u{",
    r"\ud800",
    r"\b",
    r"\1",
    "(?x)",
]
TEXTS = ["".join(letters) for length in range(4) for letters in itertools.product("ab1\n", repeat=length)]


def check_as_regex(pattern, is_clean):
    try:
        grammar = AddonGrammar.fromRegex(pattern)
    except GrammarError:
        assert not is_clean
        return
    assert list(filter(grammar.isTextCompatible, TEXTS)) == [t for t in TEXTS if re.fullmatch(pattern, t)]
    assert all(re.fullmatch(pattern, text) for text in random_texts(tiny(), grammar, range(2), longest=12))


def check_in_a_schema(pattern, is_clean):
    try:
        grammar = AddonGrammar.fromJsonSchema({"type": "string", "pattern": pattern})
    except GrammarError:
        assert not is_clean
        return
    allowed = [text for text in TEXTS if grammar.isTextCompatible(json.dumps(text))]
    if is_clean:  # the dialects agree on these patterns and texts
        assert allowed == [text for text in TEXTS if re.search(pattern, text)]


@fuzzed(st.tuples(PATTERNS, st.lists(st.tuples(st.sampled_from(TYPOS), st.integers(0, 30)), max_size=2)), 100)
def test_a_pattern_means_what_it_does_to_re_or_is_refused(drawn):
    pattern, typos = drawn
    for typo, at in typos:
        pattern = pattern[:at] + typo + pattern[at:]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # re's, about [[ and --
        check_as_regex(pattern, not typos)
        check_in_a_schema(pattern, not typos)
