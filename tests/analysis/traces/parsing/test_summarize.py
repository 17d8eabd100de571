import pytest
from pytest import approx

from made_traces import (
    GPU_NAME,
    MadeTrace,
    eager_trace,
    engine_trace,
    raw_events,
    raw_kernels_of_step,
    time_by_name,
)
from stepscope.analysis.traces.headline import headline
from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.parsing.summarize import summarize


def kernel_times(tables):
    return {row.name: row.device_time_us for row in tables.kernels}


@pytest.mark.parametrize("made", [engine_trace(), eager_trace(), eager_trace(None)])
def test_kernel_totals_equal_a_plain_sum(made, tmp_path):
    path = made.save(tmp_path / "trace.json.gz")
    trace, kernels = summarize(path), raw_events(path, "kernel")
    assert trace.kernel_count == len(kernels)
    assert trace.kernel_time_us == approx(sum(kernel["dur"] for kernel in kernels))
    assert kernel_times(trace) == approx(time_by_name(kernels))
    assert trace.gpus == {"0": GPU_NAME}


def test_kernels_belong_to_the_step_that_launched_them_though_the_host_is_ahead(tmp_path):
    path = engine_trace().save(tmp_path / "trace.json")
    trace = summarize(path)
    assert [step.number for step in trace.steps] == [10, 11, 12]
    for step in trace.steps:
        assert kernel_times(step) == time_by_name(raw_kernels_of_step(path, step.number))
        assert kernel_times(step)["sample_tokens"] == step.number
    assert {row.name: (row.kind, row.launched_by) for row in trace.kernels} == {
        "qkv_matvec": (Kind.MATRIX, "CUDA graph"),
        "decode_attention": (Kind.ATTENTION, "CUDA graph"),
        "sample_tokens": (Kind.SAMPLING, "direct launch"),
    }
    assert [(row.name, row.device_time_us) for row in trace.operators] == [("aten::view", 0)]


def test_a_steps_kinds_add_up_to_its_time(summary):
    trace = summary(engine_trace())
    assert [step.wall_us for step in trace.steps] == [710, 711, 712]
    assert [sum(step.kinds_us.values()) for step in trace.steps] == [710, 711, 712]
    assert trace.steps[0].host_parts_us == {
        "schedule": 20,
        "forward": 40,
        "sample": 20,
        "collect": 558,
    }
    assert headline(trace) == (
        "GPU busy 100%, 2 launches a step: "
        "the GPU is the bottleneck, and 56% of its work is matrix products."
    )


def test_starting_the_profiler_is_charged_to_no_step_and_no_operator(summary):
    made = engine_trace()
    made.operator("aten::fill_", -3000, 2000)
    trace = summary(made)
    assert trace.steps[0].kinds_us[Kind.IDLE] == 0
    assert [row.name for row in trace.operators] == ["aten::view"]


def test_whatever_is_launched_under_sample_is_sampling(summary):
    assert summary(engine_trace(sampler="radix_sort")).kinds_us[Kind.SAMPLING] == 11


def test_overlapping_kernels_are_busy_once(summary):
    made = MadeTrace()
    made.launch("cudaGraphLaunch", 0, [("gemm", 20, 50), ("attention", 30, 70), ("gemv", 40, 5)])
    trace = summary(made)
    assert (trace.kernel_time_us, trace.busy) == (125, 0.8)
    assert [(row.name, row.exclusive_us) for row in trace.kernels] == [
        ("gemm", 50),
        ("attention", 30),
        ("gemv", 0),
    ]
    assert trace.kinds_us == {Kind.MATRIX: 50, Kind.ATTENTION: 30, Kind.IDLE: 20}


def test_several_gpus_are_averaged(summary):
    made = MadeTrace()
    made.launch("cudaLaunchKernel", 0, [("gemm", 20, 80)])
    made.launch("cudaLaunchKernel", 5, [("ncclDevKernel_AllReduce", 60, 40)], gpu=1)
    assert summary(made).kinds_us == {Kind.MATRIX: 40, Kind.COMMUNICATION: 20, Kind.IDLE: 40}


