"""The terminal and the report give the page's findings, and a cure runs as it is printed."""

import json
import shlex
from html import unescape

import pytest

from scheduled_runs import record_schedule, traffic
from stepscope import RunConfig, run
from stepscope.cli import main
from stepscope.experiments.trial import trial_plan
from stepscope.store import open_store

pytestmark = pytest.mark.slow


def printed(capsys, *words):
    assert main(list(words)) == 0
    return capsys.readouterr().out


def test_show_and_the_report_give_the_same_findings(capsys, tmp_path):
    run_id = record_schedule(traffic(16, prompt=100, output=100), kv_tokens=512)
    findings = json.loads(printed(capsys, "show", run_id, "--json"))["diagnosis"]["findings"]
    assert [finding["kind"] for finding in findings] == ["full_cache", "preemption"]
    printed(capsys, "report", run_id, "--output", str(report := tmp_path / "report.html"))
    for text in printed(capsys, "show", run_id), unescape(report.read_text()):
        places = [
            text.index(finding[part]) for finding in findings for part in ("title", "evidence")
        ]
        assert places == sorted(places)
        assert f"stepscope again {run_id} --max-length 200 --kv-tokens 2048" in text


def test_a_healthy_run_says_how_close_it_came(capsys):
    text = printed(capsys, "show", record_schedule(traffic(1, prompt=16, output=50)))
    assert "No known fault cost this run much. Decode steps reached 75%" in text


def test_a_cure_runs_the_same_requests_without_the_fault(capsys, tiny_model):
    workload = "synthetic:requests=4,input=16,output=48"
    tight = run(RunConfig(model=tiny_model, device="cpu", workload=workload, kv_tokens=128))
    (cure,) = (each.cure for each in tight.diagnosis.findings if each.kind == "preemption")
    cured = json.loads(printed(capsys, *shlex.split(cure.command(tight.id))[1:], "--json"))
    assert cured["summary"]["evictions"] == 0
    assert [each["token_ids"] for each in cured["requests"]] == [
        each.token_ids for each in tight.requests
    ]

    plan = trial_plan(open_store(), open_store().run(tight.id), cure)
    before, after = (combination.config for combination in plan.combinations())
    assert before == after.changed(kv_tokens=128) and after.kv_tokens == cure.after
    assert before.repeat_of == tight.id


def test_a_streamed_answer_is_followed_by_its_limit_and_its_findings(capsys, tiny_model):
    flags = ["--device", "cpu", "--ignore-eos", "--cache", "none", "--kv-tokens", "32"]
    assert main(["run", "Hi", "--model", str(tiny_model), *flags]) == 0
    said = capsys.readouterr().err
    assert "all that the cache holds" in said and "Try the paged cache" in said


def test_a_run_with_a_drafter_times_plain_steps(tiny_model):
    config = RunConfig(model=tiny_model, device="cpu", prompts=["a", "b", "c"], max_tokens=4)
    timed = run(config.changed(speculate="ngram")).setup.plain_step_ms
    assert [batch for batch, ms in timed if ms > 0] == [1, 2, 3]
    assert run(config).setup.plain_step_ms == []


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_gpu_waits_for_the_host_without_cuda_graphs(graphs):
    shape = {"model": "llama-3.2-1b", "random_weights": True, "device": "cuda"}
    workload = "synthetic:requests=1,input=32,output=64"
    findings = run(RunConfig(**shape, workload=workload, graphs=graphs)).diagnosis.findings
    assert [each.cure.setting for each in findings] == ["graphs"] * (not graphs)
