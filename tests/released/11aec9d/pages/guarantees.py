import asyncio

import llamaaddon

path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
async with llamaaddon.AddonModel(path) as model, llamaaddon.AddonContext(model) as context:
    tokens = model.tokenize("A long prompt. " * 500, False)
    context.initBatch(len(tokens))
    context.addToBatch(0, 0, tokens, [len(tokens) - 1])
    try:
        await asyncio.wait_for(context.decodeBatch(), 0.01)
    except asyncio.TimeoutError:
        print("continue at position", context.getSequenceKvCacheMaxPosition(0) + 1)
