"""SmolVLM by name: against transformers, from the command line and through the server."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest
from server.serving import KEY, client_of, in_a_thread

import llamaaddon
from images.drawing import QUESTION, SMOLVLM, asking, saved, word

RECORDED = json.loads((Path(__file__).parents[1] / "data/smolvlm-results.json").read_text("utf-8"))


def test_the_prompt_and_the_first_chances_are_those_of_transformers(encoded):
    messages = asking(word("HOTEL"), QUESTION)
    with llamaaddon.SyncEngine(f"{SMOLVLM}:F16") as engine:
        assert engine.render(messages).tokens == RECORDED["prompt"]
        result = engine.chat(messages, max_tokens=len(RECORDED["logprobs"]), temperature=0, top_logprobs=20)
        assert "hotel" in result.text.lower() and RECORDED["answer"].startswith(result.text)
        for ours, theirs in zip(result.top_logprobs, RECORDED["logprobs"], strict=False):
            assert [dict(ours)[token] for token, _ in theirs] == pytest.approx(
                [it for _, it in theirs], abs=0.1
            )
        chances = engine.classify(messages, ["Hotel.", "Garden."])
        assert chances["Hotel."] > 0.99 and len(encoded) == 5


def test_the_command_line_reads_a_word(tmp_path):
    word("HOTEL").save(path := tmp_path / "sign.jpg")
    command = [sys.executable, "-m", "llamaaddon", "chat", "-m", SMOLVLM, "--image", path, QUESTION]
    options = ["--image-tokens", "128", "--temperature", "0", "--max-tokens", "12"]
    done = subprocess.run(
        [*command, *options], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, "hotel" in done.stdout.lower()) == (0, True), done.stdout + done.stderr


def test_the_server_reads_a_word_from_inline_data():
    import openai

    url = f"data:image/png;base64,{base64.b64encode(saved(word('HOTEL'))).decode()}"
    app = llamaaddon.server.create_app({"eyes": llamaaddon.Engine(SMOLVLM, image_tokens=128)}, api_key=KEY)
    with in_a_thread(app) as address, client_of(address) as client:

        def ask(url):
            messages = asking(
                {"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}
            )
            return client.chat.completions.create(
                model="eyes", messages=messages, temperature=0, max_tokens=12
            )

        assert "hotel" in ask(url).choices[0].message.content.lower()
        parts = asking({"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION})
        again = client.responses.create(model="eyes", input=parts, temperature=0, max_output_tokens=12)
        assert "hotel" in again.output_text.lower() and again.usage.input_tokens_details.cached_tokens > 128
        with pytest.raises(openai.BadRequestError, match="image 0 of message 0 is damaged"):
            ask(url[:102])
