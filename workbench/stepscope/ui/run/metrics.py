"""The metrics at the top of a run's page: TTFT, TPOT, throughput and peak memory."""

import time
from dataclasses import dataclass, field
from functools import lru_cache

from stepscope.analysis.results import MEANINGS, Summary
from stepscope.analysis.summary import summary_of
from stepscope.formatting import (
    format_bytes,
    format_count,
    format_ms,
    format_number,
    format_percent,
)
from stepscope.ui.run.live_html import Parts
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.readouts import Readout, note, readouts_html
from stepscope_storage.run_file.rows import RunSetup

# A summary costs more as requests pile up. A live one may take this fraction of a core.
MAX_SUMMARY_CPU_FRACTION = 0.05


def metrics_parts(view: RunView) -> Parts:
    summary = current_summary(view)
    unprofiled = " Profiled steps are left out." if summary.profiled_steps else ""
    idle = " A server's idle time is left out." if view.run.config.get("served") else ""
    metrics = {
        "Time to first token": (
            format_ms(summary.ttft_p50_ms),
            MEANINGS["ttft_p50_ms"] + unprofiled,
        ),
        "Time per output token": (
            format_ms(summary.tpot_p50_ms),
            MEANINGS["tpot_p50_ms"] + unprofiled,
        ),
        "Output tokens/s": (
            format_number(summary.output_tokens_per_s),
            MEANINGS["output_tokens_per_s"] + idle + unprofiled,
        ),
        "Output tokens": (
            f"{summary.output_tokens:,}",
            f"Generated in {format_count(summary.steps, 'step')}, from "
            f"{format_count(summary.prompt_tokens, 'prompt token')}.",
        ),
        **_memory_metrics(view.setup, summary),
    }
    row = readouts_html(Readout(label, *shown) for label, shown in metrics.items())
    return {"metrics": row, "notes": _rejections(summary) + "".join(map(note, _notes(summary)))}


def _memory_metrics(setup: RunSetup, summary: Summary) -> dict[str, tuple[str, str]]:
    metrics = {}
    if setup.kv_bytes_per_token:
        metrics["Peak KV allocated"] = (
            format_bytes(summary.peak_kv_allocated_bytes),
            f"{MEANINGS['peak_kv_allocated_bytes']} {_capacity_note(summary.kv_capacity_bytes)}",
        )
    if setup.state_bytes_per_slot:
        metrics["Peak state"] = (
            format_bytes(summary.peak_state_bytes),
            f"{MEANINGS['peak_state_bytes']} {_capacity_note(summary.state_capacity_bytes)}",
        )
    summed = " Summed over the ranks." if setup.rank_devices else ""
    metrics["Peak memory"] = (
        format_bytes(summary.peak_memory_bytes),
        MEANINGS["peak_memory_bytes"] + summed,
    )
    return metrics


def _capacity_note(capacity_bytes: int | None) -> str:
    return f"The capacity is {format_bytes(capacity_bytes)}."


def _rejections(summary: Summary) -> str:
    if not summary.rejected_requests:
        return ""
    rejected = format_count(summary.rejected_requests, "request")
    return note(f"Rejected {rejected}; the Outputs tab says why.", alarming=True)


def _notes(summary: Summary) -> list[str]:
    notes = []
    if summary.clipped_requests:
        notes.append(f"Clipped {format_count(summary.clipped_requests, 'request')} to fit.")
    if summary.prefix_hit_tokens:
        notes.append(
            f"The prefix cache supplied {summary.prefix_hit_tokens:,} of "
            f"{summary.prompt_tokens:,} prompt tokens."
        )
    if summary.evictions:
        notes.append(
            f"{format_count(summary.evictions, 'eviction')} (preemption) cost "
            f"{format_count(summary.recomputed_tokens, 'recomputed token')}."
        )
    if summary.images and summary.image_tokens:
        notes.append(
            f"Encoding {format_count(summary.images, 'image')} into "
            f"{format_count(summary.image_tokens, 'token')} took "
            f"{format_ms(summary.image_encoder_ms)}."
        )
    if summary.communication_share is not None:
        notes.append(
            f"The ranks spent {format_percent(summary.communication_share)} of their time in "
            f"communication, and {format_percent(summary.rank_idle_share)} idle."
        )
    if summary.recorder_wait_ms:
        notes.append(f"Waiting for the recorder cost {format_ms(summary.recorder_wait_ms)}.")
    return notes


@dataclass
class _CachedSummary:
    summary: Summary = field(default_factory=Summary)
    expires_at: float = 0.0


@lru_cache(maxsize=16)
def _cached_summary(_run_id: str) -> _CachedSummary:
    """A live run's latest summary, shared by all browser tabs."""
    return _CachedSummary()


def current_summary(view: RunView) -> Summary:
    if not view.live:
        return summary_of(view.run, view.reader)
    cached = _cached_summary(view.run.id)
    if time.monotonic() >= cached.expires_at:
        began, cpu_before = time.monotonic(), time.thread_time()
        cached.summary = summary_of(view.run, view.reader)
        cached.expires_at = began + (time.thread_time() - cpu_before) / MAX_SUMMARY_CPU_FRACTION
    return cached.summary
