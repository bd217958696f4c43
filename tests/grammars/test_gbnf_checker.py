"""Reading GBNF: llama.cpp's verdicts, errors that say where, files as editors save them, and the limits."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
from addon.sampling.small_models import TINY_SIZE, tiny, tiny_path
from grammars.fuzzing import fuzzed
from hypothesis import given
from hypothesis import strategies as st

from addon.sampling import llama_chain
from llamaaddon import AddonGrammar, AddonGrammarEvaluationState, GrammarError
from llamaaddon._grammars import gbnf

JSON = Path(__file__).parents[2] / "examples/json.gbnf"

ATOMS = st.sampled_from(
    [
        '"a"',
        '"ab"',
        '""',
        '"\\x62"',
        '"é"',
        "[a-c]",
        "[^a]",
        "[a-]",
        "[]",
        ".",
        "root",
        "one",
        "two",
        "<[97]>",
    ]
)
SUFFIXES = st.sampled_from(["", "", "", "*", "+", "?", "{2}", "{0}", "{1,}", "{0, 3}", "{40}", "+?"])
BODIES = st.recursive(
    st.tuples(ATOMS, SUFFIXES).map("".join),
    lambda inner: (
        st.lists(inner, max_size=3).map(" ".join)
        | st.lists(inner, min_size=2, max_size=5).map(" | ".join)
        | st.tuples(inner, SUFFIXES).map(lambda parts: "({}){}".format(*parts))
    ),
    max_leaves=6,
)
WELL_FORMED = st.builds('root ::= {}\none ::= "b" {} | "c"\ntwo ::= {}\n'.format, BODIES, BODIES, BODIES)
TYPOS = st.sampled_from([*'"[]()|{},\\#<>!-^_ \t\r\n*09', "", "::=", "\\u12", "\\q", "{3,1}", "\nroot ::= "])


@st.composite
def grammars(draw):
    text = draw(WELL_FORMED)
    for typo in draw(st.lists(TYPOS, max_size=2)):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + typo + text[at + draw(st.integers(0, 1)) :]
    return text


@fuzzed(grammars(), 600)
def test_the_checker_gives_llama_cpps_verdict_and_nothing_reaches_stderr(capfd, text):
    llama_chain.vocabulary(tiny_path())
    model = tiny()
    capfd.readouterr()
    try:
        AddonGrammarEvaluationState(model, AddonGrammar(text))  # only a model knows a token's name
        problem = None
    except GrammarError as error:
        problem = str(error)
    assert capfd.readouterr() == ("", "")
    # llama.cpp would never return from some left recursion, and is slow past the limits.
    if problem is None or not ("left recursion" in problem or "limit" in problem):
        assert bool(llama_chain.grammar(tiny_path(), text)) == (problem is None)


def test_left_recursion_is_refused_exactly_when_a_rule_can_begin_with_itself():
    names = ("root", "one")
    bodies = [f'{first} {second} "!"' for first in (*names, '"a"', '"a"?') for second in (*names, '"b"')]
    for root, one in itertools.product(bodies, repeat=2):
        begins = {"root": root.removeprefix('"a"? ').split()[0], "one": one.removeprefix('"a"? ').split()[0]}
        text = f'root ::= {root} | "x"\none ::= {one} | "y"'
        recursive = any(name in (begins[name], begins.get(begins[name])) for name in names)
        assert bool(llama_chain.grammar(tiny_path(), text)) != recursive
        if recursive:
            with pytest.raises(GrammarError, match="left recursion"):
                AddonGrammar(text)
        else:
            assert AddonGrammar(text).isTextCompatible("x")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root ::= root "a" | "b"', "left recursion: the rule 'root'"),
        ('root ::= gap root "a" | "b"\ngap ::= pad\npad ::= " "?', "left recursion: the rule 'root'"),
        ('root ::= "a"\n\nnext ::= "b" missing', "line 3, column 14: the rule 'missing' is undefined"),
        ('# note\nroot ::= "a', 'line 2, column 10: this " is never closed'),
        ('root ::= ("a"\n  | "b"', r"line 2, .*expected '\)'"),
        ('root ::= "\\d"', r"line 1, .*invalid escape \\d"),
        ('root ::= my_rule\nmy_rule ::= "a"', "line 1, column 12"),
        ('root ::= "a"\n  | "b"', "line 2, column 3: .*wrap the rule in parentheses"),
        ('root = "a"', "line 1, .*expected ::="),
        ("root ::= *", "nothing to repeat"),
        ('root ::= "a"{3,1}', "at least 3 and at most 1"),
        ('root ::= "a"\n\0', "line 2, .*NUL"),
        ('root ::= "\ud800"', "line 1, .*surrogate"),
        ('main ::= "a"', "no root rule named 'root'"),
        (" # nothing\n", "empty"),
        ("examples/json.gbnf", "file name.*Path"),
    ],
    ids=ascii,
)
def test_an_error_gives_the_reason_and_the_line_or_rule(text, message, capfd):
    with pytest.raises(GrammarError, match=message):
        AddonGrammar(text)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("last", ["", "\n"])
def test_a_file_means_the_same_however_it_was_saved(tmp_path, encoding, newline, last):
    path = tmp_path / "grüße.gbnf"
    text = '# Greetings\nroot ::= (\n  "hé\nllo" # two lines\n) name\nname ::= [a-z]+' + last
    path.write_text(text, encoding, newline=newline)
    grammar = AddonGrammar(path)
    assert [grammar.isTextCompatible(text) for text in ("hé\nllox", "hé\r\nllox", "hé\nllo")] == [
        True,
        False,
        False,
    ]


def test_a_damaged_file_is_refused_by_line(tmp_path):
    (tmp_path / "old.gbnf").write_bytes('# café\nroot ::= "é'.encode() + b'\xff"')
    with pytest.raises(GrammarError, match=r"old\.gbnf, line 2.*UTF-8"):
        AddonGrammar(tmp_path / "old.gbnf")


def words(count):
    return [f"w{number:x}" for number in random.Random(0).sample(range(16**8), count)]


def choice(count):
    return "root ::= " + " | ".join(f'"{word}"' for word in words(count))


def chain(length):
    return "root ::= r1\n" + "".join(f"r{i} ::= r{i + 1}\n" for i in range(1, length)) + f'r{length} ::= "a"'


# For each limit: a grammar of a given size, the largest size allowed, and a text that it then matches.
LIMITS = {
    "characters": (lambda n: 'root ::= "a" #'.ljust(n), 1 << 20, "a"),
    "nested": (lambda n: "root ::= " + "(" * n + '"a"' + ")" * n, 128, "a"),
    "repetition count": (lambda n: f"root ::= [a-z]{{0,{n}}}", 2000, "z" * 2000),
    "multiply": (lambda n: f'root ::= ("a"{{0,9}} "b"){{0,{n}}}', 200, "aab" * 200),
    "expand": (lambda n: f'root ::= "{"a" * n}"{{1000}} | "b"', 1000, "b"),
    "chains": (chain, 256, "a"),
    "more ways": (lambda n: "root ::= " + " | ".join(f'"{chr(0x4E00 + i)}"' for i in range(n)), 10_000, "中"),
    "optional items": (
        lambda n: "root ::= " + " ".join(f'"{chr(0x4E00 + i)}"?' for i in range(n)),
        500,
        "中",
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_grammar_works_at_each_limit_and_is_refused_just_past_it(name):
    make, limit, text = LIMITS[name]
    assert AddonGrammar(make(limit)).isTextCompatible(text)
    with pytest.raises(GrammarError, match=f"{name}.* limit|limit .*{name}"):
        AddonGrammar(make(limit + 1))


def test_large_real_grammars_are_accepted():
    enum = AddonGrammar(choice(5000))
    assert [enum.isTextCompatible(text) for text in (words(5000)[-1], "w")] == [True, False]
    fields = range(300)
    record = 'root ::= "{" ' + " ".join(f"field{i}?" for i in fields) + ' "}"\ntext ::= [a-z ]{1,1000}\n'
    record += "".join(f'field{i} ::= "{i}:" (text | [0-9]{{1,20}}) ";"\n' for i in fields)
    assert AddonGrammar(record).isTextCompatible("{3:" + "a" * 1000 + ";299:42;}")


HOSTILE = {
    "huge count": 'root ::= "a"{100000000}',
    "count past 64 bits": 'root ::= "a"{0,' + "9" * 5000 + "}",
    "nested counts": 'root ::= ((("a"{0,1000}){0,1000}){0,1000}){0,1000}',
    "deep parentheses": "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000,
    "stacked pluses": 'root ::= "a"' + "+" * 5000,
    "doubling rules": "root ::= r0\n"
    + "".join(f'r{i} ::= r{i + 1} "a" | r{i + 1} "b"\n' for i in range(60))
    + 'r60 ::= "c"',
    "repeated optional": 'root ::= "x" maybe{2000}\nmaybe ::= "a"?',
    "copied literal": "root ::= "
    + "long | " * 5000
    + 'short\nshort ::= "a"\nlong ::= "'
    + "a" * 50_000
    + '"',
    "searched literal": "root ::= wide{0,2000}\nwide ::= "
    + 'long "x" | ' * 50
    + f'"y"\nlong ::= "{"a" * 50_000}"',
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_grammar_that_would_exhaust_llama_cpp_is_refused_before_it_sees_it(name):
    with pytest.raises(GrammarError, match="limit"):
        gbnf.check(HOSTILE[name], "root")


def test_another_root_rule_can_be_named():
    grammar = AddonGrammar(JSON, rootRuleName="numeral")
    assert [grammar.isTextCompatible(text) for text in ("-1.5e10", "{}")] == [True, False]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**15), 10**15) | st.floats(-1e9, 1e9) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@given(VALUES, st.sampled_from([None, 2, "\t"]), st.booleans())
def test_the_example_grammar_matches_json_objects_and_no_cut_off_one(value, indent, escape):
    text = json.dumps({"value": value}, indent=indent, ensure_ascii=escape).replace("\x7f", "\\u007f")
    grammar = AddonGrammar(JSON)
    assert grammar.isTextCompatible(text)
    assert not grammar.isTextCompatible(text[:-1])


@pytest.mark.parametrize(
    "text", ["[1]", '{"a": 01}', '{"a": 1,}', '{"a": "\n"}', "{}\n\n", "{  }", '{"a": "\0"}']
)
def test_the_example_grammar_refuses_broken_json_and_padding(text):
    assert not AddonGrammar(JSON).isTextCompatible(text)


def test_sets_of_token_ids_that_begin_alike_keep_their_meaning():
    safe = gbnf.check("root ::= <[97,98]> | <[97,99]> | <[97-100]> | <[97,120]>", "root").text
    allowed = llama_chain.adjusted([llama_chain.grammar(tiny_path(), safe)], np.zeros(TINY_SIZE)) == 0
    assert bytes(np.flatnonzero(allowed).tolist()) == b"abcdx"