def test_waiting_for_requests_is_not_blamed_on_the_host(summary):
    made = MadeTrace()
    made.range("wait for requests", 100, 9900)
    for number, start in enumerate([0, 10_000]):
        made.range(f"step {number}", start, 20)
        made.launch("cudaGraphLaunch", start + 1, [("gemm", start + 10, 90)])
    trace = summary(made)
    assert (trace.step_us, trace.busy) == (100, approx(0.9))


def test_kernels_launched_before_the_trace_began_count_but_have_no_step(summary):
    made = engine_trace()
    made.add("kernel", "straggler", 5, 10, where={"pid": 0, "tid": 7}, correlation=9999)
    trace = summary(made)
    assert kernel_times(trace)["straggler"] == 10
    assert not any("straggler" in kernel_times(step) for step in trace.steps)


def test_operators_have_their_device_time_and_their_own_host_time(summary):
    trace = summary(eager_trace())
    rows = {row.name: row for row in trace.operators}
    mm, linear = rows["aten::mm"], rows["aten::linear"]
    assert (mm.calls, mm.device_time_us) == (3, approx(3 * 41.001))
    assert (linear.device_time_us, linear.device_total_us) == (0, mm.device_time_us)
    assert (linear.host_time_us, linear.host_total_us) == (300, 900)
    assert {row.shapes: row.calls for row in trace.operators_by_shape if row.name == mm.name} == {
        "[1, 64] [64, 64]": 2,
        "[2, 64] [64, 64]": 1,
    }
    assert (trace.kernels[0].kind, trace.kernels[0].launched_by) == (Kind.MATRIX, "aten::mm")


@pytest.mark.parametrize(
    ("made", "source", "numbers", "launches"),
    [
        (eager_trace(), "profiler", [2, 3, 4], "2 launches a step"),
        (eager_trace(None, generates=True), "inferred", [0, 1, 2], "2 launches a step"),
        (eager_trace(None), "none", [0], "6 launches in all"),
    ],
)
def test_other_programs_traces(summary, made, source, numbers, launches):
    trace = summary(made)
    assert (trace.step_source, [step.number for step in trace.steps]) == (source, numbers)
    assert headline(trace) == f"GPU busy 6%, {launches}: the host is the bottleneck."


def test_the_empty_step_that_the_profiler_opens_last_is_no_step(summary):
    made = eager_trace()
    made.range("ProfilerStep#5", 3001, 5)
    assert summary(made).step_us == 1000


def test_a_cpu_trace_is_told_from_operators_own_time(summary):
    made = MadeTrace()
    made.range("step 0", 0, 100)
    made.operator("aten::scaled_dot_product_attention", 0, 30)
    made.operator("aten::bmm", 5, 20)
    made.operator("aten::linear", 30, 50)
    made.operator("aten::mm", 35, 45)
    trace = summary(made)
    assert trace.kinds_us == {Kind.MATRIX: 50, Kind.ATTENTION: 30, Kind.IDLE: 20}
    assert headline(trace) == (
        "CPU in operators 80% of the time, 4 calls in step 0: 62% of its work is matrix products."
    )


def test_an_operator_that_ends_with_its_caller_is_kept(summary):
    made = MadeTrace()
    for call in range(200):
        made.operator("aten::linear", call * 10.007, 7.003)
        made.operator("aten::mm", call * 10.007 + 1.001, 6.002)
    rows = {row.name: (row.calls, row.host_time_us) for row in summary(made).operators}
    assert rows == {"aten::linear": (200, approx(200.2)), "aten::mm": (200, approx(1200.4))}


def test_the_memory_curve_is_short_and_keeps_its_peak(summary):
    made = eager_trace()
    for time in range(3000):
        made.memory(time, 10**9 if time == 1234 else time)
    (curve,) = summary(made).memory
    assert (curve.device, max(curve.allocated_bytes)) == ("GPU 0", 10**9)
    assert len(curve.time_us) <= 1002 and curve.time_us == sorted(curve.time_us)


def test_indexing_is_cache_work_only_on_a_tensor_that_is_written_like_a_cache(summary):
    made, cache = MadeTrace(), [2, 512, 16]
    made.operator("aten::index_put_", 0, 10, shapes=[cache, [2, 1, 16]])
    made.operator("aten::index", 10, 20, shapes=[cache])
    made.operator("aten::index", 30, 40, shapes=[[258, 96]])
    assert summary(made).kinds_us == {Kind.CACHE: 30, Kind.OTHER: 40}
