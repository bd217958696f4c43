"""Every row: its workload, who runs it, and its targets. A new row is a function and an entry in ROWS."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download

import llamaaddon
from benchmarks import conversations, families, gpu, speculation, texts
from benchmarks.environments import (
    BARE,
    BINDINGS,
    LLAMA_STREAMING,
    MTMD,
    ONNX,
    OUR_SERVER,
    OURS,
    PEERS,
    PYTHON,
    ROOT,
    work_folder,
)
from benchmarks.measuring import FASTEST_PEER, Contender, Row, Target
from benchmarks.processes import Message, Setup
from benchmarks.workload import DEFAULT_SAMPLING, GREEDY, TOP_K, Workload, field, generate, rate
from llamaaddon.models import DEFAULT_MODEL
from llamaaddon.models.side_files import find_projector

_THEIR_KERNELS = "with llama.cpp's kernels"
_DEPTH = 3584
_DRAFTS = "Drafts"
_CACHE, _TALKS, _FAMILIES = "The cache", "Long conversations", "Today's shapes and types"
_EMBEDDER, _ONNX_EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_ROUTES = {
    "openai": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "ollama": "/api/chat",
}
_VISION_MODEL = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"


def one_stream(w: Workload, name: str, sampling: Message) -> Row:
    job = generate([w.short()], w.count(64), sampling)
    targets = [Target(w.gains.stream, BARE), Target(1, FASTEST_PEER)]
    title = f"One stream of {job['tokens']} tokens, {name}"
    return Row(title, "tokens/s", rate("tokens"), w.each([OURS, BARE, *PEERS], job), targets)


def long_prompt(w: Workload) -> Row:
    length = w.count(256 if w.is_large else 512)
    contenders = w.each([OURS, BARE, *PEERS], generate([w.prompt(texts.PASSAGE, length)], 1))
    targets = [Target(w.gains.prompt, BARE), Target(1, FASTEST_PEER)]
    title = f"{length}-token prompt"
    return Row(title, "tokens/s", lambda answer: length / answer["seconds"], contenders, targets)


def json_grammar(w: Workload) -> Row:
    grammar = (ROOT / "examples/json.gbnf").read_text("utf-8")
    contenders = w.each([OURS, *PEERS], generate([w.chat(texts.JSON)], w.count(64), grammar=grammar))
    return Row("`json.gbnf`, greedy", "tokens/s", rate("tokens"), contenders, [Target(1.15, FASTEST_PEER)])


def records(w: Workload) -> Row:
    def records_a_second(answer: Message) -> float:
        if list(json.loads(answer["text"])) != texts.RECORD_SCHEMA["required"]:
            raise ValueError(f"this is not the record that was asked for: {answer['text']}")
        return float(1 / answer["seconds"])

    contenders = w.each([OURS, *PEERS], generate([w.chat(texts.RECORD)], 400, schema=texts.RECORD_SCHEMA))
    title = "Records of 8 fields by JSON Schema"
    return Row(title, "records/s", records_a_second, contenders, [Target(1.5, FASTEST_PEER)])


def copying(w: Workload, title: str, message: str) -> Row:
    """Our answer runs to its end, or to 160 tokens, and the others write as many. Peers draft too."""
    job = generate([w.chat(message)], w.count(160), may_end=True, seed=None)
    contenders = w.each([OURS, BARE, *PEERS], job, speculate=True)
    contenders[speculation.NO_DRAFTS] = Contender(w.setup(), job)
    contenders["default sampling"] = Contender(contenders[OURS].setup, job | {"sampling": DEFAULT_SAMPLING})
    targets = [Target(3.5, BARE), Target(1, FASTEST_PEER)]
    return Row(title, "tokens/s", rate("tokens"), contenders, targets, follow=True)


def _eight_at_once(w: Workload, subjects: list[str]) -> dict[str, Contender]:
    job = generate([w.short(number) for number in range(8)], w.count(32))
    return w.each(subjects, job, sequences=8, context_size=512)


def eight_streams(w: Workload) -> Row:
    batching_peers = [peer for peer in PEERS if peer != PYTHON]
    contenders = _eight_at_once(w, [OURS, BARE, *batching_peers])
    targets = [Target(w.gains.streams, BARE), Target(1.05, FASTEST_PEER)]
    title = f"8 streams of {w.count(32)} tokens, in total"
    return Row(title, "tokens/s", rate("tokens"), contenders, targets)


def eight_clients(w: Workload) -> Row:
    """`llamaaddon serve` against the Engine called directly, and against llama-server."""
    contenders = _eight_at_once(w, [OUR_SERVER, OURS, LLAMA_STREAMING])
    targets = [Target(0.9, OURS), Target(3, LLAMA_STREAMING)]
    title = f"8 streaming clients of {w.count(32)} tokens, in total"
    return Row(title, "tokens/s", rate("tokens"), contenders, targets)


def protocol(w: Workload, route: str, clients: int) -> Row:
    job = {"do": "chat", "route": route, "messages": texts.OPENINGS[:clients], "sampling": GREEDY}
    job["tokens"] = w.count(64)
    contenders = w.each([OUR_SERVER, OURS], job, sequences=clients, context_size=512)
    title = f"`{route}`, {clients} × {job['tokens']} streamed tokens, in total"
    return Row(title, "tokens/s", rate("tokens"), contenders, [Target(0.9, OURS)])


def replicas(w: Workload) -> Row:
    messages = [f"{number}. {text}" for number in (1, 2) for text in texts.OPENINGS[:8]]
    job = {"do": "chat", "route": _ROUTES["openai"], "messages": messages, "sampling": GREEDY}
    job["tokens"] = w.count(64)
    setup = partial(w.setup, OUR_SERVER, threads=1, sequences=8, context_size=512)
    contenders = {
        "two replicas": Contender(setup(tuning=(("replicas", 2),)), job),
        "two servers": Contender(setup(tuning=(("servers", 2),)), job),
    }
    title = f"16 streaming clients of {job['tokens']} tokens on two replicas of one thread, in total"
    return Row(
        title, "tokens/s", rate("tokens"), contenders, [Target(0.85, "two servers")], rounds_per_process=6
    )


def workers(w: Workload) -> Row:
    """They take turns, and have llama.cpp's kernels, so the ratio is what the protocol and the relay cost."""
    job, setup = generate([w.short()], w.count(64)), partial(w.setup, threads=1, kernels="llama.cpp")
    contenders = {
        "two workers": Contender(setup(tuning=(("workers", 2),)), job),
        "one process": Contender(setup(), job),
    }
    title = "One stream over two RPC workers on loopback, with one thread and llama.cpp's kernels"
    return Row(title, "tokens/s", rate("tokens"), contenders, [Target(0.8, "one process")])


