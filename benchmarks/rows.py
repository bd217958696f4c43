"""Every row of the table: its workload, who runs it, and its targets."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import llamaaddon
from benchmarks import (
    feature_rows,
    image_rows,
    kernel_rows,
    random_models,
    rwkv_rows,
    server_rows,
    speculation_rows,
    texts,
)
from benchmarks.environments import (
    BARE,
    BINDINGS,
    FORK,
    LLAMA_SERVER,
    NODE,
    OUR_IMAGES,
    OUR_SAMPLER,
    OUR_SERVER,
    OURS,
    PEERS,
    PORTABLE,
    ROOT,
    RWKV,
    XLLAMACPP,
)
from benchmarks.measuring import FASTEST_PEER, Contender, Row, Target
from benchmarks.processes import Message, Setup
from benchmarks.workload import GREEDY, THEIR_KERNELS, TOP_K, TOP_P, Workload, field, generate, rate


def _json_grammar() -> str:
    return (ROOT / "examples/json.gbnf").read_text("utf-8")


def one_stream(w: Workload, name: str, sampling: Message) -> Row:
    job = generate([w.short()], w.count(64), sampling)
    targets = [Target(w.gains.stream, BARE), Target(1, FASTEST_PEER)]
    title = f"One stream of {job['tokens']} tokens, {name}"
    return Row(title, "tokens/s", rate("tokens"), w.each([OURS, BARE, *PEERS], job), targets)


def long_prompt(w: Workload) -> Row:
    length = w.count(256 if w.is_large else 512)
    contenders = w.each([OURS, BARE, *PEERS], generate([w.prompt(texts.PASSAGE, length)], 1))
    title = f"{length}-token prompt"
    return Row(
        title,
        "tokens/s",
        lambda answer: length / answer["seconds"],
        contenders,
        [Target(w.gains.prompt, BARE), Target(1, FASTEST_PEER)],
    )


def json_beside_peers(w: Workload) -> Row:
    job = generate([w.chat(texts.JSON)], w.count(64), grammar=_json_grammar())
    contenders = w.each([OURS, *PEERS], job)
    return Row("`json.gbnf`, greedy", "tokens/s", rate("tokens"), contenders, [Target(1.15, FASTEST_PEER)])


def records(w: Workload) -> Row:
    def records_a_second(answer: Message) -> float:
        if list(json.loads(answer["text"])) != texts.RECORD_SCHEMA["required"]:
            raise ValueError(f"this is not the record that was asked for: {answer['text']}")
        return float(1 / answer["seconds"])

    contenders = w.each([OURS, *PEERS], generate([w.chat(texts.RECORD)], 400, schema=texts.RECORD_SCHEMA))
    return Row(
        "Records of 8 fields by JSON Schema",
        "records/s",
        records_a_second,
        contenders,
        [Target(1.5, FASTEST_PEER)],
    )


def eight_streams(w: Workload) -> Row:
    job = generate([w.short(number) for number in range(8)], w.count(32))
    contenders = w.each([OURS, BARE, LLAMA_SERVER, NODE, XLLAMACPP, FORK], job, sequences=8, context_size=512)
    targets = [Target(w.gains.streams, BARE), Target(1.05, FASTEST_PEER)]
    return Row(
        f"8 streams of {job['tokens']} tokens, in total", "tokens/s", rate("tokens"), contenders, targets
    )


def lag(w: Workload) -> Row:
    threads = max(min(w.threads, llamaaddon.getMathCores() - 1), 1)
    contenders = w.each([OURS], generate([w.short()], w.count(64), TOP_K, do="lag"), threads=threads)
    title = "Event-loop lag with one core left free, 99th percentile"
    return Row(title, "ms", field("ms"), contenders, [Target(2, at_most=True)])


def memory(w: Workload) -> Row:
    job = generate([w.short()], w.count(16), TOP_K)
    contenders = w.each([OURS, BARE, *BINDINGS], job, reserved_for="memory")
    contenders[THEIR_KERNELS] = Contender(w.setup(kernels="llama.cpp"), job)
    targets = [Target(60, BARE, at_most=True, difference=True), Target(1.05, THEIR_KERNELS, at_most=True)]
    return Row("Peak memory, one stream", "MB", field("peak_MB"), contenders, targets)


def addon_loop(w: Workload) -> Row:
    job = generate([w.short()], w.count(64))
    contenders = w.each([OURS], job | {"do": "addon_loop"}) | w.each([BARE], job)
    title = "Awaited `decodeBatch` and `sampleToken`"
    return Row(title, "tokens/s", rate("tokens"), contenders, [Target(0.97, BARE)])


def between(w: Workload) -> Row:
    job = generate([w.short()], w.count(128), TOP_K, do="between")
    title = "Our own time for each streamed token, with sampling"
    return Row(title, "ms", field("ms"), w.each([OURS], job), [Target(0.2, at_most=True)])


def cancel(w: Workload) -> Row:
    job = {"do": "cancel", "prompts": [w.prompt(texts.PASSAGE, 512)], "delays": [0, 0.02, 0.07, 0.15, 0.3]}
    title = "Cancelling a 512-token decode, worst of 5"
    return Row(title, "ms", field("ms"), w.each([OURS], job), [Target(50, at_most=True)])


def cached_prompt(w: Workload) -> Row:
    length = w.count(1000)
    job = generate([w.prompt(texts.PASSAGE, length + 1)], 1)
    contenders = {"cold": Contender(w.setup(), job), "cached": Contender(w.setup(), job | {"cached": True})}
    title = f"First token after {length:,} prompt tokens, cold against cached"
    return Row(title, "ms", field("seconds", 1000), contenders, [Target(20, "cached")])


def gap(w: Workload) -> Row:
    length = w.count(1000)
    job = {"do": "gap", "prompts": [w.short(), w.prompt(texts.PASSAGE, length)], "tokens": 16}
    title = f"Longest gap in a stream while a {length:,}-token prompt arrives"
    return Row(
        title,
        "usual token times",
        field("gaps"),
        w.each([OURS], job, sequences=2),
        [Target(12, at_most=True)],
    )


def portable(w: Workload) -> Row:
    job = generate([w.short()], w.count(64))
    contenders = w.each([PORTABLE, OURS], job)
    title = "Portable build against native, one stream"
    return Row(title, "tokens/s", rate("tokens"), contenders, [Target(0.95, OURS)])


def constrained(w: Workload, name: str, message: str, sampling: Message, by_schema: bool = False) -> Row:
    """The prompt is cached on both sides, so that only generation is compared."""
    job = generate([w.chat(message)], 400 if by_schema else w.count(48), sampling, cached=True)
    constraint = {"schema": texts.RECORD_SCHEMA} if by_schema else {"grammar": _json_grammar()}
    contenders = {OURS: Contender(w.setup(), job | constraint), "unconstrained": Contender(w.setup(), job)}
    targets = [Target(1.3 if by_schema else 0.95, "unconstrained")]
    # Under GBNF the end token takes a step of its own, which the unconstrained run never makes.
    speed = rate("tokens" if by_schema else "with_ends")
    return Row(f"{name}, prompt cached", "tokens/s", speed, contenders, targets, follow=True)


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
    return Row(f"{name}, {size:,} logits", "calls/s", rate("calls"), contenders, targets)


def churn(w: Workload) -> Row:
    job = {"do": "churn", "requests": 5 * w.count(400), "at_once": w.count(200)}
    setup = Setup(OURS, random_models.llama("random-tiny"), 1, sequences=8, context_size=256)
    title = f"{job['requests']:,} requests, {job['at_once']} at once, a third cancelled: growth of memory"
    return Row(title, "MB", field("MB"), {OURS: Contender(setup, job)}, [Target(5, at_most=True)])


class Entry(NamedTuple):
    group: str
    build: Callable[[Workload], Row]
    chats: bool = False  # needs trained weights and a chat template
    needs: str = OURS  # a subject without which the row says nothing
    table: str | None = None  # of a row that does not use the chosen model


def _entry(group: str, build: Callable[..., Row], *arguments: Any, **fields: Any) -> Entry:
    return Entry(group, lambda workload: build(workload, *arguments), **fields)


_copying = partial(_entry, "peers", speculation_rows.copying, chats=True)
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
    "edit": _copying("Repeating a passage", texts.EDIT, 3.5),
    "code": _copying("Editing a source file", texts.CODE, 3.5),
    "quote": _copying("Answering with quotations", texts.QUOTE, 1.5),
    "streams": _entry("peers", eight_streams),
    "lag": _entry("peers", lag),
    "memory": _entry("peers", memory),
    "prose": _entry("engine", speculation_rows.prose, texts.PROSE, chats=True),
    "addon": _entry("engine", addon_loop),
    "between": _entry("engine", between),
    "cancel": _entry("engine", cancel),
    "cached": _entry("engine", cached_prompt),
    "gap": _entry("engine", gap),
    "portable": _entry("engine", portable, needs=PORTABLE),
    "open": _entry("engine", kernel_rows.opening),
    "classify": _entry("features", feature_rows.classifying, chats=True),
    "samples": _entry("features", feature_rows.samples, chats=True),
    "beams": _entry("features", feature_rows.beams, chats=True),
    "top-logprobs": _entry("features", feature_rows.rivals, chats=True),
    "tools": _entry("features", feature_rows.with_tools, chats=True),
    "stored": _entry("features", feature_rows.stored_prompt),
    "long-chat": _entry("features", feature_rows.long_chat, chats=True),
    "clients": _entry("server", server_rows.clients, needs=OUR_SERVER),
    "first-token": _entry("server", server_rows.first_token, needs=LLAMA_SERVER),
    "deep-prompt": _entry("depth", kernel_rows.deep_prompt),
    "deep-stream": _entry("depth", kernel_rows.deep_stream),
    "idle": _entry("depth", kernel_rows.beside_idle_sequences),
    "busy": _entry("threads", kernel_rows.default_threads, True),
    "quiet": _entry("threads", kernel_rows.default_threads, False),
    "together": _entry("threads", kernel_rows.two_engines),
    "gbnf-sampled": _constraint("`json.gbnf`, top-k 40", texts.JSON, TOP_K),
    "gbnf-prose-sampled": _constraint("`json.gbnf` when asked for prose, top-k 40", texts.PROSE, TOP_K),
    "schema": _constraint("A record of 8 fields by schema", texts.RECORD, GREEDY, True),
    "churn-memory": _overhead(churn),
    "crowd-memory": _overhead(server_rows.crowd_memory, needs=OUR_SERVER),
    "crowd-health": _overhead(server_rows.crowd_health, needs=OUR_SERVER),
    **{
        f"{key}-{size // 1000}k": _sampler(name, sampling, size)
        for size in [150_000]
        for key, name, sampling in (
            ("argmax", "Greedy", GREEDY),
            ("top-k", "Top-k 40 with top-p", TOP_K),
            ("top-p", "Top-p alone on a flat row", TOP_P),
        )
    },
    "embed": _other(kernel_rows.embedding),
    "embed-calls": _other(kernel_rows.embedding_calls),
    "rank": _other(kernel_rows.ranking),
    "image": _other(image_rows.first_token, False, needs=OUR_IMAGES),
    "image-again": _other(image_rows.first_token, True, needs=OUR_IMAGES),
    "rwkv": _other(rwkv_rows.generating, "7", needs=RWKV),
    **{f"rwkv-{one}": _other(rwkv_rows.generating, one, needs=RWKV) for one in ("4", "5.0", "5.1", "7a")},
}
