import json
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import torch

from engine_runs import expected_logits
from recorded_runs import record, record_run, step_row
from stepscope import InputError, RunConfig, run
from stepscope.cli import main
from stepscope.cli.output import printable
from stepscope.store import open_store
from stepscope.worker.executor import Executor
from stepscope_storage.run_file.rows import RequestRow, StepRecord, TokenRow


@pytest.fixture
def stepscope(capsys):
    def call(*words):
        capsys.readouterr()
        return main(list(map(str, words))), *capsys.readouterr()

    return call


@pytest.fixture
def tiny_run(tiny_model):
    return ["run", "--model", tiny_model, "--device", "cpu", "--ignore-eos"]


def test_run_show_and_runs_give_the_same_documented_json(stepscope, tiny_run):
    status, out, _ = stepscope(
        *tiny_run, "one", "--max-tokens", 4, "two", "--logprobs", 2, "--json"
    )
    document = json.loads(out)
    assert (status, document["status"], document["error"]) == (0, "finished", None)
    assert document["config"]["dtype"] == "float32"
    assert torch.__version__.startswith(document["environment"]["torch"])
    assert (document["summary"]["steps"], document["summary"]["output_tokens"]) == (4, 8)
    assert [request["prompt"] for request in document["requests"]] == ["one", "two"]
    for request in document["requests"]:
        best = [alternatives[0] for alternatives in request["top_logprobs"]]
        assert [each["token_id"] for each in best] == request["token_ids"]
        assert [each["logprob"] for each in best] == pytest.approx(request["logprobs"], abs=1e-5)
        assert request["finish_reason"] == "length"
        assert request["e2e_ms"] == pytest.approx(request["ttft_ms"] + 3 * request["tpot_ms"])

    assert json.loads(stepscope("show", document["id"], "--json")[1]) == document
    assert (document.pop("cache_by_layer"), document.pop("slo")) == (None, None)
    assert (document.pop("lacks"), document.pop("warnings")) == (None, [])
    del document["requests"], document["diagnosis"]
    assert json.loads(stepscope("runs", "--json")[1]) == [document]


def test_a_missed_slo_fails_a_command_only_when_asked_to(stepscope, tiny_run):
    settings = [*tiny_run[1:], "Hi", "--max-tokens", 3, "--tag", "kept", "--slo"]
    status, _, err = stepscope("run", *settings, "ttft_p99<0.001ms")
    assert (status, "SLO ttft_p99<0.001ms missed: " in err) == (0, True)
    (missed,) = open_store().runs()
    status, _, err = stepscope("again", missed.id, "--fail-on-slo")
    assert (status, "stepscope: Missed the SLO ttft_p99<0.001ms" in err) == (1, True)
    status, out, _ = stepscope(
        "again", missed.id, "--slo", "e2e_p99<60s", "--fail-on-slo", "--json"
    )
    document = json.loads(out)
    assert (status, document["summary"]["slo_met"], document["tags"]) == (0, True, ["kept"])
    once = ["--repeats", 1, "--no-warmup", "--fail-on-slo"]
    assert stepscope("sweep", *settings, "itl_p50<60s", *once)[0] == 0
    assert stepscope("sweep", *settings, "itl_p50<0.001ms", *once)[0] == 1


def test_one_prompt_streams_its_answer_alone_on_standard_output(stepscope, tiny_run):
    status, out, err = stepscope(*tiny_run, "Hello", "--max-tokens", 200)
    (recorded,) = open_store().runs()
    text = open_store().reader(recorded.id).text(0)
    assert (status, out) == (0, printable(text) + "\n")
    assert f"Run {recorded.id} finished: 200 tokens" in err


