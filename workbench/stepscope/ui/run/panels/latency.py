"""The Latency tab: TTFT, TPOT, end-to-end latency, ITL, and goodput within the user's limits."""

import re
from dataclasses import astuple
from functools import partial

import pandas as pd
import streamlit as st

from stepscope.analysis.latency import metrics
from stepscope.analysis.results import MAX_ITL
from stepscope.charts import style
from stepscope.charts.distributions import cdf_figure
from stepscope.formatting import format_count, format_ms, format_number, format_percent
from stepscope.ui.run.metrics import current_summary
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.address import choose
from stepscope.ui.widgets.bindings import bind
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.readouts import Readout, readout_row

METRICS = {
    "ttft_ms": ("TTFT", "Time to first token, from the request's arrival.", style.PREFILL),
    "tpot_ms": ("TPOT", "Time per output token: the mean inter-token latency.", style.DECODE),
    "e2e_ms": ("E2E", "End-to-end latency, from arrival to the last token.", style.VIOLET),
}
ABOUT_SPREAD = (
    "Over the requests: 90% of them took at most p90, and 99% at most p99. The curve is the "
    "fraction that took at most each time. Profiled steps are left out."
)


def latency_panel(view: RunView) -> None:
    latencies = metrics.request_latencies(view.reader)
    timed = metrics.without_profiling(latencies, view.reader)
    limits = {}
    for column, metric in zip(st.columns(len(METRICS), gap="large"), METRICS, strict=True):
        with column, st.container(key=metric):
            limits[metric] = _metric(view, metric, timed[metric].dropna())
    _goodput(view, latencies, metrics.LatencyLimits(**limits))


def _metric(view: RunView, metric: str, values: "pd.Series[float]") -> float | None:
    """Show one latency's percentiles and distribution. Returns the user's limit for it."""
    title, meaning, colour = METRICS[metric]
    st.subheader(title, anchor=False)
    st.caption(meaning, help=ABOUT_SPREAD)
    shown = st.container()
    limit = _limit_field(title, f"max_{metric}")
    with shown:
        if spread := metrics.percentiles(values):
            figures_row = " | ".join(map(format_ms, astuple(spread)))
            st.markdown(f"| Mean | Median | p90 | p99 |\n|-|-|-|-|\n| {figures_row} |")
            chart(cdf_figure(values, colour, limit), key=f"{metric}-{view.run.id}")
        elif current_summary(view).profiled_steps:
            st.caption("None that the profiler did not slow.")
        else:
            st.caption("No request has one yet." if view.live else "No request has one.")
    return limit


def _limit_field(title: str, name: str) -> float | None:
    text = st.query_params.get(name, "")
    limit = float(text) if re.fullmatch(r"\d{1,15}(\.\d+)?(e-\d+)?", text) else None
    st.number_input(
        f"{title} limit, ms",
        min_value=0.0,
        value=limit,
        step=10.0,
        format="%g",
        placeholder="No limit",
        **bind(name, limit, partial(choose, name)).options,
    )
    return limit


def _goodput(view: RunView, latencies: pd.DataFrame, limits: metrics.LatencyLimits) -> None:
    last = view.reader.last_step()
    duration_s = last.time_s if last else 0.0
    good = metrics.goodput(latencies, duration_s, limits)
    completed = metrics.goodput(latencies, duration_s, metrics.LatencyLimits())
    ended = int(latencies["finish_reason"].notna().sum())
    readouts = [
        Readout(
            "Goodput",
            f"{format_number(good.requests_per_s)} requests/s",
            "Requests that completed within every limit, over the run's duration.",
            detail="completed within every limit above",
        ),
        Readout(
            "Within the limits",
            format_percent(good.requests / ended if ended else None),
            "Of the requests that have ended. A rejected or cancelled one meets no limit.",
            detail=f"{good.requests:,} of {format_count(ended, 'ended request')}",
        ),
        Readout(
            "Request throughput",
            f"{format_number(completed.requests_per_s)} requests/s",
            "All requests that completed, over the run's duration.",
            detail="completed, however slowly",
        ),
        Readout(
            MAX_ITL.title,
            MAX_ITL.format(current_summary(view).longest_gap_ms),
            f"{MAX_ITL.meaning} Profiled steps are left out.",
            detail="known once the run has ended" if view.live else "the worst stall of any answer",
        ),
    ]
    readout_row(readouts, key="goodput")
