"""The scheduler, over a cache in which nothing is really evaluated."""

import pytest
from engines import scheduling
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaaddon.engine._loop.scheduler import Task
from llamaaddon.engine._requests import Prompt, common_length

BATCH, SCORED_ROWS = 24, 5
STEMS = [[], [1] * 40, [1] * 40 + [2] * 40, [3] * 7]

requests = st.fixed_dictionaries(
    {
        "stem": st.sampled_from(STEMS),
        "rest": st.lists(st.integers(0, 2), min_size=1, max_size=30),
        "length": st.integers(1, 12),
        "adapter": st.sampled_from([None, None, "a", "b"]),
        "scores": st.booleans(),
        "arrives": st.integers(0, 20),
        "cancelled": st.none() | st.integers(0, 40),
    }
)


class Scoring(Task):
    first_row = 0


def task_for(tokens, adapter=None, kind=Task):
    task = kind(Prompt(tokens, [], False), adapter)
    task.takes_logits = False
    return task


@pytest.fixture(scope="module")
def scheduler_with(tiny_path):
    with scheduling(tiny_path) as make:
        yield make


def start(scheduler):
    admitted = []
    for task, match in scheduler.admit():
        held = (
            [item for node in reversed([*match.node.upwards()]) for item in node.items] if match.node else []
        )
        assert held[: match.length] == task.tokens[: task.slot.length]
        assert task.slot.length == match.length <= task.first_row
        admitted.append(task)
    return admitted


def feed(scheduler, chunk):
    slot = chunk.task.slot
    assert slot.length == chunk.start < chunk.end <= len(chunk.task.tokens)
    scheduler.cache.advance(slot, chunk.end)
    if chunk.end in chunk.task.checkpoint_at:
        scheduler.cache.checkpoint(slot)


@settings(max_examples=300)
@given(st.lists(requests, max_size=12), st.integers(1, 5), st.booleans(), st.booleans())
def test_every_request_gets_exactly_its_rows_within_the_limits(
    scheduler_with, specs, sequences, rewinds, mixes
):
    scheduler = scheduler_with(sequences, BATCH, SCORED_ROWS, mixes, recurrent=not rewinds)
    tasks, rows = {}, {}
    for spec in specs:
        task = task_for(spec["stem"] + spec["rest"], spec["adapter"], Scoring if spec["scores"] else Task)
        if spec["scores"]:
            task.first_row = task.prompt_length - 1
            task.tokens += [0] * (spec["length"] - 1)
            task.prefill_length = len(task.tokens)
        tasks[task], rows[task] = spec, []
    cancelled = set()

    for step in range(3000):
        for task, spec in tasks.items():
            if spec["arrives"] == step:
                scheduler.add(task)
            if spec["cancelled"] is not None and spec["arrives"] + spec["cancelled"] == step:
                scheduler.remove(task)
                cancelled.add(task)
        start(scheduler)
        assert len({task.slot for task in scheduler.running}) == len(scheduler.running) <= sequences
        assert scheduler.running or not scheduler.waiting
        if step > 20 and not scheduler.running:
            break

        chunks = scheduler.plan()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= BATCH
        assert sum(chunk.rows for chunk in chunks) <= sequences + SCORED_ROWS
        if scheduler.running:
            [adapter] = {chunk.task.adapter for chunk in chunks}
            due = {task for task in scheduler.running if task.adapter == adapter}
            assert {chunk.task for chunk in chunks} == due or not mixes
        for chunk in chunks:
            task = chunk.task
            feed(scheduler, chunk)
            rows[task] += range(chunk.end - chunk.rows, chunk.end)
            if len(rows[task]) == tasks[task]["length"]:
                scheduler.remove(task)
            elif chunk.rows and not tasks[task]["scores"]:
                task.tokens.append(0)

    assert not any(slot.query for slot in scheduler.cache.slots)
    for task in tasks.keys() - cancelled:
        assert rows[task] == [task.prompt_length - 1 + index for index in range(tasks[task]["length"])]


