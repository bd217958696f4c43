import llamaaddon

async with llamaaddon.Engine("hf:HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    async for text in llm.chat("Name three rivers.", max_tokens=30):
        print(text, end="")
    mood = await llm.chat("Is 'I love it' positive or negative?", choices=["positive", "negative"])
    print(mood.value)

model = llamaaddon.AddonModel(llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct"))
await model.init()
context = llamaaddon.AddonContext(model, contextSize=2048)
await context.init()

tokens = model.tokenize("The capital of France is", False)
context.initBatch(len(tokens))
[index] = context.addToBatch(0, 0, tokens, [len(tokens) - 1])
await context.decodeBatch()
token = await context.sampleToken(index, llamaaddon.AddonSampler(model))
print(model.detokenize([token]))  # " Paris"
await model.dispose()
