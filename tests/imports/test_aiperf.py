"""Imported figures against AIPerf's summary, and how its two files find each other."""

import pytest
from pytest import approx

from stepscope.analysis.latency.metrics import inter_token_latencies, request_latencies
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.store import open_store

FOLDERS = ("aiperf/detailed", "aiperf/failures", "aiperf/unstreamed", "aiperf-0.6/detailed")
SUMMARY, RECORDS = "profile_export_aiperf.json", "profile_export.jsonl"
LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2e": "request_latency",
}


def figures_in(theirs):
    failed = theirs.get("error_request_count", {"avg": 0})["avg"]
    return {
        "requests": theirs["request_count"]["avg"] + failed,
        "failed_requests": failed,
        "prompt_tokens": theirs["total_isl"]["avg"],
        "output_tokens": theirs["total_osl"]["avg"],
        "longest_gap_ms": theirs.get("inter_chunk_latency", {}).get("max"),
        **{
            f"{ours}_{percentile}_ms": theirs.get(name, {}).get(percentile)
            for ours, name in LATENCIES.items()
            for percentile in ("p50", "p90", "p99")
        },
    }


def requests_in(run):
    return len(open_store().reader(run.id).requests())


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("folder", FOLDERS)
def test_the_summary_is_aiperfs(folder, alone, samples, opened, written):
    theirs = samples.json(f"{folder}/{SUMMARY}")
    [run] = opened(written(theirs) if alone else samples.folder / folder)
    expected = figures_in(theirs) | {
        "duration_s": theirs["benchmark_duration"]["avg"],
        "output_tokens_per_s": theirs["output_token_throughput"]["avg"],
    }
    assert {key: run.summary[key] for key in expected} == expected
    assert requests_in(run) == (0 if alone else expected["requests"])
    assert any(RECORDS in note for note in run.environment["notes"]) == alone
    assert run.config["model"] == FIRST_RUN_MODEL
    assert run.environment["tool_version"] == theirs["aiperf_version"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_records_alone_give_aiperfs_figures(folder, samples, opened, written):
    [run] = opened(written(*samples.lines(f"{folder}/{RECORDS}")))
    theirs = samples.json(f"{folder}/{SUMMARY}")
    expected = figures_in(theirs)
    assert {key: run.summary[key] for key in expected} == approx(expected)
    speed = theirs["output_token_throughput"]["avg"]
    if not expected["failed_requests"]:
        assert run.summary["output_tokens_per_s"] == approx(speed, rel=0.01)

    reader = open_store().reader(run.id)
    measured = dict(request_latencies(reader)) | {"itl_ms": inter_token_latencies(reader)["ms"]}
    for ours, name in LATENCIES.items():
        values = measured[f"{ours}_ms"].dropna()
        assert values.mean() == approx(theirs[name]["avg"]) if name in theirs else values.empty


def test_the_load_becomes_the_runs_settings(samples, opened):
    runs = opened(*(samples.folder / folder for folder in FOLDERS))
    loads = [(run.config["rate"], run.config["concurrency"]) for run in runs]
    assert loads == [(None, 2), (2, None), (None, 1), (None, 2)]


def test_a_benchmark_in_which_all_failed_has_no_latencies(samples, opened):
    [run] = opened(samples.folder / "aiperf-0.6/failures")
    assert run.summary["failed_requests"] == run.summary["requests"] == requests_in(run) == 6
    assert (run.summary["e2e_p50_ms"], run.config["rate"]) == (None, 2)


def test_either_file_or_both_or_the_folder_is_the_same_run(samples, opened, written):
    names = [f"aiperf/detailed/{name}" for name in (SUMMARY, RECORDS)]
    summary, records = map(samples.path, names)
    apart = [written(samples.text(name).encode(), name=f"{len(name)}/file") for name in names]
    prefixed = [
        written(samples.text(name).encode(), name=f"mine.{name.split('.')[-1]}") for name in names
    ]
    [run] = opened(summary.parent)
    for paths in ([summary], [records], [records, summary], apart, apart[::-1], prefixed[1:]):
        assert opened(*paths) == [run]


def test_records_join_only_their_own_summary(samples, opened, written):
    summary = written(samples.json(f"aiperf/detailed/{SUMMARY}"), name=SUMMARY)
    records = written(*samples.lines(f"aiperf/unstreamed/{RECORDS}"), name=RECORDS)
    runs = opened(summary, records)
    assert [requests_in(run) for run in runs] == [0, 6]
    assert runs[1].config["model"] == "unknown model"


def test_damaged_records_beside_it_do_not_keep_a_summary_shut(samples, opened, written, refusal):
    summary = written(samples.json(f"aiperf/detailed/{SUMMARY}"), name=SUMMARY)
    records = written(samples.text(f"aiperf/detailed/{RECORDS}")[:-50].encode(), name=RECORDS)
    assert f"{RECORDS}. Its JSON is damaged or cut short at line 7" in refusal(records.parent)
    assert requests_in(*opened(summary)) == 0


def test_a_folder_of_artifacts_gives_a_run_for_each_benchmark(samples, opened):
    assert list(samples.folder.glob("aiperf/detailed/phases/warmup/*"))
    assert [requests_in(run) for run in opened(samples.folder / "aiperf")] == [6, 6, 6]


def test_a_request_that_aiperf_cancelled_is_no_failure_of_the_server(samples, opened, written):
    records = samples.lines(f"aiperf/failures/{RECORDS}")
    cancelled = next(record for record in records if record.get("error"))
    cancelled["metadata"]["was_cancelled"], cancelled["error"]["code"] = True, 499
    [run] = opened(written(*records))
    reader = open_store().reader(run.id)
    assert [end.finish_reason for end in reader.request_ends().values()].count("cancelled") == 1
    assert {response.status for response in reader.responses()} == {None, 400}