@given(st.integers(1, 4), st.lists(st.integers(0, 3), min_size=30, max_size=30))
def test_unrelated_requests_are_admitted_in_order(scheduler_with, sequences, endings):
    scheduler = scheduler_with(sequences, BATCH, SCORED_ROWS)
    tasks = [task_for([number] * 5) for number in range(30)]
    for task in tasks:
        scheduler.add(task)
    order = []
    for ending in endings:
        order += start(scheduler)
        scheduler.remove(scheduler.running[ending % len(scheduler.running)])
    assert order == tasks


def streaming_scheduler(scheduler_with):
    scheduler = scheduler_with(2, 512, 32)
    stream = task_for([1])
    scheduler.add(stream)
    start(scheduler)
    scheduler.cache.advance(stream.slot, 1)
    stream.tokens.append(1)
    return scheduler, stream


@given(st.floats(0.001, 0.4))
def test_a_prompt_slows_a_stream_by_a_bounded_factor_whatever_a_token_costs(scheduler_with, cost):
    scheduler, stream = streaming_scheduler(scheduler_with)
    durations = []
    for step in range(60):
        if step == 3:
            scheduler.add(task_for([2] * 3000))
            start(scheduler)
        chunks = scheduler.plan()
        durations.append(1 + cost * sum(c.end - c.start for c in chunks if c.task is not stream))
        scheduler.observe(chunks, durations[-1])
        for chunk in chunks:
            feed(scheduler, chunk)
            if chunk.rows and chunk.task is not stream:
                scheduler.remove(chunk.task)
        stream.tokens.append(1)
    assert max(durations) <= 8
    assert max(durations) >= min(3.5, 1 + 500 * cost)  # and the prompt is not starved either


def test_a_prompt_gets_the_whole_batch_when_nobody_is_streaming(scheduler_with):
    scheduler = scheduler_with(2, 512, 32)
    scheduler.add(task_for([2] * 3000))
    start(scheduler)
    assert [(chunk.start, chunk.end) for chunk in scheduler.plan()] == [(0, 512)]


def test_on_a_gpu_streams_take_turns_with_the_oldest_prompt_and_those_that_fill_the_batch(scheduler_with):
    scheduler = scheduler_with(6, 16, 32, mixes=False)
    tasks = [task_for([number] * size) for number, size in enumerate((1, 900, 800, 700, 2))]
    for task in tasks:
        scheduler.add(task)
    start(scheduler)
    steps = []
    for _ in range(3):
        chunks = scheduler.plan()
        steps.append({tasks.index(chunk.task): chunk.end - chunk.start for chunk in chunks})
        for chunk in chunks:
            feed(scheduler, chunk)
            chunk.task.tokens += [9] * chunk.rows
    assert steps == [{4: 2, 3: 7, 1: 7}, {0: 1, 4: 1}, {3: 8, 1: 8}]


def test_on_a_gpu_a_text_that_is_scored_leaves_the_rest_of_the_batch_to_a_prompt(scheduler_with):
    scheduler = scheduler_with(2, 512, 32, mixes=False)
    scheduler.add(task_for([1] * 3000, kind=Scoring))
    scheduler.add(task_for([2] * 3500))
    start(scheduler)
    assert [chunk.end for chunk in scheduler.plan()] == [33, 479]


def test_on_a_gpu_a_stream_makes_up_for_a_chunk_that_has_to_be_long(scheduler_with):
    scheduler = scheduler_with(2, 512, 32, mixes=False, least_chunk=512)
    scheduler.add(stream := task_for([1]))
    clock = 0
    for step in range(210):
        if step == 3:
            scheduler.add(prompt := task_for([2] * 50_000))
        start(scheduler)
        [chunk] = scheduler.plan()
        seconds = 1 if chunk.task is stream else 100
        scheduler.observe([chunk], seconds)
        feed(scheduler, chunk)
        stream.tokens += [1] * (chunk.task is stream)
        clock += seconds
    assert clock <= 7 * stream.slot.length and prompt.slot.length >= 9 * 512


@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_common_length(a, b):
    assert common_length(a, b) == max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])


def test_a_task_that_was_slow_to_prepare_keeps_its_place(scheduler_with):
    scheduler = scheduler_with(1, 8, 0)
    for arrival in (1, 3, 4, 0, 2):
        task = task_for([1, 2])
        task.arrival = arrival
        scheduler.add(task)
    assert [task.arrival for task in scheduler.waiting] == [0, 1, 2, 3, 4]
