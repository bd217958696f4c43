"""llamaaddon as a subject: the Engine through its public API, and the awaited addon loop beside it."""

import asyncio
import contextlib
import functools
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from time import perf_counter
from typing import Any

from protocol import Message, serve

import llamaaddon

_LOGGED = ("n_ctx", "n_seq_max", "n_batch", "n_ubatch", "n_outputs_max", "flash_attn", "kv_unified")


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    """Each spins until it is killed, or its parent is."""
    code = (
        "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(9999))"
    )
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            child = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
            )
            stack.callback(child.kill)
            assert child.stdout is not None
            child.stdout.readline()
        yield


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
        self._options = {key: setup[key] for key in ("threads", "sequences", "context_size")} | setup[
            "engine"
        ]
        self._create = functools.partial(llamaaddon.Engine, setup["model"], gpu_layers=0, **self._options)
        self._llm = self._create()
        self._second: Jobs | None = None
        self._setup = setup
        self._context: llamaaddon.AddonContext | None = None
        self._settings: Message = {}
        self._fillers = itertools.count()

    async def open(self) -> Message:
        """Reports the settings that llama.cpp really got, so that the bare loop can take the same."""
        fragments: list[str] = []
        llamaaddon.setLogger(lambda _, text: fragments.append(text))
        await self._llm.open()
        llamaaddon.setLogger(None)
        log = "".join(fragments)
        for name in _LOGGED:
            value = re.findall(rf"llama_context: {name} += (\w+)", log)[0]
            self._settings[name] = int(value) if value.isdigit() else value
        self._settings["cache_type"] = [*re.findall(r"K \((\w+)\)", log), "f16"][0]
        self._settings["load_mode"] = re.findall(r"load_mode = (\w+)", log)[0]
        self._settings["kernels"] = self._llm.model.getKernels()
        return {"version": version("llamaaddon"), "settings": self._settings}

    async def _forget(self) -> None:
        """Fill every sequence with a token that begins no prompt, which evicts the prefix cache."""
        size = self._llm.model.getVocabularySize()
        tokens = [size // 2 + next(self._fillers) % (size // 4) for _ in range(self._options["sequences"])]
        await asyncio.gather(*(self._llm.complete([token], max_tokens=1) for token in tokens))

    async def _stream(self, prompt: Any, **options: Any) -> Any:
        stream = self._llm.complete(prompt, **options)
        async for _ in stream:
            pass
        return stream.result

    async def generate(self, job: Message) -> Message:
        """With `cached`, the prompts are evaluated beforehand on purpose, and may be texts."""
        constraint = {key: job[key] for key in ("grammar", "schema") if key in job}
        options = {"max_tokens": job["tokens"], "min_p": 0, "seed": job.get("seed", 1)}
        options |= job["sampling"] | constraint | {"ignore_eos": not (constraint or job.get("may_end"))}
        depth = job.get("depth", 0)
        for prompt in job.get("idle", ()):
            await self._llm.complete(prompt, max_tokens=1)
        if job.get("cached"):
            await asyncio.gather(*(self._llm.complete(prompt, max_tokens=1) for prompt in job["prompts"]))
        elif depth:
            await self._llm.complete(job["prompts"][0][:depth], max_tokens=1)
        else:
            await self._forget()
        with _busy_processes(job.get("busy", 0)):
            start = perf_counter()
            results = await asyncio.gather(*(self._stream(prompt, **options) for prompt in job["prompts"]))
            seconds = perf_counter() - start
        served = max(result.usage.cached_tokens for result in results)
        if not job.get("cached") and not depth <= served <= max(depth, 1):  # 1 is BOS
            raise RuntimeError(f"the prefix cache served {served} tokens of a prompt, not {depth}")
        for prompt in job.get("idle", ()):
            if (await self._llm.complete(prompt, max_tokens=1)).usage.cached_tokens < len(prompt) - 1:
                raise RuntimeError("a sequence that was meant to stay idle lost its tokens")
        tokens = sum(result.usage.completion_tokens for result in results)
        ends = sum(result.finish_reason == "stop" for result in results)
        return {"seconds": seconds, "tokens": tokens, "with_ends": tokens + ends, "text": results[0].text}

    async def call(self, job: Message) -> Message:
        """Any method of the Engine, with nothing cached."""
        await self._forget()
        start = perf_counter()
        await getattr(self._llm, job["method"])(*job["arguments"], **job["options"])
        return {"seconds": perf_counter() - start}

    async def offer_tools(self, job: Message) -> Message:
        tools = [{"name": name, "parameters": {"properties": {"city": {"type": "string"}}}} for name in "ab"]
        prompt = (await self._llm.render(job["text"], tools=tools)).tokens
        openers = [int(self._llm.model.tokenize(text, True)[0]) for text in ("<tool_call>", '{"', '[{"')]
        options = {"max_tokens": job["tokens"], "ignore_eos": True, "temperature": 0}
        options["logit_bias"] = dict.fromkeys(openers, float("-inf"))
        await self._llm.complete(prompt, max_tokens=1)
        start = perf_counter()
        if job.get("offers"):
            result = await self._llm.chat(job["text"], tools=tools, **options)
        else:
            result = await self._llm.complete(prompt, **options)
        if len(result.tokens) != job["tokens"]:
            raise RuntimeError("the model called a tool all the same")
        return {"seconds": perf_counter() - start}

    async def restarted(self, job: Message) -> Message:
        """The first token of a new Engine. If `stored`, an earlier one has left the prompt on disk."""
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2 if job.get("stored") else 1):
                async with self._create(cache_dir=folder if job.get("stored") else None) as llm:
                    start = perf_counter()
                    await llm.complete(job["prompts"][0], max_tokens=1)
                    seconds = perf_counter() - start
        return {"seconds": seconds}

    async def converse(self, job: Message) -> Message:
        await self._forget()
        messages, usages = [{"role": "system", "content": "You are a librarian."}], []
        for text in job["texts"]:
            messages.append({"role": "user", "content": text})
            reply = await self._llm.chat(messages, max_tokens=job["tokens"], overflow="drop_oldest")
            messages.append(reply.message)
            usages.append(reply.usage)
        return {"cached": sum(one.cached_tokens for one in usages) / sum(one.prompt_tokens for one in usages)}

    async def together(self, job: Message) -> Message:
        """Two Engines generate at once."""
        if self._second is None:
            self._second = Jobs(self._setup)
            await self._second.open()
        answers = await asyncio.gather(self.generate(job), self._second.generate(job))
        return {
            "seconds": max(one["seconds"] for one in answers),
            "tokens": sum(one["tokens"] for one in answers),
        }

    async def reopen(self, _: Message) -> Message:
        start = perf_counter()
        async with self._create():
            return {"seconds": perf_counter() - start}

    async def rank(self, job: Message) -> Message:
        start = perf_counter()
        scores = await self._llm.rank(job["query"], job["texts"])
        return {"seconds": perf_counter() - start, "texts": len(scores)}

    async def embed(self, job: Message) -> Message:
        start = perf_counter()
        if job.get("one_by_one"):
            vectors: Any = await asyncio.gather(*map(self._llm.embed, job["texts"]))
        else:
            vectors = await self._llm.embed(job["texts"])
        return {"seconds": perf_counter() - start, "texts": len(vectors)}

    async def between(self, job: Message) -> Message:
        """The time for each token of a stream that passes outside llama.cpp's evaluation."""
        evaluating = self._llm._loaded.runner._context._seconds_evaluating
        before = evaluating()
        start = perf_counter()
        await self._stream(job["prompts"][0], max_tokens=job["tokens"], ignore_eos=True, **job["sampling"])
        return {"ms": 1000 * (perf_counter() - start - evaluating() + before) / job["tokens"]}

    async def gap(self, job: Message) -> Message:
        """The longest pause in a stream while a long prompt is read, in mean times for a token."""
        await self._forget()
        times: list[float] = []
        arrival = None
        async for _ in self._llm.complete(job["prompts"][0], temperature=0, ignore_eos=True):
            times.append(perf_counter())
            if arrival is not None and arrival.done():
                break
            if len(times) == job["tokens"]:
                arrival = asyncio.ensure_future(self._llm.complete(job["prompts"][1], max_tokens=1))
        else:
            raise RuntimeError("the stream ended before the long prompt was read")
        arrival.result()
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        return {"gaps": max(gaps[job["tokens"] - 1 :]) / statistics.mean(gaps[: job["tokens"] - 1])}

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

    async def churn(self, job: Message) -> Message:
        """Many short requests, `at_once` at a time, with every third one cancelled."""
        import psutil

        numbers = iter(range(job["requests"]))
        ends: list[float] = []
        memory: list[int] = []
        fifth, size = job["requests"] // 5, self._llm.model.getVocabularySize()

        async def request(number: int) -> None:
            prompt = [number % size, number // size, 1, 2]
            if number % 3:
                await self._llm.complete(prompt, max_tokens=4, ignore_eos=True)
            elif number % 2:  # while it runs
                async for _ in self._llm.complete(prompt, ignore_eos=True):
                    break
            else:  # while it waits
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._llm.complete(prompt, ignore_eos=True), 0.001)

        async def client() -> None:
            for number in numbers:
                await request(number)
                ends.append(perf_counter())
                if len(ends) in (fifth, job["requests"]):
                    memory.append(psutil.Process().memory_info().rss)

        start = perf_counter()
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(job["at_once"]))), 600)
        return {"seconds": ends[-1] - start, "MB": (memory[1] - memory[0]) / 1e6}

    async def _empty_context(self) -> llamaaddon.AddonContext:
        if self._context is None:
            settings = self._settings
            self._context = llamaaddon.AddonContext(
                self._llm.model,
                threads=self._options["threads"],
                contextSize=settings["n_ctx"],
                sequences=settings["n_seq_max"],
                batchSize=settings["n_ubatch"],
                maxOutputs=settings["n_outputs_max"],
                flashAttention={"enabled": True, "disabled": False}.get(settings["flash_attn"]),
                unifiedCache=settings["kv_unified"] == "true",
                kvCacheType=settings["cache_type"],
            )
            await self._context.init()
        self._context.disposeSequence(0)
        return self._context

    async def addon_loop(self, job: Message) -> Message:
        context, sampler = await self._empty_context(), llamaaddon.AddonSampler(self._llm.model)
        tokens, position = job["prompts"][0], 0
        start = perf_counter()
        for _ in range(job["tokens"]):
            context.initBatch(len(tokens))
            [index] = context.addToBatch(0, position, tokens, [len(tokens) - 1])
            await context.decodeBatch()
            position += len(tokens)
            tokens = [await context.sampleToken(index, sampler)]
        return {"seconds": perf_counter() - start, "tokens": job["tokens"]}

    async def cancel(self, job: Message) -> Message:
        """The longest time from `cancel()` until the context is usable, over cancels at several `delays`."""
        waits = []
        for delay in job["delays"]:
            context = await self._empty_context()
            tokens = job["prompts"][0][: context.getBatchSize()]
            context.initBatch(len(tokens))
            context.addToBatch(0, 0, tokens, [len(tokens) - 1])
            decoding = asyncio.ensure_future(context.decodeBatch())
            await asyncio.sleep(delay)
            start = perf_counter()
            if decoding.cancel():
                await asyncio.wait([decoding])
                waits.append(perf_counter() - start)
        if not waits:
            raise RuntimeError("every decode ended before it could be cancelled")
        return {"ms": 1000 * max(waits)}


if __name__ == "__main__":
    serve(Blocking)
