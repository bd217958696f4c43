"""`connect` gives OpenAI's own client, with no socket."""

import asyncio

import openai
import psutil
import pytest
from langchain_openai import ChatOpenAI

import llamaaddon
from llamaaddon.server import connect
from server.serving import HI

ENDLESS = {"model": "tiny", "messages": HI, "max_tokens": 60_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture
async def engine(long_path):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    async with llamaaddon.Engine(long_path, context_size=1 << 16, threads=1, chat_template=template) as made:
        yield made


async def until(condition):
    for _ in range(6000):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise AssertionError("it never happened")


async def test_it_answers_as_the_engine_does_with_no_socket_and_no_proxy(q8_path, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://proxy.invalid")
    before = {each.laddr for each in psutil.Process().net_connections()}
    engine = llamaaddon.Engine(q8_path, context_size=256)
    async with connect({"org/chat": engine}) as client:
        expected = (await engine.chat(HI, temperature=0, max_tokens=6)).text
        reply = await client.chat.completions.create(
            model="org/chat", messages=HI, temperature=0, max_tokens=6
        )
        assert reply.choices[0].message.content == expected
        assert (await client.models.retrieve("org/chat")).id == "org/chat"
        with pytest.raises(openai.NotFoundError, match="there is org/chat"):
            await client.responses.create(model="other", input="Hi")
        assert {each.laddr for each in psutil.Process().net_connections()} <= before
    with pytest.raises(llamaaddon.DisposedError):
        engine.chat(HI)


async def test_a_stream_arrives_while_it_runs_and_closing_it_cancels(engine):
    async with connect({"tiny": engine}) as client:
        async with await client.chat.completions.create(**ENDLESS, stream=True) as stream:
            await anext(stream)
            await until(lambda: engine.stats().running == 1)
        await until(lambda: not engine.stats().running)


async def test_a_cancel_and_a_timeout_stop_the_work(engine):
    async with connect({"tiny": engine}) as client:
        task = asyncio.create_task(client.chat.completions.create(**ENDLESS))
        await until(lambda: engine.stats().running)
        task.cancel()
        await until(lambda: not engine.stats().running)
        with pytest.raises(openai.APITimeoutError):
            await client.chat.completions.create(**ENDLESS, timeout=0.05)
        await until(lambda: not engine.stats().running)


async def test_leaving_cancels_what_runs_and_keeps_an_open_engine(engine):
    async with connect({"tiny": engine}) as client:
        task = asyncio.create_task(client.chat.completions.create(**ENDLESS))
        await until(lambda: engine.stats().running)
    with pytest.raises(openai.APIConnectionError):
        await task
    await until(lambda: not engine.stats().running)
    assert (await engine.complete("a", max_tokens=1, ignore_eos=True)).usage.completion_tokens == 1


async def test_it_holds_more_requests_than_a_server_would(engine):
    async with connect({"tiny": engine}) as client:
        calls = [client.chat.completions.create(**ENDLESS | {"max_tokens": 1}) for _ in range(600)]
        assert sum(reply.usage.completion_tokens for reply in await asyncio.gather(*calls)) == 600


async def test_langchain_takes_the_client_as_the_manual_shows(engine):
    async with connect({"tiny": engine}) as client:
        clients = {"root_async_client": client, "async_client": client.chat.completions}
        model = ChatOpenAI(model="tiny", base_url=str(client.base_url), api_key="unused", **clients)
        reply = await model.ainvoke("Hi", max_tokens=3, extra_body={"ignore_eos": True})
        assert reply.usage_metadata["output_tokens"] == 3


async def test_requests_that_come_first_together_read_the_models_file_once(engine, monkeypatch):
    cards, describe = [], engine.describe
    monkeypatch.setattr(engine, "describe", lambda: cards.append(describe()) or cards[-1])
    async with connect({"tiny": engine}) as client:
        asked = (client.chat.completions.create(**ENDLESS | {"max_tokens": 1}) for _ in range(8))
        replies = await asyncio.gather(*asked)
    assert len(cards) == len({reply.system_fingerprint for reply in replies}) == 1
