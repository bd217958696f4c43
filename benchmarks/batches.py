"""`llamaaddon batch` beside `asyncio.gather`, as whole processes: `python -m benchmarks.batches --help`."""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import texts
from llamaaddon.models import DEFAULT_MODEL

_GATHER = """
import asyncio, json, sys, llamaaddon
async def main(source, target, model):
    bodies = [json.loads(line)["body"] for line in open(source)]
    async with llamaaddon.Engine(model) as llm:
        results = await asyncio.gather(*(llm.complete(**body) for body in bodies))
    open(target, "w").writelines(json.dumps(result.text) + "\\n" for result in results)
asyncio.run(main(*sys.argv[1:]))
"""


def _write(path: Path, rows: int, length: int, tokens: int) -> None:
    """The prompts are random words, so that ordering them gains next to nothing."""
    words, draw = texts.PROSE.split(), random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            prompt = " ".join(draw.choices(words, k=length))
            body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
            row = {"custom_id": str(number), "url": "/v1/completions", "body": body}
            print(json.dumps(row), file=file)


def _tiny_model(folder: Path) -> Path:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny_swa import write_swa_model

    return write_swa_model(folder / "tiny.gguf", window=0)


def _measure(*arguments: object) -> tuple[float, float]:
    """Seconds, and the most MiB that were resident."""
    began = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit("the run failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=["speed", "memory"])
    parser.add_argument("--model", help="the default model for speed; a tiny random one for memory")
    parser.add_argument("--rows", type=int, help="300 for speed; 100,000 for memory, beside a tenth of them")
    parser.add_argument("--rounds", type=int, default=3, help="for speed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")

        model = args.model or (DEFAULT_MODEL if args.row == "speed" else _tiny_model(Path(folder)))

        def batch(*flags: str) -> tuple[float, float]:
            target.unlink(missing_ok=True)
            return _measure("-m", "llamaaddon", "batch", source, "-o", target, "-m", model, *flags)

        if args.row == "speed":
            _write(source, args.rows or 300, 32, 32)
            gather = ("-c", _GATHER, source, target, model)
            ratios = [_measure(*gather)[0] / batch()[0] for _ in range(args.rounds)]
            shown = ", ".join(f"{ratio:.3f}" for ratio in ratios)
            print(f"batch has {statistics.median(ratios):.3f} of the speed of asyncio.gather ({shown})")
            return
        for rows in (most := args.rows or 100_000) // 10, most:
            _write(source, rows, 12, 1)
            seconds, peak = batch("--context-size=256", "--threads=1")
            print(f"{rows:,} rows: {peak:.0f} MiB at most, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
