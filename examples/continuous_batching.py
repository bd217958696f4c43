"""Continuous batching with the addon alone: requests join and leave between batches, which they all share."""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import llamaaddon

SEQUENCES = 3


@dataclass
class Request:
    sampler: llamaaddon.AddonSampler
    unread: list[int]  # the rest of the prompt, and later the last sampled token
    position: int = 0
    sampled: asyncio.Queue[int | Exception] = field(default_factory=asyncio.Queue)


class Batcher:
    """Any number of handlers may call `generate`. One task runs `serve`, and only it fills batches."""

    def __init__(self, model: llamaaddon.AddonModel, context: llamaaddon.AddonContext) -> None:
        self.model, self.context = model, context
        self.running: dict[int, Request] = {}  # by sequence
        self.has_work = asyncio.Event()
        self.free: asyncio.Queue[int] = asyncio.Queue()
        for sequence in range(SEQUENCES):
            self.free.put_nowait(sequence)

    async def generate(self, prompt: str, max_tokens: int) -> AsyncGenerator[str, None]:
        request = Request(llamaaddon.AddonSampler(self.model), self.model.tokenize(prompt).tolist())
        if not request.unread:
            raise ValueError("the prompt is empty")
        decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span tokens
        sequence = await self.free.get()
        self.running[sequence] = request
        try:
            for _ in range(max_tokens):
                self.has_work.set()
                token = await request.sampled.get()
                if isinstance(token, Exception):
                    raise token
                if self.model.isEogToken(token):
                    return
                yield decoder.decode(self.model.getTokenBytes(token))
                request.unread = [token]
        finally:
            del self.running[sequence]
            self.context.disposeSequence(sequence)  # also while a batch is being decoded
            self.free.put_nowait(sequence)

    async def serve(self) -> None:
        while True:
            await self.has_work.wait()
            self.has_work.clear()
            while ready := {key: request for key, request in self.running.items() if request.unread}:
                await self.step(ready)
                await asyncio.sleep(0)  # the handlers take their tokens, and so join the next batch

    async def step(self, ready: dict[int, Request]) -> None:
        """Streams come first, so a long prompt is read in pieces and never holds them up."""
        room = self.context.getBatchSize()
        self.context.initBatch(room)
        parts = []
        for sequence, request in sorted(ready.items(), key=lambda item: len(item[1].unread)):
            tokens = request.unread[:room]
            outputs = [len(tokens) - 1] if len(tokens) == len(request.unread) else []
            rows = self.context.addToBatch(sequence, request.position, tokens, outputs)
            parts.append((request, len(tokens), rows))
            room -= len(tokens)
        try:
            await self.context.decodeBatch()
        except llamaaddon.ContextFullError as error:  # nothing has changed, so the others go on
            assert error.sequence is not None
            ready[error.sequence].unread = []
            ready[error.sequence].sampled.put_nowait(error)
            return
        for request, count, rows in parts:
            request.unread, request.position = request.unread[count:], request.position + count
            for row in rows:
                request.sampled.put_nowait(await self.context.sampleToken(row, request.sampler))


async def handle(batcher: Batcher, prompt: str) -> None:
    try:
        async with contextlib.aclosing(batcher.generate(prompt, max_tokens=8)) as pieces:
            print(repr(prompt + "".join([piece async for piece in pieces])))
    except llamaaddon.ContextFullError as error:
        print(f"Refused: {error}")


async def main() -> None:
    path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    prompts = ["The capital of France is", "word " * 300, "One, two, three,", "The opposite of hot is"]
    async with (
        llamaaddon.AddonModel(path) as model,
        llamaaddon.AddonContext(
            model, contextSize=256 * SEQUENCES, sequences=SEQUENCES, batchSize=64
        ) as context,
    ):
        batcher = Batcher(model, context)
        server = asyncio.create_task(batcher.serve())
        handlers = asyncio.gather(*(handle(batcher, prompt) for prompt in prompts))
        done, _ = await asyncio.wait([server, handlers], return_when=asyncio.FIRST_COMPLETED)
        server.cancel()
        done.pop().result()  # the server ends only by failing


if __name__ == "__main__":
    asyncio.run(main())
