"""Times each feature through each interface, taking turns. Shows the Engine's time, and ratios to it."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import statistics
import subprocess
import sys
import time

from benchmarks.interfaces import callers
from benchmarks.interfaces.works import WORKS

_ENOUGH = 0.2  # seconds for each interface, before a quick piece of work has had its rounds
_START = """
import time
times = [time.perf_counter()]
import llamaaddon
times.append(time.perf_counter())
with llamaaddon.SyncEngine() as llm:
    times.append(time.perf_counter())
    llm.chat("Hello", max_tokens=1)
    times.append(time.perf_counter())
print(*(later - earlier for earlier, later in zip(times, times[1:])))
"""


def _time_the_start(rounds: int) -> None:
    runs = [subprocess.check_output([sys.executable, "-I", "-c", _START]).split() for _ in range(rounds)]
    medians = (1000 * statistics.median(map(float, part)) for part in zip(*runs, strict=True))
    print("start: import {:.0f} ms, open {:.0f} ms, first token {:.0f} ms".format(*medians))


async def _time(name: str, interfaces: dict[str, callers.Caller], rounds: int) -> None:
    """The first round only warms up."""
    seconds: dict[str, list[float]] = {label: [] for label in interfaces}
    for turn in itertools.count():
        for label, caller in list(interfaces.items())[:: -1 if turn % 2 else 1]:
            if (turn <= rounds or label != "command") and (call := caller(WORKS[name]())):
                began = time.perf_counter()
                await call()
                seconds[label] += [time.perf_counter() - began] * bool(turn)
                await asyncio.sleep(0.02)  # so that its threads have left the cores
        if turn >= rounds and (sum(seconds["Engine"]) > _ENOUGH or turn >= 4 * rounds):
            break
    medians = {label: statistics.median(values) for label, values in seconds.items() if values}
    own = medians.pop("Engine")
    ratios = ", ".join(f"{label} {median / own:.2f}" for label, median in medians.items())
    print(f"{name}: {1000 * own:.1f} ms; {ratios}", flush=True)


async def _main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"start {' '.join(WORKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.works) - {"start", *WORKS}:
        parser.error(f"there is no work {', '.join(unknown)}")
    if not args.works or "start" in args.works:
        _time_the_start(args.rounds)
    chosen = [name for name in WORKS if name in (args.works or WORKS)]
    for model, names in itertools.groupby(chosen, lambda name: WORKS[name]().model):
        async with contextlib.AsyncExitStack() as stack:
            interfaces = await callers.start(model, stack)
            for name in names:
                await _time(name, interfaces, args.rounds)


if __name__ == "__main__":
    asyncio.run(_main())
