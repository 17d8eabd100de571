"""AIPerf's two files: the summary, and a record for each request. Either may come alone."""

import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import Field, TypeAdapter

from stepscope.errors import InputError
from stepscope.formatting import format_count
from stepscope.imports.benchmark import (
    STEADY,
    Amount,
    Benchmark,
    Count,
    Document,
    Figures,
    Layout,
    Request,
    Text,
    at,
    latency_figures,
)

T = TypeVar("T")
_Nanoseconds = Annotated[int, Field(gt=0, lt=2**63)]
_NO_RECORDS = (
    "The summary has no per-request detail. Open it together with its profile_export.jsonl, "
    "which AIPerf writes unless `--export-level` is summary."
)
_NO_SUMMARY = (
    "These figures are derived from AIPerf's records. Its own, and the model's name, are in "
    "profile_export_aiperf.json: open the two together."
)


class _Latency(Layout):
    unit: Literal["ms"]
    p50: Amount | None = None
    p90: Amount | None = None
    p99: Amount | None = None
    max: Amount | None = None


class _Duration(Layout):
    unit: Literal["sec"]
    avg: Amount


class _Load(Layout):
    """A phase of the benchmark, or in earlier versions its load generator."""

    is_warmup: bool = at("exclude_from_results", default=False)
    pattern: Text | None = at("type", "arrival_pattern", "request_rate_mode", default=None)
    rate: Amount | None = at("rate", "request_rate", default=None)
    smoothness: Amount | None = at("smoothness", "arrival_smoothness", default=None)
    concurrency: Count | None = None


class _Summary(Layout):
    aiperf_version: Text | None = None
    start_time: Text | None = None
    was_cancelled: bool | None = None
    benchmark_duration: _Duration | None = None
    completed: Count = at("request_count.avg", default=0)
    failed: Count = at("error_request_count.avg", default=0)
    prompt_tokens: Count | None = at("total_isl.avg", default=None)
    output_tokens: Count | None = at("total_osl.avg", default=None)
    speed: Amount | None = at("output_token_throughput.avg", default=None)
    time_to_first_token: _Latency | None = None
    inter_token_latency: _Latency | None = None
    inter_chunk_latency: _Latency | None = None
    request_latency: _Latency | None = None
    model: Text | None = at(
        "input_config.models.items.0.name", "input_config.endpoint.model_names.0", default=None
    )
    url: Text | None = at("input_config.endpoint.urls.0", "input_config.endpoint.url", default=None)
    phases: list[_Load] = at("input_config.phases", default=[])
    loadgen: _Load = at("input_config.loadgen", default_factory=_Load)


class _Milliseconds(Layout, Generic[T]):
    unit: Literal["ms"]
    value: T


class _Error(Layout):
    code: Count | None = None
    type: Text | None = None
    message: Text = ""


class _Record(Layout):
    start_ns: _Nanoseconds = at("metadata.request_start_ns")
    end_ns: _Nanoseconds = at("metadata.request_end_ns")
    phase: Text = at("metadata.benchmark_phase", default="profiling")
    was_cancelled: bool = at("metadata.was_cancelled", default=False)
    ttft: _Milliseconds[Amount] | None = at("metrics.time_to_first_token", default=None)
    latency: _Milliseconds[Amount] | None = at("metrics.request_latency", default=None)
    itls: _Milliseconds[list[Amount]] | None = at("metrics.inter_chunk_latency", default=None)
    prompt_tokens: Count | None = at(
        "metrics.input_sequence_length.value", "metrics.error_isl.value", default=None
    )
    output_tokens: Count = at("metrics.output_sequence_length.value", default=0)
    cached_tokens: Count | None = at("metrics.usage_prompt_cache_read_tokens.value", default=None)
    error: _Error | None = None


def is_summary(document: Document) -> bool:
    counts = {"request_count", "error_request_count", "request_latency"}
    return "input_config" in document and bool(counts & document.keys())


def is_record(document: Document) -> bool:
    """The raw export has the same metadata, and no metrics."""
    metadata: Any = document.get("metadata")
    return isinstance(metadata, dict) and "request_start_ns" in metadata and "metrics" in document


def read_summary(document: Document) -> Benchmark:
    if "request_latency" in document and "benchmark_duration" not in document:
        raise InputError("It has no duration, so it seems to be GenAI-Perf's. Use AIPerf.")
    summary = _Summary.model_validate(document)
    if summary.completed and summary.output_tokens is None:
        raise InputError("It counts no output tokens. Give a benchmark of chat or completions.")
    measured = [phase for phase in summary.phases if not phase.is_warmup] or [summary.loadgen]
    load = measured[0] if len(measured) == 1 else _Load()
    return Benchmark(
        "AIPerf",
        summary.model,
        _started_at(summary),
        _figures(summary),
        requests=[],
        label=load.pattern if load.rate else None,
        rate=load.rate,
        burstiness=STEADY if load.pattern == "constant" else load.smoothness,
        concurrency=load.concurrency,
        version=summary.aiperf_version,
        target=summary.url,
        notes=[*_notes(summary), _NO_RECORDS],
    )


