"""Large and deep input works up to a stated limit, and is refused by its name past it."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
from addon.sampling.small_models import load
from grammars.everyday_schemas import INTEGER, NULL, STRING, listing, matching, record, ref

from llamaaddon import AddonGrammar, AddonGrammarEvaluationState, GrammarError
from llamaaddon._grammars import compiling
from llamaaddon._host.cancellation import cancellable

LINKS = {
    "objects": lambda inner: record(a=inner),
    "aliases": lambda inner: inner,
    "arrays": listing,
    "allOf": lambda inner: {"allOf": [inner]},
    "oneOf": lambda inner: {"oneOf": [inner]},
}


def chain(length, link):
    return {"$defs": {str(n): link(ref(n + 1)) for n in range(length)} | {str(length): NULL}, **ref(0)}


def union(size):
    return {"oneOf": [record(kind={"const": f"k{n}"}, size=INTEGER) for n in range(size)]}


def optional(size):
    return {"type": "object", "properties": {f"p{n}": INTEGER for n in range(size)}}


def compile_deep_input():
    for link in LINKS.values():
        for length in (1, 2, 3, 20, 40, 150):
            AddonGrammar.fromJsonSchema(chain(length, link)).isTextCompatible("[[[[")
        with pytest.raises(GrammarError, match=r"nested too deeply.*limit of 500"):
            AddonGrammar.fromJsonSchema(chain(3000, link))
    assert AddonGrammar.fromJsonSchema(optional(700)).isTextCompatible('{"p699":1}')
    assert AddonGrammar.fromRegex("(a|b" * 45 + ")" * 45).isTextCompatible("b" * 45)
    assert AddonGrammar("root ::= " + '("a" ' * 128 + ")" * 128).isTextCompatible("a" * 128)
    assert AddonGrammar.fromJsonSchema('{"items":' * 55 + "{}" + "}" * 55).isTextCompatible("[[]]")
    looped = {}
    looped["items"] = looped
    for schema in (looped, "[" * 100_000, matching("(" * 5000 + ")" * 5000)):
        with pytest.raises(GrammarError, match="nested too deeply"):
            AddonGrammar.fromJsonSchema(schema)
    print("survived")


def test_deep_input_is_safe_on_a_thread_with_a_small_stack():
    code = (
        "import threading, grammars.test_limits as t; threading.stack_size(128 << 10); "
        "thread = threading.Thread(target=t.compile_deep_input); thread.start(); thread.join()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "survived\n", "")


def doubled(times):
    schema = NULL
    for _ in range(times):
        schema = {"anyOf": [schema, schema]}
    return schema


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optional(10_000), "10000 optional properties, more than the limit of 2000"),
        (lambda: optional(1000) | {"minProperties": 1}, "limit of 500000 parts"),
        (
            lambda: chain(60, lambda one: record("ab", a=one | STRING, b=one | STRING)),
            "limit of 500000 parts",
        ),
        (lambda: chain(60, lambda one: record(a=one, b=one)), "limit of 100000 characters"),
        (lambda: listing(listing(NULL, 999, minItems=999), 999, minItems=999), "limit of 100000 characters"),
        (lambda: {"allOf": [record(a=matching(f"a{n}")) for n in range(30)]}, "limit of 200000"),
        (lambda: doubled(40), "limit of 250000"),
        (lambda: {"description": "a" * 9_000_000}, "limit of 8000000"),
    ],
)
def test_a_schema_past_a_limit_is_refused_by_its_name(make, message):
    with pytest.raises(GrammarError, match=message):
        AddonGrammar.fromJsonSchema(make())


@pytest.mark.parametrize(
    ("pattern", "limit"),
    [
        ("a" * 2**20, 250_000),
        ("b|(a{1000}){1000}", 100_000),
        ("(a?b?)" * 300, 500),
        ("(?u)" + r"\w" * 5000, 2_000_000),
        ("(" * 101 + "a" + ")" * 101, 100),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_pattern_past_a_limit_is_refused_by_its_name(pattern, limit):
    with pytest.raises(GrammarError, match=rf"limit of {limit}\b"):
        AddonGrammar.fromRegex(pattern)


def test_large_input_below_the_limits_works():
    assert AddonGrammar.fromJsonSchema(union(1000)).isTextCompatible('{"kind":"k999","size":1}')
    with pytest.raises(GrammarError, match="alternatives 7 and 1000"):
        AddonGrammar.fromJsonSchema({"oneOf": union(1000)["oneOf"] + union(8)["oneOf"][7:]})
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 5000)))
    assert AddonGrammar.fromRegex(f"(?i){text}a").isTextCompatible(text + "A")


def test_compiling_stops_at_a_cancel_and_at_the_limit_on_time(monkeypatch):
    def cancel():
        raise KeyError("cancelled")

    for compile_, given in (
        (AddonGrammar.fromJsonSchema, union(301)),
        (AddonGrammar.fromRegex, "never cached"),
        (AddonGrammar, 'root ::= "a"'),
    ):
        with cancellable(cancel), pytest.raises(KeyError, match="cancelled"):
            compile_(given)
    monkeypatch.setattr(compiling, "MAX_SECONDS", 0)
    with pytest.raises(GrammarError, match="longer to compile than the limit of 0 s"):
        AddonGrammar.fromJsonSchema(union(301))


def test_other_threads_run_while_llguidance_indexes_a_vocabulary(q8_path):
    model, grammar = load(q8_path, vocabOnly=True), AddonGrammar.fromRegex("a")
    indexing = threading.Thread(target=AddonGrammarEvaluationState, args=(model, grammar))
    source = Path(compiling.__file__).with_name("guidance_library.py")
    [call] = [n for n, line in enumerate(source.read_text().splitlines(), 1) if "= _new_tokenizer(" in line]
    indexing.start()
    seen = 0
    while indexing.is_alive():
        frame = sys._current_frames().get(indexing.ident)
        seen += frame is not None and (Path(frame.f_code.co_filename).name, frame.f_lineno) == (
            source.name,
            call,
        )
    assert seen > 100
