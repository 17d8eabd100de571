"""A profiler trace's charts: step time by kind of work, and memory."""

from collections.abc import Sequence

import plotly.graph_objects as go

from stepscope.analysis.traces.headline import kind_label
from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.records import MemoryCurve, Step, TraceSummary
from stepscope.charts import style
from stepscope.charts.style import base_figure, chart_text, translucent
from stepscope.formatting import byte_unit, format_bytes

KIND_COLOURS = {
    Kind.MATRIX: style.BLUE,
    Kind.ATTENTION: style.ORANGE,
    Kind.RECURRENT: style.STATE,
    Kind.EXPERTS: translucent(style.BLUE, 0.5),
    Kind.CACHE: style.TEAL,
    Kind.SAMPLING: style.PINK,
    Kind.COMMUNICATION: style.GREEN,
    Kind.PIPELINE_WAIT: translucent(style.GREEN, 0.4),
    Kind.COPIES: style.YELLOW,
    Kind.OTHER: style.VIOLET,
    Kind.IDLE: translucent(style.GREY, 0.35),
}
MAX_BARS = 200


def steps_figure(trace: TraceSummary, chosen: Step | None) -> go.Figure:
    first = max(0, trace.steps.index(chosen) - MAX_BARS // 2) if chosen else 0
    steps = trace.steps[first : first + MAX_BARS]
    shown = "" if len(steps) == len(trace.steps) else f" ({len(steps)} of {len(trace.steps):,})"
    figure = _stacked(xaxis={"title": f"Step{shown}", "type": "category"}, yaxis_title="ms")
    for kind in trace.kinds_us:
        figure.add_bar(
            x=[step.number for step in steps],
            y=[step.kinds_us[kind] / 1000 for step in steps],
            name=kind_label(kind, trace.on_gpu),
            marker_color=KIND_COLOURS[kind],
            marker_opacity=[1 if chosen in (None, step) else 0.4 for step in steps],
            hovertemplate="step %{x}: %{y:.3f} ms",
        )
    return figure


def mean_steps_figure(first: TraceSummary, second: TraceSummary) -> go.Figure:
    figure = _stacked(height=200, xaxis_title="ms in the mean step", yaxis_autorange="reversed")
    means = [first.kinds_us, second.kinds_us]
    for kind in Kind:
        if any(kind in mean for mean in means):
            figure.add_bar(
                y=["First", "Second"],
                x=[mean.get(kind, 0) / 1000 for mean in means],
                orientation="h",
                name=kind_label(kind, first.on_gpu or second.on_gpu),
                marker_color=KIND_COLOURS[kind],
                hovertemplate="%{x:.3f} ms",
            )
    return figure


def memory_figure(curve: MemoryCurve, steps: Sequence[Step], chosen: Step | None) -> go.Figure:
    def ms(time_us: float) -> float:
        return (time_us - steps[0].start_us) / 1000

    # Drawn from zero, a step's own allocations would vanish beside the weights.
    floor = max(0, min(curve.allocated_bytes))
    unit, size = byte_unit(curve.peak_bytes - floor)
    y_title = f"{unit} above {format_bytes(floor)}" if floor else unit
    figure = base_figure(
        height=280, xaxis_title="ms from the first step", yaxis_title=y_title, showlegend=True
    )
    for name, values, colour in [
        ("allocated", curve.allocated_bytes, style.MEMORY),
        ("reserved", curve.reserved_bytes, style.GREY),
    ]:
        if any(values):
            figure.add_scatter(
                x=[ms(time) for time in curve.time_us],
                y=[(value - floor) / size for value in values],
                name=chart_text(f"{curve.device} {name}"),
                mode="lines",
                line={"shape": "hv", "color": colour, "width": 1.5},
                # Far above the allocations, it would flatten them.
                visible=True if name == "allocated" else "legendonly",
            )
    if chosen:
        shade = translucent(style.PROFILED, 0.12)
        figure.add_vrect(ms(chosen.start_us), ms(chosen.end_us), fillcolor=shade, line_width=0)
    return figure


def _stacked(height: int = 320, **layout: object) -> go.Figure:
    return base_figure(
        height, barmode="stack", showlegend=True, legend_traceorder="normal", **layout
    )
