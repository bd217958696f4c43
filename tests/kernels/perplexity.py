"""Perplexity on Python's own documentation. As a program: `perplexity.py MODEL TOKENS [CACHE_TYPE]`."""

import asyncio
import sys
from pydoc_data.topics import topics

import numpy as np

import llamaaddon

TEXT = " ".join((topics["execmodel"] + topics["objects"] + topics["types"] + topics["specialnames"]).split())


async def perplexity(path, count, kernels, cache_type=None, window=None):
    """Of the first `count` tokens, in one sequence that starts afresh after each `window` of them."""
    async with (
        llamaaddon.AddonModel(path, gpuLayers=0, kernels=kernels) as model,
        llamaaddon.AddonContext(model, contextSize=count, batchSize=256, kvCacheType=cache_type) as context,
    ):
        tokens, total = model.tokenize(TEXT)[: count + 1], 0.0
        assert len(tokens) == count + 1
        for start in range(0, count, 256):
            targets = tokens[start + 1 : start + 257]
            if (position := start % (window or count)) == 0:
                context.disposeSequence(0)
            context.initBatch(len(targets))
            context.addToBatch(0, position, tokens[start : start + len(targets)], range(len(targets)))
            await context.decodeBatch()
            for index, target in enumerate(targets):
                row = context.getLogits(index)
                total += np.log(np.exp(row - row.max()).sum(dtype=np.float64)) + row.max() - row[target]
    return np.exp(total / count)


if __name__ == "__main__":
    file, length = llamaaddon.resolve_model(sys.argv[1]), int(sys.argv[2])
    ours, theirs = (
        asyncio.run(perplexity(file, length, name, *sys.argv[3:])) for name in ("auto", "llama.cpp")
    )
    print(f"ours {ours:.3f}, llama.cpp's {theirs:.3f}: {ours / theirs - 1:+.2%}")
