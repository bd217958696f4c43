"""What a server asks of an Engine: a model's card, an image's size, and an error's argument."""

import base64
import tracemalloc
import urllib.parse

import pytest
from images.drawing import noise, saved

from llamaaddon import Engine, ModelLoadError
from llamaaddon.engine import image_size


def test_a_card_says_what_the_loaded_model_does(smol, f16_path, tmp_path):
    card = Engine(f16_path).describe()
    assert (card.kind, card.type, card.context_size, card.reads_images) == ("generative", "F16", 8192, False)
    assert (card.parameters, card.size) == (134_515_008, f16_path.stat().st_size)
    assert card.metadata["general.architecture"] == "llama" and "tokenizer.ggml.tokens" not in card.metadata
    assert smol.describe().context_size == smol.context_size
    with f16_path.open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(1000))
    with pytest.raises(ModelLoadError, match="damaged"):
        Engine(tmp_path / "cut.gguf").describe()


def test_an_escaped_url_is_read_in_little_more_memory_than_it_has():
    text = urllib.parse.quote(base64.encodebytes(saved(noise(30, 20))), safe="")
    assert image_size(f"data:image/png;base64,{text}") == (30, 20)
    for filling in ("%41", "AA "):
        url = "data:image/png;base64," + filling * 1_000_000
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match="the image is"):
                image_size(url)
            assert tracemalloc.get_traced_memory()[1] < 5 * len(url)
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 2},
        {"logit_bias": {10**6: 1}},
        {"user": "u" * 5000},
        {"schema": {"type": "tools"}},
        {"regex": "("},
        {"tools": [{"name": "top_p schema"}]},
        {"tool_choice": "g", "tools": [{"name": "f"}]},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_an_error_has_the_argument_that_it_is_about(tiny, options):
    with pytest.raises(ValueError) as caught:
        await tiny.chat("Hi", max_tokens=1, **options)
    assert caught.value.argument == next(iter(options))
