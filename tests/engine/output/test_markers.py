"""A marker counts only where the model means it, and none shows in the text."""

import pytest
from chains import dictating, ids, speaking
from engines import GREEDY
from format_support import TOOLS, templates
from test_replies import ANSWERS, BOTH, PARIS, SUM, calls_of, chat

QWEN, QWEN35, PHI = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "microsoft-Phi-3.5-mini-instruct"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
CALL = f"<tool_call>\n{PARIS}\n</tool_call>"
XML = ANSWERS[QWEN35].partition("\n\n")[2]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def spelling(text):
    """As `dictating`, but what stands between « and » is written byte by byte."""
    parts = text.replace("»", "«").split("«")
    script = [token for n, part in enumerate(parts) for token in (part.encode() if n % 2 else ids(part))]
    upcoming = iter([*script, *ids("<|im_end|>")])
    return GREEDY | {"logits_processor": lambda _, logits: logits.__setitem__(next(upcoming), 1000)}


@pytest.mark.parametrize(
    ("family", "opening", "closing"),
    [
        ("HuggingFaceTB-SmolLM3-3B", "<think>", "\n</think>\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "", "\n</think>\n\n"),
        ("GLM-4.7-Flash", "", "</think>"),
    ],
)
def test_a_budget_closes_the_thought_as_the_template_lays_it_out(chain_path, family, opening, closing):
    with speaking(chain_path, family) as engine:
        result = chat(engine, reasoning=2, **dictating(f"{opening}Hm!"))
    assert (result.tokens, result.reasoning, result.text) == (ids(f"{opening}Hm{closing}!"), "Hm", "!")


@pytest.mark.parametrize("family", ["HuggingFaceTB-SmolLM3-3B", QWEN])
@pytest.mark.parametrize(
    ("options", "written"),
    [({}, "<think>Hm</think>\n</think>\nYes"), ({"reasoning": 2}, "<think>Hm</think>Yes")],
)
def test_a_thought_that_is_closed_twice_leaves_no_tag(chain_path, family, options, written):
    with speaking(chain_path, family) as engine:
        result = chat(engine, **options, **dictating(written))
    assert (result.reasoning, result.text) == ("Hm", "Yes")


@pytest.mark.parametrize("family", ["HuggingFaceTB-SmolLM3-3B", QWEN])
@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("So 4.\n</think>\nYes", "So 4.\n\nYes"),
        ("So.\n</think>\nIt is:\n</think>", "So.\n\nIt is:\n</think>"),
        ("It is `</think>`.", "It is `</think>`."),
        ("As in <think>\nHm\n</think>", "As in <think>\nHm\n</think>"),
    ],
)
def test_nor_does_one_that_runs_on_past_its_budget(chain_path, family, written, text):
    with speaking(chain_path, family) as engine:
        result = chat(engine, reasoning=2, **dictating(f"<think>Hm{written}"))
    assert (result.reasoning, result.text) == ("Hm", text)


@pytest.mark.parametrize(
    ("family", "options", "written", "reasoning", "text"),
    [
        ("HuggingFaceTB-SmolLM3-3B", {}, "<think>Hm</think>Yes", "Hm", "Yes"),
        (QWEN, {}, "<think>Hm", "Hm", ""),
        (QWEN35, {"tools": TOOLS}, "Hm</think>Yes", "Hm", "Yes"),
        ("Qwen-Qwen2.5-7B-Instruct", {}, "Yes", "", "Yes"),
    ],
)
def test_a_token_that_opens_a_turn_ends_the_reply(chain_path, family, options, written, reasoning, text):
    with speaking(chain_path, family) as engine:
        result = chat(engine, **options, **dictating(f"{written}<|im_start|>assistant\nMore"))
        assert (result.reasoning, result.text, result.finish_reason) == (reasoning, text, "stop")
        assert engine.complete("a", **dictating("<|im_start|>More")).text == "More"


