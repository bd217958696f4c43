"""Runs a row's contenders in turns until its ratios are known well enough, and judges its targets."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from benchmarks.environments import PEERS, BenchmarkError
from benchmarks.processes import Message, Pool, Setup
from benchmarks.tunings import tunings

FASTEST_PEER = "the fastest peer"
FEWEST_ROUNDS = 6  # with fewer, not even the whole range is a 95% interval of the median
PRECISION = 0.03
_KEPT = ("version", "settings", "system")  # of what a subject says about itself
_TRIAL_SECONDS = 2  # of each tuning
_CLOSE_RUNS = 3  # the fewest of each tuning that is in the race, since one run can be unlucky
_OUT_OF_THE_RACE = 0.8  # of the speed of the fastest peer, or the quickest tuning


class Contender(NamedTuple):
    setup: Setup
    job: Message


@dataclass(frozen=True)
class Target:
    """A bound on our value, or on its ratio to (or its `difference` from) that of `against` in each round."""

    bound: float
    against: str | None = None
    at_most: bool = False
    difference: bool = False


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    value: Callable[[Message], float]
    contenders: Mapping[str, Contender]  # by label; the first is the one that the targets are about
    targets: Sequence[Target]
    follow: bool = field(default=False, kw_only=True)  # all generate as many tokens as the first chooses to
    # Where its memory happens to lie changes a process's speed by several percent.
    rounds_per_process: int = field(default=4, kw_only=True)


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The 95% interval of the median, from order statistics alone. None if there are too few values."""
    count, dropped, tail = len(values), -1, 0
    while 40 * (tail := tail + math.comb(count, dropped + 1)) <= 2**count:
        dropped += 1
    ordered = sorted(values)
    return (ordered[dropped], ordered[-1 - dropped]) if dropped >= 0 else None


def judge(target: Target, values: Mapping[str, Sequence[float]]) -> Message:
    """`met` says whether the whole interval is past the target or short of it, and is otherwise None."""
    samples, against = next(iter(values.values())), target.against
    verdict = {**vars(target), "median": None, "interval": None, "met": None, "precise": True}
    if against == FASTEST_PEER:
        peers = [peer for peer in PEERS if len(values.get(peer, ())) == len(samples)]
        against = max(peers, key=lambda peer: statistics.median(values[peer]), default=against)
    if against is not None:
        if against not in values:
            return verdict
        pairs = zip(samples, values[against], strict=True)
        samples = [ours - theirs if target.difference else ours / theirs for ours, theirs in pairs]
    median, interval = statistics.median(samples), median_interval(samples)
    verdict |= {"opponent": against, "median": median, "interval": interval, "precise": False}
    if interval is not None:
        low, high = interval
        scale = max(abs(median), target.bound)
        reached = {end <= target.bound if target.at_most else end >= target.bound for end in interval}
        verdict["met"] = reached.pop() if len(reached) == 1 else None
        verdict["precise"] = high - low <= 2 * PRECISION * scale
    return verdict


def measure(row: Row, pool: Pool, seconds: float, fewest_rounds: int = FEWEST_ROUNDS) -> Message:
    """Do at least `fewest_rounds`, and then more until every interval is precise or `seconds` have passed."""
    contenders = {
        label: Contender(setup, dict(job))
        for label, (setup, job) in row.contenders.items()
        if pool.environments.has(setup.subject)
    }
    pool.keep_only([setup for setup, _ in contenders.values()])
    first = next(iter(contenders.values()))
    if row.follow:
        tokens = pool[first.setup].ask(first.job)["tokens"]
        for _, job in list(contenders.values())[1:]:
            job["tokens"] = tokens
    contenders = {label: _at_its_best(contender, pool) for label, contender in contenders.items()}

    opponents = {target.against for target in row.targets}
    judged = {next(iter(contenders)), *opponents, *(PEERS if FASTEST_PEER in opponents else ())}
    values: dict[str, list[float]] = {label: [] for label in contenders}
    answers: dict[str, Message] = {}
    start, rounds = time.monotonic(), 0
    while True:
        if rounds % row.rounds_per_process == 0:
            if rounds:
                pool.keep_only()
            for setup, job in list(contenders.values())[
                :: -1 if rounds % (2 * row.rounds_per_process) else 1
            ]:
                pool[setup].ask(_warm_up(job))
        # Those that are only shown sit out most rounds. Reversing the order cancels a steady drift.
        order = [label for label in contenders if label in judged or rounds % FEWEST_ROUNDS in (0, 3)]
        for label in order[:: -1 if rounds % 2 else 1]:
            answers[label] = pool[contenders[label].setup].ask(contenders[label].job)
            values[label].append(row.value(answers[label]))
        rounds += 1
        if rounds == 2:
            judged -= _laggards(values) - opponents
        verdicts = [judge(target, values) for target in row.targets]
        out_of_time = (time.monotonic() - start) * (rounds + 1) / rounds > seconds
        if rounds >= fewest_rounds and (out_of_time or all(verdict["precise"] for verdict in verdicts)):
            break

    subjects = {
        label: {
            "median": statistics.median(values[label]),
            "values": values[label],
            "last_answer": answers[label],
            "subject": setup.subject,
            "tuning": dict(setup.tuning),
            **{key: value for key, value in pool[setup].hello.items() if key in _KEPT},
        }
        for label, (setup, _) in contenders.items()
    }
    return {"title": row.title, "unit": row.unit, "rounds": rounds, "subjects": subjects, "targets": verdicts}


def _at_its_best(contender: Contender, pool: Pool) -> Contender:
    given, job = contender
    setups = [replace(given, tuning=tuple(tuning.items())) for tuning in tunings(given)]
    if len(setups) == 1:
        return contender
    runs: dict[Setup, list[float]] = {}
    for setup in setups:
        try:
            pool[setup].ask(_warm_up(job))
            runs[setup] = []
        except BenchmarkError:
            if not runs:
                raise
    while sum(runs[setups[0]]) < _TRIAL_SECONDS and len(runs[setups[0]]) < 5:
        for setup, seconds in runs.items():
            seconds.append(pool[setup].ask(job)["seconds"])
    quickest = min(map(min, runs.values()))
    close = {setup: seconds for setup, seconds in runs.items() if _OUT_OF_THE_RACE * min(seconds) <= quickest}
    for _ in range(len(runs[setups[0]]), _CLOSE_RUNS if len(close) > 1 else 0):
        for setup, seconds in close.items():
            seconds.append(pool[setup].ask(job)["seconds"])
    setups.remove(best := min(runs, key=lambda setup: min(runs[setup])))
    for setup in setups:
        pool.close(setup)
    return Contender(best, job)


def _laggards(values: Mapping[str, Sequence[float]]) -> set[str]:
    """The peers that cannot be the fastest."""
    speeds = {peer: values[peer] for peer in PEERS if peer in values}
    leading = max(map(min, speeds.values()), default=0)
    return {peer for peer, own in speeds.items() if max(own) < _OUT_OF_THE_RACE * leading}


def _warm_up(job: Message) -> Message:
    """The same kind of work but less of it, which pages the weights in and compiles any grammar."""
    if job["do"] == "converse":
        return job | {"chats": [[{"role": "user", "content": "Hello"}]]}
    if job["do"] != "generate":
        return job
    if "depth" in job:
        return job | {"prompts": [job["prompts"][0][: job["depth"] + 1]], "tokens": 2}
    return job | {"prompts": [prompt[:16] for prompt in job["prompts"]], "tokens": 2}
