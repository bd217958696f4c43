"""Tiny models with draft heads."""

import random
from pathlib import Path

import shapes
from gguf import GGMLQuantizationType as Type

RECORD = Path(__file__).parents[2] / "data/head-drafts.json"
TEXT, PROMPT_LENGTH = random.Random(0).choices(range(258, 512), k=160), 100
QWEN = shapes.qwen35(512, 4, 64, 64, (2, 1), (2, 1), state=32)
GEMMA = shapes.gemma4(512, 64, 64, 2, 4, 32, window=48)
GEMMA.facts["expert_used_count"] = 4  # so no tie can matter


def write_all(folder):
    """Each model's file, and its head's if that is another."""

    def write(name, shape):
        (folder / name).parent.mkdir(exist_ok=True)
        return shapes.write(shape, folder / name, Type.F32)

    qwen = shapes.with_head(QWEN)
    return {
        "qwen": (write("qwen/model.gguf", qwen), None),
        "qwen-apart": (
            write("apart/model.gguf", QWEN),
            write("apart/mtp-model.gguf", shapes.head_alone(qwen)),
        ),
        "gemma": (
            write("gemma/model.gguf", GEMMA),
            write("gemma/mtp-model.gguf", shapes.assistant(GEMMA, 32)),
        ),
    }
