"""Traces that the real engine makes."""

import pytest
from pytest import approx

import stepscope
from engine_runs import Facts, run_engine
from made_traces import raw_events, raw_kernels_of_step, time_by_name
from stepscope.analysis.traces.cache import trace_summary
from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.library import traces_in, window_of
from stepscope.store import open_store
from tiny_models import save_tiny_model

pytestmark = pytest.mark.slow


def profiled_run(**settings):
    """The run, the path of its one trace, and that trace's summary."""
    store = open_store()
    run = stepscope.run(stepscope.RunConfig(ignore_eos=True, **settings))
    (path,) = traces_in(store.trace_folder(run.id))
    return store.run(run.id), path, trace_summary(path)


def test_of_2000_steps_five_are_captured_marked_and_left_out_of_speed_figures(tmp_path, capfd):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=1, num_attention_heads=2)
    capfd.readouterr()
    run, path, trace = profiled_run(
        model=model, device="cpu", prompts=["Hi"], max_tokens=2000, profile="1000:1005"
    )
    assert capfd.readouterr() == ("", "")  # the profiler's library would chatter
    window = [1000, 1001, 1002, 1003, 1004]
    steps = open_store().reader(run.id).steps()
    assert len(steps) == 2000
    assert [step.number for step in trace.steps] == window
    assert list(steps.step[steps.profiled]) == window

    others = steps[~steps.profiled]
    before_the_first_ms = 1000 * steps.time_s[0] - steps.step_ms[0]
    speed = others.output_tokens.sum() / (before_the_first_ms + others.step_ms.sum()) * 1000
    assert run.summary["output_tokens_per_s"] == approx(speed)
    assert run.summary["profiled_steps"] == 5

    totals = {row.name: row.host_total_us for row in trace.operators}
    raw_totals = time_by_name(raw_events(path, "cpu_op"))
    assert totals["aten::linear"] == approx(raw_totals["aten::linear"])
    for step in trace.steps:
        assert set(step.host_parts_us) == {"schedule", "forward", "sample", "collect"}
        assert sum(step.kinds_us.values()) == approx(step.wall_us)
    assert {Kind.MATRIX, Kind.ATTENTION, Kind.CACHE, Kind.SAMPLING} <= set(trace.kinds_us)


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_request_waits_for_the_trace_before_it_and_ends_with_the_steps(
    tiny_model, tmp_path, run_ahead
):
    class Asking(Facts):
        asked = False

        def take_profile_request(self):
            if self.asked or len(self.records) < 2:
                return 0
            self.asked = True
            return 30

    settings = {"max_tokens": 6, "ignore_eos": True, "profile": "1:4", "run_ahead": run_ahead}
    run_engine(tiny_model, ["Hi"], facts=Asking(tmp_path), **settings)
    assert list(map(window_of, traces_in(tmp_path))) == [range(1, 4), range(4, 6)]


def test_a_run_that_is_stopped_inside_a_window_keeps_the_steps_that_ran(tiny_model, tmp_path):
    facts = Facts(tmp_path, cancel_after=3)
    run_engine(tiny_model, ["Hi"], facts=facts, ignore_eos=True, profile="1:40")
    (trace,) = traces_in(tmp_path)
    assert [step.number for step in trace_summary(trace).steps] == [1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_on_a_gpu_our_triton_kernels_are_under_the_steps_that_launched_them(graphs):
    layers = 28
    _, path, trace = profiled_run(
        model="qwen3-0.6b",
        random_weights=True,
        device="cuda",
        graphs=graphs,
        requests=[{"prompt_token_ids": list(range(200))}],
        max_tokens=12,
        profile="0:5",
    )
    kernels = raw_events(path, "kernel")
    assert trace.kernel_count == len(kernels)
    assert trace.kernel_time_us == approx(sum(kernel["dur"] for kernel in kernels))
    assert [step.number for step in trace.steps] == [0, 1, 2, 3, 4]
    for step in trace.steps:
        times = {row.name: row.device_time_us for row in step.kernels}
        assert times == approx(time_by_name(raw_kernels_of_step(path, step.number)))
        assert step.kinds_us[Kind.MATRIX] > 0 and step.kinds_us[Kind.SAMPLING] > 0

    prefill, *decodes = [{row.name: row for row in step.kernels} for step in trace.steps]
    assert prefill["prefill_attention"].calls == layers
    for rows in decodes:
        assert "prefill_attention" not in rows
        attention = rows["decode_attention"]
        assert (attention.calls, attention.kind) == (layers, Kind.ATTENTION)
        assert attention.launched_by == ("CUDA graph" if graphs else "direct launch")


def test_a_second_sampling_is_traced_in_its_own_step_though_it_follows_an_overlap(
    tiny_model, tmp_path
):
    settings = {"max_tokens": 8, "ignore_eos": True, "presence_penalty": 1, "profile": "2:6"}
    run_engine(tiny_model, ["Hi"], facts=Facts(tmp_path), run_ahead=True, **settings)
    (path,) = traces_in(tmp_path)
    steps = trace_summary(path).steps
    assert [step.number for step in steps] == [2, 3, 4, 5]
    assert all(step.kinds_us[Kind.SAMPLING] > 0 for step in steps)
