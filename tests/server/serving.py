"""Servers for the tests: a real uvicorn on loopback, in a thread or as the command."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from typing import Literal

import anthropic
import httpx
import ollama
import openai
import uvicorn
from engine.chains import dictating
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, Field

import llamaaddon

KEY = "test-key"
HI = [{"role": "user", "content": "Hi"}]
EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"


class City(BaseModel):
    name: str = Field(max_length=12)
    is_coastal: bool


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Rome"]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


class Address:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def events(self, route, **body):
        """The data of each event of a stream."""
        reply = self.post(route, stream=True, **body)
        assert reply.status_code == 200, reply.text
        return data_in(reply.text)

    def send(self, route, body, length=None):
        """A connection on which the request has been sent, and nothing has been read."""
        data = json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {KEY}\r\nConnection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection = socket.socket()
        connection.settimeout(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(head.encode() + data)
        return connection


def client_of(address):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{address.url}/v1", api_key=KEY, max_retries=0, http_client=http)


def anthropic_of(address, kind=anthropic.Anthropic):
    is_async = kind is anthropic.AsyncAnthropic
    http = (anthropic.DefaultAsyncHttpxClient if is_async else anthropic.DefaultHttpxClient)(trust_env=False)
    return kind(base_url=address.url, api_key=KEY, max_retries=0, http_client=http)


def ollama_of(address, kind=ollama.Client):
    return kind(address.url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)


def metrics_of(address):
    """By name and model, or by name and the value of another label."""
    families = text_string_to_metric_families(address.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {
        (each.name, each.labels.get("le") or next(iter(each.labels.values()))): each.value for each in samples
    }


class Dictated(llamaaddon.Engine):
    """Over the chain model. Each chat writes the next of `script`, as far as its constraints allow."""

    def _set_up(self):
        super()._set_up()
        self.script, self.asked = [], []

    def chat(self, messages, **options):
        self.asked.append((messages, options))
        dictation = (
            {"logits_processor": dictating(self.script.pop(0))["logits_processor"]} if self.script else {}
        )
        return super().chat(messages, **options | dictation | {"temperature": 0})

    def prompt(self, index=-1):
        """The text that the model read."""
        messages, options = self.asked[index]

        async def render():
            return (await self.render(messages, **options)).text

        return asyncio.run(render())


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def data_in(text):
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def read_all(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


@contextlib.contextmanager
def in_a_thread(app, **options):
    server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, ws="none", timeout_keep_alive=600, **options)
    )
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        listener.bind(("127.0.0.1", 0))
        address = Address(listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive(), 1800)  # it may download and convert
            assert server.started
            with address.http:
                yield address
        finally:
            server.should_exit = True
            thread.join(60)


@contextlib.contextmanager
def as_a_command(*arguments, open_files=None, **variables):
    command = [sys.executable, "-m", "llamaaddon", "serve", "--port=0", *map(str, arguments)]
    if open_files:
        command = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"LLAMAADDON_API_KEY": KEY} | variables
    with subprocess.Popen(command, cwd=tempfile.gettempdir(), env=environment, **pipes) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving on http://127.0.0.1:"), line or process.stderr.read()
            address = Address(int(line.rpartition(":")[2].removesuffix("/v1\n")))
            with address.http:
                yield process, address
        finally:
            process.kill()
