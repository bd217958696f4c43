"""An HTTP server as a subject. It runs in a child, on loopback, and this process is its clients.

Without arguments the server is `llamaaddon serve`; with them, they are the command of a peer. The clients
share the cores with it, so while the clock runs they only keep what arrives.
"""

import asyncio
import atexit
import functools
import http.client
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from time import perf_counter
from types import SimpleNamespace

import psutil
from protocol import Message, request_for_llama_server, serve

_FILLERS = range(300, 1000)  # tokens that every vocabulary here has


class Reply(asyncio.Protocol):
    """One request on a connection of its own, which the server closes at the end."""

    def __init__(self, path: str, body: Message | None) -> None:
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        self._request, self._parts = head.encode() + data, list[bytes]()
        self.first_token: float | None = None
        self.has_begun, self.has_ended = asyncio.Event(), asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._parts.append(data)
        if self.first_token is None and b"data: {" in data:  # neither server sends an event before a token
            self.first_token = perf_counter()
            self.has_begun.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.has_begun.set()
        self.has_ended.set()

    def parsed(self) -> tuple[int, list[Message]]:
        """The status, and the body or each event of a stream."""
        file = io.BytesIO(b"".join(self._parts))
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: file))  # type: ignore[arg-type]
        response.begin()
        body = response.read()
        events = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: {")]
        return response.status, [*map(json.loads, events or [body])]


class Subject:
    def __init__(self, setup: Message) -> None:
        peer, self._sequences = sys.argv[1:], setup["sequences"]
        environment = {name: value for name, value in os.environ.items() if name != "LLAMAADDON_API_KEY"}
        child = self._child = subprocess.Popen(
            peer or _our_command(setup), stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        atexit.register(child.kill)
        assert child.stdin is not None and child.stdout is not None
        if peer:
            child.stdin.write(json.dumps(setup).encode() + b"\n")
            child.stdin.flush()
            self.hello = json.loads(next(line for line in child.stdout if line.startswith(b"= "))[2:])
            address = self.hello.pop("address")
        else:
            self.hello, address = {"version": version("llamaaddon")}, child.stdout.readline().decode()
        self._port = int(address.rpartition(":")[2].partition("/")[0])
        self._server, self._fillers = psutil.Process(child.pid), itertools.cycle(_FILLERS)

    def generate(self, job: Message) -> Message:
        """Each prompt is a streaming client. `first_token` is the median of their waits, in seconds."""
        return asyncio.run(self._generate(job))

    def churn(self, job: Message) -> Message:
        """Many short requests, `at_once` at a time. Every third client leaves, and one asks for /health."""
        return asyncio.run(self._churn(job))

    async def _send(self, body: Message | None, path: str = "/v1/completions") -> Reply:
        reply = functools.partial(Reply, path, body)
        return (await asyncio.get_running_loop().create_connection(reply, "127.0.0.1", self._port))[1]

    async def _ask(self, body: Message | None, path: str = "/v1/completions") -> Reply:
        reply = await self._send(body, path)
        await reply.has_ended.wait()
        return reply

    async def _generate(self, job: Message) -> Message:
        fillers = [{"prompt": [next(self._fillers)], "max_tokens": 2} for _ in range(self._sequences)]
        await asyncio.gather(*map(self._ask, fillers))  # these evict the prefix cache
        body = request_for_llama_server(job) | {"stream": True, "stream_options": {"include_usage": True}}
        start = perf_counter()
        replies = await asyncio.gather(*(self._ask(body | {"prompt": prompt}) for prompt in job["prompts"]))
        seconds = perf_counter() - start
        streams = [reply.parsed()[1] for reply in replies]
        for *_, last in streams:
            usage = last.get("usage", {})
            if (
                usage.get("completion_tokens") != job["tokens"]
                or usage["prompt_tokens_details"]["cached_tokens"] > 1
            ):
                raise RuntimeError(f"a request failed, or was served from the cache: {last}")
        return {
            "seconds": seconds,
            "tokens": job["tokens"] * len(streams),
            "first_token": statistics.median(reply.first_token for reply in replies) - start,
            "text": "".join(choice["text"] for event in streams[0] for choice in event["choices"]),
        }

    async def _churn(self, job: Message) -> Message:
        numbers, ends = iter(range(job["requests"])), Counter[str]()
        memory, waits = list[int](), list[float]()

        async def request(number: int) -> str:
            body = {"prompt": [_FILLERS[number % 700], number // 700, 1, 2], "ignore_eos": True}
            if number % 3 == 0:
                reply = await self._send(body | {"max_tokens": 200, "stream": True})
                await (reply.has_begun.wait() if number % 2 else asyncio.sleep(0.01))  # running, or waiting
                reply.transport.abort()
                return "left"
            body |= {"max_tokens": 4, "stream": number % 2 == 0, "stream_options": {"include_usage": True}}
            status, events = (await self._ask(body)).parsed()
            if status == 429:
                await asyncio.sleep(0.1)
                return "refused"
            if status != 200 or events[-1]["usage"]["completion_tokens"] != 4:
                raise RuntimeError(f"a request got neither its answer nor 429: {status} {events}")
            return "answered"

        async def client() -> None:
            for number in numbers:
                end = await request(number)
                ends[end] += 1
                if ends.total() in (job["requests"] // 5, job["requests"]):
                    memory.append(self._server.memory_info().rss)

        async def watch() -> None:
            while ends.total() < job["requests"]:
                asked = perf_counter()
                if (await self._ask(None, "/health")).parsed()[0] != 200:
                    raise RuntimeError("/health failed")
                waits.append(perf_counter() - asked)
                await asyncio.sleep(0.02)

        start = perf_counter()
        await asyncio.gather(watch(), *(client() for _ in range(job["at_once"])))
        seconds = perf_counter() - start
        return {"seconds": seconds, "MB": (memory[1] - memory[0]) / 1e6, "health": max(waits), **ends}


def _our_command(setup: Message) -> list[str]:
    options = {key: setup[key] for key in ("model", "threads", "sequences", "context_size")} | setup["engine"]
    command = [sys.executable, "-m", "llamaaddon", "serve", "--port=0", "--gpu-layers=0", "--max-waiting=128"]
    for name, value in options.items():
        if value is not None:
            flag = name.replace("_", "-")
            command.append(
                f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}"
            )
    return command


if __name__ == "__main__":
    serve(Subject)
