"""Imported figures against the metrics that GuideLLM wrote in the same report."""

import numpy as np
import pytest
from pytest import approx

from stepscope.analysis.latency.metrics import inter_token_latencies, request_latencies
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.store import open_store

REPORTS = (
    *(f"guidellm/{name}.json" for name in ("two", "failures", "timed")),
    *(f"guidellm-{version}/benchmarks.json" for version in ("0.3", "0.5")),
)
LATENCIES = {
    "ttft": ("time_to_first_token_ms", 1),
    "tpot": ("inter_token_latency_ms", 1),
    "e2e": ("request_latency", 1000),
}


def totals_of(benchmark):
    return benchmark.get("request_totals") or benchmark["metrics"]["request_totals"]


@pytest.fixture(params=REPORTS)
def pairs(request, samples, opened):
    benchmarks = samples.json(request.param)["benchmarks"]
    return list(zip(opened(samples.path(request.param)), benchmarks, strict=True))


def test_the_summary_is_guidellms(pairs):
    for run, theirs in pairs:
        metrics, totals = theirs["metrics"], totals_of(theirs)
        speed = metrics["output_tokens_per_second"]["total" if "config" in theirs else "successful"]
        expected = {
            "requests": totals["total"],
            "failed_requests": totals["errored"],
            "duration_s": theirs["duration"],
            "output_tokens": approx(metrics["output_token_count"]["total"]["total_sum"]),
            "output_tokens_per_s": speed["mean"],
        }
        for ours, (name, to_ms) in LATENCIES.items():
            percentiles = metrics[name]["successful"]["percentiles"]
            expected |= {f"{ours}_{p}_ms": to_ms * percentiles[p] for p in ("p50", "p90", "p99")}
        assert {key: run.summary[key] for key in expected} == expected
        assert run.summary["itl_p50_ms"] is None
        assert run.config["model"] == FIRST_RUN_MODEL
        assert run.environment["target"].startswith("http://127.0.0.1:")
        assert run.created_at == approx(theirs["start_time"], abs=5)


def test_the_recorded_requests_give_guidellms_figures(pairs):
    for run, theirs in pairs:
        reader, totals, metrics = open_store().reader(run.id), totals_of(theirs), theirs["metrics"]
        table = request_latencies(reader)
        reasons = [
            list(table["finish_reason"]).count(r) for r in ("completed", "failed", "cancelled")
        ]
        assert reasons == [totals[status] for status in ("successful", "errored", "incomplete")]
        assert table["output_tokens"].sum() == run.summary["output_tokens"]
        sent = table[table["finish_reason"] != "failed"]
        assert sent["prompt_tokens"].sum() == run.summary["prompt_tokens"]
        assert table["arrival_s"].min() == 0 and inter_token_latencies(reader).empty

        good = table[table["finish_reason"] == "completed"]
        tpot = np.average(good["tpot_ms"], weights=good["output_tokens"] - 1)
        assert tpot == approx(metrics["inter_token_latency_ms"]["successful"]["mean"])
        # It leaves out a first token that came in the warm-up.
        ttft = metrics["time_to_first_token_ms"]["successful"]
        assert good["ttft_ms"].tail(ttft["count"]).mean() == approx(ttft["mean"])
        # Its latency runs on from the last token to the end of the response.
        ends = {response.request: response.ended_s for response in reader.responses()}
        latency = (good.index.map(ends) - good["arrival_s"]).mean()
        assert latency == approx(metrics["request_latency"]["successful"]["mean"])
        assert good["e2e_ms"].mean() == approx(1000 * latency, rel=0.05)


def test_each_benchmark_is_a_run_named_by_its_load(samples, opened):
    runs = opened(samples.path("guidellm/two.json"), samples.path("guidellm/failures.json"))
    assert [(run.name, run.config["concurrency"], run.config["rate"]) for run in runs] == [
        ("GuideLLM: concurrency 1", 1, None),
        ("GuideLLM: concurrency 3", 3, None),
        ("GuideLLM: poisson, 2 requests/s", None, 2),
    ]
    assert [run.summary["client_late_p99_ms"] is None for run in runs] == [True, True, False]


def test_benchmarks_of_the_same_load_are_numbered(samples, opened, written):
    report = samples.json("guidellm/two.json")
    for benchmark in report["benchmarks"]:
        benchmark["config"]["strategy"] = {"type_": "constant", "rate": 1.23456}
    runs = opened(written(report))
    assert [r.name for r in runs] == [f"GuideLLM: constant, 1.235 requests/s, #{n}" for n in (1, 2)]
    assert runs[0].config["burstiness"] == 1e6


def test_a_failure_keeps_its_status_and_its_error(samples, opened):
    [run] = opened(samples.path("guidellm/failures.json"))
    reader = open_store().reader(run.id)
    failed = [end for end in reader.request_ends().values() if end.finish_reason == "failed"]
    assert failed and all("400 Bad Request" in end.error for end in failed)
    assert [r.request for r in reader.responses() if r.status == 400] == [e.request for e in failed]


def test_notes_tell_of_the_warm_up_and_of_requests_that_were_cut_off(samples, opened):
    notes = " ".join(opened(samples.path("guidellm/timed.json"))[0].environment["notes"])
    assert "warm-up and the cool-down are left out" in notes and "cut off" in notes


@pytest.mark.parametrize("kept", [0, 2])
def test_a_sample_of_the_requests_changes_no_figure(kept, samples, opened, written):
    report = samples.json("guidellm-0.5/benchmarks.json")
    [whole] = opened(written(report))
    lists = report["benchmarks"][0]["requests"]
    lists.update(successful=lists["successful"][:kept], errored=[])
    [sampled] = opened(written(report))
    assert sampled.id != whole.id and sampled.summary == whole.summary
    notes = " ".join(sampled.environment["notes"])
    assert "--sample-requests" in notes and ("lists only 2 of the 8" in notes) == bool(kept)
