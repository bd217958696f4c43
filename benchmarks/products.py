"""Each type's matrix product against llama.cpp's, at batch sizes from 1 to 512; and this machine's limits."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

import llamaaddon
from benchmarks.environments import ROOT
from benchmarks.measuring import median_interval
from llamaaddon import _addon
from tests.kernels.graphs import Graph
from tests.shapes import quantize

_TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
_TYPES += " IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS"
_BYTES = 160e6  # of weights, so that they come from memory as a model's do
_MULTIPLY_ADDS = 4e9  # in one timing, at most


def limits(threads: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), ROOT / "benchmarks/subjects/limits.cpp"
        flags = ["-std=c++17", "-O2", "-march=native", "-fopenmp"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return dict(json.loads(subprocess.check_output([program, str(threads)])))


def ratios(kind: GGMLQuantizationType, options: argparse.Namespace) -> Iterator[str]:
    """Our speed over llama.cpp's, with its own repacking, at each batch size."""
    random, (rows, columns) = np.random.default_rng(0), options.shape
    raw = np.resize(some := quantize(random.normal(size=(64, columns)), kind), (rows, some.shape[1]))
    with contextlib.ExitStack() as stack:
        sides = []
        for handle in (_addon._choose_kernels(options.kernels)[1], 0):
            graph = stack.enter_context(Graph(handle, options.threads))
            count = min(int(_BYTES / raw.nbytes) + 1, 400)
            sides.append((graph, [graph.weights(raw, kind, not options.mapped) for _ in range(count)]))
        for batch in options.batches:
            used = min(int(_MULTIPLY_ADDS / (batch * rows * columns)) + 1, count)
            tokens = random.normal(size=(batch, columns)).astype(np.float32)
            for graph, matrices in sides:
                shared = graph.input(tokens)  # but through a view of its own, so that each product rounds it
                graph.build(
                    *(graph.mul_mat(matrix, graph.reshape(shared, shared)) for matrix in matrices[:used])
                )
                graph.run()
            pairs = []
            for turn in range(options.rounds):
                seconds = {}
                for side in (0, 1) if turn % 2 else (1, 0):
                    start = time.perf_counter()
                    sides[side][0].run()
                    seconds[side] = time.perf_counter() - start
                pairs.append((seconds[1] / seconds[0], used * batch * rows * columns / seconds[0] / 1e9))
            speeds, rates = zip(*pairs, strict=True)
            low, _ = median_interval(speeds) or (float("nan"), None)
            rate = f" {statistics.median(rates):.0f}G" if options.rates else ""
            yield f"{statistics.median(speeds):.2f} ({low:.2f}){rate}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.products", description=__doc__)
    add = parser.add_argument
    add("types", nargs="*", default=_TYPES.split(), metavar="TYPE", help=f"{_TYPES}; also F16, BF16 and F32")
    add("--shape", type=int, nargs=2, default=[2048, 2048], metavar=("ROWS", "COLUMNS"))
    add("--batches", type=int, nargs="+", default=[1, 2, 3, 4, 8, 16, 64, 512], metavar="N")
    add("--mapped", action="store_true", help="leave the weights as they are in the file, on both sides")
    add("--kernels", default="auto")
    add("--threads", type=int, default=llamaaddon.getMathCores())
    add("--rounds", type=int, default=12)
    add("--rates", action="store_true", help="add our billions of multiply-adds a second")
    add("--limits", action="store_true", help="only measure the machine")
    options = parser.parse_args()
    if options.limits:
        print(*(f"{value} {unit}" for unit, value in limits(options.threads).items()), sep="\n")
        return
    print("Median ratio (and the low end of its 95% interval), by the number of tokens\n")
    print(
        "| Type |", " | ".join(map(str, options.batches)), "|\n" + "|---" * (len(options.batches) + 1) + "|"
    )
    for name in options.types:
        print(f"| {name} |", " | ".join(ratios(GGMLQuantizationType[name], options)), "|", flush=True)


if __name__ == "__main__":
    main()
