"""`python -m images.record_smolvlm`, run in tests/, writes data/smolvlm-results.json with transformers."""

import json
from pathlib import Path

import torch
import transformers

from images.drawing import QUESTION, SMOLVLM, asking, word

name = SMOLVLM.removeprefix("hf:")
processor = transformers.AutoProcessor.from_pretrained(name)
model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
messages = asking({"type": "image"}, {"type": "text", "text": QUESTION})
text = processor.apply_chat_template(messages, add_generation_prompt=True)


def record(**options):
    inputs = processor(text=text, images=[word("HOTEL")], return_tensors="pt", **options)
    made = model.generate(
        **inputs, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    best = [row[0].log_softmax(0).topk(5) for row in made.logits]
    return {
        "prompt": [-1 if token == model.config.image_token_id else token for token in prompt],
        "answer": processor.decode(made.sequences[0, len(prompt) :]),
        "logprobs": [
            [[int(token), round(float(value), 4)] for value, token in zip(*each, strict=True)]
            for each in best
        ],
    }


results = {
    "transformers": transformers.__version__,
    "whole": record(),
    "overview": record(size={"longest_edge": 512}),
}
lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
(Path(__file__).parent.parent / "data/smolvlm-results.json").write_text(f"{{\n{lines}\n}}\n")
