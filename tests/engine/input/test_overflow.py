"""`overflow="drop_oldest"`: what is kept, and that the cache still serves most of each prompt."""

import random

import pytest

from llamaaddon import ContextFullError

DROP = {"overflow": "drop_oldest", "max_tokens": 16, "ignore_eos": True}


def turn(number, chance):
    messages = [{"role": "user", "content": f"question{number}." + "q" * chance.randrange(60)}]
    if number % 3 == 0:
        call = {
            "id": f"id{number}",
            "type": "function",
            "function": {"name": "f", "arguments": f'{{"call": {number}}}'},
        }
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            *[{"role": "user", "content": "Hurry"}] * (number % 2),
            {"role": "tool", "tool_call_id": f"id{number}", "content": f"result{number}."},
        ]
    return messages


async def test_a_long_chat_keeps_what_it_must_and_mostly_hits_the_cache(tiny):
    chance, messages, usages, cuts = random.Random(1), [{"role": "system", "content": "Rules"}], [], set()
    for number in range(100):
        messages += (last := turn(number, chance))
        reply = await tiny.chat(messages, **DROP)
        kept = [message for index, message in enumerate(messages) if index not in reply.dropped]
        assert (
            kept[0] == messages[0]
            and kept[1]["content"].startswith("question")
            and kept[-len(last) :] == last
        )
        assert reply.dropped == list(range(1, len(reply.dropped) + 1))
        assert (await tiny.render(kept)).tokens == (await tiny.render(messages, **DROP)).tokens
        assert reply.usage.completion_tokens == 16
        if not reply.dropped:
            assert reply.usage.prompt_tokens <= 2048 - 16
        elif not cuts:
            assert len((await tiny.render(messages)).tokens) > 2048 - 16
        cuts |= {len(reply.dropped)} - {0}
        usages.append(reply.usage)
        messages.append({"role": "assistant", "content": "a" * 16})
    assert 3 <= len(cuts) <= 15
    assert sum(usage.cached_tokens for usage in usages) > 0.7 * sum(usage.prompt_tokens for usage in usages)
    with pytest.raises(ContextFullError):
        await tiny.chat(messages)


async def test_the_last_question_is_never_cut_and_a_huge_old_one_goes(tiny):
    huge, short = ({"role": "user", "content": "x" * size} for size in (1_000_000, 1900))
    answer = {"role": "assistant", "content": "y"}
    assert (await tiny.chat([huge, answer, short], **DROP | {"max_tokens": 500})).dropped == [0, 1]
    with pytest.raises(ContextFullError):
        await tiny.chat([short, answer, huge], **DROP)


async def test_a_long_turn_keeps_its_question_and_loses_its_oldest_calls(tiny):
    messages = [
        {"role": role, "content": text}
        for role, text in (("system", "Rules"), ("user", "Earlier"), ("assistant", "Yes"), ("user", "Task"))
    ]
    usages, cuts = [], set()
    for number in range(60):
        ids = [f"id{number}-{each}" for each in range(1 + number % 2)]
        calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}} for id in ids]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": id, "content": "r" * 40} for id in ids]
        reply = await tiny.chat(messages, **DROP)
        kept = [message for index, message in enumerate(messages) if index not in reply.dropped]
        if reply.dropped:
            assert [each["content"] for each in kept[:2]] == ["Rules", "Task"] and kept[-1] == messages[-1]
            called = [call["id"] for each in kept for call in each.get("tool_calls", ())]
            assert called == [each["tool_call_id"] for each in kept if each["role"] == "tool"]
            assert kept[2:] == messages[2 - len(kept) :]
        assert reply.usage.prompt_tokens == len((await tiny.render(kept)).tokens) <= 2048 - 16
        cuts.add(len(reply.dropped))
        usages.append(reply.usage)
    assert 4 <= len(cuts) <= 15
    assert sum(usage.cached_tokens for usage in usages) > 0.6 * sum(usage.prompt_tokens for usage in usages)
