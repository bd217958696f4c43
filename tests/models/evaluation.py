"""Running a converted file on llama.cpp, and reading what is in it."""

import gguf
import numpy as np

import llamaaddon


async def logits(path, tokens, **options):
    """One row of logits per token."""
    async with (
        llamaaddon.AddonModel(path, gpuLayers=0) as model,
        llamaaddon.AddonContext(model, contextSize=256, threads=1, **options) as context,
    ):
        context.initBatch(len(tokens))
        indexes = context.addToBatch(0, 0, tokens, list(range(len(tokens))))
        await context.decodeBatch()
        return np.array([np.array(context.getLogits(int(index))) for index in indexes])


def log_softmax(rows):
    shifted = rows.astype(np.float64) - rows.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
