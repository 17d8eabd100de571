"""The summary of a run over HTTP. A lost request is infinitely slow, and earns no speed."""

import math
from dataclasses import replace
from typing import Any, SupportsFloat

import numpy as np
import pandas as pd
from sqlalchemy import Float, cast, select

from stepscope.analysis.given_prompt import clipped_count
from stepscope.analysis.http.environment import REPORTED
from stepscope.analysis.http.server_metrics import server_metrics
from stepscope.analysis.latency.metrics import COMPLETED, request_latencies
from stepscope.analysis.latency.tails import Tail
from stepscope.analysis.results import Summary
from stepscope_storage import schema
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader

LOST = ("failed", "rejected")
MAX_TOKENS_A_CHUNK = 6  # more than speculation gives


def http_summary(run: RunInfo, reader: RunReader, itls: pd.DataFrame | None = None) -> Summary:
    """An imported run keeps its tool's figures, and its requests supply those that it lacks."""
    latencies = request_latencies(reader)
    duration_s = latest_time_s(reader, latencies)
    reasons, tokens = latencies["finish_reason"], latencies["output_tokens"]
    lost, responses = reasons.isin(LOST), response_table(reader)
    answered = responses.join(latencies[["output_tokens"]][reasons.isin(COMPLETED)], how="inner")
    lags = reader.frame(select(schema.client_lags.c.lag_ms))["lag_ms"]
    summary = Summary(
        duration_s=duration_s,
        requests=len(latencies),
        rejected_requests=int((reasons == "rejected").sum()),
        clipped_requests=clipped_count(reader),
        failed_requests=int((reasons == "failed").sum()),
        short_answers=int(latencies["is_short"].sum()),
        long_answers=int((answered["output_tokens"] > answered["max_tokens"]).sum()),
        uncounted_answers=int((~answered["counted"]).sum()),
        bunched_answers=None if itls is None else _bunched_count(answered["output_tokens"], itls),
        prompt_tokens=int(latencies["prompt_tokens"][tokens > 0].sum()),
        output_tokens=int(tokens.sum()),
        output_tokens_per_s=int(tokens[~lost].sum()) / duration_s if duration_s else None,
        tokens_per_step=None,
        recomputed_tokens=None,
        client_late_p99_ms=_finite(responses["late_ms"].quantile(0.99)),
        client_lag_p90_ms=_finite(lags.quantile(0.9)),
        **_latency_figures(latencies, lost, itls),
        **_server_figures(server_metrics(reader), responses["cached_tokens"]),
    )
    return (
        replace(summary, **run.environment.get(REPORTED, {})) if run.kind == "imported" else summary
    )


def latest_time_s(reader: RunReader, latencies: pd.DataFrame) -> float:
    """In a live run, the newest chunk may be later than anything else on record."""
    return max(reader.duration_s(), _finite(latencies["last_token_s"].max()) or 0)


def response_table(reader: RunReader) -> pd.DataFrame:
    """By request. What is not known is NaN."""
    responses, requests = schema.responses.c, schema.requests
    numbers = responses.status, responses.cached_tokens
    query = select(responses.request, responses.late_ms, responses.ended_s, responses.counted)
    query = query.add_columns(
        *(cast(column, Float).label(column.name) for column in numbers),
        requests.c.settings["max_tokens"].as_float().label("max_tokens"),
    )
    joined = query.join_from(schema.responses, requests, requests.c.request == responses.request)
    return reader.frame(joined).set_index("request")


def _bunched_count(tokens: "pd.Series[int]", itls: pd.DataFrame) -> int:
    waited, own = itls["request"].to_numpy(), tokens.index.to_numpy(np.int32)  # in order
    chunks = 1 + waited.searchsorted(own, "right") - waited.searchsorted(own)
    return int((tokens > MAX_TOKENS_A_CHUNK * chunks).sum())


def _latency_figures(
    latencies: pd.DataFrame, lost: "pd.Series[bool]", itls: pd.DataFrame | None
) -> dict[str, Any]:
    tails = {name: Tail.of(name, latencies, lost) for name in ("ttft", "tpot", "e2e")}
    figures: dict[str, Any] = {}
    if itls is not None:
        tails["itl"] = Tail.of("itl", latencies, lost, itls)
        figures["longest_gap_ms"] = _finite(tails["itl"].percentile(100))
    for name, tail in tails.items():
        figures |= {f"{name}_p{p}_ms": _finite(tail.percentile(p)) for p in (50, 90, 99)}
    return figures


def _server_figures(metrics: pd.DataFrame, cached: "pd.Series[float]") -> dict[str, Any]:
    """The requests' own counts of cached tokens come first: /metrics counts other clients too."""
    peaks = {name: _finite(peak) for name, peak in metrics.max().items()}
    hits = cached.sum() if cached.notna().any() else peaks["prefix_hit_tokens"]
    return {
        "peak_kv_usage": peaks["kv_usage"],
        "evictions": None if (preemptions := peaks["preemptions"]) is None else int(preemptions),
        "prefix_hit_tokens": None if hits is None else int(hits),
    }


def _finite(value: SupportsFloat | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
