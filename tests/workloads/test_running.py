"""Workloads through the real engine and the command line."""

import json

import pytest

from stepscope import RunConfig, run
from stepscope.cli import main
from stepscope.config.presets import PRESETS
from stepscope.store import open_store
from stepscope.workloads.sources.builtin import BUILTINS, QUICK_MIXED_LENGTHS


@pytest.fixture
def ran(tiny_model):
    return lambda **settings: run(RunConfig(model=tiny_model, device="cpu", **settings))


def steps_of(report):
    return open_store().reader(report.id).steps()


def test_every_built_in_has_a_preset():
    assert PRESETS.keys() == BUILTINS.keys()


def test_given_settings_win_over_a_built_ins():
    assert RunConfig(workload="cache-pressure").kv_tokens == 512
    assert RunConfig(workload="cache-pressure", kv_tokens=64).kv_tokens == 64
    assert RunConfig(workload="cache-pressure", kv_memory="1MiB").kv_tokens is None
    assert not RunConfig(workload="shared-prefix", prefix_cache=False).prefix_cache
    assert not RunConfig(workload="shared-prefix", cache="static").prefix_cache


def test_a_file_is_found_again_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("Hi")
    monkeypatch.chdir(tmp_path)
    assert RunConfig(workload="a.txt").workload == str(tmp_path / "a.txt")


def test_mixed_lengths_all_run_at_once_only_in_the_dynamic_cache(ran):
    widest = [
        steps_of(ran(**QUICK_MIXED_LENGTHS, cache=cache)).running.max()
        for cache in ("static", "dynamic")
    ]
    assert widest == [2, 8]


def test_shared_prefix_is_mostly_reused(ran):
    summary = ran(workload="shared-prefix").summary
    assert summary.prefix_hit_tokens > 0.6 * summary.prompt_tokens


def test_cache_pressure_evicts_and_still_finishes(ran):
    report = ran(workload="cache-pressure")
    assert report.summary.evictions > 0
    assert [len(request.token_ids) for request in report.requests] == [96] * 6


def test_the_long_prompt_is_read_beside_two_streams(ran):
    steps = steps_of(ran(workload="long-prompt"))
    assert ((steps.prefill_tokens > 500) & (steps.decode_tokens == 2)).any()


def test_a_second_turn_holds_the_first_answer(ran, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"turns": ["One", "Two"]}')
    reusing = {"prefix_cache": True, "block_size": 4}
    report = ran(workload=tmp_path / "a.jsonl", turns=2, max_tokens=6, ignore_eos=True, **reusing)
    assert report.summary.prefix_hit_tokens >= len(report.requests[0].prompt_token_ids) // 4 * 4
    chat = open_store().reader(report.id).requests()[1].messages
    assert [message["content"] for message in chat] == ["One", report.requests[0].text, "Two"]
    assert report.requests[1].finish_reason == "length"


def test_the_preview_command_predicts_the_run(ran, tiny_model, capsys):
    workload = "synthetic:requests=9,input=10-90,output=4"
    flags = ["preview", "--model", str(tiny_model), "--device", "cpu", "--workload", workload]
    assert main([*flags, "--max-length", "60", "--json"]) == 0
    fit = json.loads(capsys.readouterr().out)["fit"]
    summary = ran(workload=workload, max_length=60).summary
    assert 0 < fit["too_long"] == summary.rejected_requests
    assert fit["kv_bytes"] == summary.kv_capacity_bytes
    assert main([*flags, "--max-length", "60"]) == 0
    assert f"{fit['too_long']} of 9 requests will be rejected" in capsys.readouterr().out


def test_the_record_says_which_requests_were_clipped(ran, capsys):
    lengths = [(70, 4), (60, 4), (60, 5)]
    specs = [{"prompt_length": prompt, "output_length": answer} for prompt, answer in lengths]
    report = ran(requests=specs, max_length=64, clip=True)
    assert [request.clipped for request in report.requests] == [True, False, True]
    assert report.summary.clipped_requests == 2
    assert main(["show", report.id]) == 0
    assert "[0, length, clipped]" in capsys.readouterr().out
