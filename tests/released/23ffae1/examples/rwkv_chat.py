"""A chat that keeps named states, so that nothing is read twice. `+` retries and `+reset` starts again.

python examples/rwkv_chat.py MODEL [--strategy "cpu fp32i8"]
"""

import argparse
import copy
import sys

from llamaaddon.rwkv import PIPELINE, RWKV

INTRODUCTION = "User: Hello.\n\nAssistant: Hello! Ask me anything.\n\n"
END_OF_TEXT = 0

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a .pth checkpoint or a GGUF file")
parser.add_argument("--strategy", default="cpu fp32i8")
parser.add_argument("--temperature", type=float, default=1.2)
parser.add_argument("--max-tokens", type=int, default=300)
options = parser.parse_args()

model = RWKV(options.model, options.strategy)
pipeline = PIPELINE(model, "rwkv_vocab_v20230424")


def read(text, state):
    """Returns the logits and the state after `text`. The given state stays as it is."""
    return model.forward(pipeline.encode(text), copy.deepcopy(state))


def answer(logits, state):
    """Print a reply, up to a blank line. Returns the state at the end of the turn."""
    reply, pending, counts = "", [], {}
    while len(pending) < 8 and sum(counts.values()) < options.max_tokens and "\n\n" not in reply:
        for seen, count in counts.items():
            logits[seen] -= 0.4 + 0.4 * count
        token = pipeline.sample_logits(logits, temperature=options.temperature, top_p=0.5)
        if token == END_OF_TEXT:
            break
        counts[token] = counts.get(token, 0) + 1
        logits, state = model.forward([token], state)
        pending.append(token)
        if "\ufffd" not in (piece := pipeline.decode(pending)):  # or else a character is still incomplete
            print(piece, end="", flush=True)
            reply, pending = reply + piece, []
    if "\n\n" not in reply:
        print("\n")
        _, state = read("\n\n", state)
    return state


# Each is a pair of logits and state: a state alone does not say which token comes next.
saved = {"start": read(INTRODUCTION, None)}
_, history = saved["start"]
print("Type a message, + for another answer, or +reset.\n")
for message in filter(None, map(str.strip, sys.stdin)):
    if message == "+reset":
        saved.pop("question", None)
        _, history = saved["start"]
        print("The chat was reset.\n")
    elif message == "+" and "question" not in saved:
        print("There is nothing to retry.\n")
    else:
        if message != "+":
            saved["question"] = read(f"User: {message}\n\nAssistant:", history)
        print("Assistant:", end="")
        history = answer(*copy.deepcopy(saved["question"]))
