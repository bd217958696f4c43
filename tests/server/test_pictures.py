"""Pictures in each protocol, and the room that their pixels take."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
from images.drawing import saved, word
from PIL import Image

import llamaaddon
from llamaaddon.engine._input import pixels
from llamaaddon.server import _service
from server.serving import HI, anthropic_of, client_of, in_a_thread, ollama_of, until

QUESTION = "What word is written in this image?"


def asking(url, **more):
    return {
        "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}],
        **more,
    }


def url_of(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def test_each_client_has_a_word_read(sighted):
    picture = word("HOTEL")
    url, question = url_of(picture), {"type": "text", "text": QUESTION}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    greedy = {"temperature": 0, "max_tokens": 12}
    with client_of(sighted) as theirs, anthropic_of(sighted) as claude, ollama_of(sighted) as local:
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}]
        texts = [
            theirs.chat.completions.create(model="chat", messages=messages, **greedy)
            .choices[0]
            .message.content
        ]
        messages = [{"role": "user", "content": [{"type": "image", "source": source}, question]}]
        reply = claude.messages.create(model="chat", messages=messages, max_tokens=12, extra_body=greedy)
        assert claude.messages.count_tokens(model="chat", messages=messages).input_tokens > 64
        messages = [{"role": "user", "content": QUESTION, "images": [saved(picture)]}]
        texts += [reply.content[0].text, local.chat("chat", messages, options=greedy).message.content]
        texts.append(local.generate("chat", QUESTION, images=[saved(picture)], options=greedy).response)
        assert "vision" in local.show("chat").capabilities
    assert all("hotel" in text.lower() for text in texts), texts


@pytest.fixture
def tiny(sighted_path):
    engine = llamaaddon.Engine(sighted_path, threads=1, sequences=8, image_tokens=16)
    with in_a_thread(llamaaddon.server.create_app({"chat": engine})) as address:
        yield address


def test_large_pictures_take_turns_and_keep_no_other_request_waiting(tiny, monkeypatch):
    monkeypatch.setattr(_service, "_PIXELS_AT_ONCE", 256 * 256)
    decoding, decoded, may_go = [], pixels.decoded, []

    def slowly(image):
        decoding.append(image.source)
        until(lambda: may_go)
        return decoded(image)

    monkeypatch.setattr(pixels, "decoded", slowly)
    bodies = [asking(url_of(Image.new("L", (256, 256), shade)), max_tokens=1) for shade in range(8)]
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda body: tiny.post("/v1/chat/completions", **body), bodies)
        until(lambda: decoding)
        tiny.send("/v1/chat/completions", bodies[0]).close()
        assert tiny.post("/v1/chat/completions", messages=HI, max_tokens=1).status_code == 200
        may_go.append(True)
        assert [reply.status_code for reply in replies] == [200] * 8
    # Each is decoded to be known and to be encoded, and no other comes between the two.
    assert decoding[::2] == decoding[1::2] and len({*decoding}) == 8


def test_a_url_of_escapes_that_is_no_picture_is_refused_by_its_field(tiny):
    reply = tiny.post("/v1/chat/completions", **asking("data:image/png;base64," + "%41" * 5_000_000))
    assert (reply.status_code, reply.json()["error"]["param"]) == (
        400,
        "messages[0].content[0].image_url.url",
    )
