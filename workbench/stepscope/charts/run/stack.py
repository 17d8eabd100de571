"""Charts one above the other on a shared x axis, each under its own legend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stepscope.charts import style
from stepscope.charts.style import Spec

LEGEND_HEIGHT, ROW_GAP = 30, 6
MARGIN = {"l": 52, "r": 28, "t": LEGEND_HEIGHT, "b": 48}
# For an axis whose labels have room, so that Plotly need not measure them at each redraw.
FIXED_LABELS: Spec = {"automargin": False, "tickangle": 0, "ticklabeloverflow": "allow"}
MIN_COUNT_FOR_AUTO_TICKS = 5  # with fewer, Plotly would put ticks between whole numbers


@dataclass(frozen=True)
class Row:
    title: str
    height: int
    traces: list[Spec]
    axis: Spec = field(default_factory=dict)


def stacked(rows: Sequence[Row], x_axis: Spec) -> Spec:
    """`rows` from the top down, each under its legend. Plotly draws the x axis under the last."""
    gap = LEGEND_HEIGHT + ROW_GAP
    plot_height = sum(row.height + gap for row in rows) - gap
    layout = style.base_layout(
        plot_height + MARGIN["t"] + MARGIN["b"],
        # Fixed, since Plotly draws legends and labels once more to see what room they need.
        margin=MARGIN | {"autoexpand": False},
        showlegend=True,  # it holds a row's title, so even a lone trace needs it
        hovermode="x unified",
        hoversubplots="axis",
        hoverdistance=-1,
        xaxis=x_axis,
        meta={"rows": len(rows), "legend_height": LEGEND_HEIGHT},
    )
    data: list[Spec] = []
    bottom = 0
    for index, row in enumerate(reversed(rows)):
        suffix = str(index + 1) if index else ""  # Plotly counts "", "2", "3"
        domain = bottom / plot_height, (bottom + row.height) / plot_height
        layout |= _row_layout(row, suffix, domain)
        placed = {"yaxis": f"y{suffix}", "legend": f"legend{suffix}"}
        data = [trace | placed for trace in row.traces] + data
        bottom += row.height + gap
    return {"data": data, "layout": layout}


def _row_layout(row: Row, suffix: str, domain: tuple[float, float]) -> Spec:
    return {
        f"yaxis{suffix}": {
            "domain": domain,
            "rangemode": "tozero",
            "fixedrange": True,
            "separatethousands": True,
            **FIXED_LABELS,
            **row.axis,
        },
        f"legend{suffix}": {
            **style.TEMPLATE["layout"]["legend"],
            "y": domain[1],
            "title": {"text": f"{row.title}  ", "font": {"size": 14}},
            "traceorder": "normal",
        },
    }


def area(colour: str, opacity: float, down_to: str = "tozeroy") -> Spec:
    return {"fill": down_to, "fillcolor": style.translucent(colour, opacity)}


def whole_ticks(most: Any) -> Spec:
    return {"dtick": 1} if most < MIN_COUNT_FOR_AUTO_TICKS else {}