def lag(w: Workload) -> Row:
    threads = max(min(w.threads, llamaaddon.getMathCores() - 1), 1)
    contenders = w.each([OURS], generate([w.short()], w.count(64), TOP_K, do="lag"), threads=threads)
    title = "Event-loop lag with one core left free, 99th percentile"
    return Row(title, "ms", field("ms"), contenders, [Target(2, at_most=True)])


def memory(w: Workload) -> Row:
    job = generate([w.short()], w.count(16), TOP_K)
    contenders = w.each([OURS, BARE, *BINDINGS], job, reserved_for="memory")
    contenders[_THEIR_KERNELS] = Contender(w.setup(kernels="llama.cpp"), job)
    targets = [Target(60, BARE, at_most=True, difference=True), Target(1.05, _THEIR_KERNELS, at_most=True)]
    return Row("Peak memory, one stream", "MB", field("peak_MB"), contenders, targets)


def deep_prompt(w: Workload) -> Row:
    depth, length = w.count(_DEPTH), w.count(512)
    job = generate([w.prompt(texts.PASSAGE, depth + length)], 1, depth=depth)
    contenders = w.each([OURS, BARE], job, context_size=_DEPTH + 768)
    title = f"{length} prompt tokens at depth {depth:,}"
    return Row(title, "tokens/s", lambda answer: length / answer["seconds"], contenders, [Target(4, BARE)])


def deep_stream(w: Workload) -> Row:
    depth = w.count(_DEPTH)
    job = generate([w.prompt(texts.PASSAGE, depth + 1)], w.count(64), depth=depth)
    contenders = w.each([OURS, BARE], job, context_size=_DEPTH + 768)
    return Row(f"One stream at depth {depth:,}", "tokens/s", rate("tokens"), contenders, [Target(2.5, BARE)])


def embedding(w: Workload) -> Row:
    sentences = texts.sentences(w.count(256), 20, 80)
    job = {"do": "embed", "texts": sentences, "tokenizer": hf_hub_download(_ONNX_EMBEDDER, "tokenizer.json")}
    setup = Setup(OURS, llamaaddon.resolve_model(_EMBEDDER), w.threads, context_size=None)
    contenders = {OURS: Contender(setup, job)}
    targets = []
    for precision, file, bound in (("FP32", "model", 2), ("int8", "model_quantized", 1)):
        exported = Path(hf_hub_download(_ONNX_EMBEDDER, f"onnx/{file}.onnx"))
        contenders[f"{ONNX} at {precision}"] = Contender(Setup(ONNX, exported, w.threads), job)
        targets.append(Target(bound, f"{ONNX} at {precision}"))
    title = f"Embedding {len(sentences)} texts of 20 to 80 words with all-MiniLM-L6-v2, ours at 8 bits"
    return Row(title, "texts/s", rate("texts"), contenders, targets)


