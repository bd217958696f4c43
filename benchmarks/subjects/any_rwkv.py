"""One ChatRWKV script as a subject, run on the package that its argument names."""

import importlib
import os
import sys
from importlib.metadata import version
from time import perf_counter

from protocol import Message, serve


class Subject:
    def __init__(self, setup: Message) -> None:
        package, threads = sys.argv[1], setup["threads"]
        file = os.path.basename(setup["model"])  # the package has to be told the version
        os.environ.update(RWKV_V7_ON=str(int("rwkv7" in file)), RWKV_DE_VERSION=str(int("rwkv7a" in file)))
        os.environ.update(RWKV_JIT_ON="1", OMP_NUM_THREADS=str(threads))
        model_class = importlib.import_module(f"{package}.model").RWKV
        name = setup["model"].removesuffix(".pth")
        if package == "rwkv":
            self._model = model_class(name, "cpu fp32")
        else:
            self._model = model_class(name, "cpu fp32i8", threads=threads)
        self.hello = {"version": version(package.partition(".")[0])}

    def generate(self, job: Message) -> Message:
        tokens, state = job["prompts"][0], None
        start = perf_counter()
        for _ in range(job["tokens"]):
            logits, state = self._model.forward(tokens, state)
            tokens = [int(logits.argmax())]
        return {"seconds": perf_counter() - start, "tokens": job["tokens"]}


if __name__ == "__main__":
    serve(Subject)
