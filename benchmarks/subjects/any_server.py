"""An HTTP server as a subject. It runs in a child, on loopback, and this process is its clients.

Without arguments the server is `llamaaddon serve`; with them, they are the command of a peer. The clients
share the cores with it, so while the clock runs they only keep what arrives. The setup may ask for
`replicas`, or for several `servers`, which get the requests in turn.
"""

import asyncio
import atexit
import contextlib
import ctypes
import http.client
import io
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from time import perf_counter
from types import SimpleNamespace

from protocol import Message, request_for_llama_server, serve


class Reply(asyncio.Protocol):
    """One request on a connection of its own, which the server closes at the end."""

    def __init__(self, route: str, body: Message) -> None:
        data = json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        self._request, self._parts = head.encode() + data, list[bytes]()
        self.has_ended = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._parts.append(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.has_ended.set()

    def events(self) -> list[Message]:
        """Each event of a stream, or else the body."""
        file = io.BytesIO(b"".join(self._parts))
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: file))  # type: ignore[arg-type]
        response.begin()
        body = response.read()
        events = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: {")]
        return [*map(json.loads, events or body.splitlines())]


class Subject:
    def __init__(self, setup: Message) -> None:
        with _leaving_free(setup["free_gib"]) if setup.get("free_gib") else contextlib.nullcontext():
            self._ports = itertools.cycle([self._start(setup) for _ in range(setup.get("servers", 1))])
        self._runs = itertools.count()

    def _start(self, setup: Message) -> int:
        peer = sys.argv[1:]
        environment = {name: value for name, value in os.environ.items() if name != "LLAMAADDON_API_KEY"}
        child = subprocess.Popen(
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
        return int(address.rpartition(":")[2].partition("/")[0])

    def generate(self, job: Message) -> Message:
        """Each prompt is a streaming client."""
        return asyncio.run(self._generate(job))

    def chat(self, job: Message) -> Message:
        """Each of the `messages` is a streaming client of the `route`."""
        return asyncio.run(self._chat(job))

    async def _chat(self, job: Message) -> Message:
        options = {"max_tokens": job["tokens"], "ignore_eos": True, "seed": 1, **job["sampling"]}
        body = {"stream": True, "cache_salt": str(next(self._runs)), "options": options, **options}
        body["stream_options"] = {"include_usage": True}
        chats = [[{"role": "user", "content": text}] for text in job["messages"]]
        start = perf_counter()
        replies = await asyncio.gather(
            *(self._ask(job["route"], body | {"messages": chat, "input": chat}) for chat in chats)
        )
        seconds, counts = perf_counter() - start, [_generated(reply.events()) for reply in replies]
        if set(counts) != {job["tokens"]}:
            raise RuntimeError(f"a request failed: {replies[0].events()[-1]}")
        return {"seconds": seconds, "tokens": sum(counts)}

    def converse(self, job: Message) -> Message:
        """Each of the `chats` in turn, with a short answer. Counts the prompt tokens `evaluated`."""
        return asyncio.run(self._converse(job))

    async def _converse(self, job: Message) -> Message:
        body, start = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}, perf_counter()
        replies = [
            await self._ask("/v1/chat/completions", body | {"messages": chat}) for chat in job["chats"]
        ]
        seconds, usages = perf_counter() - start, [reply.events()[0]["usage"] for reply in replies]
        evaluated = sum(
            use["prompt_tokens"] - use["prompt_tokens_details"]["cached_tokens"] for use in usages
        )
        return {"seconds": seconds, "evaluated": evaluated}

    async def _ask(self, route: str, body: Message) -> Reply:
        reply = Reply(route, body)
        await asyncio.get_running_loop().create_connection(lambda: reply, "127.0.0.1", next(self._ports))
        await reply.has_ended.wait()
        return reply

    async def _generate(self, job: Message) -> Message:
        body = request_for_llama_server(job) | {"stream": True, "stream_options": {"include_usage": True}}
        body["cache_salt"] = str(next(self._runs))
        start = perf_counter()
        replies = await asyncio.gather(
            *(self._ask("/v1/completions", body | {"prompt": prompt}) for prompt in job["prompts"])
        )
        seconds = perf_counter() - start
        streams = [reply.events() for reply in replies]
        for *_, last in streams:
            usage = last.get("usage", {})
            is_whole = usage.get("completion_tokens") == job["tokens"]
            if not is_whole or usage["prompt_tokens_details"]["cached_tokens"] > 1:
                raise RuntimeError(f"a request failed, or was served from the cache: {last}")
        text = "".join(choice["text"] for event in streams[0] for choice in event["choices"])
        return {"seconds": seconds, "tokens": job["tokens"] * len(streams), "text": text}


@contextlib.contextmanager
def _leaving_free(gib: int) -> Iterator[None]:
    """Meanwhile the first card has only this much memory free."""
    driver, context, held = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if status := (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        or driver.cuMemAlloc_v2(ctypes.byref(held), ctypes.c_size_t(free.value - (gib << 30)))
    ):
        raise RuntimeError(f"cannot leave {gib} GiB free: CUDA's error {status}")
    yield
    driver.cuDevicePrimaryCtxRelease_v2(0)


def _generated(events: list[Message]) -> int | None:
    """The count of tokens with which a stream ends, wherever its protocol has it."""
    for event in reversed(events):
        usage = event.get("response", event).get("usage") or event
        for name in ("completion_tokens", "output_tokens", "eval_count"):
            if name in usage:
                return int(usage[name])
    return None


def _our_command(setup: Message) -> list[str]:
    options = {key: setup[key] for key in ("model", "threads", "sequences", "context_size")} | setup["engine"]
    options["replicas"] = setup.get("replicas")
    options |= {"threads": None} if setup.get("on_gpu") else {"gpu_layers": 0}
    command = [sys.executable, "-m", "llamaaddon", "serve", "--port=0"]
    for name, value in options.items():
        if value is not None:
            flag = name.replace("_", "-")
            command.append(
                f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}"
            )
    return command


if __name__ == "__main__":
    serve(Subject)
