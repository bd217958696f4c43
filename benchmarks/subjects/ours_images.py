"""llamaaddon as a subject that is asked about a picture. See protocol.py."""

import io
import itertools
from importlib.metadata import version
from time import perf_counter

from PIL import Image
from protocol import Message, serve

import llamaaddon
from llamaaddon.engine import Result


class Jobs:
    def __init__(self, setup: Message) -> None:
        options = {key: setup[key] for key in ("threads", "sequences", "context_size")}
        self._llm = llamaaddon.SyncEngine(setup["model"], gpu_layers=0, **options).open()
        self._count = itertools.count()
        self._file = b""
        self.hello = {"version": version("llamaaddon")}

    def look(self, job: Message) -> Message:
        """The time to the first token, from a PNG file's bytes. Only with `again` has it seen the picture."""
        number = next(self._count)
        if not (job["again"] and self._file):
            picture = Image.open(job["picture"])
            picture.putpixel((0, 0), (number % 256, 0, 0))
            picture.save(file := io.BytesIO(), "PNG")
            self._file = file.getvalue()
        if job["again"]:
            self._ask("Describe it.")
        start = perf_counter()
        result = self._ask(job["question"])
        seconds, usage = perf_counter() - start, result.usage
        counts = {"prompt_tokens": usage.prompt_tokens, "cached_tokens": usage.cached_tokens}
        return {"seconds": seconds, "token": result.tokens[0], **counts}

    def _ask(self, question: str) -> Result:
        messages = [{"role": "user", "content": [self._file, question]}]
        return self._llm.chat(messages, max_tokens=1, temperature=0)


if __name__ == "__main__":
    serve(Jobs)
