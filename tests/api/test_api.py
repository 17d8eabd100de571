"""Python's results against the commands' JSON."""

import json
import pickle
import subprocess
import sys

import pandas as pd
import plotly.graph_objects as go
import pytest

import stepscope
from stepscope import InputError, RunConfig, cli
from stepscope.export.tables import TABLES
from stepscope.scheduler.policies import BUILT_IN

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"
SIMULATED = RunConfig(
    model="llama-3.2-1b", simulate="h100", workload="synthetic:requests=30,input=50,output=8"
)


def printed(capsys, *command):
    capsys.readouterr()
    cli.main([*command, "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def config(tiny_model):
    return RunConfig(model=tiny_model, prompts=["One", "Two"], max_tokens=4)


def test_a_loaded_run_is_the_report_that_run_returned(config, tmp_path):
    report = stepscope.run(config.changed(name=MARKUP))
    loaded = stepscope.load(report.id)
    assert loaded == report == pickle.loads(pickle.dumps(report))
    assert isinstance(loaded, stepscope.RunReport) and loaded.kind == "local"
    for name in TABLES:
        cli.main(["export", report.id, "--table", name, "--output", str(tmp_path / "t.parquet")])
        exported = pd.read_parquet(tmp_path / "t.parquet")
        assert loaded.table(name).shape == exported.shape
    assert len(loaded.table()) == report.summary.steps
    (times,) = loaded.plot(by_time=False).select_traces({"name": "step time"})
    assert times.y == pytest.approx(loaded.table()["step_ms"].tolist(), abs=1e-3)
    assert report.id in repr(report) and len(repr(report)) < 120
    assert "&lt;img" in report._repr_html_() and "<img" not in report._repr_html_()


def test_runs_are_chosen_as_the_command_chooses_them(config, capsys):
    assert stepscope.runs().empty and "id" in stepscope.runs()
    for cache in ("static", "dynamic", "static"):
        stepscope.run(config.changed(cache=cache))
    listed = printed(capsys, "runs", "--where", "cache=static", "--sort", "duration_s")
    table = stepscope.runs(where=["cache=static"], sort="duration_s")
    assert table["id"].tolist() == [run["id"] for run in listed] and len(table) == 2
    assert table["ttft_p50_ms"].tolist() == [run["summary"]["ttft_p50_ms"] for run in listed]
    assert stepscope.runs(status="failed").empty and len(stepscope.runs(limit=1)) == 1


def test_a_comparison_has_the_commands_keys_however_its_sides_are_given(config, capsys):
    before, after = (
        [stepscope.run(config.changed(tag=[tag])) for _ in range(2)] for tag in ("before", MARKUP)
    )
    expected = printed(capsys, "compare", "tag:before", f"tag:{MARKUP}", "--slo", "e2e_p50<9s")
    compared = stepscope.compare("tag:before", f"tag:{MARKUP}", slo="e2e_p50<9s")
    assert {key: getattr(compared, key) for key in expected} == expected == compared
    assert compared.speed.ratio == compared["speed"]["ratio"]
    assert stepscope.compare(before, [run.id for run in after]).speed == compared.speed
    assert stepscope.compare(before, stepscope.runs(tag=MARKUP)).speed == compared.speed
    assert compared.table().loc["output_tokens"].tolist() == [8, 8]
    assert isinstance(compared.plot("ttft_p50_ms"), go.Figure)
    assert "<img" not in compared._repr_html_() and len(repr(compared)) < 250
    assert stepscope.compare(before[0], after[0], quality=True).quality.top1_agreement == 1


def test_a_sweep_is_the_commands_experiment(capsys):
    policy = BUILT_IN["shortest-first"]
    vary = {"max_batch": [2, None], "prefix_cache": [True], "policy": [policy]}
    swept = stepscope.sweep(SIMULATED, vary=vary, repeats=2, warmup=False, progress=True)
    assert "runs" in capsys.readouterr().err
    assert swept == printed(capsys, "experiments", swept.id)
    assert swept.comparison.speed.verdict == "faster" == stepscope.compare(swept).speed.verdict
    assert swept.table()["max_batch"].tolist() == ["2", "2", "default", "default"]
    assert isinstance(swept.plot(), go.Figure) and "max_batch=2" in swept._repr_html_()


def test_a_sweep_varies_a_built_in_workloads_own_settings_as_the_command_does():
    config = RunConfig(model="llama-3.2-1b", simulate="h100", workload="shared-prefix", limit=2)
    swept = stepscope.sweep(config, {"cache": ["static", "dynamic"]}, 1, warmup=False)
    assert [each.error for each in swept.combinations] == [None, None]


def test_a_capacity_is_the_commands(capsys):
    found = stepscope.capacity(SIMULATED.changed(slo=["ttft_p99<6ms"]), target_rate=5000)
    assert capsys.readouterr().err == ""  # nobody is watching
    flags = "--model", SIMULATED.model, "--simulate", "h100", "--workload", SIMULATED.workload
    expected = printed(capsys, "capacity", *flags, "--slo", "ttft_p99<6ms", "--target-rate", "5000")
    assert found.keys() == expected.keys() and found.rate
    assert (found.rate, found.replicas) == (expected["rate"], expected["replicas"])
    assert len(found.table()) == len(found.runs) and isinstance(found.plot(), go.Figure)


def test_bad_input_raises_input_error(config):
    report = stepscope.run(config)
    for call, cause in [
        (lambda: stepscope.load("bcdfghjkmn"), "no run"),
        (lambda: stepscope.compare(report, "bcdfghjkmn"), "no run"),
        (lambda: stepscope.compare(1, 2), "no run"),
        (lambda: stepscope.sweep(config, {"max_tokens": 0}), "greater than 0"),
        (lambda: stepscope.compare(report), "2 to 8"),
        (lambda: report.table("nothing"), "no table"),
        (lambda: report.plot(replica=3), "Replica 3"),
        (lambda: stepscope.runs("colour=red"), "nothing called"),
        (lambda: stepscope.sweep(config, {"colour": ["red"]}), "no setting"),
        (lambda: stepscope.capacity(config), "needs an SLO"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_reading_runs_loads_no_torch(config):
    run_id = stepscope.run(config).id
    code = f"""import stepscope, sys
stepscope.load({run_id!r}).plot(), stepscope.runs(), stepscope.compare({run_id!r}, {run_id!r})
sys.exit("torch" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_quality_that_is_already_scored_loads_no_torch(config):
    sides = [stepscope.run(config).id for _ in range(2)]
    stepscope.compare(*sides, quality=True)
    code = f"""import stepscope, sys
assert stepscope.compare(*{sides!r}, quality=True).quality.top1_agreement == 1
sys.exit("torch" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