def test_control_characters_never_reach_the_terminal(stepscope):
    text = "\x1b]0;title\x07\x9b2J\rż"

    def write(sink):
        sink.add_request(RequestRow(0, None, text, [1], {}))
        sink.add_step(StepRecord(step_row(), [], [], [TokenRow(0, 0, 0, 1, 0.0, 0.0, text, None)]))

    run_id = record(write, prompts=text, name=text, status="failed", error=text)
    outputs = [stepscope(*words)[1] for words in (["show", run_id], ["runs"], ["runs", "--json"])]
    assert all(out.replace("\n", "").isprintable() for out in outputs)
    assert r"\x1b]0;title\x07\x9b2J\x0dż" in outputs[0]
    assert json.loads(outputs[2])[0]["name"] == text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([""], "The prompt is empty"),
        ([], "nothing to run"),
        (["x", "--temperature", "-1"], "temperature cannot be"),
        (["x", "--max-tokens", "many"], "max_tokens cannot be 'many'"),
        (["x", "--cache", "huge"], "'dynamic', 'static' or 'none'"),
        (["x", "--max-token", "3"], "See `stepscope run --help`"),
        (["x", "--cache", "static", "--prefix-cache"], "dynamic cache only"),
        (["--requests", "[{"], "must be a JSON array"),
        (["--requests", "[" * 10**5], "must be a JSON array"),
        (["caf\udce9"], "UTF-8"),
        (["x", "--device", "cuda:99"], "Use cpu or auto"),
        (["x", "--model", "/no/such/folder"], "neither a folder nor a hub id"),
        (["--workload", "absent.jsonl", "--json"], "absent.jsonl"),
        (["x" * 65, "--raw", "--kv-tokens", "64"], "the cache holds 64 tokens"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(stepscope, tiny_run, words, message):
    status, out, err = stepscope(*tiny_run, *words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("words", [["show", "nope"], ["export", "nope"], ["nope"]])
def test_an_unknown_run_or_command_is_bad_input(stepscope, words):
    status, out, err = stepscope(*words)
    assert (status, out) == (2, "")
    assert "There is no" in err and "'nope'" in err


@pytest.mark.parametrize(
    "command",
    [
        *("show", "export", "again", "report", "save", "open", "trace", "experiments"),
        *("compare x", "delete --yes", "label --name x", "sweep --resume"),
    ],
)
def test_an_id_that_is_not_utf_8_is_bad_input(stepscope, command):
    status, out, err = stepscope(*command.split(), "caf\udce9")
    assert (status, out, err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    ("prompts", "expected_status", "endings"),
    [(["x" * 65, "short"], 0, ["rejected", "length"]), (["x" * 65], 2, ["rejected"])],
)
def test_rejections_are_bad_input_only_if_nothing_ran(
    stepscope, tiny_run, prompts, expected_status, endings
):
    status, out, _ = stepscope(*tiny_run, *prompts, "--raw", "--kv-tokens", 64, "--json")
    document = json.loads(out)
    assert status == expected_status
    assert [request["finish_reason"] for request in document["requests"]] == endings
    assert "64" in document["requests"][0]["error"]
    assert document["summary"]["rejected_requests"] == 1


def test_a_fault_fails_the_run_with_status_1(stepscope, tiny_run, monkeypatch):
    def execute(*_, **__):
        print("A library's chatter")
        raise RuntimeError("the device fell over")

    monkeypatch.setattr(Executor, "execute", execute)
    status, out, _ = stepscope(*tiny_run, "x", "--json")
    assert (status, json.loads(out)["error"]) == (1, "RuntimeError: the device fell over")


def test_runs_lists_tags(stepscope):
    record_run(tag=["whole", "quiet"])
    header, row = stepscope("runs")[1].splitlines()
    assert row[header.index("TAGS") :] in ("whole, quiet", "quiet, whole")


def test_export_writes_to_standard_output_or_a_file(stepscope, tmp_path):
    run_id = record_run()
    status, out, _ = stepscope("export", run_id, "--table", "requests", "--format", "jsonl")
    assert (status, [json.loads(line)["request"] for line in out.splitlines()]) == (0, [0, 1, 2])
    assert stepscope("export", run_id, "--output", tmp_path / "steps.parquet") == (0, "", "")
    assert pd.read_parquet(tmp_path / "steps.parquet")["step"].tolist() == list(range(14))
    status, _, err = stepscope("export", run_id, "--output", tmp_path / "absent" / "steps.csv")
    assert status == 2 and "Cannot write" in err


def test_export_puts_no_csv_under_another_format_s_name_unasked(stepscope, tmp_path):
    export = ("export", record_run(), "--output", tmp_path / "steps.xlsx")
    status, _, err = stepscope(*export)
    assert (status, ".xlsx" in err, export[-1].exists()) == (2, True, False)
    assert stepscope(*export, "--format", "csv") == (0, "", "")


def test_a_run_that_ends_before_its_profile_says_so(stepscope, tiny_run):
    status, _, err = stepscope(*tiny_run, "hi", "--max-tokens", 4, "--profile", "500:504")
    assert status == 0
    assert "no trace of steps 500 to 503: the run ended after 4 steps" in err


def test_the_version_is_the_package_s(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"stepscope {project['version']}\n"


def test_python_returns_the_logits_that_transformers_gives(tiny_model):
    ids = [5, 80, 13, 200, 7]
    requests = [{"prompt_token_ids": ids}]
    config = RunConfig(model=tiny_model, device="cpu", requests=requests, prefill_only=True)
    report, expected = run(config, logits=True), expected_logits(tiny_model, ids)
    torch.testing.assert_close(report.logits[0], expected, atol=1e-3, rtol=0)
    scores = expected.log_softmax(1)[range(4), ids[1:]].tolist()
    assert report.requests[0].prompt_logprobs == pytest.approx(scores, abs=1e-3)
    assert (report.requests[0].token_ids, report.summary.output_tokens) == ([], 0)
    assert open_store().run(report.id).status == "finished"


def test_python_raises_bad_input(tiny_model):
    with pytest.raises(InputError, match="the cache holds 64 tokens"):
        run(RunConfig(model=tiny_model, device="cpu", prompts="x" * 65, kv_tokens=64))
