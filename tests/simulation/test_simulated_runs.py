"""A simulated run is the real loop under a clock that a profile moves."""

import json

import pytest
from pytest import approx

import stepscope
from engine_runs import random_prompts, run_engine
from made_profiles import LLAMA, MOE, save_profile, simulated
from mock_hub import MODEL
from stepscope import InputError, RunConfig
from stepscope.analysis.naming import run_title, simulation_note
from stepscope.cli import main
from stepscope.cli.views.run import closing_line
from stepscope.repeats import repeatable_config
from stepscope.store import open_store

pytestmark = pytest.mark.slow

SCHEDULES = {
    "roomy": {},
    "preempting in chunks": {"kv_tokens": 96, "step_tokens": 19, "prefix_cache": True},
    "reserve": {"kv_tokens": 128, "pressure": "reserve"},
    "static": {"cache": "static", "max_batch": 2},
}


@pytest.mark.parametrize("is_gpu", [False, True], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_it_makes_the_real_runs_decisions(tiny_model, tmp_path, schedule, is_gpu):
    [shared] = random_prompts(16, seed=1)
    prompts = [shared + rest for rest in random_prompts(3, 40, 9, 1, 22)]
    settings = {"max_tokens": 20, "ignore_eos": True, "block_size": 4, **SCHEDULES[schedule]}
    real = run_engine(tiny_model, prompts, run_ahead=is_gpu, **settings)
    ours = run_engine(
        tiny_model, prompts, simulate=save_profile(tmp_path, is_gpu=is_gpu), **settings
    )

    def decisions(facts):
        steps = [(each.spans, each.block_events, each.row.wait_reason) for each in facts.records]
        return steps, [event._replace(time_s=0) for event in facts.events]

    assert decisions(ours) == decisions(real)
    assert schedule != "preempting in chunks" or real.count("evicted")


@pytest.mark.parametrize(("is_gpu", "ttft_ms"), [(False, 15), (True, 25)])
def test_latencies_follow_from_the_profile(tmp_path, is_gpu, ttft_ms):
    """On a GPU the step after the running one is already launched when the second arrives."""
    day = 86_400
    report = simulated(save_profile(tmp_path, is_gpu=is_gpu), (8, 9, 0), (8, 3, 0.025), (8, 2, day))
    assert [each.ttft_ms for each in report.requests] == approx([10, ttft_ms, 10])
    assert [each.tpot_ms for each in report.requests] == approx([10] * 3)
    assert report.summary.duration_s == approx(day + 0.02)


def test_it_is_labelled_with_how_far_it_can_be_trusted(tmp_path):
    profile = save_profile(tmp_path)
    known, long = simulated(profile, (8, 2, 0)), simulated(profile, (9000, 2, 0))
    other = simulated(profile, (8, 2, 0), model="llama-3.2-1b")
    assert run_title(open_store().run(known.id)).startswith("Simulated: ")
    assert known.environment["device_name"] == "Simulated Made-up GPU"
    assert "finished (simulated)" in closing_line(known)
    notes = [each.environment["simulation"] for each in (known, long, other)]
    assert [each["basis"] for each in notes] == ["interpolated", *["extrapolated"] * 2]
    assert [each["step_error"] for each in notes] == [0.02, None, None]
    assert "9,002 tokens" in notes[1]["note"] and LLAMA in notes[2]["note"]


@pytest.mark.parametrize("settings", [{"presence_penalty": 1}, {"logit_bias": {7: 1}}], ids=str)
def test_it_claims_no_accuracy_for_processed_logits(tmp_path, settings):
    record = simulated(save_profile(tmp_path), (8, 2, 0), **settings).environment["simulation"]
    assert (record["basis"], record["step_error"]) == ("extrapolated", None)


def test_it_says_that_even_one_requests_schema_is_not_priced(tiny_model, tmp_path):
    requests = [{"prompt": "Hi"}, {"prompt": "So", "output": {"json_schema": {"type": "object"}}}]
    config = RunConfig(
        model=tiny_model, simulate=save_profile(tmp_path, is_gpu=False), requests=requests
    )
    assert "leave out what schemas" in simulation_note(stepscope.run(config).environment)


@pytest.mark.parametrize(
    ("model", "requests"), [(LLAMA, 4), ("gemma-4-e2b", 4), (MOE, 1), (MOE, 4)]
)
def test_only_an_moe_batchs_share_of_the_bandwidth_is_a_lower_bound(model, requests, capsys):
    main(["show", simulated("h100", *[(8, 20, 0)] * requests, model=model).id])
    printed = " ".join(capsys.readouterr().out.split())
    assert "of the limit that memory bandwidth sets" in printed
    assert ("reached at least" in printed) == ((model, requests) == (MOE, 4))


@pytest.mark.parametrize("record", [None, "text", [1]])
def test_a_saved_runs_odd_record_gives_no_note(record):
    assert simulation_note({"simulation": record}) is None


def test_a_real_repeat_of_a_simulation_is_not_held_to_the_cpu(tmp_path):
    run_id, store = simulated(save_profile(tmp_path), (8, 2, 0)).id, open_store()
    assert repeatable_config(store, store.run(run_id)).device == "auto"


def test_it_is_queued_for_the_cpu_whatever_its_device(tmp_path):
    profile, store = save_profile(tmp_path), open_store()
    for device in ("cuda:3", "torchrun"):
        run = store.run(simulated(profile, (8, 2, 0), device=device, tp=2).id)
        assert (run.status, run.device, run.config["device"]) == ("finished", "cpu", device)


def test_a_repeat_ends_its_answers_where_the_original_did(hub, tmp_path, capsys):
    """The model is a hub's, so the repeat names its commit."""
    config = RunConfig(model=MODEL, device="cpu", prompts=["Hi", "So"], max_tokens=30)
    stop = stepscope.run(config).requests[0].text[5:7]
    real = stepscope.run(config.changed(stop=[stop]))
    assert real.requests[0].finish_reason == "stop"
    profile = save_profile(tmp_path, is_gpu=False)
    assert main(["again", real.id, "--simulate", profile, "--json"]) == 0
    ours = json.loads(capsys.readouterr().out)["requests"]
    assert [each["token_ids"] for each in ours] == [each.token_ids for each in real.requests]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "llama-3.1-70b"}, "The model does not fit: its weights take 131 GiB"),
        ({"speculate": "ngram"}, "cannot price speculate"),
        ({"quantize": "int4"}, "has no native model with 4-bit weights"),
        ({"tp": 3}, "tp 3 does not divide"),
        ({"replicas": 2, "route": "prefix"}, "route prefix needs prefix_cache"),
        ({"replicas": 2, "simulate": None}, "replicas are simulated only"),
        ({"replicas": 65}, "replicas.*64"),
        ({"logprobs": 0}, "logprobs needs a model's logits"),
        ({"dtype": "float32"}, "has no model in float32.*Set dtype to bfloat16"),
        ({"simulate": "b200"}, "There is no profile .*b200. Use h100, h200"),
    ],
)
def test_what_cannot_be_priced_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        simulated(save_profile(tmp_path), (8, 2, 0), **settings)


