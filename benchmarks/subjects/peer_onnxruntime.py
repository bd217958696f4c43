"""onnxruntime as an embedder: tokenizing, batches sorted by length, mean pooling and unit vectors."""

from time import perf_counter

import numpy as np
import onnxruntime
import tokenizers
from protocol import Message, serve


class Subject:
    def __init__(self, setup: Message) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = setup["threads"]
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between jobs, not within one
        self._session = onnxruntime.InferenceSession(setup["model"], options, ["CPUExecutionProvider"])
        self._batch, self._tokenizer = setup["batch"], None
        self.hello = {"version": onnxruntime.__version__}

    def embed(self, job: Message) -> Message:
        if self._tokenizer is None:
            self._tokenizer = tokenizers.Tokenizer.from_file(job["tokenizer"])
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
        start = perf_counter()
        texts = sorted((encoded.ids for encoded in self._tokenizer.encode_batch(job["texts"])), key=len)
        vectors = []
        for first in range(0, len(texts), self._batch):
            batch = texts[first : first + self._batch]
            ids = np.array([tokens + [0] * (len(batch[-1]) - len(tokens)) for tokens in batch], np.int64)
            mask = (ids != 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            sums = np.einsum("btd,bt->bd", self._session.run(None, inputs)[0], mask.astype(np.float32))
            vectors += list(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return {"seconds": perf_counter() - start, "texts": len(vectors)}


if __name__ == "__main__":
    serve(Subject)
