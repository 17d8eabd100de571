"""The step chart of a run that is long enough to be drawn in buckets, and of a short one."""

import pytest

from recorded_runs import record, step_row
from stepscope.analysis.series import MAX_POINTS, MAX_STEPS_READ
from stepscope.charts.steps import step_figure
from stepscope.store import open_store
from stepscope_storage.run_file.rows import StepRecord

SLOW = 333


@pytest.mark.parametrize("steps", [MAX_POINTS, MAX_POINTS + 1, MAX_STEPS_READ + 77])
def test_a_step_that_recomputes_is_not_drawn_as_decoding(steps):
    def write(sink):
        for step in range(steps):
            work = {"step_ms": 90.0, "recomputed_tokens": 400} if step == SLOW else {"step_ms": 5.0}
            sink.add_step(StepRecord(step_row(step, **work), [], [], []))

    traces = step_figure(open_store().reader(record(write)), 0, steps)["data"]
    heights = {trace["name"]: set(trace["y"]) for trace in traces}
    assert (heights["decode"], heights["prefill or recomputing"]) == ({5}, {90})


def cache_traces(steps, capacity, filled_at):
    def write(sink):
        for step in range(steps):
            filled = filled_at(step)
            held = {"kv_filled_tokens": filled, "kv_allocated_tokens": -(-filled // 16) * 16}
            row = step_row(step, step_ms=1.0, kv_capacity_tokens=capacity, **held)
            sink.add_step(StepRecord(row, [], [], []))

    traces = step_figure(open_store().reader(record(write)), 0, steps)["data"]
    return {trace["name"]: trace for trace in traces}


def test_buckets_show_no_waste_that_was_not_there():
    traces = cache_traces(4000, 1600, lambda step: 1590 - step // 16 % 7 - 300 * (step % 16 == 3))
    bands = zip(traces["allocated"]["y"], traces["filled"]["y"], strict=True)
    assert all(0 <= allocated - filled < 16 for allocated, filled in bands)
    assert traces["allocated"]["line"]["width"] == 0


@pytest.mark.parametrize(
    ("capacity", "name", "visible"),
    [(320, "capacity", True), (40_832, "capacity: 40,832", "legendonly")],
)
def test_an_ample_capacity_does_not_flatten_the_use(capacity, name, visible):
    assert cache_traces(5, capacity, lambda step: 150 + step)[name].get("visible", True) == visible
