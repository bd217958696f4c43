"""Random conversations, each of whose answers must have the logits that a new Engine gives."""

import asyncio
import random

import pytest
from engines import Gate, wait_until_idle

from llamaaddon import Engine, SyncEngine

SIZE = 700
EXACT = {"threads": 1, "kv_type": "f32", "gpu_layers": 0, "context_size": SIZE}
# It spells a past answer otherwise than the generation prompt begins it, so the Engine reads ahead.
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant(thinking):{% endif %}"
)
LETTERS = dict.fromkeys(b"abcdefgh", 6)


class Traffic:
    """All is drawn before a request first waits, so the order in which they end changes no draw."""

    def __init__(self, engine, seed):
        self.engine, self.random, self.checks = engine, random.Random(seed), []
        self.systems = [self.say("system", size) for size in (150, 20)]
        self.chats = []

    def say(self, role, most):
        size = self.random.randint(most // 2, most)
        return {"role": role, "content": "".join(self.random.choices("abcdefgh ", k=size))}

    def next_chat(self):
        """A new one, the next turn of an old one, a retry, or an edit that the original outlives."""
        draw = self.random
        if not self.chats or draw.random() < 0.2:
            return [draw.choice(self.systems), self.say("user", 120)]
        chat = draw.choice(self.chats[-8:])
        place = draw.randrange(1, len(chat), 2)
        if (roll := draw.random()) < 0.6 and sum(len(one["content"]) + 12 for one in chat) < SIZE - 350:
            return [*chat, self.say("user", 60)]
        return (
            chat[: place + 1] if roll < 0.75 else [*chat[:place], self.say("user", 60), *chat[place + 1 : -1]]
        )

    async def long_answer(self):
        prompt = (await self.engine.render([self.systems[1], self.say("user", 30)])).tokens
        result = await self.engine.complete(prompt, max_tokens=260, logprobs=True, ignore_eos=True)
        self.checks.append((prompt, result.tokens, result.logprobs))

    async def leave_in_the_middle(self):
        """Others that leave may have been answered by then."""
        options = {"logit_bias": LETTERS, "ignore_eos": True, "logits_processor": (gate := Gate(after=20))}
        events = self.engine.chat(self.next_chat(), **options).events()
        await anext(events)
        await events.aclose()
        gate.opened.set()

    async def request(self):
        """Returns the chat with its answer, if it has one."""
        draw, engine, chat = self.random, self.engine, self.next_chat()
        who = {"user": draw.choice([None, None, "a", ""])}
        options = {
            "max_tokens": draw.choice([1, 8, 40, 150]),
            "logit_bias": LETTERS,
            "ignore_eos": True,
            **who,
        }
        roll, n, leaves_after = draw.random(), draw.choice([1, 1, 1, 3]), draw.randrange(4)
        continuation = [*self.say("", 90)["content"].encode()]
        prompt = (await engine.render(chat)).tokens
        if roll < 0.15:
            events = engine.chat(chat, **options).events()
            for _ in range(leaves_after):
                await anext(events, None)
            await events.aclose()
        elif roll < 0.25:
            self.checks.append(
                (prompt, continuation, (await engine.score(prompt, continuation, **who)).logprobs)
            )
        else:
            options |= {"beams": 3, "max_tokens": 6} if roll < 0.3 else {"n": n}
            result = await engine.chat(chat, logprobs=True, **options)
            self.checks += [(prompt, each.tokens, each.logprobs) for each in result.candidates]
            return [*chat, result.message]


def assert_the_books_balance(engine, ram):
    cache, stats = engine._loaded.runner._cache, engine.stats()
    context, nodes = cache._context, cache._index.nodes
    for slot in cache.slots:
        assert slot.query is None and {*(slot.node.upwards() if slot.node else ())} == {
            node for node in nodes if slot in node.holders
        }
        assert not slot.is_live or context.getSequenceKvCacheMaxPosition(slot.id) == slot.length - 1
    copies = bool if cache.kind.shares_cells else len
    assert stats.cells_used == sum(node.cells * copies(node.holders) for node in nodes) <= stats.cells_total
    blocks = {node.block for node in nodes if node.block}
    sizes = [block.data.nbytes for block in blocks] + [
        node.checkpoint.size for node in nodes if node.checkpoint
    ]
    assert stats.parked_bytes <= min(ram, sum(sizes)) and sum(sizes) == cache._index.bytes


def drive(path, seed, ram, requests=36, tolerance=0.01, reference="auto", **options):
    options = EXACT | options

    async def run():
        async with Engine(path, chat_template=TEMPLATE, cache_ram=ram, **options) as engine:
            traffic = Traffic(engine, seed)
            for count in [1, 6, 2, 1, 6, 2] * (requests // 18):
                crowd = [traffic.long_answer() for _ in range(4 * (count == 2))]
                chats = await asyncio.gather(*crowd, *(traffic.request() for _ in range(count)))
                traffic.chats += filter(None, chats)
            await traffic.leave_in_the_middle()
            await engine.complete([1], max_tokens=1)  # by when the cancels have been carried out
            wait_until_idle(engine)
            assert_the_books_balance(engine, ram)
            return traffic.checks, engine.stats()

    checks, stats = asyncio.run(run())
    alone = {"sequences": 1, "cache_ram": 0, "cache_dir": None, "draft": None, "speculate": False}
    for prompt, tokens, logprobs in checks:
        with SyncEngine(path, kernels=reference, **options | alone) as fresh:
            assert logprobs == pytest.approx(fresh.score(prompt, tokens).logprobs, abs=tolerance)
    return stats
