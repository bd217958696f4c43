"""The subject's side of the protocol. It uses only the standard library, since peers import it too.

A subject reads one JSON object per line. The first is its setup: `model`, `threads`, `sequences` and
`context_size` for each sequence. It answers with its `version`. Each later one is a job, named by `do`.
An answer is a line of "= " and a JSON object; other output is ignored. A subject times its own work,
exits at the end of its input, and reports a failure by dying.

Every binding has the job `generate`: continue all `prompts` (token ids) at once by `tokens` tokens each,
with nothing cached and the end of generation ignored. `sampling` holds `temperature`, `top_k` and `top_p`.
Under a `grammar` or a `schema`, the output may end sooner. The answer has `seconds`, the number of
`tokens` generated, and the first `text`. llamaaddon and the bare loop also take a `depth`: that many tokens
of the only prompt are read before the clock starts.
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


def _answer(message: Message) -> None:
    sys.stdout.write(f"\n= {json.dumps(message)}\n")
    sys.stdout.flush()