def picture(w: Workload) -> Row:
    """Against mtmd's own helper, on the same files and threads."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (1024, 256), "white")
    ImageDraw.Draw(image).text((200, 30), "HOTEL", "black", font_size=180)
    image.save(file := work_folder() / "word.png")
    model = llamaaddon.resolve_model(_VISION_MODEL)
    job = {"do": "look", "picture": str(file), "question": texts.PICTURE, "prompt": texts.PICTURE_PROMPT}
    job["projector"] = str(find_projector(_VISION_MODEL, model))
    contenders = w.each([MTMD, OURS], job, model=model)
    title = "SmolVLM-256M Q8_0, first token after a picture of 5 tiles"
    return Row(title, "ms", field("seconds", 1000), contenders, [Target(2, OURS)])


class Entry(NamedTuple):
    group: str
    build: Callable[[Workload], Row]
    chats: bool = False  # needs trained weights and a chat template
    table: str | None = None  # of a row that does not use the chosen model


# Neighbours share their processes where they can, which saves loading.
ROWS = {
    "greedy": Entry("peers", partial(one_stream, name="greedy", sampling=GREEDY)),
    "sampled": Entry("peers", partial(one_stream, name="top-k 40 with top-p", sampling=TOP_K)),
    "prompt": Entry("peers", long_prompt),
    "gbnf": Entry("peers", json_grammar, chats=True),
    "records": Entry("peers", records, chats=True),
    "edit": Entry("peers", partial(copying, title="Repeating a passage", message=texts.EDIT), chats=True),
    "code": Entry("peers", partial(copying, title="Editing a source file", message=texts.CODE), chats=True),
    "streams": Entry("peers", eight_streams),
    "lag": Entry("peers", lag),
    "memory": Entry("peers", memory),
    "prose": Entry("speculation", speculation.prose, chats=True),
    "repeating": Entry("drafts", speculation.repeating, table=_DRAFTS),
    "head": Entry("drafts", speculation.good_head, table=_DRAFTS),
    "wrong-head": Entry("drafts", speculation.wrong_head, table=_DRAFTS),
    **{
        f"draft-{name}": Entry(
            "drafts", partial(speculation.draft_model, title=title, message=text), table=_DRAFTS
        )
        for name, title, text in [("prose", "Free prose", texts.PROSE), ("code", "New code", texts.PROGRAM)]
    },
    "clients": Entry("server", eight_clients),
    **{
        f"{name}:{clients}": Entry("server", partial(protocol, route=route, clients=clients), chats=True)
        for clients in (1, 8)
        for name, route in _ROUTES.items()
    },
    "workers": Entry("replicas", workers),
    "replicas:16": Entry("replicas", replicas, chats=True),
    "replicas:users": Entry(
        "replicas", partial(conversations.reread, model="tiny-plain", work="users", replicas=2), table=_CACHE
    ),
    "deep-prompt": Entry("depth", deep_prompt),
    "deep-stream": Entry("depth", deep_stream),
    **{
        f"{work}:{model}": Entry("cache", partial(conversations.reread, model=model, work=work), table=_CACHE)
        for model in ("tiny-plain", "tiny-hybrid", "tiny-window")
        for work in ("users", "agent", "edits")
    },
    "parked": Entry("cache", conversations.parked, table=_CACHE),
    "crowded": Entry("cache", conversations.crowded, table=_CACHE),
    **{
        f"{work}:{name}": Entry(
            "conversations", partial(conversations.replay, model=model, work=work), table=_TALKS
        )
        for name, model in {"smollm2": DEFAULT_MODEL, "qwen3.5-0.8b": "qwen3.5-0.8b"}.items()
        for work in conversations.WORKS
    },
    **{
        f"{work}:{name}": Entry("kernels", partial(families.row, family=family, work=work), table=_FAMILIES)
        for name, family in families.FAMILIES.items()
        for work in family.gains
    },
    **{name: Entry("gpu", partial(gpu.row, load=load), table="On a GPU") for name, load in gpu.LOADS.items()},
    "embed": Entry("models", embedding, table="Other models"),
    "image": Entry("models", picture, table="Other models"),
}
