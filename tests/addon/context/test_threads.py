"""Fewer threads while the machine is busy. These watch the number of threads, never a speed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity of threads")

# Confining every thread to one core is contention that begins and ends at will.
PROGRAM = """
    import json, os, sys, time
    from llamaaddon._core.context import Context, Part
    from llamaaddon._core.model import Model, load
    from llamaaddon._host import system

    system.math_cores = lambda: 2
    model = Model(sys.argv[1], gpuLayers=0, kernels=sys.argv[2])
    load(model)
    context = Context(model, json.loads(sys.argv[3]), contextSize=256)
    context.create()

    def step():
        context.disposeSequence(0)
        context.evaluate([Part(0, 0, [100])])
        return context._last_threads()

    def reaches(threads, cores, steps):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)
        return any(step() == threads for _ in range(steps))

    cores, steps = os.sched_getaffinity(0), int(sys.argv[4])
    print(step(), reaches(1, {min(cores)}, steps), context.getThreads(), reaches(2, cores, 5000))
"""


def observed(path, kernels, options, steps):
    # The governor counts on threads that spin while they wait, as they do outside the tests.
    spinning = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    done = run_python(PROGRAM, path, kernels, options, steps, env=spinning, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("kernels", ["auto", pytest.param("llama.cpp", marks=pytest.mark.slow)])
def test_default_threads_give_way_and_come_back(q8_path, kernels):
    assert observed(q8_path, kernels, "{}", 200) == ["2", "True", "2", "True"]


def test_explicit_threads_are_obeyed(q8_path):
    assert observed(q8_path, "auto", '{"threads": 2}', 30) == ["2", "False", "2", "True"]


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    """For steps of (seconds, free cores, pages read, idle seconds before), the threads each gets of 16."""
    here, program = Path(__file__).parent, tmp_path_factory.mktemp("governor") / "cases"
    sources = here.parents[2] / "src/addon/context"
    files = [here / "governor_cases.cpp", sources / "governor.cpp"]
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-std=c++17", f"-I{sources}", *files, "-o", program], check=True
    )

    def run(steps):
        text = " ".join(str(number) for step in steps for number in step)
        return list(map(int, subprocess.check_output([program], input=text, text=True).split()))

    return run


FREE, BUSY = (0.05, 16, 0, 0), (0.05, 5, 0, 0)


def test_a_busy_spell_costs_few_trials_and_its_end_is_noticed(allowed):
    counts = allowed([BUSY] * 400 + [FREE] * 100)
    assert counts[:3] == [16, 16, 5] and counts[:400].count(5) > 385
    assert counts[-10:] == [16] * 10


def test_a_pause_or_paging_takes_no_threads_away(allowed):
    assert set(allowed([FREE, (2, 0.1, 0, 0), FREE, FREE] + [(0.4, 2, 900, 0)] * 20)) == {16}


def test_an_old_limit_is_forgotten(allowed):
    assert allowed([(0.05, 1, 0, 0)] * 4 + [(5, 16, 0, 3600)])[-2:] == [1, 16]


def test_a_long_step_does_not_make_a_limit_old(allowed):
    assert 16 not in allowed([(6, 2, 0, 0)] * 10)[2:]
