"""The answers that canitoolcall has collected, read with the nearest template that llama.cpp has."""

import functools
import json
import random
from importlib import resources
from pathlib import Path

import pytest
from format_support import calls_of, format_of, pieces, read

TEMPLATES = {
    "deepseek-ai/DeepSeek-V3-0324": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai/DeepSeek-V3.1": "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai/DeepSeek-V3.2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai/DeepSeek-V4-": "deepseek-ai-DeepSeek-V4",
    "google/gemma-4": "google-gemma-4-31B-it",
    "zai-org/GLM-4.5": "GLM-4.6",
    "zai-org/GLM-": "GLM-4.7-Flash",
    "openai/gpt-oss": "openai-gpt-oss-120b",
    "moonshotai/Kimi-K2-": "Kimi-K2-Instruct",
    "moonshotai/Kimi-K2.": "Kimi-K2-Thinking",
    "moonshotai/Kimi-K3": "Kimi-K3",
    "meta-llama/Llama-3": "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai/Mistral-7B": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai/Mistral-Small-3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai/Devstral": "unsloth-mistral-Devstral-Small-2507",
    "mistralai/M": "mistralai-Ministral-3-14B-Reasoning-2512",
    "Qwen/Qwen3-Coder": "Qwen3-Coder",
    "Qwen/Qwen3-": "Qwen-Qwen3-0.6B",
    "Qwen/Qwen3.": "Qwen3.5-4B",
}
NO_TEMPLATE = ("deepseek-ai/DeepSeek-V4.1", "meta-llama/Llama-4")
# Their own templates open the reasoning, and the nearest ones do not.
OPENED = ("moonshotai/Kimi-K2.6", "Qwen/Qwen3-4B-Thinking")
# llama.cpp's parser, given each of these whole, fails too. Most break the template's own layout.
KNOWN_FAILURES = json.loads(Path(__file__).with_name("known_failures.json").read_text("utf-8"))

FAMILIES = {
    folder.name: [
        json.loads(line)
        for file in sorted(folder.iterdir(), key=str)
        if file.name.endswith(".jsonl")
        for line in file.read_bytes().splitlines()
    ]
    for folder in sorted((resources.files("canitoolcall") / "_data/fixtures").iterdir(), key=str)
    if folder.is_dir()
}


@functools.cache
def format_for(template, tools, thinks):
    return format_of(
        template, tools=json.loads(tools), variables={"enable_thinking": thinks, "thinking": thinks}
    )


def message_of(case):
    model, prompt = case["models"][0], case.get("generation_prompt") or ""
    template = next(name for prefix, name in TEMPLATES.items() if model.startswith(prefix))
    thinks = case.get("thinking") is not False and not prompt.rstrip().endswith("</think>")
    format = format_for(template, json.dumps(case["tools"]), thinks)
    text = ("<think>" if thinks and model.startswith(OPENED) else "") + case["raw_output"]
    text = text if format.spells("<|python_tag|>") else text.replace("<|python_tag|>", "")
    seeded = random.Random(0)
    whole, *others = (
        read(format, pieces(text), runs, "truncated" in case["tags"])
        for runs in (None, lambda: 1, lambda: seeded.randint(1, 9))
    )
    assert others == [whole, whole]
    return whole


def passes(case):
    """By canitoolcall's soft rule, which ignores the whitespace around content and reasoning."""
    message = message_of(case)
    if "expected_error" in case:
        return not message.calls
    wanted = case["expected"]
    return (message.content.strip(), message.reasoning, calls_of(message)) == (
        (wanted.get("content") or "").strip(),
        (wanted.get("reasoning_content") or "").strip(),
        [(call["name"], call["arguments"]) for call in wanted["tool_calls"]],
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_recorded_answers_are_read_whole_by_token_and_in_runs(family):
    cases = [case for case in FAMILIES[family] if not case["models"][0].startswith(NO_TEMPLATE)]
    assert len(cases) > 20
    failed = {case["id"].partition("/")[2] for case in cases if not passes(case)}
    assert failed == set(KNOWN_FAILURES[family])
