"""GuideLLM's JSON report, which holds a benchmark for each load that it tried.

Up to 0.3 the same facts lay elsewhere, so a field has a path for each layout.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Generic, TypeVar

from pydantic import Field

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
    Outcome,
    Request,
    Text,
    UnixTime,
    at,
    latency_figures,
)

T = TypeVar("T")
_Signed = Annotated[float, Field(gt=-1e20, lt=1e20)]
# JSON, or in earlier versions the text of a Python dict.
_MODEL_IN_BODY = re.compile(r"""["']model["']: ?["']([^"']+)""")
_STATUS_IN_ERROR = re.compile(r"(?:Client|Server) error \\?'(\d{3}) ")


class _ByStatus(Layout, Generic[T]):
    successful: T
    errored: T
    incomplete: T


class _Totalled(_ByStatus[T], Generic[T]):
    total: T


class _Distribution(Layout):
    mean: _Signed
    median: _Signed
    total_sum: _Signed
    p90: _Signed = at("percentiles.p90")
    p99: _Signed = at("percentiles.p99")


class _Metrics(Layout):
    time_to_first_token_ms: _Totalled[_Distribution]
    inter_token_latency_ms: _Totalled[_Distribution]
    request_latency: _Totalled[_Distribution]
    prompt_token_count: _Totalled[_Distribution]
    output_token_count: _Totalled[_Distribution]
    output_tokens_per_second: _Totalled[_Distribution]
    request_dispatch_delay: _Totalled[_Distribution] | None = None
    """Only where the requests had times at which they were due."""


class _Request(Layout):
    start: UnixTime | None = at("request_start_time", "start_time")
    end: UnixTime = at("request_end_time", "end_time")
    first: UnixTime | None = at("info.timings.first_token_iteration", "first_token_time")
    last: UnixTime | None = at("info.timings.last_token_iteration", "last_token_time")
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    request_dispatch_delay: _Signed | None = None
    request_args: Text | None = None
    output: Text | None = None
    error: Text | None = at("info.error", "error", default=None)


class _Strategy(Layout):
    type_: Text
    rate: Amount | None = None
    streams: Count | None = None
    max_concurrency: Count | None = None


class _Benchmark(Layout):
    start_time: UnixTime
    duration: Amount
    metrics: _Metrics
    totals: _Totalled[Count] = at("metrics.request_totals", "request_totals")
    strategy: _Strategy = at("config.strategy", "args.strategy")
    target: Text | None = at("config.backend.target", "worker.backend_target", default=None)
    model: Text | None = at("config.backend.model", "worker.backend_model", default=None)
    requests: _ByStatus[list[_Request] | None] | None = None


class _Report(Layout):
    benchmarks: list[_Benchmark]
    version: Text | None = at("metadata.guidellm_version", default=None)


def is_report(document: Document) -> bool:
    """Google Benchmark and pytest-benchmark write a list of that name too."""
    listed = document.get("benchmarks")
    first = listed[0] if isinstance(listed, list) and listed else None
    if not isinstance(first, dict):
        return listed == [] and bool({"args", "config"} & document.keys())
    return first.get("type_") == "generative_benchmark" or {"benchmarks", "args"} <= first.keys()


def read(document: Document) -> list[Benchmark]:
    if not document["benchmarks"]:
        raise InputError("GuideLLM finished no benchmark in it.")
    if "benchmarks" in document["benchmarks"][0]:
        raise InputError("It is from GuideLLM 0.1. Run the benchmark with a later version.")
    report = _Report.model_validate(document)
    return [_benchmark(each, report.version) for each in report.benchmarks]


def _benchmark(benchmark: _Benchmark, version: str | None) -> Benchmark:
    strategy, listed = benchmark.strategy, list(_listed(benchmark))
    is_paced = benchmark.metrics.request_dispatch_delay is not None
    # It lists the warm-up and the cool-down too, and counts the requests that overlap the rest.
    start, end = benchmark.start_time, benchmark.start_time + benchmark.duration
    measured = [(r, outcome) for r, outcome in listed if r.end >= start and (r.start or 0) <= end]
    requests = [_request(request, outcome, is_paced) for request, outcome in measured]
    bodies = (_MODEL_IN_BODY.search(request.request_args or "") for request, _ in listed)
    limits = {"synchronous": 1, "throughput": strategy.max_concurrency}
    return Benchmark(
        "GuideLLM",
        benchmark.model or next((found[1] for found in bodies if found), None),
        min([start, *(request.sent_s for request in requests)]),
        _figures(benchmark, version),
        sorted(requests, key=lambda request: request.sent_s),
        label=None if strategy.type_ == "concurrent" else strategy.type_,
        rate=strategy.rate,
        burstiness=STEADY if strategy.type_ == "constant" else None,
        concurrency=limits.get(strategy.type_, strategy.streams),
        version=version,
        target=benchmark.target,
        notes=list(_notes(benchmark, len(listed), len(measured))),
    )


def _listed(benchmark: _Benchmark) -> Iterator[tuple[_Request, Outcome]]:
    if lists := benchmark.requests:
        yield from ((request, "completed") for request in lists.successful or ())
        yield from ((request, "failed") for request in lists.errored or ())
        yield from ((request, "cancelled") for request in lists.incomplete or ())


def _request(request: _Request, outcome: Outcome, is_paced: bool) -> Request:
    sent, delay = request.start or request.end, request.request_dispatch_delay
    # An answer that was not streamed has no token times, and comes whole at the end.
    last = request.last or (request.end if outcome == "completed" else None)
    status = _STATUS_IN_ERROR.search(request.error or "")
    return Request(
        sent,
        outcome,
        request.prompt_tokens,
        request.output_tokens or 0,
        first_token_s=request.first and request.first - sent,
        last_token_s=last and last - sent,
        ended_s=request.end - sent,
        error=request.error,
        status=int(status[1]) if status else None,
        late_ms=1000 * max(delay, 0) if is_paced and delay is not None else None,
        cached_tokens=request.cached_tokens,
        text=request.output or "",
    )


def _figures(benchmark: _Benchmark, version: str | None) -> Figures:
    """Those that its console prints. Before it wrote its version, it printed another speed."""
    metrics = benchmark.metrics
    prompts, speeds = metrics.prompt_token_count, metrics.output_tokens_per_second
    figures: Figures = {
        "requests": benchmark.totals.total,
        "failed_requests": benchmark.totals.errored,
        "duration_s": benchmark.duration,
        "prompt_tokens": round(prompts.successful.total_sum + prompts.incomplete.total_sum),
        "output_tokens": round(metrics.output_token_count.total.total_sum),
        "output_tokens_per_s": (speeds.total if version else speeds.successful).mean,
    }
    for metric, theirs, to_ms in (
        ("ttft", metrics.time_to_first_token_ms.successful, 1),
        ("tpot", metrics.inter_token_latency_ms.successful, 1),
        ("e2e", metrics.request_latency.successful, 1000),
    ):
        figures |= latency_figures(metric, (theirs.median, theirs.p90, theirs.p99), to_ms)
    if delays := metrics.request_dispatch_delay:
        figures["client_late_p99_ms"] = 1000 * max(delays.total.p99, 0)
    return figures


def _notes(benchmark: _Benchmark, listed: int, measured: int) -> Iterator[str]:
    yield (
        "TPOT is GuideLLM's ITL, in which a request weighs as much as it has tokens. Its "
        "percentiles are not interpolated, and it keeps no time for each chunk."
    )
    if listed > measured:
        left_out = format_count(listed - measured, "request")
        yield f"As in GuideLLM, the warm-up and the cool-down are left out: {left_out}."
    if cut_off := benchmark.totals.incomplete:
        yield (
            f"GuideLLM cut off {format_count(cut_off, 'request')} at the end, which its "
            "percentiles leave out."
        )
    if measured < benchmark.totals.total:
        yield (
            "GuideLLM keeps every request unless it is told to sample: with `sample_size`, or in "
            "earlier versions with `--sample-requests` (10 by default) or `--output-sampling`."
        )
