"""Starting a profile and writing its trace take no step's time, and no request's."""

import gzip
import json
import threading
import time
from pathlib import Path

import pytest
import torch

import stepscope
from api_servers import OLD_ENDPOINT, api_server
from engine_runs import EXECUTOR, Facts, random_prompts, run_engine
from stepscope.analysis.traces.library import traces_in, window_of
from stepscope.engine.clock import StepClock
from stepscope.errors import RunError
from stepscope.store import open_store
from waiting import PATIENCE_S, eventually
from warm_processes import forked_children

pytestmark = pytest.mark.slow

HOUR_S = 3600
PROMPTS, SETTINGS = random_prompts(5), {"max_tokens": 6, "ignore_eos": True, "profile": "1:3"}


def steps_in(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return sorted({event["name"] for event in events if event["name"].startswith("step ")})


@pytest.fixture
def slow_profiler(monkeypatch):
    """By the clock, it takes an hour to start, an hour to stop and an hour to export."""
    clock, calls = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + HOUR_S * len(calls))

    def slowed(call):
        return lambda *arguments: calls.append(call(*arguments))

    profile = torch.profiler.profile
    for name in ("start", "stop", "export_chrome_trace"):
        monkeypatch.setattr(profile, name, slowed(getattr(profile, name)))
    return calls


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_profilers_own_time_is_in_no_figure(tiny_model, slow_profiler, device):
    config = stepscope.RunConfig(model=tiny_model, device=device, prompts=["Hi"], **SETTINGS)
    report, store = stepscope.run(config), open_store()
    assert (report.status, len(slow_profiler)) == ("finished", 3), report.error
    steps = store.reader(report.id).steps()
    assert list(steps.step[steps.profiled]) == [1, 2]
    assert steps.step_ms.sum() / 1000 < HOUR_S and report.summary.duration_s < HOUR_S
    assert report.summary.longest_gap_ms / 1000 < HOUR_S
    assert list(map(steps_in, traces_in(store.trace_folder(report.id)))) == [["step 1", "step 2"]]


def test_a_servers_clock_goes_on_but_its_step_is_not_charged(slow_profiler):
    meter = StepClock(may_stop=False)
    with meter.between_steps():
        slow_profiler.append(None)
    lap = meter.lap()
    assert lap.step_ms / 1000 < HOUR_S <= lap.time_s


def test_requests_are_served_while_the_trace_is_compressed(tiny_model, tmp_path, monkeypatch):
    answered, compress = threading.Event(), gzip.compress

    class Watching(Facts):
        def end_request(self, end):
            self.traces_at_end = traces_in(tmp_path)
            answered.set()

    def late(*arguments, **options):
        assert answered.wait(PATIENCE_S)
        return compress(*arguments, **options)

    monkeypatch.setattr(gzip, "compress", late)
    facts = run_engine(tiny_model, PROMPTS, facts=Watching(tmp_path), **SETTINGS)
    assert (facts.traces_at_end, len(traces_in(tmp_path))) == ([], 1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cancelled_run_keeps_its_trace(tiny_model, tmp_path, ranks):
    facts, split = Facts(tmp_path, cancel_after=2), {"pp": ranks}
    with forked_children():
        run_engine(tiny_model, PROMPTS, facts=facts, **SETTINGS, **split)
        EXECUTOR.unload()
    assert list(map(steps_in, traces_in(tmp_path))) == [["step 1"]] * ranks


def test_a_trace_that_torch_cut_short_is_not_kept(tiny_model, tmp_path, monkeypatch):
    export = torch.profiler.profile.export_chrome_trace

    def on_a_full_disk(profile, path):
        export(profile, path)
        Path(path).write_bytes(Path(path).read_bytes()[:5000])

    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", on_a_full_disk)
    facts = Facts(tmp_path / "traces")
    with pytest.raises(RunError, match="TMPDIR"):
        run_engine(tiny_model, PROMPTS, facts=facts, **SETTINGS)
    assert len(facts.outputs[0]) == 6 and not list(facts.trace_folder.glob("*"))


@OLD_ENDPOINT
def test_an_idle_server_writes_its_trace_and_serves_on(tiny_model, tmp_path):
    with api_server(tmp_path, tiny_model, "--profile=1:3", "--ignore-eos") as server:
        server.complete(max_tokens=3)
        (path,) = eventually(lambda: traces_in(server.store.trace_folder(server.run_id)))
        assert window_of(path) == range(1, 3) and steps_in(path) == ["step 1", "step 2"]
        assert server.complete(max_tokens=3).usage.completion_tokens == 3
