"""The lengths of a workload's prompts and answers, for its preview."""

import numpy as np
import plotly.graph_objects as go

from stepscope.charts import style

HEIGHT = 170
MAX_BARS = 40
FEW_REQUESTS = 4  # below this, Plotly would put ticks at halves


def lengths_figure(subject: str, lengths: list[int], colour: str) -> go.Figure:
    """A histogram with its own scale: a trace's prompts can be a hundred times its answers."""
    width = max(lengths) // MAX_BARS + 1
    counts = np.bincount(np.array(lengths) // width)
    starts = np.arange(len(counts)) * width
    figure = style.base_figure(
        HEIGHT, margin={"t": 8}, xaxis_title=f"{subject} tokens", yaxis_title="Requests"
    )
    figure.add_bar(
        x=(starts + (width - 1) / 2).tolist(),
        y=counts.tolist(),
        customdata=np.stack([starts, starts + width - 1], axis=1).tolist(),
        marker_color=colour,
        hovertemplate="%{y:,} of %{customdata[0]:,} to %{customdata[1]:,} tokens<extra></extra>",
    )
    return figure.update_yaxes(dtick=1) if counts.max() < FEW_REQUESTS else figure
