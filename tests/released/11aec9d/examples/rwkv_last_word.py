"""Last-word evaluation, as in LAMBADA: how well does a model predict the final word of each passage?

python examples/rwkv_last_word.py MODEL [PASSAGES]
"""

import argparse
import asyncio
import math
from pathlib import Path

import llamaaddon

SAMPLES = [
    "Mara had lost her key, so she searched the garden until, under a pot, she found the key",
    "The kettle boiled. He put a bag in the cup, added water and milk, and drank his tea",
    "Tom threw the ball to Ida, and Ida, laughing, threw it straight back to Tom",
]


async def evaluate(model, passages):
    splits = [passage.rsplit(" ", 1) for passage in passages]
    async with llamaaddon.Engine(model) as llm:
        # RWKV has no token that starts a text. By convention a newline stands in for one.
        scores = await asyncio.gather(*(llm.score(f"\n{start}", f" {word}") for start, word in splits))
    perplexity = math.exp(-sum(sum(score.logprobs) for score in scores) / len(scores))
    accuracy = sum(score.is_greedy for score in scores) / len(scores)
    print(f"{len(scores)} passages, perplexity {perplexity:.2f}, accuracy {accuracy:.1%}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a .pth checkpoint or a GGUF file")
parser.add_argument("passages", nargs="?", type=Path, help="a text file with one passage on each line")
options = parser.parse_args()
lines = options.passages.read_text("utf-8").splitlines() if options.passages else SAMPLES
usable = [line.strip() for line in lines if " " in line.strip()]
if not usable:
    parser.error(f"{options.passages} has no line of two words or more")
asyncio.run(evaluate(options.model, usable))
