"""Rows for what the Engine offers beyond one answer, each against the plain request that it builds on."""

from __future__ import annotations

from typing import Any

from benchmarks import texts
from benchmarks.environments import OURS
from benchmarks.measuring import Contender, Row, Target
from benchmarks.processes import Message
from benchmarks.workload import Workload, field, generate


def _call(method: str, *arguments: Any, **options: Any) -> Message:
    return {"do": "call", "method": method, "arguments": arguments, "options": options}


def _cost(w: Workload, title: str, ours: Message, plain: Message, label: str, most: float) -> Row:
    setup = w.setup(sequences=4)  # the Engine's default
    contenders = {OURS: Contender(setup, ours), label: Contender(setup, plain)}
    return Row(title, "ms", field("seconds", 1000), contenders, [Target(most, label, at_most=True)])


def classifying(w: Workload) -> Row:
    length = w.count(500)
    question = w.text(f"{texts.PASSAGE} ", length - len(w.chat(texts.TOPIC))) + texts.TOPIC
    ours, plain = _call("classify", question, texts.LABELS), _call("chat", question, max_tokens=1)
    title = f"Classifying a {length}-token prompt by {len(texts.LABELS)} labels"
    return _cost(w, title, ours, plain, "the prompt alone", 1.5)


def _answer(w: Workload, **options: Any) -> Message:
    return _call("complete", w.chat(texts.PROSE), max_tokens=w.count(64), ignore_eos=True, **options)


def samples(w: Workload) -> Row:
    return _cost(w, f"4 samples of {w.count(64)} tokens", _answer(w, n=4), _answer(w), "one sample", 1.5)


def beams(w: Workload) -> Row:
    title = f"4 beams of {w.count(64)} tokens"
    return _cost(w, title, _answer(w, beams=4), _answer(w, temperature=0), "greedy", 2)


def rivals(w: Workload) -> Row:
    title = f"{w.count(64)} tokens with `top_logprobs=5`"
    return _cost(w, title, _answer(w, top_logprobs=5), _answer(w), "without", 1.05)


def with_tools(w: Workload) -> Row:
    """The model is kept from calling, and both have the same cached prompt, so only generation differs."""
    job = {"do": "offer_tools", "text": texts.PROSE, "tokens": w.count(128)}
    return _cost(
        w, f"{job['tokens']} tokens with two tools offered", job | {"offers": True}, job, "without", 1.05
    )


def stored_prompt(w: Workload) -> Row:
    length = w.count(2000)
    job = generate([w.prompt(texts.PASSAGE, length)], 1, do="restarted")
    contenders = {"cold": Contender(w.setup(), job), "stored": Contender(w.setup(), job | {"stored": True})}
    title = f"A new Engine's first token after {length:,} prompt tokens, cold against `cache_dir`"
    return Row(title, "ms", field("seconds", 1000), contenders, [Target(10, "stored")])


def long_chat(w: Workload) -> Row:
    job = {"do": "converse", "texts": texts.sentences(w.count(60)), "tokens": w.count(16)}
    title = f'{len(job["texts"])} turns in 1,024 tokens with `overflow="drop_oldest"`: prompt tokens cached'
    return Row(title, "%", field("cached", 100), w.each([OURS], job, context_size=1024), [Target(70)])
