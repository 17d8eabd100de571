"""A server's run: how it ends, what a private one keeps, and its replay."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import openai
import pytest
import torch
from safetensors.torch import load_file

from api_servers import OLD_ENDPOINT, api_server
from edited_models import edit_tensors
from stepscope import InputError, RunConfig, run
from stepscope.analysis.history.filters import find_runs
from stepscope.analysis.report import run_report
from stepscope.analysis.traces.cache import trace_summary
from stepscope.analysis.traces.library import traces_in, window_of
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.workloads.sources import replay
from stepscope_storage.run_file.rows import WITHHELD_TOKEN
from tiny_models import save_tiny_model
from waiting import PATIENCE_S, eventually
from warm_processes import command, gone

pytestmark = [pytest.mark.slow, OLD_ENDPOINT]
THROUGH_EOS = {"extra_body": {"ignore_eos": True}}
SECRET, KEY = "the-eagle-lands-at-dawn", "a-key-of-the-users"


@pytest.fixture(scope="module")
def stopped(tiny_model, tmp_path_factory):
    """A server that got requests of every kind, and SIGTERM in the middle of the last."""
    flags = ("--kv-tokens", 8192, "--system", "Be brief.", "--max-tokens", 9)
    with api_server(tmp_path_factory.mktemp("stopped"), tiny_model, *flags) as api:
        api.chat(temperature=1, n=2)
        api.complete("Once", max_tokens=20, **THROUGH_EOS)
        api.complete([5, 6, 7], temperature=0.7, top_p=0.9, seed=3)
        with pytest.raises(openai.BadRequestError):
            api.complete(max_tokens=9000)
        chunks = api.complete(max_tokens=8000, stream=True, **THROUGH_EOS)
        next(chunks)
        api.process.terminate()
        with pytest.raises(openai.APIError, match="stopping"):
            list(chunks)
        assert api.exit_status() == 0
        yield api


@pytest.fixture(scope="module")
def private(tiny_model, tmp_path_factory):
    """A private server with a key, cancelled while idle; and what it answered."""
    flags = ("--private", "--api-key", KEY, "--speculate", "lookahead", "--lookahead", "3,3,3")
    with api_server(tmp_path_factory.mktemp("private"), tiny_model, *flags, key=KEY) as api:
        reply = api.chat(SECRET * 2, max_tokens=20, stop=SECRET, logprobs=True, top_logprobs=2)
        api.recorded_end(reply)
        drafted = api.metric("vllm:spec_decode_num_draft_tokens_total")
        keyless = api.http.get("/v1/models", headers={"Authorization": "Bearer another"})
        api.store.queue.cancel(api.run_id)
        assert api.exit_status() == 0
        yield api, reply, drafted, keyless


def test_a_stopped_server_is_a_finished_run_with_every_request(stopped, monkeypatch):
    report = run_report(stopped.store, stopped.run_id)
    assert report.status == "finished"
    endings = [request.finish_reason for request in report.requests]
    assert endings == ["length"] * 4 + ["rejected", "cancelled"]
    assert [len(request.token_ids) for request in report.requests[:4]] == [9, 9, 20, 9]
    busy_s = stopped.reader.steps()["step_ms"].sum() / 1000
    assert report.summary.output_tokens_per_s == pytest.approx(
        report.summary.output_tokens / busy_s
    )
    monkeypatch.setenv("STEPSCOPE_HOME", str(stopped.store.home))
    assert "stepscope serve --model" in command("show", stopped.run_id)[1]


def test_a_replay_has_the_same_tokens_and_times_under_another_cache(stopped, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_HOME", str(stopped.store.home))
    status, output, _ = command("again", stopped.run_id, "--cache", "static", "--json")
    again, before = json.loads(output), run_report(stopped.store, stopped.run_id)
    assert (status, again["config"]["cache"], again["config"]["kv_tokens"]) == (0, "static", 8192)
    for old, new in zip(before.requests, again["requests"], strict=True):
        assert (new["prompt_token_ids"], new["token_ids"]) == (old.prompt_token_ids, old.token_ids)

    def arrivals(run_id):
        times = [end.arrival_s for end in stopped.store.reader(run_id).request_ends().values()]
        return [time - times[0] for time in times]

    pairs = zip(arrivals(stopped.run_id), arrivals(again["id"]), strict=True)
    assert all(new == pytest.approx(old, abs=1e-5) for old, new in pairs if old < 10)


def test_a_replay_shortens_only_the_time_in_which_the_server_was_idle(stopped, monkeypatch):
    monkeypatch.setattr(replay, "LONGEST_IDLE_S", 0)
    file = Path(repeatable_config(stopped.store, stopped.run).workload)
    times = [json.loads(line)["arrival_s"] for line in file.read_text().splitlines()]
    ends = stopped.reader.request_ends()
    took_s = ends[2].last_token_s - ends[2].arrival_s
    assert times[:2] == [0, 0]
    assert times[3] - times[2] == pytest.approx(took_s, abs=1e-5)


def test_a_replay_keeps_the_length_that_the_reserve_follows(stopped):
    run = stopped.run._replace(config=stopped.run.config | {"pressure": "reserve"})
    assert repeatable_config(stopped.store, run).max_length == run.setup.max_length


def test_a_private_record_has_lengths_and_nothing_else(private):
    api, reply, drafted, _ = private
    assert reply.choices[0].message.content and reply.choices[0].logprobs.content[0].top_logprobs
    assert api.run.status == "cancelled"
    for path in [*api.store.home.rglob("*.*"), api.log]:
        assert SECRET.encode() not in path.read_bytes() and KEY.encode() not in path.read_bytes()
    (request,) = run_report(api.store, api.run_id).requests
    assert request.prompt_token_ids == [WITHHELD_TOKEN] * reply.usage.prompt_tokens
    assert request.token_ids == [WITHHELD_TOKEN] * reply.usage.completion_tokens
    assert (request.prompt, request.text, request.logprobs) == (None, "", None)
    nodes = api.reader.draft_nodes_at(range(api.reader.step_count()))
    assert set(nodes[:, 3]) == {WITHHELD_TOKEN}
    assert (nodes[:, 2] >= 0).sum() == drafted
    with closing(sqlite3.connect(api.store.run_path(api.run_id))) as file:
        assert not file.execute("SELECT * FROM spellings").fetchall()
        assert not file.execute("SELECT * FROM alternatives").fetchall()
        kept = file.execute("SELECT DISTINCT logprob, gap, text FROM tokens").fetchall()
        assert kept == [(None, None, "")]


def test_a_search_finds_nothing_in_a_private_record(private, monkeypatch):
    api, *_ = private
    monkeypatch.setenv("STEPSCOPE_HOME", str(api.store.home))
    assert find_runs([api.run], search=SECRET) == []
    assert find_runs([api.run], search=api.run_id) == [api.run]


def test_a_requested_trace_is_written_when_the_server_goes_idle_or_stops(tiny_model, tmp_path):
    with api_server(tmp_path, tiny_model, "--max-length", 64) as api:

        def ask_to_profile(steps):
            api.store.queue.request_profile(api.run_id, steps)
            eventually(lambda: api.run.profile_steps < 0)

        ask_to_profile(20)
        with pytest.raises(openai.BadRequestError):
            api.complete(max_tokens=99)
        assert eventually(api.reader.request_ends)[0].finish_reason == "rejected"
        assert (api.reader.step_count(), api.run.steps_to_profile) == (0, 20)
        api.complete(max_tokens=3, **THROUGH_EOS)
        eventually(lambda: not api.run.steps_to_profile)
        (trace,) = traces_in(api.store.trace_folder(api.run_id))
        assert [step.number for step in trace_summary(trace).steps] == [0, 1, 2]

        ask_to_profile(50)
        api.chat(**THROUGH_EOS)
        api.process.terminate()
        assert api.exit_status() == 0
    windows = list(map(window_of, traces_in(api.store.trace_folder(api.run_id))))
    assert windows == [range(3), range(3, api.reader.step_count())]
    assert api.run.steps_to_profile == 0
    limits = [request.length_limit for request in run_report(api.store, api.run_id).requests]
    assert limits == [None, "max_tokens", "max_length"]


def test_a_key_is_demanded(private):
    *_, keyless = private
    assert (keyless.status_code, keyless.json()["error"]["type"]) == (401, "authentication_error")


def test_a_private_run_replays_by_length_and_its_outputs_are_not_compared(private, monkeypatch):
    api, reply, *_ = private
    monkeypatch.setenv("STEPSCOPE_HOME", str(api.store.home))
    again = json.loads(command("again", api.run_id, "--json")[1])
    lengths = [again["summary"][name] for name in ("prompt_tokens", "output_tokens")]
    assert lengths == [reply.usage.prompt_tokens, reply.usage.completion_tokens]
    comparison = json.loads(command("compare", api.run_id, again["id"], "--json")[1])
    assert comparison["outputs"] == {"identical": None, "differences": []}


def test_a_model_without_a_tokenizer_answers_in_ids_and_a_dead_api_fails_the_run(tmp_path):
    model = save_tiny_model(tmp_path / "model", tokenizer=False)
    with api_server(tmp_path, model, "--clip", "--max-length", 8) as api:
        reply = api.complete(list(range(20)), max_tokens=2)
        api.recorded_end(reply)
        assert reply.choices[0].text == "".join(f" {t.token_id}" for t in api.reader.tokens(0))
        assert reply.usage.total_tokens == 8
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            api.complete("Text")
        (child,) = api.helpers
        child.kill()
        assert api.exit_status() == 1
        assert "HTTP died" in api.run.error


def test_logits_that_are_not_numbers_fail_their_request_alone(tiny_model, tmp_path):
    model, name = shutil.copytree(tiny_model, tmp_path / "model"), "model.embed_tokens.weight"
    table = load_file(model / "model.safetensors")[name]
    edit_tensors(model, {name: table.index_fill(0, torch.tensor(7), torch.nan)})
    with api_server(tmp_path, model) as api:
        with pytest.raises(openai.InternalServerError, match="not numbers"):
            api.complete([5, 7])
        with pytest.raises(openai.APIError, match="not numbers"):
            list(api.complete([5, 7], n=2, stream=True))
        assert api.complete([5, 6], max_tokens=1).usage.completion_tokens == 1
        assert api.metric("vllm:request_success_total", finished_reason="error") == 3
    assert (api.run.status, api.reader.request_ends()[0].finish_reason) == ("finished", "failed")


def test_beyond_loopback_a_key_is_made_printed_and_demanded(tiny_model, tmp_path):
    """To the system this address is loopback, so the test opens no port to the network."""
    with api_server(tmp_path, tiny_model, "--host", "127.1") as api:
        key = re.search(r"The API key is (\w+)", api.log.read_text())[1]
        url, keyed = api.url.replace("127.1", "127.0.0.1"), {"Authorization": f"Bearer {key}"}
        for path in ("/v1/models", "/health", "/metrics"):
            assert httpx.get(url + path, timeout=PATIENCE_S).status_code == 401
            assert httpx.get(url + path, timeout=PATIENCE_S, headers=keyed).status_code == 200


def test_a_model_without_blocks_is_served_measured_and_replayed(tmp_path):
    model = save_tiny_model(tmp_path / "model", "mamba")
    with api_server(tmp_path, model, "--max-batch", 2, "--max-queue", 0) as api:
        with api.complete(n=2, max_tokens=100_000, stream=True, **THROUGH_EOS) as chunks:
            next(chunks)
            assert api.metric("vllm:kv_cache_usage_perc") == 0
        eventually(api.reader.request_ends)
    assert repeatable_config(api.store, api.run).kv_tokens is None


def test_a_killed_server_takes_its_api_along_and_has_nothing_to_replay(tiny_model, tmp_path):
    with api_server(tmp_path, tiny_model) as api:
        (child,) = api.helpers
        api.process.kill()
        eventually(lambda: gone(child))
        eventually(lambda: api.run.status == "failed")
    status, _, errors = command("again", api.run_id)
    assert status == 2 and "nothing to replay" in errors


def test_a_killed_server_s_record_has_all_but_its_last_moment_and_says_so(tiny_model, tmp_path):
    with api_server(tmp_path, tiny_model) as api:
        earlier = [api.recorded_end(api.complete(max_tokens=2)) for _ in range(3)]
        api.complete(max_tokens=2)
        api.process.kill()
        eventually(lambda: api.run.status == "failed")
    assert list(api.reader.request_ends().values())[:3] == earlier
    assert "may lack about its last 0.1 s" in api.run.error


def test_only_serve_can_start_a_served_run(tiny_model):
    assert command("run", "--served")[0] == 2
    assert command("serve", "--private", "--stop", SECRET)[0] == 2
    assert not open_store().runs()
    with pytest.raises(InputError, match="stepscope serve"):
        run(RunConfig(model=str(tiny_model), served=True))
