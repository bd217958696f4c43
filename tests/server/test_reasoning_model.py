"""SmolLM3-3B, a trained model that reasons and has a format of its own for calls."""

import itertools
import json
from pathlib import Path

import pytest
from chat.vocabularies import reference
from huggingface_hub import hf_hub_download
from pydantic import BaseModel

import llamaaddon
from llamaaddon.engine._agent import Agent
from server.serving import KEY, client_of, in_a_thread

pytestmark = pytest.mark.slow

REPOSITORY = "HuggingFaceTB/SmolLM3-3B"
BRIEF = {"role": "system", "content": "Be brief."}  # the template's own takes 200 tokens
SUM = "What is 17 + 26? Give only the number."
TASK = [BRIEF, {"role": "user", "content": "Read the file order.txt, and tell me what was ordered."}]
FILES = {
    "order.txt": "This file has moved. Call read_file again with the name order-4711.txt.",
    "order-4711.txt": "Maria ordered one teapot, which arrives on Monday.",
}
PARAMETERS = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "read_file", "description": "Read a text file.", "parameters": PARAMETERS},
    }
]

# When it thinks, the model loses its way in about half of its samples, which differ from one CPU to the next.
BOTH_WAYS = pytest.mark.parametrize("thinks", [True, False], ids=["default", "direct"])
SEEDS = range(8)
REPEATED = {"temperature": 0, "seed": 0}  # later turns need a seed to repeat


class Sum(BaseModel):
    total: int


def read_file(name: str) -> str:
    """Read a text file."""
    return FILES[name]


@pytest.fixture(scope="module")
def template():
    """The model's own, with a fixed date so that its answers are the same on every day."""
    source = Path(hf_hub_download(REPOSITORY, "chat_template.jinja")).read_text("utf-8")
    return source.replace("strftime_now(", "(").replace("%d %B %Y", "08 July 2025")


@pytest.fixture(scope="module")
def llm(template):
    return llamaaddon.Engine(f"hf:{REPOSITORY}:Q4_K_M", context_size=4096, chat_template=template)


@pytest.fixture(scope="module", autouse=True)
def served(llm):
    """A client of a server that opens the Engine, and closes it."""
    app = llamaaddon.server.create_app({"smol": llm}, api_key=KEY)
    with in_a_thread(app) as address, client_of(address) as client:
        yield client


def is_finished(messages, sizes, thinks):
    """`sizes` has each step's prompt tokens, and how many of them were cached."""
    assert all(cached >= last for (last, _), (_, cached) in itertools.pairwise(sizes))
    assert ("reasoning_content" in messages[2]) == thinks
    calls = [[one["function"] for one in each["tool_calls"]] for each in messages if each.get("tool_calls")]
    names = [[json.loads(one["arguments"]).get("name") for one in step] for step in calls]
    answer = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
    return names == [[name] for name in FILES] and "teapot" in (answer or "").lower()


async def test_reasoning_ends_by_itself(llm):
    reply = await llm.chat("Say hello.", temperature=0, max_tokens=600)
    assert reply.reasoning.strip() and "hello" in reply.text.lower() and reply.finish_reason == "stop"
    assert "think>" not in reply.reasoning + reply.text


@pytest.mark.parametrize("budget", [7, 12, 20, 100])
async def test_an_answer_follows_a_budget(llm, budget):
    reply = await llm.chat(SUM, reasoning=budget, temperature=0, max_tokens=budget + 250)
    assert reply.reasoning and "43" in reply.text and "<" not in reply.text
    assert len(llm.model.tokenize(reply.reasoning)) <= budget


async def test_a_schema_binds_what_follows_the_reasoning(llm):
    reply = await llm.chat(SUM, schema=Sum, reasoning=30, temperature=0)
    assert reply.reasoning.startswith("Okay") and reply.value == Sum(total=43)


async def test_the_first_prompt_with_tools_is_the_templates_own(llm, template):
    assert (await llm.render(TASK, tools=TOOLS)).text == reference(template)(messages=TASK, tools=TOOLS)


@BOTH_WAYS
async def test_run_makes_two_calls_in_turn_and_answers(llm, monkeypatch, thinks):
    usages, take = [], Agent.take
    monkeypatch.setattr(Agent, "take", lambda self, reply: usages.append(reply.usage) or take(self, reply))
    for options in [{"seed": seed} for seed in SEEDS] if thinks else [{"reasoning": False, **REPEATED}]:
        usages.clear()
        done = await llm.run(TASK, tools=[read_file], max_steps=3, max_tokens=800, **options)
        if is_finished(done.messages, [(each.prompt_tokens, each.cached_tokens) for each in usages], thinks):
            return
    pytest.fail(f"it never finished: {done.messages}")


@BOTH_WAYS
def test_and_so_does_a_client_of_the_server(served, thinks):
    def finishes(**options):
        messages, sizes = [*TASK], []
        while len(sizes) < 3 and messages[-1]["role"] != "assistant":
            reply = served.chat.completions.create(
                messages=messages, model="smol", tools=TOOLS, max_tokens=800, timeout=1200, **options
            )
            sizes.append((reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens))
            messages.append({"content": None} | reply.choices[0].message.model_dump(exclude_none=True))
            for call in reply.choices[0].message.tool_calls or ():
                result = FILES.get(json.loads(call.function.arguments).get("name"), "There is no such file.")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return is_finished(messages, sizes, thinks)

    if thinks:
        assert any(finishes(seed=seed) for seed in SEEDS)
    else:
        assert finishes(reasoning_effort="none", **REPEATED)
