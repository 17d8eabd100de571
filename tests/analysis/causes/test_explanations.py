from dataclasses import replace

import pytest

from recorded_runs import SETUP, record, step_row
from stepscope.analysis.causes.explanations import step_causes
from stepscope.store import open_store
from stepscope_storage.run_file.rows import MaskRow, RequestRow, StepRecord

ORDINARY = "ordinary decoding for 4 requests"
MASKS = "grammar masks for 3 requests took"
UNEXPLAINED = "as long as its work accounts for, and the record does not say why"


def decode(ms=10.0, batch=4, context=100, **values):
    times = {"step_ms": ms, "device_ms": ms - 1, "host_cpu_ms": ms}
    return times | {"decode_tokens": batch, "kv_read_tokens": batch * context} | values


def causes_of(*steps, baseline=40, device="cpu"):
    """The causes of `steps`, which follow `baseline` ordinary ones. Any prefill is request 9's."""

    def write(sink):
        sink.add_request(RequestRow(0, None, None, [1], {}))
        sink.add_request(RequestRow(9, None, None, [1] * 600, {}))
        for step, values in enumerate([decode()] * baseline + list(steps)):
            spans = [0, 50, 1, 9, 0, values.get("prefill_tokens", 0)]
            row, masks = {k: v for k, v in values.items() if k != "masks"}, values.get("masks")
            sink.add_step(StepRecord(step_row(step, **row), spans, [], [], masks=masks))

    reader = open_store().reader(record(write, setup=replace(SETUP, device=device)))
    return step_causes(reader, reader.steps()).tolist()[baseline:]


def causes_in(reader):
    """Only the work: what disturbed a real step differs from run to run."""
    return [cause.split(";")[0] for cause in step_causes(reader, reader.steps())]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (decode(40, gc_ms=30), "garbage collection took 30 ms"),
        (decode(40, recorder_wait_ms=30), "the recorder fell behind and held it for 30 ms"),
        (decode(masks=MaskRow(3, 2, 0.1)), f"{MASKS} 2 ms, hidden behind the forward pass"),
        (decode(40, device_ms=9, masks=MaskRow(3, 30, 30)), f"{MASKS} 30 ms"),
        (
            decode(40, device_ms=9, masks=MaskRow(3, 38, 30)),
            f"{MASKS} 38 ms, and held it up for 30 ms",
        ),
        (decode(900, compiled=True), "a kernel was compiled"),
        (decode(40, profiled=True), "the profiler was on"),
        (
            decode(40, device_ms=9),
            "held up by the host, not the device: 31 ms outside the forward pass",
        ),
        (decode(40, host_cpu_ms=10), "the engine's thread was off the CPU for 30 ms"),
        (decode(40), f"4× {UNEXPLAINED}"),
        (decode(41, gc_ms=1), f"4× {UNEXPLAINED}"),
        (decode(60, gc_ms=20), f"garbage collection took 20 ms; 4× {UNEXPLAINED}"),
    ],
)
def test_a_slow_step_names_what_disturbed_it_and_nothing_else(step, words):
    assert causes_of(decode(13), step) == [ORDINARY, f"decoding for 4 requests; {words}"]


def test_a_thread_that_waits_for_a_gpu_is_not_said_to_lack_a_cpu():
    (cause,) = causes_of(decode(40, host_cpu_ms=10), device="cuda:0")
    assert cause.endswith(UNEXPLAINED)


def test_a_bigger_batch_and_a_long_context_are_told_apart():
    causes = causes_of(*[decode(30, batch=32)] * 6, *[decode(30, context=4000)] * 6)
    assert causes[0] == "a bigger batch: 32 requests, where 4 is usual"
    assert causes[-1] == "a long context: 4,000 tokens a request, where 100 is usual"


def test_a_batch_that_usually_costs_nothing_is_not_blamed():
    *quick, slow = causes_of(*[decode(batch=32)] * 6, decode(30, batch=32))
    assert set(quick) == {"ordinary decoding for 32 requests"}
    assert slow == f"decoding for 32 requests; 3× {UNEXPLAINED}"


def test_a_slow_period_is_not_blamed_on_a_context_that_barely_grew():
    for cause in causes_of(*[decode(50, context=140)] * 10):
        assert "context" not in cause and cause.endswith(UNEXPLAINED)


def test_a_prefill_explains_only_what_such_prefills_take():
    *baseline, slow = causes_of(*[decode(ms, prefill_tokens=512) for ms in (80,) * 5 + (400,)])
    assert set(baseline) == {"shared with request 9's 512-token prefill"}
    assert slow == f"{baseline[0]}; 5× {UNEXPLAINED}"
    assert causes_of(decode(900, prefill_tokens=2))[0].endswith(UNEXPLAINED)


def test_a_run_too_short_to_have_a_baseline_calls_nothing_ordinary_or_slow():
    assert causes_of(decode(), decode(500), baseline=0) == ["decoding for 4 requests"] * 2


def test_a_stalled_request_names_the_prefill_that_stalled_it(run_tiny):
    reader, _ = run_tiny((4, 12), (2048, 1), step_tokens=512)
    stalls = [f"shared with request 1's {n}-token prefill" for n in (511, 511, 511, 7)]
    causes = causes_in(reader)
    assert causes[:5] == ["request 0's 4-token prefill and request 1's 508-token prefill", *stalls]
    assert not any("prefill" in cause for cause in causes[5:])


def test_recomputation_is_told_from_prefill(run_tiny):
    reader, _ = run_tiny((16, 30), (16, 30), kv_tokens=64)
    named = [cause for cause in causes_in(reader) if "recomput" in cause]
    assert named == ["request 1's 32-token recomputation after eviction"]


def test_many_prefills_are_summed(run_tiny):
    reader, _ = run_tiny((5, 1), (30, 1), (7, 1))
    assert causes_in(reader) == ["the 42-token prefill of 3 requests (30 for request 1)"]


def test_with_no_cache_recomputation_is_not_put_down_to_preemption(run_tiny):
    reader, _ = run_tiny((10, 2), cache="none")
    assert causes_in(reader) == [
        "a 10-token prefill",
        "recomputing 10 tokens, as there is no cache",
    ]


def test_a_step_has_the_same_cause_whichever_others_are_asked_about(run_tiny):
    reader, _ = run_tiny((16, 30), (16, 30), (40, 3), kv_tokens=64)
    slowest = reader.slowest_steps(8)
    every = step_causes(reader, reader.steps())
    assert step_causes(reader, slowest).tolist() == every[slowest["step"]].tolist()
