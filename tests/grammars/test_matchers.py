"""Schemas and regexes over each kind of vocabulary: forced tokens, the end, threads and lifetimes."""

import asyncio
import gc
import json
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
import rwkv
from addon.sampling.small_models import TINY_SIZE, load, sampler_for, tiny, tiny_path
from grammars.everyday_schemas import BOOLEAN, SCHEMAS, record, whole
from grammars.random_text import random_texts
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

import llamaaddon
from llamaaddon import AddonGrammar, AddonGrammarEvaluationState, DisposedError, GrammarError
from llamaaddon._core.grammar import after_a_space, compile_choices
from llamaaddon._grammars import guidance

SCHEMA = record(first=BOOLEAN, größe=whole(10, 99))


def vocabulary_only(path, kind, tokens, types):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(kind)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_scores([float(len(token)) for token in tokens])
    writer.add_eos_token_id(types.index(gguf.TokenType.CONTROL))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return load(path, vocabOnly=True)


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory, model):
    folder, kind = tmp_path_factory.mktemp("vocabularies"), gguf.TokenType
    words = ["▁", "fi", "fir", "firs", "first", "▁f", "▁fi", "▁fir", "▁firs", "▁first", '{"', '":', '▁"']
    sentence_piece = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    world = TRIE_TOKENIZER(str(Path(rwkv.__path__[0], "rwkv_vocab_v20230424.txt"))).idx2token
    escaped = ["".join(f"\\x{byte:02x}" for byte in world[token]) for token in range(1, 9000)]
    return {
        "byte-level": model,
        "SentencePiece": vocabulary_only(
            folder / "spm.gguf",
            "llama",
            sentence_piece,
            [kind.UNKNOWN, kind.CONTROL, *[kind.BYTE] * 256, *[kind.NORMAL] * len(words)],
        ),
        "RWKV": vocabulary_only(
            folder / "rwkv.gguf", "rwkv", ["<s>", *escaped], [kind.CONTROL, *[kind.NORMAL] * len(escaped)]
        ),
        "Unigram": load(llamaaddon.resolve_model("hf:google/flan-t5-small:F16"), vocabOnly=True),
    }


def matcher_for(model, grammar):
    return AddonGrammarEvaluationState(model, grammar)._matcher


def spelled(model, tokens):
    return b"".join(map(model.getTokenBytes, tokens)).decode()


@pytest.mark.parametrize("kind", ["byte-level", "SentencePiece", "RWKV"])
def test_a_schema_is_followed_in_any_vocabulary_that_can_spell_it(vocabularies, kind):
    texts = list(random_texts(vocabularies[kind], AddonGrammar.fromJsonSchema(SCHEMA, False), range(3)))
    assert len(texts) == 3
    assert all(re.fullmatch(r'\{"first": (true|false), "größe": [1-9]\d\}', text) for text in texts)


@pytest.mark.parametrize("kind", ["byte-level", "SentencePiece", "RWKV", "Unigram"])
@pytest.mark.parametrize("start", ["first", " first", "first  and"])
def test_forced_text_gains_and_loses_no_space(vocabularies, kind, start):
    model, pattern = vocabularies[kind], start + r" first, then \d"
    grammar = AddonGrammar.fromRegex(pattern)
    forced = spelled(model, matcher_for(model, grammar).forced())
    assert forced.rstrip() == start + " first, then"
    [text] = random_texts(model, grammar, [0])
    assert re.fullmatch(pattern, text)


def test_text_that_the_vocabulary_cannot_spell_is_an_error(vocabularies):
    with pytest.raises(GrammarError, match=r"no tokens for '\{"):
        AddonGrammarEvaluationState(vocabularies["Unigram"], AddonGrammar.fromJsonSchema(SCHEMA))
    for pattern in ("[ab][{}]", "[ab]日本"):
        with pytest.raises(GrammarError, match="no token"):
            list(random_texts(vocabularies["Unigram"], AddonGrammar.fromRegex(pattern), [0]))


def test_forced_tokens_are_those_that_the_tokenizer_gives_for_the_whole_text(model):
    value = {"customer_name": True, "number_of_items": 42, "delivered": False}
    schema = record(customer_name=BOOLEAN, number_of_items=whole(0, 99), delivered=BOOLEAN)
    matcher = matcher_for(model, AddonGrammar.fromJsonSchema(schema, False))
    remaining, chosen = model.tokenize(json.dumps(value)).tolist(), []
    while remaining:
        assert not matcher.finished()
        forced = matcher.forced()
        assert forced == remaining[: len(forced)] == matcher.forced()
        chosen += [] if forced else remaining[:1]
        for _ in forced or [None]:
            matcher.accept(remaining.pop(0))
    assert spelled(model, chosen).replace('":', "").replace(",", "").replace("}", "") == " true42 false"
    assert (matcher.finished(), matcher.forced()) == (True, [])


