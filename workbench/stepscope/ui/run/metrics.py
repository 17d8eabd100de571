"""The metrics at the top of a run's page: latencies, throughput and peak memory."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from stepscope.analysis.http.notes import warnings_of
from stepscope.analysis.latency import slo_wording
from stepscope.analysis.latency.objectives import SloReport, judge
from stepscope.analysis.naming import replicas_sentence
from stepscope.analysis.results import KV_USAGE, MEANINGS, Summary, latency_text
from stepscope.analysis.summary import summary_of
from stepscope.config.slo import Slo
from stepscope.formatting import (
    format_bytes,
    format_count,
    format_ms,
    format_number,
    format_percent,
)
from stepscope.store import open_store
from stepscope.ui.run.live_html import Parts
from stepscope.ui.run.view import RequestsView, RunView
from stepscope.ui.widgets.readouts import Readout, note, readouts_html
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RunSetup

# A summary costs more as requests pile up. A live one may take this fraction of a core.
MAX_SUMMARY_CPU_FRACTION = 0.05
LATENCIES = {"ttft": "Time to first token", "tpot": "Time per output token", "e2e": "Whole request"}
_ABOUT_SPEED = {
    "served": " A server's idle time is left out.",
    "remote": " The tokens of failed requests are left out.",
}


def metrics_parts(view: RequestsView) -> Parts:
    summary = current_summary(view)
    caveat = " Profiled steps are left out." if summary.profiled_steps else ""
    latencies = [name for name in LATENCIES if name != "e2e" or not view.one_prompt]
    readouts = [
        *(_latency(view, summary, name, caveat) for name in latencies),
        Readout(
            "Output tokens/s",
            format_number(summary.output_tokens_per_s),
            MEANINGS["output_tokens_per_s"] + _ABOUT_SPEED.get(view.run.kind, "") + caveat,
        ),
        _count(summary, view.one_prompt),
        *_goodput(summary),
        *(
            _memory(view.setup, summary)
            if isinstance(view, RunView)
            else _client_and_server(summary)
        ),
    ]
    notes = (
        _slo_note(view)
        + _replicas_note(view)
        + (_limits(summary) if isinstance(view, RunView) else "")
        + "".join(map(note, _notes(view.run.setup, summary)))
    )
    warnings = warnings_of(view.run, summary, view.reader)
    return {
        "metrics": readouts_html(readouts),
        "notes": notes,
        "warnings": "".join(note(warning, alarming=True) for warning in warnings),
    }


def _count(summary: Summary, one_prompt: bool) -> Readout:
    if not one_prompt:
        failed = f"{summary.failed_requests:,} failed" if summary.failed_requests else ""
        return Readout("Requests", f"{summary.requests:,}", MEANINGS["requests"], failed)
    steps = f" in {format_count(summary.steps, 'step')}," if summary.steps else ""
    generated = f"Generated{steps} from {format_count(summary.prompt_tokens, 'prompt token')}."
    return Readout("Output tokens", f"{summary.output_tokens:,}", generated)


def _client_and_server(summary: Summary) -> Iterator[Readout]:
    if summary.peak_kv_usage is not None:
        yield Readout(KV_USAGE.title, KV_USAGE.format(summary.peak_kv_usage), KV_USAGE.meaning)
    if (late_ms := summary.client_late_p99_ms) is not None:
        yield Readout(
            "Client's lateness", format_ms(late_ms), MEANINGS["client_late_p99_ms"], "p99"
        )


def _latency(view: RequestsView, summary: Summary, name: str, caveat: str) -> Readout:
    label, meaning = LATENCIES[name], MEANINGS[f"{name}_p50_ms"]
    median, p99 = (latency_text(view.run.kind, summary, f"{name}_p{p}_ms") for p in (50, 99))
    if view.one_prompt:
        return Readout(label, median, meaning + caveat)
    meaning += " 99% of them took at most the second figure."
    return Readout(label, f"{median} / {p99}", meaning + caveat, "median / p99")


def _goodput(summary: Summary) -> Iterator[Readout]:
    if summary.goodput_per_s is not None:
        value = format_number(summary.goodput_per_s)
        yield Readout("Goodput", value, MEANINGS["goodput_per_s"], "requests/s")


def slo_report(view: RequestsView) -> SloReport | None:
    """None without SLOs, and until the run has ended."""
    if view.live or not view.config.slo:
        return None
    return view.read(_judge, view.config.slos, view.run.status == "finished")


def _judge(reader: RunReader, slos: tuple[Slo, ...], finished: bool) -> SloReport:
    return judge(reader, slos, finished=finished)


def _slo_note(view: RequestsView) -> str:
    if report := slo_report(view):
        sentences = slo_wording.verdict_sentence(report), slo_wording.lost_sentence(report)
        return note(" ".join(filter(None, sentences)), alarming=not report.met)
    slos = ", ".join(map(str, view.config.slos))
    return note(f"To be judged when the run ends: {slos}.") if slos else ""


def _replicas_note(view: RequestsView) -> str:
    sentence = replicas_sentence(view.run.config, view.run.status)
    return note(sentence) if sentence else ""


def _memory(setup: RunSetup, summary: Summary) -> Iterator[Readout]:
    if setup.kv_bytes_per_token:
        yield _peak(
            "Peak KV allocated", summary, "peak_kv_allocated_bytes", summary.kv_capacity_bytes
        )
    if setup.state_bytes_per_slot:
        yield _peak("Peak state", summary, "peak_state_bytes", summary.state_capacity_bytes)
    summed = " Summed over the ranks." if setup.rank_devices else ""
    meaning = MEANINGS["peak_memory_bytes"] + summed
    yield Readout("Peak memory", format_bytes(summary.peak_memory_bytes), meaning)


def _peak(label: str, summary: Summary, key: str, capacity_bytes: int | None) -> Readout:
    peak, capacity = map(format_bytes, (getattr(summary, key), capacity_bytes))
    return Readout(label, peak, MEANINGS[key], f"of {capacity}")


def _limits(summary: Summary) -> str:
    """Over HTTP, these are among the warnings."""
    rejected, clipped = summary.rejected_requests, summary.clipped_requests
    why = f"Rejected {format_count(rejected, 'request')}; the Outputs tab says why."
    clipping = f"Clipped {format_count(clipped, 'request')} to fit."
    return (note(why, alarming=True) if rejected else "") + (note(clipping) if clipped else "")


def _notes(setup: RunSetup | None, summary: Summary) -> list[str]:
    notes = []
    if summary.prefix_hit_tokens:
        notes.append(
            f"The prefix cache supplied {summary.prefix_hit_tokens:,} of "
            f"{summary.prompt_tokens:,} prompt tokens."
        )
    evictions = f"{format_count(summary.evictions or 0, 'eviction')} (preemption)"
    if setup and setup.longrope_tokens and summary.recomputed_tokens:
        notes.append(
            f"Recomputed {format_count(summary.recomputed_tokens, 'token')}, with {evictions}. "
            f"LongRoPE recomputes a request that grows past {setup.longrope_tokens:,} tokens."
        )
    elif summary.evictions and summary.recomputed_tokens is None:
        notes.append(f"The server counted {evictions}.")
    elif summary.evictions:
        recomputed = format_count(summary.recomputed_tokens or 0, "recomputed token")
        notes.append(f"{evictions} cost {recomputed}.")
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


def _final_summary(reader: RunReader, run_id: str) -> Summary:
    """Worth caching, since an older release's summary is completed from the run's tokens."""
    return summary_of(open_store().run(run_id), reader)


def current_summary(view: RequestsView) -> Summary:
    if not view.live:
        return view.read(_final_summary, view.run.id)
    cached = _cached_summary(view.run.id)
    if time.monotonic() >= cached.expires_at:
        began, cpu_before = time.monotonic(), time.thread_time()
        cached.summary = summary_of(view.run, view.reader)
        cached.expires_at = began + (time.thread_time() - cpu_before) / MAX_SUMMARY_CPU_FRACTION
    return cached.summary
