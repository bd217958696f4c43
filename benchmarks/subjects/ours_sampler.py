"""llamaaddon's sampler as a subject, on a vocabulary with no weights."""

import asyncio
from importlib.metadata import version
from time import perf_counter

import numpy as np
from protocol import Message, serve

import llamaaddon


class Subject:
    def __init__(self, setup: Message) -> None:
        self._model = llamaaddon.AddonModel(setup["model"], vocabOnly=True)
        asyncio.run(self._model.init())
        self.hello = {"version": version("llamaaddon")}

    def sample(self, job: Message) -> Message:
        rows = list(np.fromfile(job["logits"], np.float32).reshape(job["rows"], job["size"]))
        sampler, sampling = llamaaddon.AddonSampler(self._model), job["sampling"]
        sampler.applyConfig(
            temperature=sampling["temperature"], topK=sampling["top_k"], topP=sampling["top_p"]
        )
        start = perf_counter()
        for call in range(job["calls"]):
            sampler._sample_row(rows[call % len(rows)])
        return {"seconds": perf_counter() - start, "calls": job["calls"]}


if __name__ == "__main__":
    serve(Subject)
