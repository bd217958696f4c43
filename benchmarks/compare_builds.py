"""Generation speed of one installed build against another, such as a portable wheel against a native build.

python benchmarks/compare_builds.py build/backends/portable/env/bin/python [REFERENCE_PYTHON]
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import time

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64


async def serve() -> None:
    """Print the tokens a second of one greedy run for each line of input."""
    import llamaaddon

    async with llamaaddon.Engine(MODEL, sequences=1, context_size=256, gpu_layers=0) as llm:
        for _ in sys.stdin:
            start = time.perf_counter()
            await llm.complete("Once upon a time", temperature=0, max_tokens=TOKENS, ignore_eos=True)
            print(TOKENS / (time.perf_counter() - start), flush=True)


def measure(build: "subprocess.Popen[str]") -> float:
    assert build.stdin is not None
    assert build.stdout is not None
    print(file=build.stdin, flush=True)
    return float(build.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of the build to measure")
    parser.add_argument("reference", nargs="?", default=sys.executable, help="default: this one")
    parser.add_argument("--pairs", type=int, default=30)
    args = parser.parse_args()

    def start(python: str) -> "subprocess.Popen[str]":
        command = [python, __file__, "--serve"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with start(args.python) as measured, start(args.reference) as reference:
        pairs = [(measure(measured), measure(reference)) for _ in range(args.pairs + 1)][1:]  # one warms up
    ratios = [ours / theirs for ours, theirs in pairs]
    medians = sorted(statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(2000))
    speeds = [statistics.median(column) for column in zip(*pairs, strict=True)]
    print(f"{speeds[0]:.1f} against {speeds[1]:.1f} tokens/s")
    print(f"ratio {statistics.median(ratios):.3f}, 95% interval {medians[50]:.3f} to {medians[-50]:.3f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        asyncio.run(serve())
    else:
        main()
