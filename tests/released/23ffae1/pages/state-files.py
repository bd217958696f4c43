import llamaaddon

path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
async with llamaaddon.AddonModel(path) as model, llamaaddon.AddonContext(model, sequences=2) as context:
    tokens = model.tokenize("The capital of France")
    context.initBatch(len(tokens))
    context.addToBatch(0, 0, tokens, [])
    await context.decodeBatch()

    await context.saveSequenceStateToFile("prompt.state", 0, tokens)
    restored = await context.loadSequenceStateFromFile("prompt.state", 1, 2048)  # at most 2,048 tokens
    print(model.detokenize(restored))

    await context.setSequenceState(1, await context.getSequenceState(0))  # the same, in memory
