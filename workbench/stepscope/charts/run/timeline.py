"""A run over time: its requests' phases and its throughput."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from stepscope.analysis.latency.timeline import Phase, PhaseName
from stepscope.charts import style
from stepscope.charts.style import base_figure, translucent

PHASE_COLOURS: dict[PhaseName, str] = {
    "queued": translucent(style.GREY, 0.45),
    "prefill": style.PREFILL,
    "decode": style.DECODE,
    "paused": style.YELLOW,
    "evicted": style.RED,
    "recompute": style.VIOLET,
}
RATES = {
    "output_tokens": ("output", style.DECODE),
    "prefill_tokens": ("prefill", style.PREFILL),
    "recomputed_tokens": ("recomputed", style.VIOLET),
}
_CLOCK = {"title": {"text": "Seconds into the run"}, "rangemode": "nonnegative"}
_MAX_GAPPED_ROWS = 120


def timeline_figure(phases: Sequence[Phase]) -> go.Figure:
    return phase_bars(pd.DataFrame(phases, columns=Phase._fields), PHASE_COLOURS)


def phase_bars(frame: pd.DataFrame, colours: Mapping[Any, str]) -> go.Figure:
    """From request, name, start_s and end_s: a row for each request, which is a point's y."""
    rows = frame["request"].nunique()
    figure = base_figure(
        min(max(24 * rows, 60), 480) + 90,
        barmode="overlay",
        hovermode="closest",
        showlegend=True,
        legend={"traceorder": "normal"},
        xaxis=_CLOCK,
        yaxis={
            "title": {"text": "Request"},
            "autorange": "reversed",
            "showgrid": False,
            "tickformat": ",d",
            "dtick": 1 if rows <= 24 else None,
        },
    )
    for name, colour in colours.items():
        if not (bars := frame[frame["name"] == name]).empty:
            seconds = (bars["end_s"] - bars["start_s"]).to_numpy()
            # Among many rows a bar is thinner than a pixel, and only its outline keeps it in sight.
            crowded = rows > _MAX_GAPPED_ROWS
            figure.add_bar(
                name=name,
                orientation="h",
                y=bars["request"].to_numpy(),
                base=bars["start_s"].to_numpy(),
                x=seconds,
                width=1 if crowded else 0.72,
                marker={"color": colour, "line": {"color": colour, "width": 0.3 * crowded}},
                customdata=1000 * seconds,
                hovertemplate=f"Request %{{y}}: {name}, %{{customdata:,.3~r}} ms<extra></extra>",
            )
    return figure


def throughput_figure(rates: pd.DataFrame) -> go.Figure:
    figure = base_figure(
        260,
        hovermode="x unified",
        showlegend=True,
        legend={"traceorder": "normal"},
        xaxis=_CLOCK,
        yaxis={"title": {"text": "Tokens a second"}, "rangemode": "tozero", "fixedrange": True},
    )
    edges = np.append(rates["start_s"], rates["end_s"].iloc[-1])
    for column, (name, colour) in RATES.items():
        if rates[column].any():
            figure.add_scatter(
                name=name,
                x=edges,
                y=np.append(rates[column], rates[column].iloc[-1]),
                mode="lines",
                line={"color": colour, "shape": "hv"},
                fill="tozeroy" if name == "output" else None,
                fillcolor=translucent(colour, 0.2),
                hovertemplate="%{y:,.3~r}",
            )
    return figure
