"""Feeds the parser mangled and extreme answers. A program, since a failure could kill the process."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from format_support import format_of, pieces, read, tool
from test_pinned_formats import answer_with_calls, usual

from llamaaddon._formats.steering import Steering

NAMES = [
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "GLM-4.6",
    "LFM2.5-8B-A1B",
    "MiniMax-M3",
    "deepseek-ai-DeepSeek-V4",
    "google-gemma-4-31B-it",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "openai-gpt-oss-120b",
]
NOISE = [
    b"\xff",
    b"\xe2\x82",
    b"\0",
    b'"',
    b"\\",
    b"\\u12",
    b"{",
    b"}",
    b"[",
    b"'",
    b"\n",
    b" ",
    b"",
    b"1e999",
]
CANARY = "Ξ"


def mangled(seeded, whole):
    made = list(whole)
    for _ in range(seeded.randint(0, 3)):
        at, other = seeded.randint(0, len(made)), seeded.randrange(len(whole))
        put = seeded.choice([[], [(seeded.choice(NOISE), 0)], whole[other : other + seeded.randint(1, 30)]])
        made[at : at + seeded.choice([0, 1, 10, len(made)])] = put
    return made


def mangle(name, count):
    format, whole, seeded = usual(name), pieces(answer_with_calls(name)[0]), random.Random(name)
    for _ in range(count):
        made, is_cut = mangled(seeded, whole), seeded.random() < 0.5
        made.insert(seeded.randint(0, len(made)), (CANARY.encode(), 0))
        message = read(format, made, is_cut=is_cut)
        assert message == read(format, made, lambda: seeded.randint(1, 4), is_cut)
        text = b"".join(piece for piece, _ in made)
        # Gemma's parser matches a channel with any other name, and skips it.
        assert CANARY in repr(message) or text.count(b"<|channel>") > text.count(b"<|channel>thought"), text
        for steering in (Steering(format), Steering(format, budget=3)):
            for piece in made:
                steering.take(*piece)


def nest(name):
    text = answer_with_calls(name)[0].replace("get_weather", "add", 1).replace("city", "b", 1)
    for opener in ("[", '{"a":', "{a:"):
        deep = text[: text.index("Z") - 1] + opener * 20_000
        message = read(usual(name), [*pieces(deep[:300]), (deep[300:].encode(), 0)])
        assert not message.calls and opener * 20_000 in repr(message)


def backtrack():
    """Each level can be read in two ways, and neither fails until the end."""
    branches = [
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/n"}, last: {"type": "integer"}}}
        for last in "yz"
    ]
    twin = tool("f", ["a"], a={"$ref": "#/$defs/n"})
    twin["function"]["parameters"]["$defs"] = {"n": {"anyOf": branches}}
    text = "<|tool_call>call:f" + "{a:" * 30 + "!"
    message = read(format_of("google-gemma-4-31B-it", tools=[twin]), pieces(text))
    assert [call.raw for call in message.broken] == [text]


def main():
    for name in NAMES:
        mangle(name, 25)
        nest(name)
    backtrack()


if __name__ == "__main__":
    for name in NAMES:
        usual(name)
    threading.stack_size(1 << 20)
    with ThreadPoolExecutor() as pool:
        pool.submit(main).result()
