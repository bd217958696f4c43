"""Every row of the table: its workload, who runs it, and its targets."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from gguf import LlamaFileType

import llamaaddon
from benchmarks import random_models, texts
from benchmarks.environments import (
    BARE,
    NODE,
    OUR_RWKV,
    OUR_SAMPLER,
    OURS,
    PEERS,
    PORTABLE,
    PYTHON,
    ROOT,
    RWKV,
    XLLAMACPP,
)
from benchmarks.measuring import FASTEST_PEER, Contender, Row, Target
from benchmarks.processes import Message, Setup
from llamaaddon.engine.chat import ChatTemplate

GREEDY = {"temperature": 0, "top_k": 0, "top_p": 1}
TOP_K = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
TOP_P = {"temperature": 0.8, "top_k": 0, "top_p": 0.95}
_EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
_LARGE_FILE = 400e6


class Workload:
    """The model under test, and prompts as its token ids, so that every subject reads the same tokens."""

    def __init__(self, name: str, threads: int, scale: float) -> None:
        self.threads = threads
        self._name = name
        self._scale = scale

    @cached_property
    def path(self) -> Path:
        if self._name in random_models.NAMED:
            return random_models.llama(self._name)
        return llamaaddon.resolve_model(self._name)

    @cached_property
    def _vocabulary(self) -> llamaaddon.AddonModel:
        return _load_vocabulary(self.path)

    @property
    def label(self) -> str:
        metadata = self._vocabulary.getMetadata()
        file_type = LlamaFileType(int(metadata.get("general.file_type", 0))).name
        return f"{metadata.get('general.name', self.path.stem)} {file_type.partition('_')[2]}"

    @property
    def can_chat(self) -> bool:
        return "tokenizer.chat_template" in self._vocabulary.getMetadata()

    def count(self, full: int) -> int:
        return max(round(full * self._scale), 2)

    def length(self, full: int) -> int:
        """How many tokens to generate. A large model's take long enough to be timed in smaller numbers."""
        return self.count(full // 4 if self.path.stat().st_size > _LARGE_FILE else full)

    def prompt(self, text: str, length: int) -> list[int]:
        """Exactly `length` tokens, from the text repeated."""
        return self._with_bos(self._vocabulary.tokenize(text).tolist() * length)[:length]

    def short(self, number: int = 0) -> list[int]:
        return self.prompt(texts.OPENINGS[number], 8)

    def chat(self, message: str) -> list[int]:
        template = ChatTemplate(self._vocabulary, self._vocabulary.getMetadata()["tokenizer.chat_template"])
        return self._with_bos(template.tokenize([{"role": "user", "content": message}], {}))

    def setup(self, subject: str = OURS, **changes: Any) -> Setup:
        return replace(Setup(subject, self.path, self.threads), **changes)

    def each(self, subjects: Iterable[str], job: Message, **changes: Any) -> dict[str, Contender]:
        return {subject: Contender(self.setup(subject, **changes), job) for subject in subjects}

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.tokenBos()
        return [bos, *tokens] if self._vocabulary.shouldPrependBosToken() and tokens[0] != bos else tokens


def _load_vocabulary(path: Path) -> llamaaddon.AddonModel:
    model = llamaaddon.AddonModel(path, vocabOnly=True)
    asyncio.run(model.init())
    return model


def _generate(prompts: list[Any], tokens: int, sampling: Message = GREEDY, **more: Any) -> Message:
    return {"do": "generate", "prompts": prompts, "tokens": tokens, "sampling": sampling, **more}


def _rate(key: str) -> Callable[[Message], float]:
    return lambda answer: answer[key] / answer["seconds"]


def _field(key: str, factor: float = 1) -> Callable[[Message], float]:
    return lambda answer: factor * answer[key]


def _json_grammar() -> str:
    return (ROOT / "examples/json.gbnf").read_text("utf-8")


def one_stream(w: Workload, name: str, sampling: Message) -> Row:
    job = _generate([w.short()], w.length(64), sampling)
    targets = [Target(0.98, BARE), Target(1, FASTEST_PEER), Target(1.2, PYTHON)]
    title = f"One stream of {job['tokens']} tokens, {name}"
    return Row(title, "tokens/s", _rate("tokens"), w.each([OURS, BARE, *PEERS], job), targets)


def long_prompt(w: Workload) -> Row:
    length = w.count(512)
    contenders = w.each([OURS, BARE, *PEERS], _generate([w.prompt(texts.PASSAGE, length)], 1))
    title = f"{length}-token prompt"
    return Row(title, "tokens/s", lambda answer: length / answer["seconds"], contenders, [Target(0.98, BARE)])


def json_beside_peers(w: Workload) -> Row:
    job = _generate([w.chat(texts.JSON)], w.length(64), grammar=_json_grammar())
    contenders = w.each([OURS, *PEERS], job)
    return Row("`json.gbnf`, greedy", "tokens/s", _rate("tokens"), contenders, [Target(1.15, FASTEST_PEER)])


def records(w: Workload) -> Row:
    def rate(answer: Message) -> float:
        if list(json.loads(answer["text"])) != texts.RECORD_SCHEMA["required"]:
            raise ValueError(f"this is not the record that was asked for: {answer['text']}")
        return float(1 / answer["seconds"])

    contenders = w.each([OURS, *PEERS], _generate([w.chat(texts.RECORD)], 400, schema=texts.RECORD_SCHEMA))
    return Row(
        "Records of 8 fields by JSON Schema", "records/s", rate, contenders, [Target(1.5, FASTEST_PEER)]
    )


def speculation(w: Workload, name: str, message: str, tokens: int, targets: list[Target]) -> Row:
    job = _generate([w.chat(message)], w.length(tokens))
    peers = PEERS if any(target.against == FASTEST_PEER for target in targets) else ()
    contenders = w.each([OURS, BARE], job, speculate=True) | w.each(peers, job)
    return Row(f"{name}, with `speculate=True`", "tokens/s", _rate("tokens"), contenders, targets)


def eight_streams(w: Workload) -> Row:
    job = _generate([w.short(number) for number in range(8)], w.length(32))
    contenders = w.each([OURS, BARE, NODE, XLLAMACPP], job, sequences=8, context_size=512)
    targets = [Target(0.95, BARE), Target(1.05, FASTEST_PEER)]
    return Row(
        f"8 streams of {job['tokens']} tokens, in total", "tokens/s", _rate("tokens"), contenders, targets
    )


def lag(w: Workload) -> Row:
    threads = max(min(w.threads, llamaaddon.getMathCores() - 1), 1)
    contenders = w.each([OURS], _generate([w.short()], w.length(64), TOP_K, do="lag"), threads=threads)
    title = "Event-loop lag with one core left free, 99th percentile"
    return Row(title, "ms", _field("ms"), contenders, [Target(2, at_most=True)])


def memory(w: Workload) -> Row:
    job = _generate([w.short()], w.length(16), TOP_K)
    contenders = w.each([OURS, BARE, *PEERS], job, reserved_for="memory")
    target = Target(60, BARE, at_most=True, difference=True)
    return Row("Peak memory, one stream", "MB", _field("peak_MB"), contenders, [target])


def addon_loop(w: Workload) -> Row:
    job = _generate([w.short()], w.length(64))
    contenders = w.each([OURS], job | {"do": "addon_loop"}) | w.each([BARE], job)
    title = "Awaited `decodeBatch` and `sampleToken`"
    return Row(title, "tokens/s", _rate("tokens"), contenders, [Target(0.97, BARE)])


def cancel(w: Workload) -> Row:
    job = {"do": "cancel", "prompts": [w.prompt(texts.PASSAGE, 512)], "delays": [0, 0.02, 0.07, 0.15, 0.3]}
    title = "Cancelling a 512-token decode, worst of 5"
    return Row(title, "ms", _field("ms"), w.each([OURS], job), [Target(50, at_most=True)])


def cached_prompt(w: Workload) -> Row:
    length = w.count(1000)
    job = _generate([w.prompt(texts.PASSAGE, length + 1)], 1)
    contenders = {"cold": Contender(w.setup(), job), "cached": Contender(w.setup(), job | {"cached": True})}
    title = f"First token after {length:,} prompt tokens, cold against cached"
    return Row(title, "ms", _field("seconds", 1000), contenders, [Target(20, "cached")])


def gap(w: Workload) -> Row:
    length = w.count(1000)
    job = {"do": "gap", "prompts": [w.short(), w.prompt(texts.PASSAGE, length)], "tokens": 16}
    title = f"Longest gap in a stream while a {length:,}-token prompt arrives"
    return Row(
        title, "usual gaps", _field("gaps"), w.each([OURS], job, sequences=2), [Target(12, at_most=True)]
    )


def portable(w: Workload) -> Row:
    job = _generate([w.short()], w.length(64))
    contenders = w.each([PORTABLE, OURS], job)
    title = "Portable build against native, one stream"
    return Row(title, "tokens/s", _rate("tokens"), contenders, [Target(0.95, OURS)])


def constrained(w: Workload, name: str, message: str, sampling: Message, by_schema: bool = False) -> Row:
    """The prompt is cached on both sides, so that only generation is compared."""
    job = _generate([w.chat(message)], 400 if by_schema else w.length(48), sampling, cached=True)
    constraint = {"schema": texts.RECORD_SCHEMA} if by_schema else {"grammar": _json_grammar()}
    contenders = {OURS: Contender(w.setup(), job | constraint), "unconstrained": Contender(w.setup(), job)}
    targets = [Target(1.3 if by_schema else 0.95, "unconstrained")]
    # Under GBNF the end token takes a step of its own, which the unconstrained run never makes.
    rate = _rate("tokens" if by_schema else "with_ends")
    return Row(f"{name}, prompt cached", "tokens/s", rate, contenders, targets, follow=True)


def sampler(w: Workload, name: str, sampling: Message, size: int) -> Row:
    flat = sampling is TOP_P
    job = {
        "do": "sample",
        "size": size,
        "rows": 16,
        "calls": w.count(16 if flat else 400),
        "sampling": sampling,
    }
    job["logits"] = str(random_models.logits(size, 16, flat))
    contenders = {
        OURS: Contender(Setup(OUR_SAMPLER, random_models.vocabulary(size), 1), job),
        "llama.cpp's chain": Contender(Setup(BARE, None, 1), job),
    }
    targets = [Target(5 if flat else 4, "llama.cpp's chain")]
    return Row(f"{name}, {size:,} logits", "calls/s", _rate("calls"), contenders, targets)


def _tiny(embeds: bool = False, **changes: Any) -> Setup:
    """A model that costs almost nothing, so that the time is ours. One thread spares it the barriers."""
    return replace(Setup(OURS, random_models.llama("random-tiny", pooled=embeds), 1), **changes)


def churn(w: Workload, name: str, key: str, unit: str, bound: float) -> Row:
    job = {"do": "churn", "requests": 5 * w.count(400), "at_once": w.count(200)}
    contenders = {OURS: Contender(_tiny(sequences=8, context_size=256, reserved_for=key), job)}
    title = f"{job['requests']:,} requests, {job['at_once']} at once, a third cancelled: {name}"
    return Row(title, unit, _field(key), contenders, [Target(bound, at_most=True)])


def _tenfold(what: str, setup: Setup, job: Callable[[int], Message], size: int) -> Row:
    contenders = {"tenfold": Contender(setup, job(10 * size)), "single": Contender(setup, job(size))}
    title = f"{10 * size:,} {what} against {size:,}"
    return Row(title, "ms", _field("seconds", 1000), contenders, [Target(10, "single", at_most=True)])


def more_requests(w: Workload) -> Row:
    def job(count: int) -> Message:
        return _generate([[300 + number % 700, number // 700, 1, 2] for number in range(count)], 4)

    return _tenfold("requests at once", _tiny(sequences=8, context_size=256), job, w.count(60))


def longer_prompt(w: Workload) -> Row:
    """The prompt is cached, since llama.cpp's own attention grows with the square of its length."""

    def job(characters: int) -> Message:
        return _generate([(texts.PASSAGE * characters)[:characters]], 1, cached=True)

    return _tenfold("characters of cached prompt", _tiny(context_size=16384), job, w.count(2000))


def more_texts(w: Workload) -> Row:
    def job(count: int) -> Message:
        return {"do": "embed", "texts": texts.sentences(w.count(100)) * (count // w.count(100))}

    return _tenfold("texts to embed", _tiny(embeds=True, context_size=512), job, w.count(100))


def embedding(w: Workload) -> Row:
    path = llamaaddon.resolve_model(_EMBEDDER)
    model, sentences = _load_vocabulary(path), texts.sentences(w.count(64))
    prompts = [[model.tokenBos(), *model.tokenize(text).tolist(), model.sepToken()] for text in sentences]
    job = {"do": "embed", "texts": sentences, "prompts": prompts}
    setup = Setup(OURS, path, w.threads, context_size=None, embeds=True)
    contenders = {subject: Contender(replace(setup, subject=subject), job) for subject in (OURS, BARE)}
    title = f"Embedding {len(sentences)} texts with all-MiniLM-L6-v2"
    return Row(title, "texts/s", _rate("texts"), contenders, [Target(0.95, BARE)])


def rwkv(w: Workload) -> Row:
    job = _generate([list(range(1000, 1008))], w.count(32))
    subjects = {OURS: OUR_RWKV, "rwkv at fp32": RWKV}
    path = random_models.rwkv()
    contenders = {
        label: Contender(Setup(subject, path, w.threads), job) for label, subject in subjects.items()
    }
    title = "Random RWKV-7 0.1B at Q8_0, through `forward`"
    return Row(title, "tokens/s", _rate("tokens"), contenders, [Target(2, "rwkv at fp32")])


class Entry(NamedTuple):
    group: str
    build: Callable[[Workload], Row]
    chats: bool = False  # needs trained weights and a chat template
    needs: str = OURS  # a subject without which the row says nothing
    table: str | None = None  # of a row that does not use the chosen model


def _entry(group: str, build: Callable[..., Row], *arguments: Any, **fields: Any) -> Entry:
    return Entry(group, lambda workload: build(workload, *arguments), **fields)


_EDIT_TARGETS = [Target(1.5, BARE), Target(1.5, FASTEST_PEER)]
_constraint = partial(_entry, "constraints", constrained, chats=True)
_overhead = partial(_entry, "overhead", table="Overhead, on a model that costs almost nothing")
_sampler = partial(_entry, "sampling", sampler, table="Sampling alone")
_other = partial(_entry, "models", table="Other models")

# Neighbours share their processes where they can, which saves loading.
ROWS = {
    "greedy": _entry("peers", one_stream, "greedy", GREEDY),
    "sampled": _entry("peers", one_stream, "top-k 40 with top-p", TOP_K),
    "prompt": _entry("peers", long_prompt),
    "gbnf": _entry("peers", json_beside_peers, chats=True),
    "records": _entry("peers", records, chats=True),
    "edit": _entry("peers", speculation, "Editing a passage", texts.EDIT, 80, _EDIT_TARGETS, chats=True),
    "streams": _entry("peers", eight_streams),
    "lag": _entry("peers", lag),
    "memory": _entry("peers", memory),
    "prose": _entry("engine", speculation, "Free prose", texts.PROSE, 64, [Target(0.95, BARE)], chats=True),
    "addon": _entry("engine", addon_loop),
    "cancel": _entry("engine", cancel),
    "cached": _entry("engine", cached_prompt),
    "gap": _entry("engine", gap),
    "portable": _entry("engine", portable, needs=PORTABLE),
    "gbnf-greedy": _constraint("`json.gbnf`, greedy", texts.JSON, GREEDY),
    "gbnf-sampled": _constraint("`json.gbnf`, top-k 40", texts.JSON, TOP_K),
    "gbnf-prose-greedy": _constraint("`json.gbnf` when asked for prose, greedy", texts.PROSE, GREEDY),
    "gbnf-prose-sampled": _constraint("`json.gbnf` when asked for prose, top-k 40", texts.PROSE, TOP_K),
    "schema": _constraint("A record of 8 fields by schema", texts.RECORD, GREEDY, True),
    "churn-cost": _overhead(churn, "late cost against early", "slowdown", "times", 1.1),
    "churn-memory": _overhead(churn, "growth of memory", "MB", "MB", 5),
    "more-requests": _overhead(more_requests),
    "longer-prompt": _overhead(longer_prompt),
    "more-texts": _overhead(more_texts),
    **{
        f"{key}-{size // 1000}k": _sampler(name, sampling, size)
        for size in (49_000, 150_000)
        for key, name, sampling in (
            ("argmax", "Greedy", GREEDY),
            ("top-k", "Top-k 40 with top-p", TOP_K),
            ("top-p", "Top-p alone on a flat row", TOP_P),
        )
    },
    "embed": _other(embedding),
    "rwkv": _other(rwkv, needs=RWKV),
}
