"""SmolVLM by name: against transformers, from the command line and through the server."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from server.serving import KEY, client_of, in_a_thread

import llamaaddon
from images.drawing import QUESTION, SMOLVLM, asking, noise, saved, word

RECORDED = json.loads((Path(__file__).parents[1] / "data/smolvlm-results.json").read_text("utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "cap", "tiles"), [("whole", None, 5), ("overview", 64, 1)])
def test_the_prompt_and_the_first_chances_are_those_of_transformers(encoded, case, cap, tiles):
    messages, recorded = asking(word("HOTEL"), QUESTION), RECORDED[case]
    with llamaaddon.SyncEngine(f"{SMOLVLM}:F16", image_tokens=cap) as engine:
        assert engine.render(messages).tokens == recorded["prompt"]
        result = engine.chat(messages, max_tokens=len(recorded["logprobs"]), temperature=0, top_logprobs=20)
        assert "hotel" in result.text.lower() and recorded["answer"].startswith(result.text)
        for ours, theirs in zip(result.top_logprobs, recorded["logprobs"], strict=False):
            assert [dict(ours)[token] for token, _ in theirs] == pytest.approx(
                [it for _, it in theirs], abs=0.1
            )
        chances = engine.classify(messages, ["Hotel.", "Garden."])
        assert chances["Hotel."] > 0.99 and len(encoded) == tiles


def test_a_cap_gives_the_largest_grid_within_it_whatever_the_shape():
    sizes = (50, 50), (400, 300), (100, 200), (900, 300), (3000, 1)
    tiles = {127: [1, 1, 1, 1, 1], 256: [1, 1, 3, 4, 4], 700: [10, 10, 9, 9, 5], 5000: [17, 13, 9, 9, 5]}
    for cap, expected in tiles.items():
        with llamaaddon.SyncEngine(SMOLVLM, image_tokens=cap, context_size=64) as engine:
            counts = [engine.render(asking(noise(*size))).tokens.count(-1) for size in sizes]
        assert counts == [64 * count for count in expected]


@pytest.mark.slow
def test_the_command_line_reads_a_word_from_a_file_and_from_a_pipe(tmp_path):
    word("HOTEL").save(path := tmp_path / "sign.jpg")
    for image, piped in (path, b""), ("/dev/stdin", path.read_bytes()):
        command = [sys.executable, "-m", "llamaaddon", "chat", "-m", SMOLVLM, "--image", image, QUESTION]
        options = ["--image-tokens", "64", "--temperature", "0", "--max-tokens", "12"]
        done = subprocess.run([*command, *options], input=piped, capture_output=True, timeout=600)
        assert (done.returncode, b"hotel" in done.stdout.lower(), done.stderr) == (0, True, b""), done.stdout


def test_the_server_reads_a_word_from_inline_data():
    url = f"data:image/png;base64,{base64.b64encode(saved(word('HOTEL'))).decode()}"
    app = llamaaddon.server.create_app({"eyes": llamaaddon.Engine(SMOLVLM, image_tokens=64)}, api_key=KEY)
    with in_a_thread(app) as address, client_of(address) as client:

        def ask(url):
            image = {"type": "image_url", "image_url": {"url": url}}
            messages = asking(image, {"type": "text", "text": QUESTION})
            options = {"temperature": 0, "max_tokens": 12, "stream": True}
            return client.chat.completions.create(model="eyes", messages=messages, **options)

        assert "hotel" in "".join(chunk.choices[0].delta.content or "" for chunk in ask(url)).lower()
        parts = asking({"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION})
        again = client.responses.create(model="eyes", input=parts, temperature=0, max_output_tokens=12)
        assert "hotel" in again.output_text.lower() and again.usage.input_tokens_details.cached_tokens > 64
        with pytest.raises(openai.BadRequestError, match="image 0 of message 0 is damaged"):
            ask(url[:102])
