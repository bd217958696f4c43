"""The types that Python callers really pass, and the native classes on their own from several threads."""

import array
import collections
import concurrent.futures
import contextlib
import copy
import decimal
import fractions
import inspect
import pickle
import random
import sys
import warnings

import numpy as np
import pytest
from pytest import raises
from safety.isolation import isolated
from safety.kit import PROMPT, assert_close, expected_logits, load, open_context, span, text

import llamaaddon
from llamaaddon import (
    AddonContext,
    AddonGrammar,
    AddonGrammarEvaluationState,
    AddonModel,
    AddonModelLora,
    AddonSampler,
    ContextBusyError,
    DecodeError,
    DisposedError,
)
from llamaaddon._core.context import Context


@isolated
async def test_tokens_may_be_any_sequence_or_array_of_integers(kit):
    dtypes = [f"{order}{sign}{size}" for order in "<>" for sign in "iu" for size in (1, 2, 4, 8)]
    for tokens in [
        *(np.array(PROMPT, dtype) for dtype in [*dtypes, object]),
        np.repeat(PROMPT, 3)[::3],
        np.array(PROMPT[::-1])[::-1],
        np.frombuffer(bytes(PROMPT), np.uint8),  # read-only
        np.array([PROMPT, PROMPT]).T[:, 1],
        tuple(np.array(PROMPT)),
        array.array("h", PROMPT),
        collections.deque(PROMPT),
    ]:
        assert kit.model.detokenize(tokens) == "Hello"
        kit.context.disposeSequence(np.int8(0))
        kit.context.initBatch(np.uint64(5))
        [index] = kit.context.addToBatch(np.uint8(0), np.array(0), tokens, np.array([4], np.int16))
        await kit.context.decodeBatch()
        assert await kit.context.sampleToken(index, kit.sampler) == expected_logits(PROMPT).argmax()


@pytest.mark.parametrize(
    "tokens",
    [
        None,
        7,
        "ab",
        b"ab",
        {1},
        {1: 2},
        [1.0],
        [True],
        [None],
        [[1]],
        np.ones(2),
        np.ones(2, bool),
        np.array(1),
    ],
    ids=repr,
)
@isolated
async def test_anything_else_is_not_tokens(kit, tokens):
    kit.context.initBatch(8)
    for call in kit.model.detokenize, lambda given: kit.context.addToBatch(0, 0, given, []):
        with raises(TypeError, match=r"tokens must be"):
            call(tokens)


def integer_arguments(kit):
    """For the name of each integer argument, a call that passes it a value."""
    model, context, path = kit.model, kit.context, kit.folder / "absent"
    context.initBatch(2)
    return [
        ("token", lambda value: model.getTokenString(value)),
        ("tokens", lambda value: model.detokenize([value])),
        ("size", lambda value: context.initBatch(value)),
        ("sequenceId", lambda value: context.disposeSequence(value)),
        ("sequenceId", lambda value: context.addToBatch(value, 0, [1], [])),
        ("firstTokenSequenceIndex", lambda value: context.addToBatch(0, value, [1], [])),
        ("logitIndexes", lambda value: context.addToBatch(0, 0, [1, 2], [value])),
        ("startPos", lambda value: context.removeTokenCellsFromSequence(1, value, -1)),
        ("endPos", lambda value: context.removeTokenCellsFromSequence(1, 0, value)),
        ("shiftDelta", lambda value: context.shiftSequenceTokenCells(1, 0, -1, value)),
        ("index", lambda value: context.getLogits(value)),
        ("index", lambda value: context.sampleToken(value, kit.sampler)),
        ("inputTokensLength", lambda value: context.getEmbedding(value)),
        ("maxVectorSize", lambda value: context.getEmbedding(1, value)),
        ("threads", lambda value: context.setThreads(value)),
        ("maxContextSize", lambda value: context.loadSequenceStateFromFile(path, 1, value)),
        ("usages", lambda value: setattr(AddonModelLora(model, path), "usages", value)),
        ("level", lambda value: llamaaddon.setLoggerLogLevel(value)),
        ("sequenceId", lambda value: llamaaddon.AddonContextSequenceCheckpoint().init(context, value)),
        ("targetSequenceId", lambda value: context.copySequenceStateFromOtherSequence(value, 1)),
        ("sourceSequenceId", lambda value: context.copySequenceStateFromOtherSequence(1, value)),
        ("tokens", lambda value: context.sampleToken(-1, kit.sampler, logits=([value], *[False] * 3, 0))),
        ("includeTop", lambda value: context.sampleToken(-1, kit.sampler, logits=([], *[False] * 3, value))),
    ]


