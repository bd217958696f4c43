"""Rows for drafts: on a hybrid, from its own head, and from a draft model."""

from __future__ import annotations

from benchmarks import texts
from benchmarks.environments import BARE, LLAMA_SERVER, OURS
from benchmarks.measuring import Contender, Row, Target
from benchmarks.workload import DEFAULT_SAMPLING, Workload, generate, rate

NO_DRAFTS = "`speculate=False`"
_LARGE, _SMALL = "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M", "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(w: Workload) -> Row:
    """What speculation costs where the prompt offers nothing to draft."""
    job = generate([w.chat(texts.PROSE)], w.count(64), seed=None)
    contenders = w.each([OURS], job, speculate=True) | {NO_DRAFTS: Contender(w.setup(), job)}
    return Row("Free prose", "tokens/s", rate("tokens"), contenders, [Target(0.98, NO_DRAFTS)])


def _on_a_hybrid(w: Workload, title: str, targets: list[Target], has_head: bool = False) -> Row:
    job = generate([w.short()], w.count(128), seed=None)
    subjects = [OURS, *(target.against for target in targets if target.against in (BARE, LLAMA_SERVER))]
    contenders = w.each(subjects, job, speculate=True, has_head=has_head)
    contenders[NO_DRAFTS] = Contender(w.setup(), job)
    return Row(f"{title}, {w.label}", "tokens/s", rate("tokens"), contenders, targets)


def repeating(w: Workload) -> Row:
    return _on_a_hybrid(w.on("qwen3.5-4b+loop"), "Repeating itself", [Target(3, BARE)])


def good_head(w: Workload) -> Row:
    targets = [Target(2.5, BARE), Target(1.5, LLAMA_SERVER)]
    return _on_a_hybrid(w.on("qwen3.5-4b+head"), "A head that is right 80% of the time", targets, True)


def wrong_head(w: Workload) -> Row:
    return _on_a_hybrid(w.on("qwen3.5-4b+wrong-head"), "Every draft wrong", [Target(0.97, NO_DRAFTS)], True)


def draft_model(w: Workload, title: str, message: str) -> Row:
    w, small = w.on(_LARGE), w.on(_SMALL)
    job = generate([w.chat(message)], w.count(128), seed=None)
    drafting = w.setup(speculate=True, draft=small.path)
    contenders = {OURS: Contender(drafting, job), **w.each([BARE], job), NO_DRAFTS: Contender(w.setup(), job)}
    contenders["default sampling"] = Contender(drafting, job | {"sampling": DEFAULT_SAMPLING})
    return Row(
        f"{title}, {w.label} with the 135M", "tokens/s", rate("tokens"), contenders, [Target(2.2, BARE)]
    )
