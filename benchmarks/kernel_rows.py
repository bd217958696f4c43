"""Rows for the kernels beyond short prompts: long conversations, a busy machine, and encoders."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from huggingface_hub import hf_hub_download

import llamaaddon
from benchmarks import texts
from benchmarks.environments import BARE, ONNX, OURS
from benchmarks.measuring import Contender, Row, Target
from benchmarks.processes import Setup
from benchmarks.workload import THEIR_KERNELS, Workload, field, generate, load_vocabulary, rate

_EMBEDDER, _ONNX_EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
_DEPTH = 3584


def opening(w: Workload) -> Row:
    contenders = w.each([OURS], {"do": "reopen"})
    contenders[THEIR_KERNELS] = Contender(w.setup(kernels="llama.cpp"), {"do": "reopen"})
    target = Target(1, THEIR_KERNELS, at_most=True, difference=True)
    return Row("Opening a cached model", "s", field("seconds"), contenders, [target])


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


def beside_idle_sequences(w: Workload) -> Row:
    length = w.count(3000)
    idle = [w.prompt(f"{opening} {texts.PASSAGE}", length) for opening in texts.OPENINGS[1:]]
    job, setup = generate([w.short()], w.count(64), cached=True), w.setup(sequences=8, context_size=4096)
    contenders = {
        OURS: Contender(replace(setup, reserved_for="idle"), job | {"idle": idle}),
        "in an empty cache": Contender(setup, job),
    }
    title = f"One short stream while seven idle sequences hold {length:,} tokens each"
    return Row(title, "tokens/s", rate("tokens"), contenders, [Target(0.9, "in an empty cache")])


def default_threads(w: Workload, crowded: bool) -> Row:
    cores = llamaaddon.getMathCores()
    job, fixed = generate([w.short()], w.count(128), busy=cores * crowded), 1 if crowded else cores
    other = f"`threads={fixed}`"
    contenders = w.each([OURS], job, threads=None) | {other: Contender(w.setup(threads=fixed), job)}
    title = (
        f"Default threads beside {cores} busy processes" if crowded else "Default threads on an idle machine"
    )
    return Row(title, "tokens/s", rate("tokens"), contenders, [Target(0.85 if crowded else 0.98, other)])


def two_engines(w: Workload) -> Row:
    job, setup = generate([w.short()], w.count(128)), w.setup(threads=None)
    contenders = {
        "two": Contender(replace(setup, reserved_for="together"), job | {"do": "together"}),
        "one alone": Contender(setup, job),
    }
    title = "Two busy Engines in one process, in total"
    return Row(title, "tokens/s", rate("tokens"), contenders, [Target(0.85, "one alone")])


def embedding(w: Workload) -> Row:
    path = llamaaddon.resolve_model(_EMBEDDER)
    model, sentences = load_vocabulary(path), texts.sentences(w.count(256), 20, 80)
    prompts = [[model.tokenBos(), *model.tokenize(text).tolist(), model.sepToken()] for text in sentences]
    tokenizer = hf_hub_download(_ONNX_EMBEDDER, "tokenizer.json")
    job = {"do": "embed", "texts": sentences, "prompts": prompts, "tokenizer": tokenizer}
    setup = Setup(OURS, path, w.threads, context_size=None, embeds=True)
    contenders = {subject: Contender(replace(setup, subject=subject), job) for subject in (OURS, BARE)}
    targets = []
    for precision, file, bound in (("FP32", "model", 2), ("int8", "model_quantized", 1)):
        exported = Path(hf_hub_download(_ONNX_EMBEDDER, f"onnx/{file}.onnx"))
        contenders[f"{ONNX} at {precision}"] = Contender(replace(setup, subject=ONNX, model=exported), job)
        targets.append(Target(bound, f"{ONNX} at {precision}"))
    title = f"Embedding {len(sentences)} texts of 20 to 80 words with all-MiniLM-L6-v2, ours at 8 bits"
    return Row(title, "texts/s", rate("texts"), contenders, targets)


def embedding_calls(w: Workload) -> Row:
    job = {"do": "embed", "texts": texts.sentences(w.count(256), 20, 80)}
    setup = Setup(OURS, llamaaddon.resolve_model(_EMBEDDER), w.threads, context_size=None, embeds=True)
    contenders = {
        "a call each": Contender(setup, job | {"one_by_one": True}),
        "one call": Contender(setup, job),
    }
    return Row(
        "The same texts in concurrent calls", "texts/s", rate("texts"), contenders, [Target(0.8, "one call")]
    )


def ranking(w: Workload) -> Row:
    job = {
        "do": "rank",
        "query": "When does the library open?",
        "texts": texts.sentences(w.count(64), 20, 80),
    }
    setup = Setup(OURS, llamaaddon.resolve_model(_RERANKER), w.threads, context_size=None, embeds=True)
    contenders = {
        OURS: Contender(setup, job),
        THEIR_KERNELS: Contender(replace(setup, kernels="llama.cpp"), job),
    }
    title = f"Ranking {len(job['texts'])} such texts with ms-marco-MiniLM-L6-v2"
    return Row(title, "texts/s", rate("texts"), contenders, [Target(1, THEIR_KERNELS)])
