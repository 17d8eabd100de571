"""The training loss of Medusa heads."""

from collections.abc import Sequence

import plotly.graph_objects as go

from stepscope.charts.style import base_figure


def loss_figure(losses: Sequence[Sequence[float]], epochs: int) -> go.Figure:
    """A line for each head. A row of `losses` is the epoch, then each head's loss."""
    progress, *heads = zip(*losses, strict=True)
    figure = base_figure(
        xaxis={"title": "Epoch", "range": [0, epochs]},
        yaxis={"title": "Cross-entropy (nats)"},
        hovermode="x unified",
        showlegend=True,
    )
    for head, loss in enumerate(heads):
        figure.add_scatter(
            x=progress, y=loss, mode="lines", name=f"Head {head}", yhoverformat=".2f"
        )
    return figure
