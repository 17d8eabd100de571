"""A comparison's figures. A side has the same colour in all of them."""

import textwrap
from collections.abc import Sequence
from typing import Any, Literal

import plotly.graph_objects as go

from stepscope.analysis.comparison.comparison import Comparison
from stepscope.analysis.comparison.labels import shortened
from stepscope.analysis.comparison.ratio import CONFIDENCE, SAME_WITHIN
from stepscope.analysis.comparison.sides import Side
from stepscope.analysis.comparison.wording import ratio_text
from stepscope.analysis.http.summary import LOST
from stepscope.analysis.latency.metrics import request_latencies
from stepscope.analysis.latency.tails import Tail
from stepscope.analysis.memory.account import fullest_step
from stepscope.analysis.memory.block_map import block_map_at
from stepscope.analysis.memory.by_layer import cache_by_layer
from stepscope.analysis.memory.state_slots import slot_owners
from stepscope.analysis.results import SPEED, Result
from stepscope.analysis.series import step_series
from stepscope.cache_costs import describe_group
from stepscope.charts.run.block_map import block_map_figure
from stepscope.charts.run.distributions import plotted_ranks
from stepscope.charts.run.memory import slots_figure
from stepscope.charts.style import GREY, PALETTE, base_figure, chart_text, step_axis, translucent
from stepscope.formatting import format_bytes, format_count
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

DOTS_KEY = (
    f"A dot is a repeat. The bar is the {CONFIDENCE:.0%} interval of a side's ratio to the first, "
    f"whose mean is the dotted line. The grey band is ±{SAME_WITHIN:.0%}."
)
BLOCKS_KEY = (
    "A cell is a block, or a static slot. Each request has a colour: solid where filled, pale "
    "where allocated but empty. Violet is shared, teal is cached and grey is free. A model "
    "without attention shows its slots of recurrent state."
)
_KV = Result("kv_allocated_tokens", "KV allocated", "bytes", "Held by requests, filled or not.")
_STATE = Result(
    "state_slots_used", "State slots held", "", "A request's recurrent state takes one."
)
_CURVES = (
    Result("step_ms", "Step time", "ms", "The wall time from one step's tokens to the next's."),
    _KV,
    _STATE,
    Result("running", "Requests running", "", "Those in the batch, and not paused."),
    Result("memory_bytes", "Memory", "bytes", "Measured on the GPU; on a CPU, the process's."),
)
CurveAxis = Literal["step", "time_s"]
LINE_CHARS = 28  # what a phone has room for, beside a legend's symbol or a row of dots
_LINE_HEIGHT = 19
_MAX_LEGEND_HEIGHT = 400


def dots_figure(comparison: Comparison, result: Result) -> go.Figure:
    measured = comparison.measurements[result]
    largest = max(max(each.values, default=0) for each in measured)
    title, size = result.axis(largest)
    labels = chart_labels([side.label for side in comparison.sides])
    rows = {"tickvals": [*range(len(labels))], "ticktext": labels, "showgrid": False}
    figure = base_figure(
        height=70 + max(52, *map(_text_height, labels)) * len(labels),
        showlegend=False,
        margin={"t": 4},
        xaxis={"title": title},
        yaxis={**rows, "range": [len(labels) - 0.5, -0.7], "fixedrange": True},
    )
    baseline = (measured[0].typical or 0) / size
    farthest = 3 * largest / size  # a longer bar would squeeze the dots into one
    for row, (each, colour) in enumerate(zip(measured, PALETTE, strict=False)):
        if ratio := each.ratio:
            figure.add_scatter(
                x=[min(baseline * bound, farthest) for bound in ratio.interval or ()],
                y=[row, row],
                mode="lines",
                line={"color": translucent(colour, 0.3), "width": 14},
                hoverinfo="skip",
            )
            words = {"text": ratio_text(ratio), "showarrow": False, "yshift": 18}
            figure.add_annotation(x=baseline * ratio.value, y=row, **words)
        figure.add_scatter(
            x=[value / size for value in each.values],
            y=[row] * len(each.values),
            mode="markers",
            marker={"color": colour, "size": 9, "opacity": 0.8},
            hovertext=list(map(result.format, each.values)),
            hoverinfo="text",
        )
    figure.add_vline(baseline, line={"color": GREY, "dash": "dot", "width": 1})
    if result is SPEED:
        band = baseline * (1 - SAME_WITHIN), baseline * (1 + SAME_WITHIN)
        figure.add_vrect(*band, fillcolor=translucent(GREY, 0.15), line_width=0, layer="below")
    return figure


def curves_of(sides: Sequence[Side]) -> list[Result]:
    return [curve for curve in _CURVES if any(_has(side.first, curve) for side in sides)]


def _has(run: RunInfo, curve: Result) -> bool:
    if run.setup is None:
        return False
    sizes = {_KV: run.setup.kv_bytes_per_token, _STATE: run.setup.state_bytes_per_slot}
    return bool(sizes.get(curve, True))


