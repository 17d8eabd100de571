from itertools import pairwise

import pytest

from recorded_runs import record, step_row
from stepscope.analysis import series
from stepscope.analysis.causes.step_details import changes, participants
from stepscope.analysis.latency import load
from stepscope.analysis.latency.load import over_time
from stepscope.analysis.latency.timeline import explain_phase, request_phases
from stepscope.analysis.latency.waits import PAUSED, REASONS, behind, wait_causes, waiters
from stepscope.store import open_store
from stepscope_storage.run_file.rows import (
    RequestEvent,
    StepRecord,
    TokenRow,
)


def phases_of(reader, request):
    return request_phases(reader, request, request + 1)


def waiting_at(reader, step):
    return [(waiter.request, waiter.cause) for waiter in waiters(reader, reader.step(step))]


@pytest.mark.parametrize(
    ("settings", "step", "reason"),
    [
        ({"kv_tokens": 48}, 0, "no_blocks"),
        ({"max_batch": 1}, 0, "no_slot"),
        ({"cache": "static", "kv_tokens": 40}, 0, "no_slot"),
        ({"step_tokens": 20}, 0, "step_budget"),
        ({"batching": "static", "max_batch": 1}, 1, "static_batch"),
    ],
)
def test_the_head_of_the_queue_has_the_reason_and_the_rest_wait_behind(
    run_tiny, settings, step, reason
):
    reader, _ = run_tiny((20, 4), (20, 4), (20, 4), **settings)
    assert waiting_at(reader, step) == [(1, REASONS[reason]), (2, behind(REASONS[reason]))]


def test_a_rejected_request_never_waits(run_tiny):
    reader, _ = run_tiny((40, 2), (65, 1), (40, 2), kv_tokens=64)
    assert waiting_at(reader, 0) == [(2, REASONS["no_blocks"])]
    assert (1, "rejected") in changes(reader, 0)


@pytest.mark.parametrize("pressure", ["evict", "reserve"])
def test_every_request_is_either_running_or_waiting_for_a_cause(run_tiny, pressure):
    reader, _ = run_tiny(*[(14, 24)] * 5, kv_tokens=112, pressure=pressure, step_tokens=30)
    causes = set()
    for row in map(reader.step, range(0, reader.step_count(), 3)):
        ran, waited = participants(reader, row.step), waiters(reader, row)
        requests = [each.request for each in ran + waited]
        assert len(requests) == len(set(requests)) == row.running + row.paused + row.waiting
        assert sum(waiter.cause == PAUSED for waiter in waited) == row.paused
        causes |= {waiter.state for waiter in waited}
    assert {"evict": "evicted", "reserve": "paused"}[pressure] in causes


def test_a_wait_is_split_between_its_causes(run_tiny):
    reader, _ = run_tiny((5, 3), (5, 4), (5, 2), max_batch=1)
    queued, ms = phases_of(reader, 2)[0], reader.steps()["step_ms"]
    assert wait_causes(reader, 2, queued.first_step, queued.end_step) == pytest.approx(
        {"behind others in the queue: no slot": ms[:3].sum(), REASONS["no_slot"]: ms[3:7].sum()}
    )


def test_a_request_heads_the_queue_once_the_one_ahead_is_withdrawn():
    def write(sink):
        for request, kind in ((0, "arrived"), (0, "admitted"), (1, "arrived"), (2, "arrived")):
            sink.add_event(RequestEvent(request, kind, 0, 0.0))
        sink.add_event(RequestEvent(1, "finished", 1, 2.0))
        for step in range(5):
            row = step_row(step, time_s=step + 1.0, step_ms=10.0, wait_reason="no_slot")
            sink.add_step(StepRecord(row, [], [], []))

    reader = open_store().reader(record(write))
    assert wait_causes(reader, 2, 0, 5) == {REASONS["no_slot"]: 30, behind("no slot"): 20}


def test_a_preempted_request_waits_and_then_recomputes(run_tiny):
    reader, _ = run_tiny((16, 30), (16, 30), kv_tokens=64)
    phases = phases_of(reader, 1)
    assert [(phase.name, phase.first_step) for phase in phases] == [
        ("queued", 0),
        ("prefill", 0),
        ("decode", 1),
        ("evicted", 17),
        ("recompute", 30),
        ("decode", 31),
    ]
    assert all(before.end_s == after.start_s for before, after in pairwise(phases))
    end = reader.request_ends()[1]
    assert (phases[1].end_s, phases[-1].end_s) == (end.first_token_s, end.last_token_s)
    loss = "lost 32 computed tokens when request 0 needed a block"
    assert explain_phase(reader, phases[3]).startswith(f"{loss}; {REASONS['no_blocks']}")
    assert changes(reader, 17) == [(1, f"evicted: {loss}")]


def test_a_paused_request_goes_back_to_decoding(run_tiny):
    reader, _ = run_tiny((14, 30), (14, 30), kv_tokens=96, pressure="reserve")
    assert [phase.name for phase in phases_of(reader, 1)][-3:] == ["decode", "paused", "decode"]


def test_phases_hold_when_a_step_is_planned_before_the_last_is_read():
    def write(sink):
        for event in ("arrived", 0, 0.0), ("admitted", 0, 0.1), ("evicted", 1, 0.9):
            sink.add_event(RequestEvent(0, *event))
        token = TokenRow(0, 0, 0, 7, -1.0, 1.0, "", None)
        sink.add_step(StepRecord(step_row(0, time_s=1.0), [], [], [token]))
        sink.add_step(StepRecord(step_row(1, time_s=2.0), [], [], []))

    phases = phases_of(open_store().reader(record(write, status="failed")), 0)
    assert [phase[1:4] for phase in phases] == [
        ("queued", 0.0, 0.1),
        ("prefill", 0.1, 1.0),
        ("evicted", 1.0, 2.0),
    ]


@pytest.mark.parametrize("max_points", [1000, 8], ids=["from steps", "from buckets"])
def test_nobody_runs_while_the_engine_is_idle(monkeypatch, max_points):
    def write(sink):
        for step in range(256):  # a second's work, a rest, and another second's
            time_s = 2 + (step + 1) / 128 + 7 * (step >= 128)
            row = step_row(step, time_s=time_s, step_ms=1000 / 128, running=1)
            sink.add_step(StepRecord(row, [], [], []))

    monkeypatch.setattr(series, "MAX_POINTS", max_points)
    reader = open_store().reader(record(write))
    counts = over_time(reader, series.step_series(reader, ["running"]), 0, 256)
    held_at = counts["time_s"].searchsorted([0, 1, 2.55, 3.05, 9, 10.05, 10.95])
    assert counts["running"][held_at].tolist() == [0, 0, 1, 0, 0, 1, 1]


@pytest.mark.parametrize("max_steps_read", [1000, 0], ids=["from steps", "from rollups"])
def test_throughput_is_nothing_while_the_engine_is_idle(monkeypatch, max_steps_read):
    def write(sink):
        for step in range(256):
            time_s = (step + 1) / 128 + (step >= 128) * 2
            row = step_row(step, time_s=time_s, step_ms=1000 / 128, output_tokens=2)
            sink.add_step(StepRecord(row, [], [], []))

    monkeypatch.setattr(load, "MAX_STEPS_READ", max_steps_read)
    output = load.throughput(open_store().reader(record(write)))["output_tokens"]
    assert output.tolist() == pytest.approx([256] * 16 + [0] * 32 + [256] * 16)