def read_records(documents: list[Document]) -> Benchmark:
    listed = TypeAdapter(list[_Record]).validate_python(documents)
    records = sorted((r for r in listed if r.phase != "warmup"), key=lambda r: r.start_ns)
    if not records:
        raise InputError("It holds only the requests of AIPerf's warm-up.")
    notes = [_NO_SUMMARY]
    if warmup := len(listed) - len(records):
        notes.append(f"As in AIPerf, the warm-up is left out: {format_count(warmup, 'request')}.")
    if cancelled := sum(record.was_cancelled for record in records):
        notes.append(
            f"AIPerf cancelled {format_count(cancelled, 'request')}, which its summary counts as "
            "failed."
        )
    first_ns = records[0].start_ns
    requests = [_request(record, first_ns) for record in records]
    return Benchmark("AIPerf", None, first_ns / 1e9, {}, requests, notes=notes)


def is_lone_summary(benchmark: Benchmark) -> bool:
    return benchmark.tool == "AIPerf" and not benchmark.requests


def is_lone_records(benchmark: Benchmark) -> bool:
    return benchmark.tool == "AIPerf" and not benchmark.reported


def joined(summary: Benchmark, records: Benchmark) -> Benchmark | None:
    """None if they are of different benchmarks. The files share no id, but they share a median."""
    if not (is_lone_summary(summary) and is_lone_records(records)):
        return None
    completed = [r.last_token_s for r in records.requests if r.outcome == "completed"]
    if median_ms := summary.reported.get("e2e_p50_ms"):
        ours_ms = 1000 * statistics.median(list(filter(None, completed)) or [0])
        belong = math.isclose(ours_ms, median_ms, rel_tol=1e-9)
    else:
        belong = not completed and len(records.requests) == summary.reported["requests"]
    notes = [
        note for note in summary.notes + records.notes if note not in (_NO_RECORDS, _NO_SUMMARY)
    ]
    whole = replace(summary, started_at=records.started_at, requests=records.requests, notes=notes)
    return whole if belong else None


def _started_at(summary: _Summary) -> float | None:
    """It is written with no time zone."""
    with suppress(ValueError, OverflowError, OSError):
        return max(datetime.fromisoformat(summary.start_time or "").timestamp(), 0) or None
    return None


def _figures(summary: _Summary) -> Figures:
    totals: Figures = {
        "requests": summary.completed + summary.failed,
        "failed_requests": summary.failed,
        "duration_s": summary.benchmark_duration.avg if summary.benchmark_duration else None,
        "prompt_tokens": summary.prompt_tokens,
        "output_tokens": summary.output_tokens,
        "output_tokens_per_s": summary.speed,
        "longest_gap_ms": summary.inter_chunk_latency.max if summary.inter_chunk_latency else None,
    }
    figures: Figures = {name: value for name, value in totals.items() if value is not None}
    for metric, theirs in {
        "ttft": summary.time_to_first_token,
        "tpot": summary.inter_token_latency,
        "itl": summary.inter_chunk_latency,
        "e2e": summary.request_latency,
    }.items():
        figures |= latency_figures(metric, (theirs.p50, theirs.p90, theirs.p99)) if theirs else {}
    return figures


def _notes(summary: _Summary) -> Iterator[str]:
    if summary.inter_token_latency:
        yield "TPOT is AIPerf's inter token latency, and ITL is its inter chunk latency."
    elif summary.completed and not summary.time_to_first_token:
        yield "The answers were not streamed, so there is no TTFT, TPOT or ITL. Use `--streaming`."
    if summary.benchmark_duration and summary.speed and summary.output_tokens:
        timed_s = summary.output_tokens / summary.speed
        if not math.isclose(timed_s, summary.benchmark_duration.avg, rel_tol=0.05):
            yield (
                "AIPerf's duration spans the successful requests, but its throughput is over "
                f"the whole phase, {timed_s:,.1f} s."
            )
    if summary.was_cancelled:
        yield "The benchmark was interrupted."


def _request(record: _Record, first_ns: int) -> Request:
    error = record.error
    return Request(
        (record.start_ns - first_ns) / 1e9,
        "cancelled" if record.was_cancelled else "failed" if error else "completed",
        record.prompt_tokens,
        record.output_tokens,
        first_token_s=record.ttft.value / 1000 if record.ttft else None,
        last_token_s=record.latency.value / 1000 if record.latency else None,
        ended_s=max(record.end_ns - record.start_ns, 0) / 1e9,
        itls_s=[ms / 1000 for ms in record.itls.value] if record.itls else None,
        error=": ".join(filter(None, (error.type, error.message))) if error else None,
        status=error.code if error and not record.was_cancelled else None,
        cached_tokens=record.cached_tokens,
    )
