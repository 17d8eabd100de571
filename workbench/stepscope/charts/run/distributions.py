"""Distributions over requests: of a latency in a run, and of lengths in a workload."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import NDArray

from stepscope.charts import style

MAX_POINTS = 400
MAX_BARS = 40
FEW_REQUESTS = 4  # below this, Plotly would put ticks at halves


def plotted_ranks(count: int) -> NDArray[np.int_]:
    """An even sample of sorted values, with the lowest and the highest."""
    return np.unique(np.linspace(0, count - 1, MAX_POINTS).round().astype(int))


def cdf_figure(
    values: "pd.Series[float]", colour: str, limit: float | None, counted: str = "Requests"
) -> go.Figure:
    """The fraction of the values that took at most each time. `values` and `limit` are in ms."""
    unit, unit_ms = ("s", 1000) if values.max() >= 2000 else ("ms", 1)
    ordered = np.sort(values) / unit_ms
    ranks = plotted_ranks(len(ordered))
    figure = style.base_figure(
        220,
        margin={"t": 8},
        xaxis={"title": {"text": unit}, "rangemode": "tozero"},
        yaxis={"title": {"text": f"{counted} within"}, "tickformat": ".0%", "range": [0, 1.04]},
    )
    figure.add_scatter(
        x=[ordered[0], *ordered[ranks], 1.08 * ordered[-1]],
        y=[0, *(ranks + 1) / len(ordered), 1],
        mode="lines",
        line={"color": colour, "shape": "hv"},
        fill="tozeroy",
        fillcolor=style.translucent(colour, 0.15),
        hovertemplate=f"%{{y:.0%}} within %{{x:,.3~r}} {unit}<extra></extra>",
    )
    if limit is not None:
        figure.add_vline(limit / unit_ms, line={"color": style.RED, "dash": "dash", "width": 1.5})
    return figure


def lengths_figure(subject: str, lengths: list[int], colour: str) -> go.Figure:
    """A histogram with its own scale: a trace's prompts can be a hundred times its answers."""
    width = max(lengths) // MAX_BARS + 1
    counts = np.bincount(np.array(lengths) // width)
    starts = np.arange(len(counts)) * width
    figure = style.base_figure(
        170, margin={"t": 8}, xaxis_title=f"{subject} tokens", yaxis_title="Requests"
    )
    figure.add_bar(
        x=(starts + (width - 1) / 2).tolist(),
        y=counts.tolist(),
        customdata=np.stack([starts, starts + width - 1], axis=1).tolist(),
        marker_color=colour,
        hovertemplate="%{y:,} of %{customdata[0]:,} to %{customdata[1]:,} tokens<extra></extra>",
    )
    return figure.update_yaxes(dtick=1) if counts.max() < FEW_REQUESTS else figure
