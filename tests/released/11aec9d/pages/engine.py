import asyncio

import llamaaddon

llm = await llamaaddon.Engine(sequences=4, context_size=1024).open()

reply = await llm.chat([{"role": "user", "content": "Hi"}], max_tokens=16)
print(reply.text, reply.finish_reason, reply.usage)

stream = llm.complete("Once upon a time", temperature=0, stop=["."])
async for text in stream:
    print(text, end="")
print(stream.result.tokens)

answers = await asyncio.gather(*(llm.complete(f"{n} + 1 =", max_tokens=2) for n in range(10)))

from pydantic import BaseModel, Field


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)


person = (await llm.chat("Invent a person, as JSON.", schema=Person)).value
print(person.name, person.age)

score = await llm.score("The capital of France is", " Paris.")
print(sum(score.logprobs), score.is_greedy)

await llm.close()

async with llamaaddon.Engine("hf:sentence-transformers/all-MiniLM-L6-v2") as embedder:
    vectors = await embedder.embed(["A cat sleeps.", "Revenue grew."])  # float32, (2, 384), unit length

async with llamaaddon.Engine("hf:cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = await reranker.rank("How big is Berlin?", ["Berlin has 3.7 million people.", "Bananas."])

async with llamaaddon.Engine("hf:google/flan-t5-small") as t5:
    print((await t5.complete("translate English to German: Good morning", temperature=0)).text)
