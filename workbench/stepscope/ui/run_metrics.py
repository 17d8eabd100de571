"""The few figures at the top of a run."""

import time

import streamlit as st

from stepscope.analysis.results import Summary
from stepscope.analysis.summary import summary_of
from stepscope.analysis.units import (
    format_bytes,
    format_count,
    format_ms,
    format_number,
    format_share,
)
from stepscope.ui.readouts import Readout, readout_row
from stepscope.ui.run_view import RunView
from stepscope_storage.rows import RunSetup

# A summary costs more as requests pile up. It may take this share of the time, and no more.
LIVE_SUMMARY_SHARE = 0.05


def run_metrics(view: RunView) -> None:
    summary = current_summary(view)
    median = " The median over the requests." if summary.requests > 1 else ""
    unprofiled = " Profiled steps are left out." if summary.profiled_steps else ""
    served = view.run.config.get("served")
    span = "over the time spent in steps" if served else "from the end of warm-up"
    metrics = {
        "Time to first token": (
            format_ms(summary.ttft_p50_ms),
            f"From a request's arrival to its first token, queueing included.{median}{unprofiled}",
        ),
        "Time per token": (
            format_ms(summary.tpot_p50_ms),
            f"The mean gap between an answer's tokens.{median}{unprofiled}",
        ),
        "Output tokens/s": (
            format_number(summary.output_tokens_per_s),
            f"Of all requests together, {span}, prefill included.{unprofiled}",
        ),
        "Output tokens": (
            f"{summary.output_tokens:,}",
            f"Generated in {format_count(summary.steps, 'step')}, from "
            f"{format_count(summary.prompt_tokens, 'prompt token')}.",
        ),
        **_memory_metrics(view.setup, summary),
    }
    readout_row((Readout(label, *shown) for label, shown in metrics.items()), key="metrics")
    if notes := _notes(summary):
        st.caption(" ".join(notes))


def _memory_metrics(setup: RunSetup, summary: Summary) -> dict[str, tuple[str, str]]:
    metrics = {}
    if setup.kv_bytes_per_token:
        metrics["Peak KV allocated"] = (
            format_bytes(summary.peak_kv_allocated_bytes),
            "The most cache memory that requests held, of "
            f"{format_bytes(summary.kv_capacity_bytes)}.",
        )
    if setup.state_bytes_per_slot:
        metrics["Peak state"] = (
            format_bytes(summary.peak_state_bytes),
            "The most recurrent state that requests held, of "
            f"{format_bytes(summary.state_capacity_bytes)}.",
        )
    summed = " Summed over the ranks." if setup.rank_devices else ""
    metrics["Peak memory"] = (
        format_bytes(summary.peak_memory_bytes),
        f"Measured on the GPU; on a CPU, the whole process's.{summed}",
    )
    return metrics


def _notes(summary: Summary) -> list[str]:
    notes = []
    if summary.rejected_requests:
        rejected = format_count(summary.rejected_requests, "request")
        notes.append(f":red[Rejected {rejected}; the Outputs tab says why.]")
    if summary.clipped_requests:
        notes.append(f"Clipped {format_count(summary.clipped_requests, 'request')} to fit.")
    if summary.prefix_hit_tokens:
        notes.append(
            f"The prefix cache supplied {summary.prefix_hit_tokens:,} of "
            f"{summary.prompt_tokens:,} prompt tokens."
        )
    if summary.evictions:
        notes.append(
            f"{format_count(summary.evictions, 'eviction')} cost "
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
            f"The ranks spent {format_share(summary.communication_share)} of their time in "
            f"communication, and {format_share(summary.rank_idle_share)} idle."
        )
    if summary.recorder_wait_ms:
        notes.append(f"Waiting for the recorder cost {format_ms(summary.recorder_wait_ms)}.")
    return notes


def current_summary(view: RunView) -> Summary:
    if not view.live:
        return summary_of(view.run, view.reader)
    key = f"summary-{view.run.id}"
    summary: Summary
    due, summary = st.session_state.get(key, (0.0, None))
    if time.monotonic() >= due:
        began, cpu_before = time.monotonic(), time.thread_time()
        summary = summary_of(view.run, view.reader)
        due = began + (time.thread_time() - cpu_before) / LIVE_SUMMARY_SHARE
        st.session_state[key] = due, summary
    return summary
