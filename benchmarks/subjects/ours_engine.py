"""llamaaddon as a subject: the Engine through its public API. See protocol.py."""

import asyncio
import atexit
import io
import itertools
import re
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from time import perf_counter

from protocol import Message, serve

import llamaaddon
from llamaaddon.engine import Generation, Result

_LOGGED = ("n_batch", "n_ubatch", "n_outputs_max", "flash_attn", "kv_unified")


def _worker(threads: int) -> str:
    """Starts an RPC worker on loopback, and returns its address."""
    command = [sys.executable, "-m", "llamaaddon", "rpc-server", "--port=0", f"--threads={threads}"]
    child = subprocess.Popen([*command, "--device=CPU"], stdout=subprocess.PIPE, text=True)
    atexit.register(child.kill)
    assert child.stdout is not None
    return child.stdout.readline().split()[-1]


class Blocking:
    """Runs each job of `Jobs` on one event loop."""

    def __init__(self, setup: Message) -> None:
        self._loop = asyncio.new_event_loop()
        self._jobs = Jobs(setup)
        self.hello = self._loop.run_until_complete(self._jobs.open())

    def __getattr__(self, name: str) -> Callable[[Message], Message]:
        return lambda job: self._loop.run_until_complete(getattr(self._jobs, name)(job))


class Jobs:
    def __init__(self, setup: Message) -> None:
        self._options = {key: setup[key] for key in ("threads", "sequences", "context_size") if setup[key]}
        self._options |= setup["engine"]
        workers = [_worker(setup["threads"]) for _ in range(setup.get("workers", 0))]
        self._options |= {"rpc": workers, "devices": [], "gpu_layers": -1 if workers else 0}
        self._llm = llamaaddon.Engine(setup["model"], **self._options)
        self._runs = itertools.count()

    async def open(self) -> Message:
        """Reports the settings that llama.cpp really got, so that the bare loop can take the same."""
        fragments: list[str] = []
        llamaaddon.setLogger(lambda _, text: fragments.append(text))
        await self._llm.open()
        llamaaddon.setLogger(None)
        log = "".join(fragments)
        settings: Message = {}
        for name in _LOGGED:
            value = re.findall(rf"llama_context: {name} += (\w+)", log)[-1]
            settings[name] = int(value) if value.isdigit() else value
        sequences = self._options.get("sequences", 1)  # the Engine has spare ones, and cells, for its cache
        settings |= {"n_seq_max": sequences, "n_ctx": sequences * self._llm.context_size}
        settings["cache_type"] = [*re.findall(r"K \((\w+)\)", log), "f16"][0]
        settings["load_mode"] = re.findall(r"load_mode = (\w+)", log)[0]
        settings["kernels"] = self._llm.model.getKernels()
        return {"version": version("llamaaddon"), "settings": settings}

    async def generate(self, job: Message) -> Message:
        constraint = {key: job[key] for key in ("grammar", "schema") if key in job}
        options = {"max_tokens": job["tokens"], "min_p": 0, "seed": job.get("seed", 1)}
        options |= job["sampling"] | constraint | {"ignore_eos": not (constraint or job.get("may_end"))}
        for number, other in enumerate(job.get("beside", ())):
            await self._llm.complete(other, max_tokens=1, cache_salt=f"beside {number}")
        if depth := job.get("depth", 0):
            await self._llm.complete(job["prompts"][0][:depth], max_tokens=1)
        run = next(self._runs)
        # After the first `depth` tokens, no run may be served by an earlier one.
        prompts = [[*prompt[:depth], 300 + run % 700, *prompt[depth + 1 :]] for prompt in job["prompts"]]
        if not depth:
            prompts, options["cache_salt"] = job["prompts"], str(run)
        start = perf_counter()
        results = await asyncio.gather(*(_read(self._llm.complete(prompt, **options)) for prompt in prompts))
        seconds = perf_counter() - start
        served = max(result.usage.cached_tokens for result in results)
        if not depth <= served <= max(depth, 1):  # 1 is BOS
            raise RuntimeError(f"the prefix cache served {served} tokens of a prompt, not {depth}")
        tokens = sum(result.usage.completion_tokens for result in results)
        return {"seconds": seconds, "tokens": tokens, "text": results[0].text}

    async def chat(self, job: Message) -> Message:
        """Streams the answers to all `messages` at once."""
        options = {"max_tokens": job["tokens"], "ignore_eos": True, "seed": 1, **job["sampling"]}
        options["cache_salt"] = str(next(self._runs))
        start = perf_counter()
        results = await asyncio.gather(*(_read(self._llm.chat(text, **options)) for text in job["messages"]))
        return {"seconds": perf_counter() - start, "tokens": sum(len(result.tokens) for result in results)}

    async def resume(self, job: Message) -> Message:
        """The first token of a conversation, after the other of two has pushed it out of the cells."""
        turn = [300 + next(self._runs) % 700] * 8
        for prompt in job["prompts"] * (1 if self._llm.stats().parked_bytes else 2):
            start = perf_counter()
            result = await self._llm.complete(prompt + turn, max_tokens=1)
        if result.usage.cached_tokens < len(prompt) or self._llm.stats().cells_total >= 2 * len(prompt):
            raise RuntimeError("the conversation did not come back from RAM")
        return {"seconds": perf_counter() - start}

    async def lag(self, job: Message) -> Message:
        """How late a 2 ms timer fires during generation: the 99th percentile."""
        generating = asyncio.ensure_future(self.generate(job))
        delays = []
        while not generating.done():
            due = perf_counter() + 0.002
            await asyncio.sleep(0.002)
            delays.append(perf_counter() - due)
        generating.result()
        return {"ms": 1000 * sorted(delays)[len(delays) * 99 // 100]}

    async def embed(self, job: Message) -> Message:
        start = perf_counter()
        vectors = await self._llm.embed(job["texts"])
        return {"seconds": perf_counter() - start, "texts": len(vectors)}

    async def look(self, job: Message) -> Message:
        """The time to the first token, from a PNG file's bytes. A changed pixel defeats the cache."""
        from PIL import Image  # here, or it would count in the peak memory

        picture = Image.open(job["picture"])
        picture.putpixel((0, 0), (next(self._runs) % 256, 0, 0))
        picture.save(file := io.BytesIO(), "PNG")
        messages = [{"role": "user", "content": [file.getvalue(), job["question"]]}]
        start = perf_counter()
        result = await self._llm.chat(messages, max_tokens=1, temperature=0)
        seconds = perf_counter() - start
        return {"seconds": seconds, "token": result.tokens[0], "prompt_tokens": result.usage.prompt_tokens}


async def _read(stream: Generation) -> Result:
    async for _ in stream:
        pass
    return stream.result


if __name__ == "__main__":
    serve(Blocking)