@pytest.mark.parametrize(
    ("family", "written"),
    [
        (QWEN, ANSWERS[QWEN]),
        (QWEN35, f"{ANSWERS[QWEN35]}\n{XML}"),
        (QWEN35, f"Hm.{XML}\n{XML}"),
        ("Qwen-Qwen2.5-7B-Instruct", f"{CALL}\n{CALL}\n{CALL}"),
        ("ibm-granite-granite-4.0", f"{CALL}\n{CALL}"),
        (MINISTRAL, f'{ANSWERS[MINISTRAL]}[TOOL_CALLS]get_weather[ARGS]{{"city": "Paris"}}'),
        (PHI, ANSWERS[PHI]),
    ],
    ids=range(7),
)
def test_without_parallel_calls_there_is_one_at_most(chain_path, family, written):
    with speaking(chain_path, family) as engine:
        result = chat(engine, tools=TOOLS, parallel_tool_calls=False, **dictating(written))
    assert (calls_of(result), result.text, result.unfinished_call) == (BOTH[:1], "", None)
    assert result.finish_reason == "tool_calls"


@pytest.mark.parametrize("family", [PHI, "HuggingFaceTB-SmolLM3-3B"])
@pytest.mark.parametrize(
    "start",
    ["<tool_call>[\n  {", "<tool_call> \t\r\n\n\n[", '<tool_call>{"', "<tool_call>\n```\n{"]
    + [f'{start}"name" :"get_weather",\n"arguments"' for start in ("[\n  {\n    ", "{ ", "```json\n[{")],
)
def test_the_fallback_leaves_no_markup_however_it_is_spaced(chain_path, family, start):
    def processor(tokens, logits):
        """Begins as it is told to, and then writes the first call that the grammar lets it."""
        logits[next(script, ord("P"))] += 1000 if len(tokens) < size + len(begun) else 0
        logits[ids('}]"g')] += [400, 300, 200, 100]

    script = iter(begun := ids(f"Sure.\n\n\n{start}"))
    with speaking(chain_path, family) as engine:
        size = len(engine.render("Hi", tools=TOOLS).tokens)
        result = chat(engine, tools=TOOLS, logits_processor=processor, max_tokens=200, **GREEDY)
    assert result.text == "Sure." and (result.tool_calls or result.unfinished_call)


@pytest.mark.parametrize(
    ("family", "opening", "mention", "closing"),
    [
        (QWEN35, "", "<tool_call> block", "\n</think>\n\n"),
        (QWEN35, "", XML, "\n</think>\n\n"),
        ("inclusionai-ling-3.0-flash", "", "<tool_call> block", "</think>"),
        ("deepseek-ai-DeepSeek-V4", "", "<｜DSML｜tool_calls> block", "</think>"),
        (MINISTRAL, "[THINK]", '[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}', "[/THINK]"),
    ],
    ids=range(5),
)
def test_a_call_that_is_mentioned_in_reasoning_is_reasoning(chain_path, family, opening, mention, closing):
    thought = f"I could open a {mention} here, but no."
    with speaking(chain_path, family) as engine:
        for tools in TOOLS, []:
            result = chat(
                engine, tools=tools, reasoning=True, **dictating(f"{opening}{thought}{closing}Hello.")
            )
            assert (result.reasoning, result.text) == (thought, "Hello.")
            assert (result.tool_calls, result.unfinished_call) == ([], None)


def test_a_real_call_needs_no_end_of_the_reasoning_before_it(chain_path):
    with speaking(chain_path, QWEN35) as engine:
        for thought in "Hm.", "A <tool_call> then.", f"Like {XML} but now.":
            result = chat(engine, tools=TOOLS, **dictating(thought + XML))
            assert (result.reasoning, result.text, calls_of(result)) == (thought, "", BOTH[:1])
        cut = chat(
            engine, tools=TOOLS, **dictating(f"Like {XML} but") | {"max_tokens": len(ids(f"Like {XML}"))}
        )
        assert (cut.reasoning, cut.tool_calls) == (f"Like {XML}", [])
    with speaking(chain_path, MINISTRAL) as engine:
        result = chat(engine, tools=TOOLS, **dictating(ANSWERS[MINISTRAL].replace("[/THINK]", "")))
        assert (result.reasoning, calls_of(result)) == ("Hm.", BOTH[:1])


@pytest.mark.parametrize(
    ("source", "opening", "closing"),
    [
        (CHATML.replace("assistant\n", "assistant\n<think>"), "", "</think>"),
        (CHATML.replace("assistant\n", "assistant\n<thought>\n"), "", "\n</thought>\n\n"),
        (None, "<think>\n", "\n</think>\n\n"),  # only its vocabulary tells
    ],
    ids=range(3),
)
def test_reasoning_is_kept_apart_though_the_template_never_closes_it(chain_path, source, opening, closing):
    with speaking(chain_path, "MiMo-VL", chat_template=source or templates()["MiMo-VL"]) as engine:
        result = chat(engine, **dictating(f"{opening}Hm.{closing}Yes."))
        assert (result.reasoning, result.text) == ("Hm.", "Yes.")
        result = chat(engine, schema={"const": 7}, **dictating(f"{opening}Hm.{closing}"))
        assert (result.reasoning, result.value) == ("Hm.", 7)


