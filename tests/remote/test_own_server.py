"""Remote runs of `stepscope serve`, against that server's own record."""

import json

import pytest

import stepscope
from api_servers import MODEL, api_server
from stepscope import RunConfig, cli
from stepscope.analysis.latency.metrics import request_latencies
from tiny_models import BOS
from waiting import eventually

pytestmark = pytest.mark.slow
PROMPTS = [f"Question {n}: {'why ' * n}" for n in range(12)]


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    with api_server(tmp_path_factory.mktemp("served"), tiny_model, "--prefix-cache") as running:
        yield running


def config_for(server, **settings):
    return RunConfig(url=f"{server.url}/v1", **settings)


@pytest.mark.parametrize(
    "workload",
    [
        {"prompts": PROMPTS, "max_tokens": 24},
        {"workload": "synthetic:requests=12,input=20-200,output=5-30"},
        {"requests": [{"prompt": "Hi", "recorded_answer": "seven é", "later_turns": ["More"]}] * 3},
    ],
    ids=["text", "lengths", "turns"],
)
def test_it_agrees_with_the_servers_own_record(server, workload):
    before = server.reader.request_count()
    report = stepscope.run(config_for(server, concurrency=1, turns=2, **workload))
    ours = report.table().set_index("request")
    eventually(lambda: server.reader.ended_request_count() == before + len(ours))
    theirs, ends = request_latencies(server.reader)[before:], server.reader.request_ends(before)
    for column in ("prompt_tokens", "output_tokens", "finish_reason"):
        assert ours[column].tolist() == theirs[column].tolist()
    assert ours["text"].tolist() == [ends[request].text for request in theirs.index]
    # A client can only see a token after its server has. `benchmarks/remote.py` has how long after.
    for column in ("ttft_ms", "e2e_ms"):
        assert (ours[column].to_numpy() > theirs[column].to_numpy()).all()
    assert report.config.model == MODEL and report.environment["device_name"].startswith(
        "Stepscope"
    )
    assert report.table("chunks")["tokens"].sum() == report.summary.output_tokens


def test_a_recorded_answer_is_as_long_as_on_our_own_engine(server, tiny_model):
    requests = [{"prompt": "Hi", "recorded_answer": "seven é"}]
    local = stepscope.run(RunConfig(model=tiny_model, requests=requests))
    remote = stepscope.run(config_for(server, requests=requests))
    assert remote.summary.output_tokens == local.summary.output_tokens == 8


def test_a_run_hits_its_own_prefixes_and_none_that_an_earlier_run_left(server):
    shared = {"prompt_length": 80, "output_length": 1, "prefix_ids": [1], "prefix_id_tokens": 48}
    config = config_for(server, requests=[shared] * 3, concurrency=1)
    assert [stepscope.run(config).summary.prefix_hit_tokens for _ in range(2)] == [96, 96]


def test_a_local_run_is_sent_again_to_a_server_and_compared(server, tiny_model, capsys):
    settings = {"prompts": PROMPTS[:3], "max_tokens": 12, "cache": "static"}
    local = stepscope.run(RunConfig(model=tiny_model, **settings))
    assert cli.main(["again", local.id, "--url", server.url, "--json"]) == 0
    remote = json.loads(capsys.readouterr().out)
    compared = stepscope.compare(local, remote["id"])
    assert (remote["kind"], remote["config"]["model"]) == ("remote", MODEL)
    assert compared.outputs.identical and "cache" not in compared.settings
    assert sum("was timed over HTTP" in warning for warning in compared.warnings) == 1
    assert not any("different prompts" in warning for warning in compared.warnings)

    longer = stepscope.run(config_for(server, prompts=PROMPTS[:3], max_tokens=40))
    assert cli.main(["compare", remote["id"], longer.id, "--fail-on-output-change"]) == 1
    assert "was timed over HTTP" not in capsys.readouterr().out
    texts = remote["requests"][0]["text"], longer.requests[0].text
    at = stepscope.compare(remote["id"], longer).outputs.differences[0].position
    assert texts[0][:at] == texts[1][:at] and texts[0][at : at + 1] != texts[1][at]


def test_a_sweep_sets_our_engine_against_a_server(server, tiny_model):
    workload = "synthetic:requests=4,input=8,output=4"
    config = RunConfig(model=tiny_model, workload=workload, max_batch=2)
    swept = stepscope.sweep(config, vary={"url": [None, server.url]}, repeats=2, warmup=False)
    assert stepscope.runs()["kind"].tolist()[::-1] == ["local", "remote"] * 2
    assert swept.comparison.speed.interval is not None
    assert not any("different prompts" in warning for warning in swept.comparison.warnings)


def test_every_command_takes_a_remote_run(server, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one, other = (
        stepscope.run(config_for(server, prompts=PROMPTS[:2], max_tokens=4)) for _ in "ab"
    )
    for command in (["show", one.id], ["runs"], ["report", one.id], ["report", one.id, other.id]):
        assert cli.main(command) == 0
    assert "Timed over HTTP" in capsys.readouterr().out
    assert "at the server" in (tmp_path / f"{one.id}.html").read_text()
    assert cli.main(["export", one.id]) == 0
    assert "late_ms" in capsys.readouterr().out
    assert stepscope.runs("cache=dynamic").empty and len(stepscope.runs("kind=remote")) == 2
    for refused in (
        ["calibrate", one.id, "--output", "p.json"],
        ["compare", one.id, other.id, "--quality"],
    ):
        assert cli.main(refused) == 2


def test_the_server_keeps_salts_apart_and_tokenizes(server):
    def hits(**salt):
        before = server.metric("vllm:prefix_cache_hits_total")
        body = {"prompt": "Salted " * 9, "max_tokens": 1, **salt}
        assert server.http.post("/v1/completions", json=body).status_code == 200
        return server.metric("vllm:prefix_cache_hits_total") - before

    salts = {}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}, {}
    assert [hits(**salt) for salt in salts] == [0, 0, 0, 48, 48]
    counted = server.http.post("/tokenize", json={"prompt": "é"}).json()
    assert (counted["count"], counted["tokens"][0]) == (3, BOS)
    for path, body in {
        "/tokenize": {},
        "/v1/completions": {"prompt": "a", "cache_salt": 1},
    }.items():
        assert server.http.post(path, json=body).status_code == 400
