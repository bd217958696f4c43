"""Classifier-free guidance: run one sequence with a context and one without, and exaggerate the difference.

python examples/rwkv_guidance.py MODEL [--factor 1.5]
"""

import argparse

from llamaaddon.rwkv import PIPELINE, RWKV

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a .pth checkpoint or a GGUF file")
parser.add_argument("--strategy", default="cpu fp32i8")
parser.add_argument("--context", default="This story is about a lighthouse keeper and a storm.\n\n")
parser.add_argument("--prompt", default="Once upon a time")
parser.add_argument("--factor", type=float, default=1.5, help="0 ignores the context, and 1 just reads it")
parser.add_argument("--temperature", type=float, default=1.0)
parser.add_argument("--max-tokens", type=int, default=100)
options = parser.parse_args()

model = RWKV(options.model, options.strategy)
pipeline = PIPELINE(model, "rwkv_vocab_v20230424")

guided, guided_state = model.forward(pipeline.encode(options.context + options.prompt), None)
plain, plain_state = model.forward(pipeline.encode(options.prompt), None)
counts, pending = {}, []
print(options.prompt, end="")
for _ in range(options.max_tokens):
    logits = options.factor * guided + (1 - options.factor) * plain
    for seen, count in counts.items():
        logits[seen] -= 0.4 + 0.4 * count
    token = pipeline.sample_logits(logits, temperature=options.temperature, top_p=0.2)
    if token == 0:  # the end of the text
        break
    counts[token] = counts.get(token, 0) + 1
    guided, guided_state = model.forward([token], guided_state)
    plain, plain_state = model.forward([token], plain_state)
    pending.append(token)
    if "\ufffd" not in (piece := pipeline.decode(pending)):
        print(piece, end="", flush=True)
        pending.clear()
print()