@pytest.mark.parametrize(
    ("pattern", "text", "finished"),
    [("", "", True), ("a?", "", False), ("ab?", "a", False), ("ab?", "ab", True), ("a{1,3}", "aaa", True)],
)
def test_finished_means_that_only_the_end_can_follow(pattern, text, finished):
    matcher = matcher_for(tiny(), AddonGrammar.fromRegex(pattern))
    for token in text.encode():
        matcher.accept(token)
    assert matcher.finished() == finished
    assert all(matcher.allows(token) for token in tiny()._end_tokens())
    assert any(matcher.allows(token) for token in range(256)) != finished


@pytest.mark.parametrize("name", ["Customer", "tool call", "other scripts", "temperature"])
def test_taking_a_token_back_restores_the_mask(model, name):
    matcher = matcher_for(model, AddonGrammar.fromJsonSchema(SCHEMAS[name], False))
    random = np.random.default_rng(0)
    for _ in range(40):
        mask, forced = matcher.mask(), matcher.forced()
        regretted, kept = random.choice(allowed_by(matcher), 2).tolist()
        matcher.accept(regretted)
        matcher.forced()
        matcher.undo()
        assert (matcher.mask(), matcher.forced()) == (mask, forced)
        matcher.accept(kept)


def allowed_by(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")).tolist()


def test_an_enum_is_sampled_in_its_own_tokens_but_a_pattern_beside_it_loses_nothing(model):
    def first_tokens(kind):
        matcher = matcher_for(model, AddonGrammar.fromJsonSchema(record(kind=kind), False))
        for token in model.tokenize('{"kind": "').tolist():
            matcher.accept(token)
        return {spelled(model, [token]) for token in allowed_by(matcher)}

    words = {"enum": ["Animal", "Plant", "Mineral"]}
    assert first_tokens(words) == {spelled(model, model.tokenize(word)[:1]) for word in words["enum"]}
    assert "A" in first_tokens({"anyOf": [words, {"type": "string", "pattern": r"^A\d$"}]})


@pytest.mark.parametrize("kind", ["byte-level", "SentencePiece", "RWKV", "Unigram"])
@pytest.mark.parametrize("space", ["", " "])
def test_each_choice_has_one_spelling_in_any_vocabulary(vocabularies, kind, space):
    model, texts = vocabularies[kind], ("fir", "first", "first and", "Plant", "fir")
    grammar = after_a_space(compile_choices(texts)) if space else compile_choices(texts)

    def spellings(matcher, before):
        if matcher.allows(model._end_tokens()[0]):
            yield before
        for token in filter(matcher.allows, set(range(model.getVocabularySize())) - set(model._end_tokens())):
            after = matcher.copy()
            after.accept(token)
            yield from spellings(after, [*before, token])

    found = list(spellings(matcher_for(model, grammar), []))
    assert sorted(spelled(model, tokens) for tokens in found) == sorted({space + text for text in texts})
    as_tokenized = [model.tokenize(text).tolist() for text in texts]
    if spelled(model, as_tokenized[0]) == space + texts[0]:
        assert all(tokens in found for tokens in as_tokenized)


def test_a_reused_parser_starts_afresh(model):
    grammar = AddonGrammar.fromJsonSchema(SCHEMAS["Customer"], False)

    def masks(seed, steps):
        matcher, random, seen = matcher_for(model, grammar), np.random.default_rng(seed), []
        for _ in range(steps):
            seen.append((matcher.mask(), matcher.forced()))
            matcher.accept(int(random.choice(allowed_by(matcher))))
        return seen

    first = masks(0, 12)
    for seed in range(1, 12):
        masks(seed, seed)
        assert masks(0, 12) == first


def test_a_panic_in_llguidance_is_a_grammar_error(capfd):
    with pytest.raises(GrammarError, match="panic"):  # it cuts its message in the middle of a character
        guidance.Language("schema", [{"json_schema": {"type": "object", "required": [["a" + "é" * 60]]}}])
    assert capfd.readouterr() == ("", "")


def test_a_control_token_is_never_text(model):
    [control] = model.tokenize("<|im_start|>", True)
    assert not matcher_for(model, AddonGrammar.fromRegex(".*")).allows(control)
    assert control not in matcher_for(model, AddonGrammar.fromRegex(r"<\|im_start\|>!")).forced()


def test_many_threads_can_compile_and_start_at_once():
    model = load(tiny_path())

    def generate(number):
        [text] = random_texts(model, AddonGrammar.fromJsonSchema({"const": {"n": number % 5}}), [number])
        return json.loads(text)["n"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(generate, range(40))) == [0, 1, 2, 3, 4] * 8


def test_the_caches_do_not_keep_a_model_alive():
    model, grammar = load(tiny_path()), AddonGrammar.fromRegex("forced")
    matcher = matcher_for(model, grammar)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert bytes(matcher.forced()) == b"forced"


def test_a_state_is_disposed_of_with_its_model():
    model, grammar = load(tiny_path()), AddonGrammar.fromRegex("a")
    state = AddonGrammarEvaluationState(model, grammar)
    sampler = sampler_for(model, grammarEvaluationState=state)
    asyncio.run(model.dispose())
    for use in (
        lambda: sampler._sample_row(np.zeros(TINY_SIZE, np.float32)),
        lambda: AddonGrammarEvaluationState(state),
        lambda: AddonGrammarEvaluationState(model, grammar),
    ):
        with pytest.raises(DisposedError):
            use()