def integer_options(kit):
    context_keys = "contextSize", "batchSize", "sequences", "threads", "batchThreads", "maxOutputs"
    return [
        ("gpuLayers", lambda value: AddonModel(kit.files.llama, gpuLayers=value)),
        *((key, lambda value, key=key: AddonContext(kit.model, {key: value})) for key in context_keys),
        *((key, lambda value, key=key: kit.sampler.applyConfig({key: value})) for key in ("topK", "seed")),
    ]


@isolated
async def test_integers_never_wrap(kit):
    for name, call in integer_arguments(kit) + integer_options(kit):
        for value in 2**32 + 1, 1 - 2**32, 2**64 + 1, np.uint64(2**63 + 1), np.int64(2**32 + 1), 10**5000:
            with raises(
                (ValueError, IndexError), match=rf"{name}.* must be between .*, not (-?\d+|an integer)"
            ):
                await call(value)


@isolated
async def test_floats_booleans_and_none_are_not_integers(kit):
    wrong = [1.0, np.float32(1), True, np.True_, "1", np.array([1, 1]), np.array(1.0)]
    for calls, values in (integer_arguments(kit), [*wrong, None]), (integer_options(kit), wrong):
        for name, call in calls:
            for value in values:
                with raises(TypeError, match=f"{name}.* must be an integer, not"):
                    await call(value)


@isolated
async def test_numbers_may_be_of_any_real_type(kit):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for value in (
            99,
            np.float16(99),
            np.int8(99),
            np.array(99.0),
            decimal.Decimal(99),
            fractions.Fraction(99),
        ):
            kit.sampler.applyConfig(tokenBiasKeys=[7], tokenBiasValues=[value])
            assert await kit.context.sampleToken(-1, kit.sampler) == 7
    for value in True, np.True_, "1", np.str_("1"), 1j, np.complex64(1), np.ones(2), [1.0]:
        with raises(TypeError, match="temperature must be a number, not"):
            kit.sampler.applyConfig(temperature=value)
    for value in 10**400, 1e39, decimal.Decimal("nan"), np.float32("inf"):
        with raises(ValueError, match="temperature must be a number between"):
            kit.sampler.applyConfig(temperature=value)


@isolated
async def test_paths_flags_and_text_of_the_wrong_type(kit):
    for call, error, message in [
        (lambda: AddonModel(None), TypeError, "modelPath must be a str or an os.PathLike"),
        (lambda: AddonModel(""), ValueError, "modelPath must not be empty"),
        (lambda: AddonModel(kit.files.llama, 5), TypeError, "options must be a mapping"),
        (lambda: AddonModel(kit.files.llama, useMmap="no"), TypeError, "useMmap must be True or False"),
        (lambda: AddonContext(None), TypeError, "model must be an AddonModel"),
        (lambda: kit.context.saveSequenceStateToFile(1, 0, []), TypeError, "filePath must be"),
        (lambda: kit.context.setEmbeddings(None), TypeError, "embeddings must be True or False"),
        (lambda: kit.model.tokenize(b"Hello", False), TypeError, "text must be a str"),
        (lambda: kit.model.loadLora(None), TypeError, "lora must be an AddonModelLora"),
        (lambda: llamaaddon.setLogger("stderr"), TypeError, "logger must be callable"),
    ]:
        with raises(error, match=message):
            await call()


@isolated
async def test_an_argument_that_calls_back_in_cannot_pull_the_context_away(files):
    context = await open_context(files.llama)

    class Meddler:
        def __index__(self):
            with raises(ContextBusyError):
                context.initBatch(1)
            context._dispose()
            context._collect()
            return 1

    context.initBatch(2)
    assert context.addToBatch(0, 0, [1, Meddler()], [1]).tolist() == [1]
    with raises(DisposedError):
        await context.decodeBatch()


