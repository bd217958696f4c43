"""Small helpers that tests of every layer use."""

import os
import subprocess
import sys
import tempfile
import textwrap

SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


async def feed(context, tokens, sequence=0):
    """Decode tokens at the end of a sequence. Returns the batch index of the last one's logits."""
    context.initBatch(len(tokens))
    position = context.getSequenceKvCacheMaxPosition(sequence) + 1
    [index] = context.addToBatch(sequence, position, tokens, [len(tokens) - 1])
    await context.decodeBatch()
    return index


def run_python(code, *arguments, timeout=120, **options):
    """Run code in a new interpreter, outside the checkout. A negative `returncode` is a crash."""
    options.setdefault("cwd", tempfile.gettempdir())
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
