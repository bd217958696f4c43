"""What binds the sampler, and when."""

import functools

import pytest
from format_support import format_of, pieces, read, specials, steer

from llamaaddon._formats.steering import Order, Steering

QWEN3, QWEN35, HARMONY = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
AGAIN = "<|start|>assistant"

with_tools = functools.cache(format_of)
plain = functools.cache(functools.partial(format_of, tools=()))


def orders(steering, text):
    """Each order, with the text that had been generated when it came."""
    found, said = [], b""
    for piece, token in pieces(text):
        said += piece
        may_order = any(byte in steering.halts for byte in piece) or steering.room == 1
        if order := steering.take(piece, token):
            assert may_order
            found.append((said.decode(), order))
    return found


def test_a_trigger_is_ignored_inside_reasoning():
    thought = "<think>a <tool_call>\nb</think>"
    assert orders(Steering(with_tools(QWEN3)), thought + "c<tool_call>") == [
        ("<think>", Order(may_end=False)),
        (thought, Order()),
        (thought + "c<tool_call>", Order(bind="tools", replay=(b"<tool_call>",))),
    ]


def test_the_replay_starts_inside_one_token_and_ends_inside_another():
    steering = Steering(with_tools("meta-llama-Llama-3.1-8B-Instruct"))
    taken = [steering.take(piece, 0) for piece in (b"x" * 999, b'So: { "', b'name": "add', b'", "')]
    assert taken == [None, None, None, Order(bind="tools", replay=(b'{ "name": "add", "',))]
    assert steering.halts == b""


def test_a_start_tag_after_content_is_content():
    steering = Steering(plain(QWEN3), budget=0)
    assert orders(steering, "Say <think>") == []
    assert (steering.is_reasoning, steering.halts) == (False, b"")


@pytest.mark.parametrize("name", [QWEN35, "inclusionai-ling-3.0-flash"])
def test_only_a_required_call_ends_the_reasoning_at_once(name):
    assert orders(Steering(with_tools(name)), "Hm<tool_call>") == []
    steering = Steering(format_of(name, tool_choice="required"))
    [(_, order)] = orders(steering, "Hm<tool_call>")
    assert order.bind == "tools" and not steering.is_reasoning


def test_the_budget_counts_the_tokens_of_reasoning():
    steering = Steering(plain(QWEN3), budget=3)
    assert orders(steering, "<think>a") == [("<think>", Order())]
    assert steering.room == 2
    assert orders(steering, "bcd") == [("bc", Order("\n</think>\n\n"))]


def test_reasoning_is_closed_at_once_where_there_is_no_switch():
    format = plain("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B")
    assert Steering(format, budget=0).first == Order("\n</think>\n\n")
    assert Steering(format, budget=0, constrained=True).first == Order("\n</think>\n\n", "answer")


def test_a_switch_leaves_nothing_to_steer():
    format = format_of(QWEN35, tools=(), variables={"enable_thinking": False})
    assert format.thinking is None
    assert Steering(format, constrained=True).first == Order(bind="answer")


def test_a_constraint_waits_for_the_reasoning_that_the_prompt_opened():
    steering = Steering(plain(QWEN35), constrained=True)
    assert steering.first == Order(may_end=False)
    assert orders(steering, "Hm\n</think>{}") == [("Hm\n</think>", Order("\n\n", "answer"))]


def test_optional_reasoning_is_a_detour_from_the_constraint():
    thinks, answers = (Steering(plain(QWEN3), constrained=True) for _ in range(2))
    assert thinks.first == Order(bind="answer", detour=specials()["<think>"])
    assert orders(answers, "<<think>") == []
    assert orders(thinks, "<think>Hm</think>") == [
        ("<think>", Order("\n", may_end=False)),
        ("<think>Hm</think>", Order("\n\n", "answer")),
    ]


@pytest.mark.parametrize(
    ("last", "order"),
    [(">", Order("\n", "answer")), (">\n", Order("", "answer")), ('>{"', Order("", "answer", (b'{"',)))],
)
def test_a_token_may_run_past_the_end_tag(last, order):
    steering = Steering(plain("ByteDance-Seed-OSS"), constrained=True, continues="reasoning")
    assert [order for _, order in orders(steering, "a</seed:think" + last)] == [order]


def test_harmony_gets_its_final_header_before_a_constraint():
    steering = Steering(plain(HARMONY), constrained=True)
    assert steering.first == Order(ANALYSIS, may_end=False)
    assert orders(steering, "Hm<|end|>") == [("Hm<|end|>", Order(AGAIN + FINAL, "answer"))]
    assert Steering(plain(HARMONY), 0, constrained=True).first == Order(FINAL, "answer")


def test_harmony_may_still_call_after_its_budget_but_not_reason_for_ever():
    steering = Steering(with_tools(HARMONY), budget=1)
    forced = [order.force for _, order in orders(steering, f"{ANALYSIS}a{AGAIN}{ANALYSIS}")]
    assert forced == ["", "<|end|>", f"<|end|>{AGAIN}{FINAL}"]


def test_harmony_may_reason_after_a_preamble(vocabulary):
    text = f"<|channel|>commentary<|message|>Wait.<|end|>{AGAIN}{ANALYSIS}Hm<|end|>{AGAIN}{FINAL}Done."
    steering = Steering(with_tools(HARMONY))
    assert steer(vocabulary, with_tools(HARMONY), steering, text) == len(pieces(text)) + 1 - 3
    assert read(with_tools(HARMONY), pieces(text))[:2] == ("Hm", "Wait.Done.")


def test_a_required_call_begins_as_soon_as_the_reasoning_ends():
    steering = Steering(format_of(QWEN35, tool_choice="add"))
    assert steering.first == Order(may_end=False)
    [(_, order)] = orders(steering, "Hm\n</think>")
    assert order[:2] == ("\n\n<tool_call>", "tools") and order.replay[-1] == specials()["<tool_call>"]
    assert Steering(format_of(QWEN3, tool_choice="required"), budget=0).first.force == "<tool_call>\n"
    assert Steering(format_of(QWEN3, tool_choice="required")).first.force == ""


def test_a_constraint_cannot_be_combined_with_calls():
    with pytest.raises(ValueError, match="cannot be constrained"):
        Steering(with_tools(QWEN3), constrained=True)
    assert Steering(format_of(QWEN3, tool_choice="none"), 0, constrained=True).first.bind == "answer"
