from llamaaddon.rwkv.model import RWKV
from llamaaddon.rwkv.utils import PIPELINE, PIPELINE_ARGS

model = RWKV(model="rwkv7-world", strategy="cpu fp32i8")  # rwkv7-world.pth, or else rwkv7-world.gguf
pipeline = PIPELINE(model, "rwkv_vocab_v20230424")

args = PIPELINE_ARGS(temperature=1.0, top_p=0.7, token_stop=[0, 261])
pipeline.generate("User: Hi\n\nAssistant:", token_count=20, args=args, callback=print)

import copy

from llamaaddon.rwkv import State

_, state = model.forward(pipeline.encode("The capital of France"), None)
state.save("france.npz")
logits, _ = model.forward(pipeline.encode(" is"), copy.deepcopy(state))
resumed, _ = model.forward(pipeline.encode(" is"), State.load("france.npz"))  # the same, bit for bit
