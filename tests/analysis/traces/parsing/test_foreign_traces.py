"""Traces of other engines, of ROCm and of older versions of torch."""

import pytest

from made_traces import HOST, MadeTrace, server_trace
from stepscope.analysis.traces.headline import device_label
from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.records import Batch

OTHER_THREAD = HOST | {"tid": 994}
STREAM = {"pid": 0, "tid": 7}


def operator_times(trace):
    return {row.name: (row.host_time_us, row.device_time_us) for row in trace.operators}


def test_a_launch_belongs_to_the_operator_around_it_whatever_its_external_id(summary):
    made = MadeTrace()
    view = made.operator("aten::view", 0, 1)
    made.operator("aten::mm", 100, 60)
    made.operator("aten::add", 105, 20, where=OTHER_THREAD)
    made.launch("cudaLaunchKernel", 110, [("unheard_of", 160, 300)], view)
    trace = summary(made)
    assert operator_times(trace) == {
        "aten::mm": (58, 300),
        "aten::add": (20, 0),
        "aten::view": (1, 0),
    }
    assert (trace.kernels[0].launched_by, trace.kernels[0].kind) == ("aten::mm", Kind.MATRIX)


def test_a_driver_call_inside_a_runtime_call_is_taken_from_its_operator_once(summary):
    made = MadeTrace()
    made.operator("aten::mm", 0, 50)
    made.add("cuda_runtime", "cudaLaunchKernel", 5, 40)
    made.launch("cuLaunchKernel", 10, [("gemm", 60, 30)])
    assert operator_times(summary(made)) == {"aten::mm": (10, 30)}


def test_an_operator_and_a_launch_that_outlast_their_callers_by_rounding_are_kept(summary):
    made = MadeTrace()
    made.operator("aten::linear", 0, 20)
    made.operator("aten::mm", 5, 16)
    made.add("cuda_runtime", "cudaLaunchKernel", 11, 10, correlation=77)
    made.add("kernel", "gemm", 30, 40, STREAM, correlation=77)
    assert operator_times(summary(made)) == {"aten::mm": (5, 40), "aten::linear": (5, 0)}


def test_an_operator_that_calls_only_itself_is_one_call_with_the_kernels_of_both(summary):
    made = MadeTrace()
    for start, duration in [(0, 50), (20, 20)]:
        made.operator("aten::sum", start, duration)
        made.launch("cudaLaunchKernel", start + 1, [("reduce", start + 10, 7)])
    assert [(row.calls, row.device_time_us) for row in summary(made).operators] == [(1, 14)]


def test_a_kernel_and_a_launch_without_correlations_are_not_tied(summary):
    made = MadeTrace()
    made.operator("aten::mm", 0, 50)
    made.add("cuda_runtime", "cudaLaunchKernel", 5, 10)
    made.add("kernel", "relu", 20, 40, STREAM)
    trace = summary(made)
    assert (trace.kernels[0].launched_by, trace.operators[0].device_time_us) == ("not recorded", 0)


@pytest.mark.parametrize("start", [0, -250])
def test_a_kernel_launched_earlier_counts_for_the_time_it_takes_of_a_step(summary, start):
    made = MadeTrace()
    made.range("ProfilerStep#1", 0, 1000)
    made.add("kernel", "sgemm", start, 600 - start, STREAM, correlation=77)
    made.launch("cudaLaunchKernel", 20, [("relu", 600, 400)])
    trace = summary(made)
    assert (trace.step_us, trace.kinds_us) == (1000, {Kind.MATRIX: 600, Kind.OTHER: 400})


def test_two_threads_on_a_cpu_share_the_step(summary):
    made = MadeTrace()
    made.operator("aten::mm", 0, 70)
    made.operator("aten::add", 20, 80, where=OTHER_THREAD)
    assert summary(made).kinds_us == {Kind.MATRIX: 70, Kind.OTHER: 30}


@pytest.mark.parametrize(("name", "label"), [("", "GPU"), ("MI300X", "MI300X")])
def test_a_rocm_gpu_is_a_gpu_with_matmuls_and_attention(summary, name, label):
    made = MadeTrace(gpu_name=name)
    kernels = [("Cijk_Alik_Bljk_MT64x64x64", 10, 700), ("FmhaPrefillWithPagedKVCache", 710, 200)]
    made.launch("hipGraphLaunch", 0, kernels, gpu=9)
    trace = summary(made)
    assert (device_label(trace), trace.kernels[0].launched_by) == (label, "HIP graph")
    assert trace.kinds_us == {Kind.MATRIX: 700, Kind.ATTENTION: 200, Kind.IDLE: 10}


@pytest.mark.parametrize(
    ("label", "source", "batch"),
    [
        ("execute_new_2_cached_5", "vllm", Batch(None, 7, None)),
        ("execute_context_2(900)_generation_0(0)", "vllm", Batch("prefill", 2, 900)),
        ("execute_context_2(900)_generation_3(6)", "vllm", Batch("mixed", 5, 906)),
        ("execute_context_0(0)_generation_0(0)", "vllm", Batch(None, 0, 0)),
        (
            "execute_8_context_0(sq0sk0sqsq0sqsk0)_generation_8(sq8sk512sqsq8sqsk512)",
            "vllm",
            Batch("decode", 8, 8),
        ),
        ("step[DECODE bs=32]", "sglang", Batch("decode", 32, None)),
        ("step[EXTEND bs=2 toks=900 c_sq=900 c_sk=950]", "sglang", Batch("prefill", 2, 900)),
        ("step[MIXED bs=2 c=1 g=1]", "sglang", Batch("mixed", 2, None)),
        ("step[TARGET_VERIFY bs=4]", "sglang", Batch("target_verify", 4, None)),
    ],
)
def test_a_servers_ranges_are_steps_with_their_batch_and_sampling(summary, label, source, batch):
    trace = summary(server_trace(label, label))
    assert trace.step_source == source
    assert [(step.number, step.batch) for step in trace.steps] == [(0, batch), (1, batch)]
    for step in trace.steps:
        assert [row.name for row in step.kernels] == ["gemm", f"pick_{step.number}"]
    assert trace.kinds_us == {Kind.MATRIX: 800, Kind.SAMPLING: 100, Kind.IDLE: 100}


@pytest.mark.parametrize("label", ["execute_model", "step[3]"])
def test_a_range_that_names_no_batch_is_no_step(summary, label):
    assert summary(server_trace(label, label)).step_source == "none"


def test_a_step_with_several_labels_is_one_step(summary):
    made = server_trace("execute_context_0(0)_generation_4(4)")
    made.range("step[DECODE bs=4]", 10, 150)
    made.range("ProfilerStep#7", 0, 1000)
    trace = summary(made)
    assert trace.step_source == "sglang"
    assert [step.batch for step in trace.steps] == [Batch("decode", 4, 4)]


def test_the_host_is_not_blamed_for_a_backlog_that_the_trace_does_not_hold(summary):
    made = MadeTrace()
    made.range("step[DECODE bs=4]", 0, 200)
    made.launch("hipLaunchKernel", 5, [("arange", 10, 5)], stream=8)
    made.launch("hipGraphLaunch", 90, [("gemm", 8000, 700), ("attention", 8700, 300)])
    trace = summary(made)
    assert (trace.step_us, trace.busy) == (1000, 1)
