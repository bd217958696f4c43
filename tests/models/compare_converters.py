"""Compares our converter with llama.cpp's on a trained model. `.ci/converters` runs it."""

import asyncio
import tempfile
from pathlib import Path

import numpy as np
from models import scripts
from models.evaluation import logits

from llamaaddon import AddonModel
from llamaaddon.models import convert_model, hub
from llamaaddon.models.conversion.bundled import models as bundled
from llamaaddon.models.conversion.folder import Folder

SMOLLM3 = "hf:HuggingFaceTB/SmolLM3-3B"
PROMPT = "The capital of France is Paris, and the capital of Italy is"


async def answers(path):
    async with AddonModel(path, vocabOnly=True) as model:
        tokens = [model.tokenize(text, True).tolist() for text in (PROMPT, *scripts.texts(100))]
    return tokens, await logits(path, tokens[0])


async def compare(path):
    our_tokens, ours = await answers(convert_model(SMOLLM3, path, "bf16"))
    bundled.write(Folder(hub.fetch(hub.parse(SMOLLM3))), path, "bf16")
    their_tokens, theirs = await answers(path)
    print(f"{SMOLLM3}: the two converters' logits differ by {np.abs(ours - theirs).max()}")
    assert our_tokens == their_tokens and np.array_equal(ours, theirs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(compare(Path(scratch, "m.gguf")))
