"""Rows for the cache: the traffic of chats and agents, sent to servers that have no flags."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import texts
from benchmarks.environments import LLAMA_STREAMING, OUR_SERVER, OURS
from benchmarks.measuring import Contender, Row, Target
from benchmarks.workload import Workload, field, generate, rate
from llamaaddon.engine._requests import common_length

Chat = list[dict[str, str]]
Writer = Callable[..., Chat]  # from the tokens of each role's message, in order
_NO_FLAGS = {"sequences": None, "context_size": None, "speculate": True}


def _users(write: Writer, system: int = 300) -> Iterator[Chat]:
    """Twelve take four turns each. No answer comes back as the model wrote it."""
    opening = write(system=system)
    chats = [opening + write(user=200) for _ in range(12)]
    for turn in range(4 * len(chats)):
        yield (chat := chats[turn % len(chats)])
        chats[turn % len(chats)] = chat + write(assistant=20, user=20)


def _agent(write: Writer) -> Iterator[Chat]:
    """Ten steps of a task, and five short requests on the side after every other one."""
    chat = write(system=1400, user=60)
    for step in range(10):
        yield chat
        yield from (write(system=24, user=24) for _ in range(5 * (step % 2)))
        chat = chat + write(assistant=20, user=100)


def _edits(write: Writer) -> Iterator[Chat]:
    """Twelve steps. Then three old results are cleared, and a new task gets the same system prompt."""
    chat = write(system=800, user=60)
    for _ in range(12):
        yield chat
        chat = chat + write(assistant=20, user=120)
    for result in 13, 17, 21:
        yield (chat := chat[:result] + write(user=4) + chat[result + 1 :])
    yield chat[:1] + write(user=60)


WORKS = {
    "users": ("Twelve users under a long system prompt", _users),
    "users-short": ("Twelve users under a short system prompt", partial(_users, system=30)),
    "agent": ("An agent with side requests", _agent),
    "edits": ("An agent that clears old results", _edits),
}


def _traffic(w: Workload, work: str) -> tuple[str, list[Chat]]:
    source, (title, chats) = random.Random(work), WORKS[work]

    def write(**sizes: int) -> Chat:
        return [{"role": role, "content": w.words(size, source)} for role, size in sizes.items()]

    return f"{title}, {w.label}", [*chats(write)]


def replay(w: Workload, model: str, work: str) -> Row:
    title, chats = _traffic(w := w.on(model), work)
    contenders = w.each([OUR_SERVER, LLAMA_STREAMING], {"do": "converse", "chats": chats}, **_NO_FLAGS)
    targets = [Target(4 if work == "users" else 2, LLAMA_STREAMING)]
    speed = lambda answer: len(chats) / answer["seconds"]  # noqa: E731
    return Row(title, "requests/s", speed, contenders, targets, rounds_per_process=1)


def reread(w: Workload, model: str, work: str, replicas: int = 0) -> Row:
    title, chats = _traffic(w := w.on(model), work)
    prompts = w.render(chats)
    fewest = sum(
        max(len(prompt) - max((common_length(prompt, old) for old in prompts[:at]), default=0), 1)
        for at, prompt in enumerate(prompts)
    )
    spread = {"threads": 1, "tuning": (("replicas", replicas),)} if replicas else {}
    title += f", on {replicas} replicas" * bool(replicas)
    contenders = w.each([OUR_SERVER], {"do": "converse", "chats": chats}, **_NO_FLAGS, **spread)
    targets = [Target(1.15 if work == "edits" or replicas else 1.05, at_most=True)]
    unit = "tokens evaluated over the fewest possible"
    return Row(title, unit, field("evaluated", 1 / fewest), contenders, targets, rounds_per_process=1)


def parked(w: Workload) -> Row:
    length = w.count(8000)
    prompts = [w.prompt(text, length) for text in (texts.PASSAGE, texts.SOURCE)]
    contenders = {
        "read anew": Contender(w.setup(context_size=length + 16), generate(prompts[:1], 1)),
        "parked": Contender(w.setup(context_size=length + 17), {"do": "resume", "prompts": prompts}),
    }
    title = f"First token after {length:,} tokens, {w.label}"
    return Row(title, "ms", field("seconds", 1000), contenders, [Target(30, "parked")], rounds_per_process=6)


def crowded(w: Workload) -> Row:
    job, others = generate([w.short()], w.count(64)), [w.prompt(texts.PASSAGE, w.count(2500))] * 40
    setup = partial(w.setup, OURS, **_NO_FLAGS | {"speculate": False})
    contenders = {
        OURS: Contender(setup(reserved_for="a crowd"), job | {"beside": others}),
        "an empty cache": Contender(setup(), job),
    }
    title = f"One stream beside {sum(map(len, others)):,} cached tokens, {w.label}"
    return Row(
        title, "tokens/s", rate("tokens"), contenders, [Target(0.9, "an empty cache")], rounds_per_process=99
    )
