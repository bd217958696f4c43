"""Pictures for the tests, which are the same with any version of Pillow."""

import io

import numpy as np
from PIL import Image

SMOLVLM = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What word is written in this picture?"

_LETTERS = {
    "H": "10001 10001 10001 11111 10001 10001 10001",
    "O": "01110 10001 10001 10001 10001 10001 01110",
    "T": "11111 00100 00100 00100 00100 00100 00100",
    "E": "11111 10000 10000 11110 10000 10000 11111",
    "L": "10000 10000 10000 10000 10000 10000 11111",
}


def word(text):
    """Black on white, 512 by 128: SmolVLM makes four tiles and an overview of it."""
    page = np.full((16, 64), 255, np.uint8)
    for number, letter in enumerate(text):
        dots = np.array([[*map(int, row)] for row in _LETTERS[letter].split()], np.uint8)
        page[4:11, 15 + 7 * number :][:, :5] = 255 - 255 * dots
    return Image.fromarray(page.repeat(8, 0).repeat(8, 1)).convert("RGB")


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def saved(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]
