"""Computing a run's summary. It is stored as the run ends, so that history opens no file."""

from dataclasses import replace
from typing import Any

import pandas as pd

from stepscope.analysis.given_prompt import clipped_count
from stepscope.analysis.http.summary import http_summary
from stepscope.analysis.latency.metrics import (
    inter_token_latencies,
    percentiles,
    profiled_steps,
    request_latencies,
    without_profiling,
)
from stepscope.analysis.latency.objectives import judge, slos_of
from stepscope.analysis.ranks import sampled_rank_steps, time_fractions
from stepscope.analysis.results import Summary, stored_results
from stepscope.analysis.speculation import withholds_acceptance
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RequestEvent, RunSetup

# A million tokens take about a second, and a run that dies must read as failed within ten.
MAX_TOKENS_FOR_ITL = 3_000_000
_MEASURES = (
    "time_s",
    "step_ms",
    "output_tokens",
    "accepted_tokens",
    "recomputed_tokens",
    "recorder_wait_ms",
    "kv_allocated_tokens",
    "kv_filled_tokens",
    "kv_capacity_tokens",
    "state_slots_used",
    "memory_bytes",
)


def summary_of(run: RunInfo, reader: RunReader) -> Summary:
    """The stored summary, or that of a live run so far."""
    if run.summary:
        return Summary.stored(stored_results(with_current_summary(run, reader)))
    with reader.connected() as connected:
        return _summarize(run, connected)


def with_current_summary(run: RunInfo, reader: RunReader) -> RunInfo:
    """Adds the ITL figures to a summary that was stored by a release without them."""
    stored = run.summary
    if not stored or "itl_p50_ms" in stored or stored.get("output_tokens", 0) > MAX_TOKENS_FOR_ITL:
        return run
    return run._replace(summary=_itl_figures(inter_token_latencies(reader)) | stored)


def summarize(run: RunInfo, reader: RunReader) -> Summary:
    """The final summary. It adds ITLs and SLOs, too slow to find at each live refresh."""
    slos, itls = slos_of([run]), None
    with reader.connected() as connected:
        summary = _summarize(run, connected)
        if summary.output_tokens <= MAX_TOKENS_FOR_ITL or any(s.metric == "itl" for s in slos):
            itls = inter_token_latencies(connected)
            if run.over_http:
                summary = http_summary(run, connected, itls)
            else:
                summary = replace(summary, **_itl_figures(itls))
        if slos:
            report = judge(connected, slos, itls=itls)
            summary = replace(summary, slo_met=report.met, goodput_per_s=report.goodput_per_s)
        return summary


def _summarize(run: RunInfo, reader: RunReader) -> Summary:
    if run.over_http:
        return http_summary(run, reader)
    latencies = request_latencies(reader)
    summary = Summary(
        clipped_requests=clipped_count(reader),
        **_request_figures(latencies, reader.request_events()),
        **_latency_figures(without_profiling(latencies, reader)),
        **_image_figures(reader.images()),
    )
    rollups = reader.rollups(measures=_MEASURES)
    if not rollups.empty:
        started = int((latencies["output_tokens"] > 0).sum())
        figures = _step_figures(rollups, profiled_steps(reader), started, run.config.get("served"))
        summary = replace(summary, **figures)
    if run.setup:
        figures = _setup_figures(run.setup, rollups) | _rank_figures(run.setup, reader)
        summary = replace(summary, **figures)
    return replace(summary, tokens_per_step=None) if withholds_acceptance(run) else summary


def _request_figures(latencies: pd.DataFrame, events: list[RequestEvent]) -> dict[str, Any]:
    first_hits = {e.request: e.tokens for e in reversed(events) if e.kind == "admitted"}
    return {
        "requests": len(latencies),
        "rejected_requests": int((latencies["finish_reason"] == "rejected").sum()),
        "prompt_tokens": int(latencies["prompt_tokens"][latencies["admitted_s"].notna()].sum()),
        "prefix_hit_tokens": sum(first_hits.values()),
        "evictions": sum(event.kind == "evicted" for event in events),
    }


def _latency_figures(latencies: pd.DataFrame) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for metric in ("ttft", "tpot", "e2e"):
        figures |= _percentile_figures(metric, latencies[f"{metric}_ms"])
    return figures


def _itl_figures(itls: pd.DataFrame) -> dict[str, Any]:
    longest = None if itls.empty else float(itls["ms"].max())
    return _percentile_figures("itl", itls["ms"]) | {"longest_gap_ms": longest}


def _percentile_figures(metric: str, values: "pd.Series[float]") -> dict[str, Any]:
    spread = percentiles(values)
    return {f"{metric}_{p}_ms": spread and getattr(spread, p) for p in ("p50", "p90", "p99")}


def _step_figures(
    rollups: pd.DataFrame, profiled: pd.DataFrame, started: int, served: bool | None
) -> dict[str, Any]:
    total = rollups.sum()
    steps, duration_s = int(total["steps"]), float(rollups["time_s_max"].max())
    output_tokens, accepted = int(total["output_tokens_sum"]), int(total["accepted_tokens_sum"])
    timed_tokens = output_tokens - int(profiled["output_tokens"].sum())
    # A server can stand idle for a night, which says nothing of its speed.
    spent_s = float(total["step_ms_sum"]) / 1000 if served else duration_s
    timed_s = spent_s - float(profiled["step_ms"].sum()) / 1000
    timed = steps > len(profiled) and timed_s > 0
    # Prefill gives a request its first token; each decode step gives one, and its accepted drafts.
    decode_steps = output_tokens - started - accepted
    return {
        "steps": steps,
        "duration_s": duration_s,
        "output_tokens": output_tokens,
        "output_tokens_per_s": timed_tokens / timed_s if timed else None,
        "tokens_per_step": 1 + accepted / max(decode_steps, 1),
        "recomputed_tokens": int(total["recomputed_tokens_sum"]),
        "peak_memory_bytes": int(rollups["memory_bytes_max"].max()),
        "profiled_steps": len(profiled),
        "recorder_wait_ms": float(total["recorder_wait_ms_sum"]),
    }


def _image_figures(images: pd.DataFrame) -> dict[str, Any]:
    if images.empty:
        return {}
    return {
        "images": len(images),
        "image_tokens": int(images["tokens"].sum()),
        "image_encoder_ms": float(images["encoder_ms"].sum()),
    }


def _rank_figures(setup: RunSetup, reader: RunReader) -> dict[str, Any]:
    ranks = len(setup.rank_devices)
    if ranks and (fractions := time_fractions(sampled_rank_steps(reader, ranks))):
        return {"communication_share": fractions.communication, "rank_idle_share": fractions.idle}
    return {}


def _setup_figures(setup: RunSetup, rollups: pd.DataFrame) -> dict[str, Any]:
    per_token, per_slot = setup.kv_bytes_per_token, setup.state_bytes_per_slot
    figures = {"kv_bytes_per_token": per_token, "load_s": setup.load_s, "warmup_s": setup.warmup_s}
    if rollups.empty:
        return figures
    peaks = rollups.max()
    return figures | {
        "peak_kv_allocated_bytes": int(peaks["kv_allocated_tokens_max"]) * per_token,
        "peak_kv_filled_bytes": int(peaks["kv_filled_tokens_max"]) * per_token,
        "kv_capacity_bytes": int(peaks["kv_capacity_tokens_max"]) * per_token,
        "peak_state_bytes": int(peaks["state_slots_used_max"]) * per_slot if per_slot else None,
        "state_capacity_bytes": setup.max_batch * per_slot if per_slot else None,
    }