@pytest.mark.parametrize(
    ("family", "quote"),
    [
        (QWEN, f"«{CALL}»"),
        (QWEN, "«<think>»a«</think>»b"),
        ("Qwen-Qwen2.5-7B-Instruct", f"Write «{CALL}» for that."),
        (MINISTRAL, '«[TOOL_CALLS]get_weather[ARGS]»{"city": "Paris"}'),
    ],
    ids=range(4),
)
def test_a_marker_that_is_spelled_with_ordinary_tokens_is_text(chain_path, family, quote):
    with speaking(chain_path, family) as engine:
        result = chat(engine, tools=TOOLS, **spelling(quote))
    assert result.message == {"role": "assistant", "content": quote.replace("«", "").replace("»", "")}


def test_a_real_call_can_follow_a_quoted_one(qwen):
    result = chat(
        qwen, tools=TOOLS, **spelling(f"<think>«</think>»</think>«{CALL}»{CALL.replace(PARIS, SUM)}")
    )
    assert (result.reasoning, result.text, calls_of(result)) == ("</think>", CALL, BOTH[1:])


@pytest.mark.parametrize(
    "family", [QWEN, QWEN35, "HuggingFaceTB-SmolLM3-3B", MINISTRAL, "openai-gpt-oss-120b"]
)
def test_an_answer_that_was_cut_while_it_reasoned_can_be_continued(chain_path, family):
    harmony = "<|end|><|start|>assistant<|channel|>final<|message|>"
    closing = {MINISTRAL: "[/THINK]", "openai-gpt-oss-120b": harmony}.get(family, "\n</think>\n\n")
    asked = [{"role": "user", "content": "Hi"}]
    with speaking(chain_path, family) as engine:
        for last in {"content": "", "reasoning_content": "Let me"}, {"content": "<think>\nLet me"}:
            messages = [*asked, {"role": "assistant", **last}]
            assert engine.render(messages, continue_final_message=True).text.endswith("Let me")
            result = chat(engine, messages, continue_final_message=True, **dictating(f" see.{closing}Yes."))
            assert (result.reasoning, result.text) == (" see.", "Yes.")
        nothing = engine.chat(asked, max_tokens=0).message
        assert "And?" in engine.render([*asked, nothing, {"role": "user", "content": "And?"}]).text


def test_a_template_that_only_teaches_a_format_gets_its_history_in_that_format(chain_path):
    """As SmolLM3's, which also leaves out past reasoning."""
    teaching = (
        "{% if tools %}{{ tools | tojson }} Use <think></think>, then <tool_call></tool_call>.{% endif %}"
    )
    written, asked = f"<think>\nHm.\n</think>\n{CALL}", [{"role": "user", "content": "Hi"}]
    with speaking(chain_path, QWEN, chat_template=teaching + CHATML) as engine:
        first = engine.render(asked, tools=TOOLS).text
        result = chat(engine, tools=TOOLS, **dictating(written))
        second = engine.render(
            [*asked, result.message, {"role": "tool", "content": "Rain"}], tools=TOOLS
        ).text
    assert first.startswith('[{"type": "function"') and (result.reasoning, calls_of(result)) == (
        "Hm.",
        BOTH[:1],
    )
    assert second.startswith(f"{first}{written}<|im_end|>") and "<tool_response>\nRain\n" in second


@pytest.mark.parametrize("end", ["<|im_end|>", "<|im_start|>"])
def test_among_tools_a_reply_cannot_end_inside_its_thought(qwen, end):
    def processor(tokens, logits):
        """It would rather end than close its thought."""
        logits[next(script)] = 500
        logits[ids(end)] = 1000 if tokens[-1] == ord("m") else logits[ids(end)]

    script = iter(ids("<think>Hm</think>Yes<|im_end|>"))
    result = chat(qwen, tools=TOOLS, logits_processor=processor, **GREEDY)
    assert (result.reasoning, result.text) == ("Hm", "Yes")
