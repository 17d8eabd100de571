"""Imported figures against the summary that `vllm bench serve` wrote in the same file."""

from datetime import datetime

import numpy as np
import pytest
from pytest import approx

from stepscope.analysis.latency.metrics import inter_token_latencies, request_latencies
from stepscope.store import open_store

DETAILED = ("vllm/detailed.json", "vllm/failures.json", "vllm/chat.json")
METRICS = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2e": "e2el"}


@pytest.mark.parametrize("name", [*DETAILED, "vllm/appended.json"])
def test_the_summary_is_vllms(name, samples, opened):
    for run, theirs in zip(opened(samples.path(name)), samples.lines(name), strict=True):
        expected = {
            "requests": theirs["num_prompts"],
            "failed_requests": theirs["failed"],
            "duration_s": theirs["duration"],
            "prompt_tokens": theirs["total_input_tokens"],
            "output_tokens": theirs["total_output_tokens"],
            "output_tokens_per_s": theirs["output_throughput"],
        }
        for ours, metric in METRICS.items():
            for percentile, rank in {"p50": "median", "p90": "p90", "p99": "p99"}.items():
                if (key := f"{rank}_{metric}_ms") in theirs:
                    expected[f"{ours}_{percentile}_ms"] = theirs[key]
        assert len(expected) >= 12
        assert {key: run.summary[key] for key in expected} == expected
        assert (run.kind, run.config["model"]) == ("imported", theirs["model_id"])
        ended_at = datetime.strptime(theirs["date"], "%Y%m%d-%H%M%S").timestamp()
        assert run.ended_at == approx(ended_at, abs=1e-3) and run.created_at < run.ended_at


@pytest.mark.parametrize("name", DETAILED)
def test_the_recorded_requests_give_vllms_figures(name, samples, opened):
    [run], theirs = opened(samples.path(name)), samples.json(name)
    reader = open_store().reader(run.id)
    table = request_latencies(reader)
    good = table[table["finish_reason"] != "failed"]
    assert (len(good), len(table) - len(good)) == (theirs["completed"], theirs["failed"])
    assert good["prompt_tokens"].sum() == theirs["total_input_tokens"]
    assert good["output_tokens"].sum() == theirs["total_output_tokens"]
    assert list(table["arrival_s"]) == approx(
        np.subtract(theirs["start_times"], min(theirs["start_times"]))
    )
    assert [end.text for end in reader.request_ends().values()] == theirs["generated_texts"]
    measured = {"ttft": good["ttft_ms"], "itl": inter_token_latencies(reader)["ms"]}
    measured |= {"tpot": good["tpot_ms"], "e2el": good["e2e_ms"]}
    for metric, values in measured.items():
        if f"median_{metric}_ms" in theirs:
            # For a chat, vLLM's clock runs on to the usage chunk, whose time it does not save.
            slack = 0.02 if "chat" in name and metric == "tpot" else 1e-3
            wanted = [theirs[f"median_{metric}_ms"], theirs[f"p99_{metric}_ms"]]
            assert np.percentile(values, [50, 99]) == approx(wanted, rel=slack)


def test_a_percentile_that_vllm_left_out_is_of_the_successful_requests_too(samples, opened):
    [run], theirs = opened(samples.path("vllm/failures.json")), samples.json("vllm/failures.json")
    ttfts = [s for s, error in zip(theirs["ttfts"], theirs["errors"], strict=True) if not error]
    assert theirs["failed"] and "p90_ttft_ms" not in theirs
    assert run.summary["ttft_p90_ms"] == approx(1000 * np.percentile(ttfts, 90))
    for metric in METRICS:
        p50, p90, p99 = (run.summary[f"{metric}_p{p}_ms"] for p in (50, 90, 99))
        assert 0 < p50 <= p90 <= p99
    assert run.summary["longest_gap_ms"] == approx(1000 * np.concatenate(theirs["itls"]).max())
    assert f"leave out the {theirs['failed']} failed" in run.environment["notes"][0]
    errors = [end.error or "" for end in open_store().reader(run.id).request_ends().values()]
    assert errors == theirs["errors"]


def test_a_derived_percentile_that_contradicts_vllms_is_unknown(samples, opened, written):
    theirs = samples.json("vllm/failures.json")
    [run] = opened(written(theirs | {"p99_ttft_ms": theirs["median_ttft_ms"]}))
    assert run.summary["ttft_p90_ms"] is None


def test_a_summary_alone_leaves_the_rest_unknown(samples, opened):
    runs = opened(samples.path("vllm/appended.json"))
    assert [run.name for run in runs] == [f"vllm bench serve: concurrency {n}" for n in (1, 3)]
    unknown = ("ttft_p90_ms", "e2e_p50_ms", "longest_gap_ms", "short_answers", "prefix_hit_tokens")
    assert [runs[0].summary[key] for key in unknown] == [None] * len(unknown)
    assert "--save-detailed" in runs[0].environment["notes"][0]


def test_the_load_becomes_the_runs_settings(samples, opened, written):
    theirs = samples.json("vllm/detailed.json")
    cases = [
        ({}, (4, 2, None)),
        ({"request_rate": "inf", "max_concurrency": 8}, (None, 1, 8)),
        ({"request_rate": float("inf")}, (None, 1, None)),
        ({"burstiness": float("inf")}, (4, 1e6, None)),
    ]
    for duration, (changes, load) in enumerate(cases, 1):
        [run] = opened(written(theirs | changes | {"duration": duration}))
        assert (run.config["rate"], run.config["burstiness"], run.config["concurrency"]) == load


def test_metadata_may_overwrite_vllms_own_fields(samples, opened, written):
    metadata = {"date": "last Friday", "num_prompts": "6", "label": "**b**", "benchmarks": "x"}
    [run] = opened(written(samples.json("vllm/detailed.json") | metadata))
    assert (run.name, run.summary["requests"]) == ("vllm bench serve: **b**, 4 requests/s", 6)


def test_an_earlier_file_has_no_start_times_and_no_count_of_failures(samples, opened, written):
    theirs = samples.json("vllm/failures.json")
    earlier = {key: value for key, value in theirs.items() if key not in ("start_times", "failed")}
    [run] = opened(written(earlier))
    table = request_latencies(open_store().reader(run.id))
    assert run.summary["failed_requests"] == theirs["failed"]
    assert table["ttft_ms"].median() == approx(theirs["median_ttft_ms"])
    assert run.environment["arrivals_unknown"] and not table["arrival_s"].any()
    assert "did not record when" in run.environment["notes"][-1]


def test_the_zeros_of_a_run_in_which_all_failed_are_no_latencies(samples, opened, written):
    theirs = samples.lines("vllm/appended.json")[0]
    zeros = {key: 0 for key in theirs if key.endswith(("_ms", "_tokens", "_throughput"))}
    [run] = opened(written(theirs | zeros | {"completed": 0, "failed": 6}))
    assert (run.summary["failed_requests"], run.summary["ttft_p50_ms"]) == (6, None)
