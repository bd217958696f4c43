"""Each interface, as a function that turns a piece of work into the call to time, or into None."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import subprocess
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import llamaaddon
from benchmarks.interfaces import bodies
from benchmarks.interfaces.works import MODELS, Work

Timed = Callable[[], Awaitable[object]]
Caller = Callable[[Work], Timed | None]


async def start(model: str, stack: contextlib.AsyncExitStack) -> dict[str, Caller]:
    """Each has its own Engine, but the protocols share one. Drafts would make some texts far quicker."""
    name = MODELS[model]
    engine = await stack.enter_async_context(llamaaddon.Engine(name, speculate=False))
    client = await stack.enter_async_context(
        llamaaddon.server.connect({model: llamaaddon.Engine(name, speculate=False)})
    )
    command = [sys.executable, "-m", "llamaaddon", "serve", "--port=0", "--no-speculate"]
    command += [f"--model={model}={name}"]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
    stack.callback(server.terminate)
    assert server.stdout
    address = server.stdout.readline().decode().split("/")[-2]
    return {
        "Engine": lambda work: partial(_await, engine, work),
        "SyncEngine": partial(_blocking, stack.enter_context(llamaaddon.SyncEngine(name, speculate=False))),
        "Addon": partial(_addon, engine),
        **{
            spell.__name__: partial(_over_http, address, spell)
            for spell in (bodies.openai, bodies.responses, bodies.anthropic, bodies.ollama)
        },
        "connect": partial(_connected, client),
        "command": _command,
    }


def _call(engine: Any, work: Work, **more: Any) -> Any:
    if work.model == "embed":
        return engine.embed(work.texts)
    if work.model == "rank":
        return engine.rank(work.texts[0], work.texts[1:])
    return engine.chat(bodies.openai_messages(work), **work.options, **more)


async def _await(engine: llamaaddon.Engine, work: Work) -> object:
    return [piece async for piece in _call(engine, work)] if work.streams else await _call(engine, work)


def _blocking(engine: llamaaddon.SyncEngine, work: Work) -> Timed:
    async def run() -> object:
        return list(_call(engine, work, stream=True)) if work.streams else _call(engine, work)

    return run


def _addon(engine: llamaaddon.Engine, work: Work) -> Timed | None:
    """Only a first turn without options, since all else would time the caller's own code."""
    if work.model != "chat" or len(work.texts) > 1 or len(work.options) > 3:
        return None

    async def run() -> None:
        tokens, position = (await engine.render(work.texts[0])).tokens, 0
        async with llamaaddon.AddonContext(engine.model, contextSize=4096, batchSize=4096) as context:
            sampler = llamaaddon.AddonSampler(engine.model)
            for _ in range(work.options["max_tokens"]):
                context.initBatch(len(tokens))
                [row] = context.addToBatch(0, position, tokens, [len(tokens) - 1])
                await context.decodeBatch()
                position, tokens = position + len(tokens), [await context.sampleToken(row, sampler)]

    return run


def _over_http(address: str, spell: Callable[[Work], bodies.Request], work: Work) -> Timed | None:
    if (request := spell(work)) is None:
        return None
    route, data = request[0], json.dumps(request[1])

    async def run() -> None:
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request("POST", route, data, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{route}: {reply.read().decode()}")
            reply.read()

    return run


def _connected(client: Any, work: Work) -> Timed | None:
    if work.model == "embed":
        return partial(client.embeddings.create, model=work.model, input=work.texts)
    if work.model == "rank" or (request := bodies.openai(work)) is None:
        return None

    async def run() -> object:
        known = {"model": work.model, "messages": request[1].pop("messages"), "stream": work.streams}
        reply = await client.chat.completions.create(**known, extra_body=request[1])
        return [chunk async for chunk in reply] if work.streams else reply

    return run


def _command(work: Work) -> Timed | None:
    """The whole process, with its start."""
    words = [sys.executable, "-m", "llamaaddon", work.model, "-m", MODELS[work.model]]
    if work.model == "chat" and len(work.texts) == 1 and len(work.options) == 3:
        words[3] = "complete"  # which goes on where a chat might stop
        words += ["--temperature=0", "--no-speculate", f"--max-tokens={work.options['max_tokens']}"]
    elif work.model != "embed":
        return None
    given = "\n".join(work.texts).encode()
    return partial(asyncio.to_thread, subprocess.run, words, input=given, capture_output=True, check=True)