def test_a_preview_sizes_the_cache_for_the_simulated_device(tmp_path, capsys):
    words = ["preview", "--workload", "synthetic:requests=4", "--json"]
    for model, fits in ((LLAMA, True), ("llama-3.1-70b", False)):
        assert main([*words, "--model", model, "--simulate", save_profile(tmp_path)]) == 0
        assert json.loads(capsys.readouterr().out)["fit"]["fits"] == fits


def test_a_comparison_says_so_and_judges_no_output(tmp_path, capsys):
    ids = [simulated(save_profile(tmp_path, {1: ms}), (8, 9, 0)).id for ms in (10, 5)]
    assert main(["compare", *ids]) == 0
    printed = capsys.readouterr().out
    assert "Each side was simulated." in printed and "used different profiles" in printed
    assert "A simulation makes no outputs" in printed
    assert main(["compare", *ids, "--fail-on-output-change"]) == 2
    assert main(["compare", *ids, "--quality"]) == 2
    assert main(["show", ids[0]]) == 0
    assert "No model ran." in capsys.readouterr().out


def test_a_trace_played_faster_gets_no_verdict_on_speed(tmp_path, capsys):
    profile, requests = save_profile(tmp_path), [(8, 2, 0), (8, 2, 10)]
    ids = [simulated(profile, *requests, time_scale=scale).id for scale in (1, 0.5)]
    assert main(["compare", *ids]) == 0
    assert "was offered another load" in capsys.readouterr().out
