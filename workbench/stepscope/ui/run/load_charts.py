"""The charts of a run over HTTP, by time, and what they lack."""

import streamlit as st

from stepscope.analysis.http.environment import has_timeline
from stepscope.analysis.http.server_metrics import server_metrics
from stepscope.charts.run.http import load_figure
from stepscope.charts.style import Spec
from stepscope.ui.run.view import RequestsView
from stepscope.ui.widgets.chart import chart

ABOUT_CHARTS = """\
- **At the client**: this run's requests that are **awaiting the first token**, and **streaming**.
- **At the server**, the **KV cache**, **preemptions** and **prefix hits** are from its /metrics,
  twice a second. They count its other clients too.
- **Throughput**: each answer's tokens are spread evenly from its first to its last.
"""
SERVER_FIGURES = {
    "running": "running requests",
    "waiting": "waiting requests",
    "kv_usage": "KV use",
    "preemptions": "preemptions",
    "prefix_hit_tokens": "prefix hits",
}


def load_charts(view: RequestsView) -> None:
    if not has_timeline(view.run, view.reader):
        return
    lacking = "" if view.live or view.run.kind == "imported" else _lacking(view)
    with st.container(key="chart-controls"):
        st.caption(f"{lacking}Drag to zoom; double-click to see all.", help=ABOUT_CHARTS)
    for key, figure in load_figures(view).items():
        chart(figure, key=key, fed=view.live)


def load_figures(view: RequestsView) -> dict[str, Spec]:
    return {f"load-{view.run.id}": view.read(load_figure)}


def _lacking(view: RequestsView) -> str:
    samples = view.read(server_metrics)
    if samples.empty:
        return (
            "The server has no /metrics that Stepscope knows. SGLang needs `--enable-metrics`, "
            "and llama.cpp `--metrics`. "
        )
    missing = [title for name, title in SERVER_FIGURES.items() if samples[name].isna().all()]
    return f"The server's /metrics lacks {', '.join(missing)}. " if missing else ""