def curve_figures(store: Store, sides: Sequence[Side], axis: CurveAxis) -> list[go.Figure]:
    """A figure for each of `curves_of`, with a line for the first run of each side that has it.

    Of several replicas, the line is the first one's.
    """
    if not curves_of(sides):
        return []
    measures = [curve.key for curve in _CURVES]
    readers = [store.reader(side.first.id) for side in sides]
    series = [step_series(each, measures, end=each.engine_steps(0).stop) for each in readers]
    for side, each in zip(sides, series, strict=True):  # a token's cost differs from model to model
        each[_KV.key] *= side.first.setup.kv_bytes_per_token if side.first.setup else 0
    steps = [step for each in series for step in each["step"]]
    names = chart_labels([side.label for side in sides])
    names = [
        name + " (one replica)" * bool(reader.replicas())
        for name, reader in zip(names, readers, strict=True)
    ]
    figures = []
    for curve in curves_of(sides):
        title, size = curve.axis(max(max(each[curve.key], default=0) for each in series))
        figure = figure_with_legend(
            240,
            names,
            showlegend=len(sides) > 1 or bool(readers[0].replicas()),
            hovermode="x unified",
            xaxis=step_axis(steps) if axis == "step" else {"title": "Time (s)"},
            yaxis={"title": title, "rangemode": "tozero"},
        )
        for side, name, each, colour in zip(sides, names, series, PALETTE, strict=False):
            if not _has(side.first, curve):
                continue
            figure.add_scatter(
                x=each[axis],
                y=each[curve.key] / size,
                name=name,
                mode="lines" if len(each) > 1 else "markers",
                line={"color": colour, "width": 1.5},
            )
        figures.append(figure)
    return figures


def latency_figures(store: Store, sides: Sequence[Side]) -> list[go.Figure]:
    """Each latency's distribution in each side's first run. Failed requests keep it below 100%."""
    tables = [request_latencies(store.reader(side.first.id)) for side in sides]
    names, figures = chart_labels([side.label for side in sides]), []
    for metric in ("ttft", "tpot", "e2e"):
        figure = figure_with_legend(
            240,
            names,
            showlegend=True,
            xaxis={"title": f"{metric.upper()} (ms)", "rangemode": "tozero"},
            yaxis={"title": "Requests within", "tickformat": ".0%", "range": [0, 1.04]},
        )
        for name, table, colour in zip(names, tables, PALETTE, strict=False):
            known, lost = Tail.of(metric, table, table["finish_reason"].isin(LOST))
            if len(known):
                ranks = plotted_ranks(len(known))
                figure.add_scatter(
                    x=[known[0], *known[ranks]],
                    y=[0, *(ranks + 1) / (len(known) + lost)],
                    name=name,
                    mode="lines",
                    line={"color": colour, "width": 1.5, "shape": "hv"},
                )
        if figure.data:
            figures.append(figure)
    return figures


def block_map_of(store: Store, run: RunInfo, step: int | None) -> tuple[str, go.Figure] | None:
    """A caption and the map at `step`, by default the first at which most was filled."""
    reader = store.reader(run.id)
    if run.setup is None or not (count := reader.step_count()):
        return None
    row = reader.step(fullest_step(reader) if step is None else min(step, count - 1))
    if row is None:
        return None
    state = f"{row.state_slots_used:,} of {format_count(run.setup.max_batch, 'state slot')} held"
    if not run.setup.kv_bytes_per_token:
        figure = go.Figure(slots_figure(slot_owners(reader, run.setup, row.step)))
        return f"Step {row.step:,}: no KV cache; {state}.", figure.update_layout(margin_t=4)
    allocated, filled, capacity = (
        format_bytes(tokens * run.setup.kv_bytes_per_token)
        for tokens in (row.kv_allocated_tokens, row.kv_filled_tokens, row.kv_capacity_tokens)
    )
    caption = f"Step {row.step:,}: {filled} filled, {allocated} allocated, of {capacity}"
    caption += f"; {state}." if run.setup.state_bytes_per_slot else "."
    if len(run.setup.cache_groups) > 1 and (by_layer := cache_by_layer(reader, row.step)):
        caption += "".join(
            f" {describe_group(cost.group)}: {format_bytes(cost.held_bytes)}."
            for cost in by_layer.groups
        )
    figure = block_map_figure(block_map_at(reader, run.setup, row), run.setup.cache_groups)
    # Half a page has no room for the legend or the cells' labels.
    figure.update_traces(visible=False, selector={"mode": "text"})
    return caption, figure.update_layout(showlegend=False, margin_t=4)


def chart_labels(labels: Sequence[str]) -> list[str]:
    """Escaped, and cut to what tells them apart. One or two have room for several lines."""
    if len(labels) > 2:
        return list(map(chart_text, shortened(labels, LINE_CHARS)))
    wrapper = textwrap.TextWrapper(LINE_CHARS, drop_whitespace=False)
    wrapped = map(wrapper.wrap, shortened(labels, 3 * LINE_CHARS))
    return ["<br>".join(map(chart_text, lines)) for lines in wrapped]


def figure_with_legend(height: int, names: Sequence[str], **layout: Any) -> go.Figure:
    """A figure with room above `height` for a legend of `names`, even at one to a row."""
    room = min(sum(map(_text_height, names)), _MAX_LEGEND_HEIGHT) if layout["showlegend"] else 0
    legend = {"maxheight": room + _LINE_HEIGHT, "tracegroupgap": 0}
    return base_figure(height + room, legend=legend, **layout)


def _text_height(label: str) -> int:
    return _LINE_HEIGHT * (label.count("<br>") + 1)
