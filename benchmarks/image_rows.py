"""Rows for a picture in chat, against mtmd's own helper on the same files and threads."""

from __future__ import annotations

import llamaaddon
from benchmarks.environments import MTMD, OUR_IMAGES, OURS, work_folder
from benchmarks.measuring import Contender, Row, Target
from benchmarks.workload import Workload, field
from llamaaddon.models.projectors import find_projector

_MODEL = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTION = "What word is written in this picture?"
_PROMPT = f"<|im_start|>User:<__media__>{_QUESTION}<end_of_utterance>\nAssistant:"


def first_token(w: Workload, again: bool) -> Row:
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (1024, 256), "white")
    ImageDraw.Draw(picture).text((200, 30), "HOTEL", "black", font_size=180)
    picture.save(file := work_folder() / "word.png")
    model = llamaaddon.resolve_model(_MODEL)
    job = {"do": "look", "picture": str(file), "question": _QUESTION, "prompt": _PROMPT, "again": again}
    job["projector"] = str(find_projector(_MODEL, model))
    contenders = {
        MTMD: Contender(w.setup(MTMD, model=model), job),
        OURS: Contender(w.setup(OUR_IMAGES, model=model), job),
    }
    title = "SmolVLM-256M Q8_0, first token " + (
        "of a second question on a picture, which mtmd's helper reads anew"
        if again
        else "after a picture of 5 tiles"
    )
    return Row(title, "ms", field("seconds", 1000), contenders, [Target(20 if again else 2, OURS)])
