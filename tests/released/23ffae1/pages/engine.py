import llamaaddon

llm = await llamaaddon.Engine("hf:HuggingFaceTB/SmolLM2-135M-Instruct", context_size=1024).open()

reply = await llm.chat("Hi", max_tokens=16)
print(reply.text, reply.finish_reason, reply.usage)

stream = llm.complete("Once upon a time", max_tokens=16, temperature=0, stop=["."])
async for text in stream:
    print(text, end="")
print(stream.result.usage)

with llamaaddon.SyncEngine(context_size=512) as blocking:
    print(blocking.chat("Hi", max_tokens=8).text)

    for text in blocking.chat("Name a river.", max_tokens=8, stream=True):
        print(text, end="")

import asyncio

answers = await asyncio.gather(*(llm.complete(f"{n} + 1 =", max_tokens=2) for n in range(6)))

history = [{"role": "system", "content": "Be brief."}]
for number in range(70):
    history += [{"role": "user", "content": f"Say {number}."}, {"role": "assistant", "content": f"{number}."}]
history.append({"role": "user", "content": "Say 7."})
reply = await llm.chat(history, overflow="drop_oldest", max_tokens=4)
print(f"the model did not see messages {reply.dropped[0]} to {reply.dropped[-1]}")

from llamaaddon.engine import PromptProgress, TextDelta

async for event in llm.complete("Once upon a time", max_tokens=4).events():
    if isinstance(event, PromptProgress):
        print(f"read {event.done} of {event.total} tokens, {event.cached} from the cache")
    elif isinstance(event, TextDelta):
        print(repr(event.text), event.tokens)

stream = llm.chat("Tell me a story.", max_tokens=16)
await stream.accepted()
async for text in stream:
    break
print(stream.usage)  # known even after a cancel
print(llm.stats())  # running and waiting requests, and totals

await llm.close()

async with llamaaddon.Engine("hf:sentence-transformers/all-MiniLM-L6-v2") as embedder:
    vectors = await embedder.embed(["A cat sleeps.", "Revenue grew."])  # float32, (2, 384), unit length

async with llamaaddon.Engine("hf:cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = await reranker.rank("How big is Berlin?", ["Berlin has 3.7 million people.", "Bananas."])

async with llamaaddon.Engine("hf:google/flan-t5-small") as t5:
    print((await t5.complete("translate English to German: Good morning", temperature=0, max_tokens=8)).text)
