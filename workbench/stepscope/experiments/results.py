"""An experiment's results: as a table, against a varied setting, and as trade-offs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from stepscope.analysis.comparison.comparison import typical
from stepscope.analysis.figures import BLUE, GREY, PALETTE, base_figure, chart_text, translucent
from stepscope.analysis.results import HEADLINE_RESULTS, RESULTS, SPEED, Result
from stepscope.experiments.progress import Outcome, Progress

# Values that span this factor were most likely chosen by doubling.
_LOGARITHMIC_SPAN = 16


def typical_of(outcome: Outcome, result: Result) -> float | None:
    return typical(result.values(outcome.finished))


def outcomes_table(progress: Progress) -> list[list[str]]:
    """A header, then a row for each combination."""
    rows = (
        [
            outcome.combination.label,
            f"{len(outcome.finished)} of {outcome.repeats}" if outcome.repeats else "invalid",
            *(result.format(typical_of(outcome, result)) for result in HEADLINE_RESULTS),
        ]
        for outcome in progress.outcomes
    )
    return [["Combination", "Repeats", *(result.title for result in HEADLINE_RESULTS)], *rows]


def repeats_frame(progress: Progress) -> pd.DataFrame:
    """A row for each finished repeat: its varied settings and its whole summary."""
    return pd.DataFrame(
        {"run": run.id, "repeat": run.repeat, **outcome.combination.values, **(run.summary or {})}
        for outcome in progress.outcomes
        for run in outcome.finished
    )


def experiment_document(progress: Progress) -> dict[str, Any]:
    """What `stepscope sweep --json` prints."""
    return {
        "id": progress.experiment.id,
        "name": progress.title,
        "status": progress.state,
        "varied": progress.experiment.varied,
        "combinations": [
            {
                "values": outcome.combination.values,
                "error": outcome.error,
                "runs": [run.id for run in outcome.finished],
                "results": {result.key: typical_of(outcome, result) for result in RESULTS},
            }
            for outcome in progress.outcomes
        ],
    }


def best_trade_offs(points: Sequence[tuple[float, float]]) -> list[int]:
    """Of (latency, throughput) points, those that no other beats on one and matches on both."""
    best: list[int] = []
    for index in sorted(range(len(points)), key=lambda i: (points[i][0], -points[i][1])):
        if not best or points[index][1] > points[best[-1]][1] or points[index] == points[best[-1]]:
            best.append(index)
    return best


def trade_off_figure(progress: Progress, latency: Result) -> go.Figure:
    labels, points = [], []
    for outcome in progress.outcomes:
        x, y = typical_of(outcome, latency), typical_of(outcome, SPEED)
        if x is not None and y is not None:
            labels.append(chart_text(outcome.combination.label))
            points.append((x, y))
    best, widest = best_trade_offs(points), max((x for x, _ in points), default=0) or 1
    figure = base_figure(
        showlegend=True,
        xaxis={"title": latency.axis(0)[0], "rangemode": "tozero"},
        yaxis={"title": SPEED.title, "rangemode": "tozero"},
    )

    def add(name: str, chosen: Sequence[int], **style: Any) -> None:
        figure.add_scatter(
            name=name,
            x=[points[index][0] for index in chosen],
            y=[points[index][1] for index in chosen],
            text=[labels[index] for index in chosen],
            hovertemplate="%{text}<br>%{y:.4~r} tokens/s at %{x:.4~r} ms<extra></extra>",
            textposition=[_inwards(points[index][0] / widest) for index in chosen],
            cliponaxis=False,
            **style,
        )

    star = {"symbol": "star", "size": 14, "color": BLUE}
    add("Best trade-offs", best, mode="lines+markers+text", marker=star, line_dash="dot")
    beaten = [index for index in range(len(points)) if index not in best]
    add("Beaten on both", beaten, mode="markers", marker={"size": 9, "color": GREY})
    return figure


def _inwards(across: float) -> str:
    """A label near the chart's edge would be cut off."""
    return "top left" if across > 0.7 else "bottom right"


def setting_figure(progress: Progress, setting: str, result: Result) -> go.Figure:
    """Each repeat is a dot. A line joins the combinations that differ only in `setting`."""
    lines: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in progress.outcomes:
        others = [f"{k}={v}" for k, v in outcome.combination.values.items() if k != setting]
        lines[", ".join(others)].append(outcome)
    title, size = result.axis(max(result.values(progress.runs), default=0))
    places, axis = _setting_axis(progress.experiment.varied[setting])
    figure = base_figure(
        showlegend=len(lines) > 1,
        xaxis={"title": setting, **axis},
        yaxis={"title": title, "rangemode": "tozero"},
    )
    for number, (name, outcomes) in enumerate(lines.items()):
        colour = PALETTE[number % len(PALETTE)]
        repeats = sorted(
            (places[outcome.combination.values[setting]], values)
            for outcome in outcomes
            if (values := [value / size for value in result.values(outcome.finished)])
        )
        shared = {"name": chart_text(name), "legendgroup": str(number)}
        figure.add_scatter(
            x=[place for place, values in repeats for _ in values],
            y=[value for _, values in repeats for value in values],
            mode="markers",
            marker={"color": translucent(colour, 0.5), "size": 8},
            showlegend=False,
            **shared,
        )
        means = [typical(values) for _, values in repeats]
        figure.add_scatter(
            x=[place for place, _ in repeats], y=means, mode="lines", line_color=colour, **shared
        )
    return figure


def _setting_axis(values: Sequence[str]) -> tuple[dict[str, float], dict[str, Any]]:
    """Where each value lies: numbers at their size, anything else in the order given."""
    try:
        places = [float(value) for value in values]
        spread = min(places) > 0 and max(places) / min(places) >= _LOGARITHMIC_SPAN
    except ValueError:
        places, spread = [*range(len(values))], False
    ticks = {"tickvals": places, "ticktext": list(map(chart_text, values))}
    return dict(zip(values, places, strict=True)), {"type": "log" if spread else "linear", **ticks}
