"""Real RPC workers on loopback, and what tests of devices ask of a model."""

import contextlib
import subprocess
import sys
import tempfile

from support import feed

import llamaaddon


class Worker:
    """A `llamaaddon rpc-server` process that serves its CPU."""

    def __init__(self, port=0):
        options = ["--port", str(port), "--threads", "1", "--device", "CPU"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "llamaaddon", "rpc-server", *options],
            stdout=subprocess.PIPE,
            text=True,
            cwd=tempfile.gettempdir(),
        )
        self.address = self.process.stdout.readline().split()[-1]
        self.port = int(self.address.split(":")[1])

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextlib.contextmanager
def captured_log():
    """A list that receives llama.cpp's log, in fragments."""
    fragments = []
    llamaaddon.setLogger(lambda _, text: fragments.append(text))
    try:
        yield fragments
    finally:
        llamaaddon.setLogger(None)


async def greedy(model, prompt="The capital of France is", count=8):
    async with llamaaddon.AddonContext(model, contextSize=256, batchSize=32) as context:
        sampler = llamaaddon.AddonSampler(model)
        tokens, generated = model.tokenize(prompt), []
        for _ in range(count):
            tokens = [await context.sampleToken(await feed(context, tokens), sampler)]
            generated += tokens
    return generated


async def logits(model, tokens):
    async with llamaaddon.AddonContext(model, contextSize=256, batchSize=32) as context:
        return context.getLogits(await feed(context, tokens))
