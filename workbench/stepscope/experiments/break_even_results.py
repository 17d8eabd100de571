"""Speed-up curves as a table, a chart and JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import plotly.graph_objects as go

from stepscope.analysis.comparison.ratio import CONFIDENCE, Verdict
from stepscope.analysis.comparison.wording import ratio_text
from stepscope.analysis.figures import GREY, PALETTE, base_figure, chart_text
from stepscope.analysis.units import MISSING, format_number
from stepscope.experiments.break_even import Curve

_PAYS: dict[Verdict, str] = {
    "faster": "yes",
    "slower": "no, slower",
    "same": "no, the same",
    "unknown": "cannot tell",
}


def speed_up_table(curve: Curve) -> list[list[str]]:
    """A header, then a row for each concurrency."""
    header = ["Concurrency", "Plain tokens/s", "Speculating", "Tokens per step"]
    rows = (
        [
            f"{level.concurrency:,}",
            *map(format_number, (level.plain, level.speculating, level.tokens_per_step)),
            ratio_text(level.speed_up) if level.speed_up else MISSING,
            _PAYS[level.verdict],
        ]
        for level in curve.levels
    )
    return [[*header, f"Speed-up ({CONFIDENCE:.0%} interval)", "Pays"], *rows]


def curve_document(curve: Curve) -> dict[str, Any]:
    return {
        "label": curve.label,
        "sentence": curve.sentence,
        "break_even": curve.break_even,
        "levels": [asdict(level) | {"verdict": level.verdict} for level in curve.levels],
    }


def speed_up_figure(curves: Sequence[Curve]) -> go.Figure:
    ticks = sorted({level.concurrency for curve in curves for level in curve.levels})
    figure = base_figure(
        300,
        showlegend=len(curves) > 1,
        xaxis={"title": "Concurrency", "type": "log", "tickvals": ticks},
        yaxis={"title": "Net speed-up", "ticksuffix": "×", "rangemode": "tozero"},
    )
    for number, curve in enumerate(curves):
        known = {level.concurrency: level.speed_up for level in curve.levels if level.speed_up}
        ratios = known.values()
        bounds = [(ratio.value, *(ratio.interval or [ratio.value] * 2)) for ratio in ratios]
        figure.add_scatter(
            name=chart_text(curve.label),
            x=list(known),
            y=[ratio.value for ratio in ratios],
            error_y={
                "array": [high - value for value, _, high in bounds],
                "arrayminus": [value - low for value, low, _ in bounds],
            },
            text=list(map(ratio_text, ratios)),
            mode="lines+markers",
            line_color=PALETTE[number % len(PALETTE)],
            hovertemplate="%{text} at concurrency %{x}",
        )
    figure.add_hline(
        1,
        line={"color": GREY, "width": 1.5, "dash": "dot"},
        label={"text": "plain decoding", "textposition": "start", "yanchor": "top"},
    )
    return figure
