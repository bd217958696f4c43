"""The `llama-server` of llama.cpp or of a fork, such as ik_llama.cpp, as a subject. The argument is its path.

The server runs in a child, on loopback, and gets a thread's request for each stream.
"""

import atexit
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

from protocol import Message, request_for_llama_server, serve


class Subject:
    def __init__(self, setup: Message) -> None:
        program, sequences = sys.argv[1], setup["sequences"]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        options = {"--model": setup["model"], "--host": "127.0.0.1", "--port": self._port}
        if not setup.get("on_gpu"):
            options |= {"-ngl": 0, "-t": setup["threads"], "-tb": setup["threads"]}
        # Forks differ in their flags, so each gets the quick settings that its help offers.
        offered, wanted = _output(program, "--help"), [["--run-time-repack"]] * (not setup["mmap"])
        self._folder, self._held = tempfile.TemporaryDirectory(), list[int]()
        options["--slot-save-path"] = self._folder.name
        if sequences:
            options |= {"-np": sequences, "-c": sequences * setup["context_size"]}
            wanted += [["--cache-ram", "0"]]
        wanted += [["--kv-unified"]] * (setup.get("kv_unified") == "true")
        if (draft_tokens := setup["draft_tokens"]) and setup["has_head"]:
            options |= {"--spec-type": "draft-mtp", "--spec-draft-n-max": draft_tokens}
        elif draft_tokens:
            wanted += [["--spec-type", "ngram-simple"]]
            for prefix in ("--spec-ngram-simple", "--spec-ngram"):  # the newer spelling, and the older
                if f"{prefix}-size-m" in offered:
                    wanted += [[f"{prefix}-size-n", "3"], [f"{prefix}-size-m", str(draft_tokens)]]
                    break
        words = [str(word) for pair in options.items() for word in pair]
        words += [word for flag in wanted if flag[0] in offered for word in flag]
        words += setup.get("flags", "").split()
        server = subprocess.Popen([program, *words], stdin=subprocess.DEVNULL, stdout=sys.stderr)
        atexit.register(server.kill)
        self._opener, self._pool = build_opener(ProxyHandler({})), ThreadPoolExecutor(sequences)
        while server.poll() is None:
            with suppress(OSError):
                self._ask("health")
                version = re.search(r"version: (.*)", _output(program, "--version"))
                self.hello = {"version": version[1] if version else "of unknown version"}
                self.hello["address"] = f"127.0.0.1:{self._port}"  # for any_server.py
                return
            time.sleep(0.1)
        raise RuntimeError(f"{program} ended before it served")

    def _ask(self, route: str, body: Message | None = None) -> Message:
        data = None if body is None else json.dumps(body).encode()
        request = Request(
            f"http://127.0.0.1:{self._port}/{route}", data, {"Content-Type": "application/json"}
        )
        with self._opener.open(request) as response:
            return dict(json.load(response))

    def _hold(self, tokens: list[int]) -> None:
        """Leave just these in the only slot."""
        is_new, self._held = tokens != self._held, tokens
        if is_new:
            self._ask("completion", {"prompt": tokens, "n_predict": 1, "cache_prompt": True})
        self._ask(f"slots/0?action={'save' if is_new else 'restore'}", {"filename": "held"})

    def generate(self, job: Message) -> Message:
        request = request_for_llama_server(job) | {"n_predict": job["tokens"]}
        if depth := job.get("depth", 0):
            self._hold(job["prompts"][0][:depth])
            request["cache_prompt"] = True
        start = time.perf_counter()
        replies = list(
            self._pool.map(
                lambda prompt: self._ask("completion", request | {"prompt": prompt}), job["prompts"]
            )
        )
        seconds = time.perf_counter() - start
        if depth and replies[0]["timings"]["prompt_n"] > len(job["prompts"][0]) - depth + 1:
            raise RuntimeError("the server read the beginning of the prompt again")
        ended = sum(reply.get("stop_type") == "eos" or bool(reply.get("stopped_eos")) for reply in replies)
        tokens = sum(reply["tokens_predicted"] for reply in replies) - ended
        return {"seconds": seconds, "tokens": tokens, "text": replies[0]["content"]}


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


if __name__ == "__main__":
    serve(Subject)
