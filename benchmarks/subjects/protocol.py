"""The subject's side of the protocol. It uses only the standard library, since peers import it too.

A subject reads one JSON object per line. The first is its setup: `model`, `threads`, `sequences` and
`context_size` for each sequence (null for its defaults), and how many `draft_tokens` a step may verify, from
the prompt or, if it `has_head`, from that. It answers with its `version`, and perhaps llama.cpp's line about
the `system`. Each later one is a job, named by `do`. An answer is a line of "= " and a JSON object; other
output is ignored. A subject times its own work, exits at the end of its input, and reports a failure by
dying.

Every binding has the job `generate`: continue all `prompts` (token ids) at once by `tokens` tokens each,
with nothing cached and the end of generation ignored. `sampling` holds `temperature`, `top_k` and `top_p`.
Under a `grammar` or a `schema`, the output may end sooner. The answer has `seconds`, the number of
`tokens` generated, and the first `text`. llamaaddon, the bare loop and llama-server take a `depth`: that
many tokens of the only prompt are read before the clock starts, as are the prompts `beside` it for
llamaaddon.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]


def serve(start: Callable[[Message], Any]) -> None:
    """`start` takes the setup, and returns an object with a `hello` message and a method for each job."""
    subject = start(json.loads(sys.stdin.buffer.readline()))
    _answer(subject.hello)
    for line in sys.stdin.buffer:
        job = json.loads(line)
        _answer(getattr(subject, job["do"])(job))


def request_for_llama_server(job: Message) -> Message:
    """The body for a job of `generate`, without its prompt."""
    request = {"max_tokens": job["tokens"], "min_p": 0, "seed": 1, "cache_prompt": False, **job["sampling"]}
    if "grammar" in job:
        request["grammar"] = job["grammar"]
    elif "schema" in job:
        request["json_schema"] = job["schema"]
    else:
        request["ignore_eos"] = True
    if job["sampling"]["temperature"] == 0:
        request["top_k"] = 1  # the same token, without passing the whole vocabulary down its chain
    return request


def _answer(message: Message) -> None:
    sys.stdout.write(f"\n= {json.dumps(message)}\n")
    sys.stdout.flush()