@isolated
async def test_objects_that_were_never_constructed_or_are_constructed_twice_or_copied(kit):
    classes = (
        AddonModel,
        AddonContext,
        AddonSampler,
        AddonModelLora,
        AddonGrammar,
        AddonGrammarEvaluationState,
    )
    answered, refused = set(), set()
    for kind in classes:
        for name in dir(kind):
            for arguments in () if name.startswith("_") else [(), (0,), ("a",), (0, 0, 0), (0, 0, [1], [0])]:
                with contextlib.suppress(TypeError, AttributeError, ValueError):
                    try:
                        member = getattr(kind.__new__(kind), name)
                        result = member(*arguments) if callable(member) else member
                        if inspect.isawaitable(result):
                            await result
                        answered.add(name)
                    except RuntimeError as error:
                        assert "is not initialised" in str(error)
                        refused.add(name)
    assert answered == {"abortActiveModelLoad", "dispose", "disposed", "filePath", "fromRegex", "usages"}
    assert {"tokenize", "getMetadata", "addToBatch", "decodeBatch", "applyConfig"} <= refused
    for instance, argument in (
        (kit.model, kit.files.llama),
        (kit.context, kit.model),
        (kit.sampler, kit.model),
    ):
        with raises(RuntimeError, match="already been constructed"):
            instance.__init__(argument)
        for duplicate in copy.copy, pickle.dumps:
            with raises(TypeError):
                duplicate(instance)


def in_threads(work, count=4):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            return list(pool.map(work, range(count)))
    finally:
        sys.setswitchinterval(interval)


@isolated
async def test_threads_with_a_native_context_each_share_a_model(kit):
    def work(seed):
        context = Context(kit.model, contextSize=256, threads=1)
        context.create()
        for position, token in enumerate(text(40, seed)):
            context.initBatch(1)
            context.addToBatch(0, position, [token], [0])
            context._decode()
            assert kit.model.detokenize(kit.model.tokenize("Hello " * 400, False)) == "Hello " * 400
        return context.getLogits()

    for seed, logits in enumerate(in_threads(work)):
        assert_close(logits, expected_logits(text(40, seed)))


@isolated
async def test_threads_that_share_native_objects_get_errors_and_never_crash(files):
    outcomes = collections.Counter()
    for seed in range(6):
        model = await load(files.llama)
        context, sampler, lora = (
            await open_context(model),
            AddonSampler(model),
            AddonModelLora(model, files.lora),
        )
        await model.loadLora(lora)
        grammar = AddonGrammar("root ::= [a-z]+")
        victim = [context, sampler, lora, model][seed % 4]
        for found in in_threads(meddling(model, context, sampler, lora, grammar, victim)):
            outcomes.update(found)
    assert {None, ContextBusyError, DisposedError} <= set(outcomes)


def meddling(model, context, sampler, lora, grammar, victim):
    def decode():
        context.initBatch(30)
        context.addToBatch(0, span(context)[1] + 1, text(30), [29])
        context._decode()

    calls = [
        decode,
        decode,
        context.getLogits,
        context.getContextSize,
        lambda: context._sample(-1, sampler, True, True),
        lambda: context._set_state(1, context._get_state(0), None, False),
        lambda: context.shiftSequenceTokenCells(0, 0, -1, -3),
        lambda: context.disposeSequence(0),
        lambda: context.setLoras([lora], [1]),
        lambda: sampler.applyConfig(grammarEvaluationState=AddonGrammarEvaluationState(model, grammar)),
        lambda: model.tokenize("Hello " * 400, False),
    ]

    def work(seed):
        chance, outcomes = random.Random(seed), []
        for step in range(150):
            if (seed, step) == (0, 100):
                victim._dispose()
                for resource in [*victim._live_dependants(), victim]:
                    resource._collect()
            try:
                chance.choice(calls)()
                outcomes.append(None)
            except (ContextBusyError, DisposedError, DecodeError, RuntimeError, ValueError) as error:
                outcomes.append(type(error))
        return outcomes

    return work
