"""examples/service.py under a real uvicorn, with clients that leave mid-answer."""

import asyncio
import contextlib
import re
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

SERVICE = Path(__file__).parent.parent / "examples/service.py"
CAPITAL = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 8}
STORY = {"prompt": "Write a very long story about a dragon.", "temperature": 0, "max_tokens": 1900}


@contextlib.asynccontextmanager
async def running(service):
    """A client of the program, and its process. The program has to end cleanly afterwards."""
    command = [sys.executable, service, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next((line for line in server.stderr if "Uvicorn running" in line), "")
            [url] = re.findall(r"http://127\.0\.0\.1:\d+", ready)
            async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as web:
                yield web, psutil.Process(server.pid)
        finally:
            server.terminate()
        log = server.stderr.read()
    assert "Application shutdown complete" in log
    assert "Traceback" not in log


async def test_streams_share_the_model_and_a_disconnect_stops_the_work(q8_path):
    async with running(SERVICE) as (web, server):
        await exercise(web, server)


async def all_at_once(web, server, count):
    """The server stands still until every request has been sent."""
    sent = []

    async def trace(event, _):
        if event == "http11.send_request_body.complete":
            sent.append(event)
            if len(sent) == count:
                server.resume()

    server.suspend()
    try:
        options = {"json": CAPITAL, "extensions": {"trace": trace}}
        return await asyncio.gather(*(web.post("/chat", **options) for _ in range(count)))
    finally:
        server.resume()


async def exercise(web, server):
    async def leave_early():
        async with web.stream("POST", "/chat", json=STORY) as response:
            return await anext(response.aiter_text())

    answers = await asyncio.gather(*(web.post("/chat", json=CAPITAL) for _ in range(2)))
    assert all("Paris" in answer.text for answer in answers)
    assert all(await asyncio.gather(*(leave_early() for _ in range(6))))
    assert "Paris" in (await web.post("/chat", json=CAPITAL)).text

    while (await web.get("/stats")).json()["running"]:  # the count below shows that they were cancelled
        await asyncio.sleep(0.01)
    before = sum(server.cpu_times()[:2])
    await asyncio.sleep(0.5)
    assert sum(server.cpu_times()[:2]) - before < 0.1  # no story is still being written
    assert (await web.post("/chat", json={"prompt": "word " * 3000})).status_code == 413
    crowd = await all_at_once(web, server, 40)
    assert {answer.status_code for answer in crowd} == {200, 429}
    stats = (await web.get("/stats")).json()
    assert stats["refused"] == sum(answer.status_code == 429 for answer in crowd)
    assert (stats["running"], stats["waiting"], stats["cancelled"]) == (0, 0, 6)
