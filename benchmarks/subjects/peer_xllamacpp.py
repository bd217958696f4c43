"""xllamacpp as a subject: llama.cpp's server in process, called directly from a thread for each stream."""

from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import xllamacpp
from protocol import Message, request_for_llama_server, serve


class Subject:
    def __init__(self, setup: Message) -> None:
        params = xllamacpp.CommonParams()
        params.model.path = setup["model"]
        params.hostnames = ["127.0.0.1"]  # it always opens a port
        params.n_gpu_layers = 0
        params.n_parallel = setup["sequences"]
        params.n_ctx = setup["sequences"] * setup["context_size"]
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = setup["threads"]
        params.cache_ram_mib = 0  # it would spend time saving prompts that are never reused
        if setup["draft_tokens"]:
            params.speculative.types = [
                xllamacpp.common_speculative_type.COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE
            ]
            params.speculative.ngram_simple.size_n = 3
            params.speculative.ngram_simple.size_m = setup["draft_tokens"]
        self._server = xllamacpp.Server(params)
        self._pool = ThreadPoolExecutor(setup["sequences"])
        self.hello = {"version": xllamacpp.__version__, "system": xllamacpp.get_system_info()}

    def generate(self, job: Message) -> Message:
        request = request_for_llama_server(job)
        start = perf_counter()
        requests = [request | {"prompt": prompt} for prompt in job["prompts"]]
        replies = list(self._pool.map(self._server.handle_completions, requests))
        seconds = perf_counter() - start
        for reply in replies:
            if "error" in reply or reply["timings"]["cache_n"]:
                raise RuntimeError(f"the request failed, or was served from the cache: {reply}")
        # It counts the token that ends generation, and the other subjects do not.
        ended = sum(reply["choices"][0]["finish_reason"] == "stop" for reply in replies)
        tokens = sum(reply["usage"]["completion_tokens"] for reply in replies) - ended
        return {"seconds": seconds, "tokens": tokens, "text": replies[0]["choices"][0]["text"]}


if __name__ == "__main__":
    serve(Subject)
