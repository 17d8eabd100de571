"""The Latency tab: SLOs, TTFT, TPOT, E2E and ITL, and goodput within the user's limits."""

import re
from dataclasses import astuple
from functools import partial

import numpy as np
import pandas as pd
import streamlit as st

from stepscope.analysis.http.environment import lists_every_request
from stepscope.analysis.latency import metrics, slo_wording
from stepscope.analysis.latency.objectives import SloReport, good_requests
from stepscope.analysis.results import MAX_ITL
from stepscope.analysis.summary import MAX_TOKENS_FOR_ITL
from stepscope.charts import style
from stepscope.charts.run.distributions import MAX_POINTS, cdf_figure
from stepscope.config.slo import Slo
from stepscope.formatting import format_count, format_ms, format_number, format_percent
from stepscope.ui.run.metrics import current_summary, slo_report
from stepscope.ui.run.view import RequestsView
from stepscope.ui.widgets.address import choose
from stepscope.ui.widgets.bindings import bind
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.readouts import Readout, readout_row
from stepscope_storage.run_file.reader import RunReader

METRICS = {
    "ttft": ("TTFT", "From arrival to the first token.", style.PREFILL),
    "tpot": ("TPOT", "Time per output token: the mean ITL.", style.DECODE),
    "e2e": ("E2E", "From arrival to the last token.", style.VIOLET),
}
ABOUT_SPREAD = (
    "Over the requests: 90% of them took at most p90, and 99% at most p99. The curve is the "
    "fraction that took at most each time. Profiled steps are left out."
)
ABOUT_ITL = (
    "Over all the waits of all requests, so it shows stalls that TPOT averages away. Tokens of one "
    "step are one output. Profiled steps are left out."
)


def latency_panel(view: RequestsView) -> None:
    if report := slo_report(view):
        _slos(view, report)
    latencies = metrics.request_latencies(view.reader)
    timed = metrics.without_profiling(latencies, view.reader)
    if view.run.over_http:
        timed = timed[timed["finish_reason"] != "failed"]
        _caveat(view)
    *columns, last = st.columns(len(METRICS) + 1, gap="medium")
    limits = []
    for column, metric in zip(columns, METRICS, strict=True):
        with column, st.container(key=f"{metric}_ms"):
            limit = _metric(view, metric, timed[f"{metric}_ms"].dropna())
            limits += [] if limit is None else [Slo(metric, 100, limit)]
    with last, st.container(key="itl_ms"):
        _itl(view)
    if lists_every_request(view.run, view.reader):
        _goodput(view, latencies, limits)


def _caveat(view: RequestsView) -> None:
    if failed := current_summary(view).failed_requests:
        left_out = f"These distributions leave out {format_count(failed, 'failed request')}"
        st.warning(f"{left_out}, so they look better than the run was.", icon=":material/warning:")
    if view.run.kind == "imported":
        st.caption(
            "Worked out here from the file's requests. The figures above are the tool's own."
        )


def _slos(view: RequestsView, report: SloReport) -> None:
    readouts = (
        Readout(
            f"SLO: {slo.quantity}",
            slo_wording.format_measured(result.measured_ms),
            slo_wording.ABOUT_LOST,
            f"{'met' if result.met else 'missed'} its limit of {format_ms(result.limit_ms)}",
        )
        for slo, result in zip(view.config.slos, report.results, strict=True)
    )
    readout_row(readouts, key="slos")


def _slo_limit(view: RequestsView, metric: str) -> float | None:
    return min((slo.limit_ms for slo in view.config.slos if slo.metric == metric), default=None)


def _metric(view: RequestsView, metric: str, values: "pd.Series[float]") -> float | None:
    """Show one latency's percentiles and distribution. Returns the user's limit for it."""
    title, meaning, colour = METRICS[metric]
    st.subheader(title, anchor=False)
    st.caption(meaning, help=ABOUT_SPREAD)
    shown = st.container()
    limit = _limit_field(title, f"max_{metric}_ms", _slo_limit(view, metric))
    with shown:
        if spread := metrics.percentiles(values):
            _spread_table(spread)
            chart(cdf_figure(values, colour, limit), key=f"{metric}_ms-{view.run.id}")
        elif current_summary(view).profiled_steps:
            st.caption("None that the profiler did not slow.")
        else:
            st.caption("No request has one yet." if view.live else "No request has one.")
    return limit


def _spread_table(spread: metrics.Percentiles) -> None:
    figures_row = " | ".join(map(format_ms, astuple(spread)))
    st.markdown(f"| Mean | Median | p90 | p99 |\n|-|-|-|-|\n| {figures_row} |")


def _itl(view: RequestsView) -> None:
    st.subheader("ITL", anchor=False)
    st.caption("Each inter-token latency.", help=ABOUT_ITL)
    if view.live:
        st.caption("Known once the run has ended.")
    elif current_summary(view).output_tokens <= MAX_TOKENS_FOR_ITL and (
        found := view.read(_itl_distribution)
    ):
        _spread_table(found[0])
        figure = cdf_figure(found[1], style.TEAL, _slo_limit(view, "itl"), "ITLs")
        chart(figure, key=f"itl_ms-{view.run.id}")
    else:
        st.caption("None was measured.")


def _itl_distribution(reader: RunReader) -> "tuple[metrics.Percentiles, pd.Series[float]] | None":
    """With an even sample of the ITLs, which are too many to cache."""
    itls = metrics.inter_token_latencies(reader)["ms"].sort_values()
    ranks = np.linspace(0, len(itls) - 1, min(len(itls), MAX_POINTS)).round().astype(int)
    spread = metrics.percentiles(itls)
    return (spread, itls.iloc[ranks]) if spread else None


def _limit_field(title: str, name: str, of_slo: float | None) -> float | None:
    text = st.query_params.get(name, "")
    limit = float(text) if re.fullmatch(r"\d{1,15}(\.\d+)?(e-\d+)?", text) else of_slo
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


def _good_by_itl(reader: RunReader, slos: tuple[Slo, ...]) -> int:
    itls = metrics.inter_token_latencies(reader)
    return good_requests(metrics.request_latencies(reader), slos, itls)


def _goodput(view: RequestsView, latencies: pd.DataFrame, limits: list[Slo]) -> None:
    duration_s = view.reader.duration_s() if view.live else current_summary(view).duration_s
    per_s = 1 / duration_s if duration_s else 0.0
    on_itl = [slo for slo in view.config.slos if slo.metric == "itl" and not view.live]
    good = (
        view.read(_good_by_itl, (*limits, *on_itl)) if on_itl else good_requests(latencies, limits)
    )
    completed = good_requests(latencies, ())
    ended = int(latencies["finish_reason"].notna().sum())
    readouts = [
        Readout(
            "Goodput",
            f"{format_number(good * per_s)} requests/s",
            "Requests that completed within every limit, over the run's duration.",
            detail="completed within every limit above",
        ),
        Readout(
            "Within the limits",
            format_percent(good / ended if ended else None),
            "Of the requests that have ended. A rejected or cancelled one meets no limit.",
            detail=f"{good:,} of {format_count(ended, 'ended request')}",
        ),
        Readout(
            "Request throughput",
            f"{format_number(completed * per_s)} requests/s",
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
