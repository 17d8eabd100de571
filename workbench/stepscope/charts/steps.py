"""KV cache, recurrent state, memory and step time, one above the other on a shared step axis."""

from typing import Any

import numpy as np
import pandas as pd

from stepscope.analysis.series import step_series
from stepscope.analysis.speculation import speculating_stretches
from stepscope.charts import style
from stepscope.charts.speculation import speculating_bands
from stepscope.charts.style import Spec
from stepscope.formatting import byte_unit, format_bytes
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RunSetup

HEIGHT = 500
MAX_MARKERS = 200
MIN_USE_TO_DRAW_CAPACITY = 0.1
MIN_SLOTS_FOR_AUTO_TICKS = 5  # with fewer, Plotly would put ticks between whole slots
MEASURES = (
    "kv_capacity_tokens",
    "kv_allocated_tokens",
    "kv_filled_tokens",
    "kv_cached_tokens",
    "state_slots_used",
    "memory_bytes",
    "step_ms",
    "prefill_step_ms",
    "decode_step_ms",
    "recomputed_tokens",
    "profiled",
)
# Bottom and top of each row. Plotly draws the step axis under the first.
THREE_ROWS = ((0.0, 0.27), (0.36, 0.53), (0.62, 1.0))
FOUR_ROWS = ((0.0, 0.2), (0.29, 0.42), (0.51, 0.64), (0.73, 1.0))
# For an axis whose labels have room, so that Plotly need not measure them at each redraw.
FIXED_LABELS: Spec = {"automargin": False, "tickangle": 0, "ticklabeloverflow": "allow"}
NO_TOOLTIP: Spec = {"hoverinfo": "skip", "hovertemplate": ""}


def step_figure(reader: RunReader, first: int, end: int) -> Spec:
    """The charts of the steps with first <= step < end."""
    run = reader.description()
    assert run and run.setup, "a run with steps has been set up"
    series = step_series(reader, MEASURES, first, end)
    spec = _steps_spec(series, run.setup)
    if run.config.get("auto_speculate"):
        bands = speculating_bands(speculating_stretches(reader, first, end))
        spec["layout"]["shapes"] += [band | {"y1": THREE_ROWS[0][1]} for band in bands]
    return spec


def _steps_spec(series: pd.DataFrame, setup: RunSetup) -> Spec:
    unit, unit_bytes = byte_unit(np.max(series["memory_bytes"].to_numpy(), initial=0))
    series = series.assign(
        memory=series["memory_bytes"] / unit_bytes,
        weights=setup.weight_bytes / unit_bytes,
        slots=setup.max_batch,
    )
    titles = _row_titles(setup, unit)
    layout = style.base_layout(
        HEIGHT,
        # Fixed, since Plotly draws legends and labels once more to see what room they need.
        margin={"l": 48, "r": 28, "t": 40, "b": 52, "autoexpand": False},
        hovermode="x unified",
        hoversubplots="axis",
        hoverdistance=-1,
        xaxis=_step_axis(series),
        shapes=_profiled_bands(series),
    )
    domains = THREE_ROWS if len(titles) == len(THREE_ROWS) else FOUR_ROWS
    for index, title in enumerate(titles.values()):
        layout |= _row_layout(_suffix(index), domains[index], title)
    if "state" in titles and setup.max_batch < MIN_SLOTS_FOR_AUTO_TICKS:
        layout[f"yaxis{_suffix(list(titles).index('state'))}"]["dtick"] = 1
    return {"data": _traces(series, unit, list(titles)), "layout": layout}


def _step_axis(series: pd.DataFrame) -> Spec:
    axis = style.step_axis(series["step"]) | FIXED_LABELS
    if (bucket := max(series["bucket_steps"], default=1)) > 1:
        axis["title"] = {"text": f"Step (the lowest and highest of every {bucket:,})"}
    return axis


def _row_titles(setup: RunSetup, unit: str) -> dict[str, str]:
    """Each row's title, from the bottom up."""
    summed = ", all ranks" if setup.rank_devices else ""
    titles = {"time": "<b>Step time</b>, ms", "memory": f"<b>Memory</b>, {unit}{summed}"}
    if per_slot := setup.state_bytes_per_slot:
        titles["state"] = f"<b>Recurrent state</b>, slots ({format_bytes(per_slot)} each)"
    if per_token := setup.kv_bytes_per_token:
        titles["cache"] = f"<b>KV cache</b>, tokens ({format_bytes(per_token)} each)"
    return titles


def _traces(series: pd.DataFrame, unit: str, rows: list[str]) -> list[Spec]:
    value = {"cache": "%{y:,} tokens", "memory": f"%{{y:.4~r}} {unit}", "time": "%{y:.3~r} ms"}
    value["state"] = "%{y:,} slots"
    steps = series["step"].to_numpy()

    def trace(row: str, column: str, name: str, colour: str, /, **options: Any) -> Spec | None:
        if row not in rows:
            return None
        values, suffix = series[column].to_numpy(), _suffix(rows.index(row))
        known = ~np.isnan(values)
        return {
            "name": name,
            "x": steps[known].tolist(),
            "y": values[known].round(4).tolist(),
            "yaxis": f"y{suffix}",
            "legend": f"legend{suffix}",
            "hovertemplate": value[row],
            # One point makes no line.
            "mode": "lines" if len(series) > 1 else "markers",
            "line": {"color": colour, "width": 2, "shape": "hvh"},
        } | options

    def area(colour: str, opacity: float, down_to: str = "tozeroy") -> Spec:
        return {"fill": down_to, "fillcolor": style.translucent(colour, opacity)}

    limit = {"line": {"color": style.GREY, "width": 1.5, "dash": "dot"}}
    empty = area(style.ALLOCATED, 0.3, down_to="tonexty")
    if len(series) > MAX_MARKERS:  # a dense line's own strokes would pass for waste
        empty = area(style.ALLOCATED, 0.6, down_to="tonexty")
        empty["line"] = {"width": 0, "shape": "hvh"}
    in_cache = series["kv_allocated_tokens"] + series["kv_cached_tokens"]
    cache_limit = limit | _out_of_scale(series["kv_capacity_tokens"], in_cache)
    slot_limit = limit | _out_of_scale(series["slots"], series["state_slots_used"])
    cached = {"visible": bool(series["kv_cached_tokens"].any())}
    decode = {
        "mode": "lines+markers" if len(series) <= MAX_MARKERS else "lines",
        "line": {"color": style.DECODE, "width": 1.5},
        "marker": {"size": 4},
    }
    size = 8 if series["prefill_step_ms"].count() <= MAX_MARKERS else 4
    diamonds = {"color": style.PREFILL, "size": size, "symbol": "diamond"}
    prefill = {"mode": "markers", "marker": diamonds}
    prefill_name = "prefill or recomputing" if series["recomputed_tokens"].any() else "prefill"
    # In either trace's gaps Plotly would quote a distant step. A hidden trace has both tooltips.
    hidden = {"mode": "none", "showlegend": False}
    traces = [
        trace("cache", "kv_filled_tokens", "filled", style.FILLED, **area(style.FILLED, 0.35)),
        trace("cache", "kv_allocated_tokens", "allocated", style.ALLOCATED, **empty),
        trace("cache", "kv_cached_tokens", "cached", style.CACHED, **cached),
        trace("cache", "kv_capacity_tokens", "capacity", style.GREY, **cache_limit),
        trace("state", "state_slots_used", "held", style.STATE, **area(style.STATE, 0.3)),
        trace("state", "slots", "capacity", style.GREY, **slot_limit),
        trace("memory", "memory", "measured", style.MEMORY, **area(style.MEMORY, 0.15)),
        trace("memory", "weights", "weights", style.GREY, **limit),
        trace("time", "decode_step_ms", "decode", style.DECODE, **decode, **NO_TOOLTIP),
        trace("time", "prefill_step_ms", prefill_name, style.PREFILL, **prefill, **NO_TOOLTIP),
        trace("time", "step_ms", "step time", style.DECODE, **hidden),
    ]
    return [each for each in traces if each]


def _out_of_scale(capacity: "pd.Series[float]", used: "pd.Series[float]") -> Spec:
    """A capacity that would flatten the use is only named, until its legend entry is clicked."""
    if used.max() < MIN_USE_TO_DRAW_CAPACITY * capacity.max():
        return {"name": f"capacity: {capacity.max():,.0f}", "visible": "legendonly"}
    return {}


def _suffix(index: int) -> str:
    """Plotly numbers its axes and legends "", "2", "3"."""
    return str(index + 1) if index else ""


def _row_layout(suffix: str, domain: tuple[float, float], title: str) -> Spec:
    return {
        f"yaxis{suffix}": {
            "domain": domain,
            "rangemode": "tozero",
            "fixedrange": True,
            "separatethousands": True,
            **FIXED_LABELS,
        },
        f"legend{suffix}": {
            **style.TEMPLATE["layout"]["legend"],
            "y": domain[1],
            "title": {"text": f"{title}  ", "font": {"size": 14}},
            "traceorder": "normal",
        },
    }


def _profiled_bands(series: pd.DataFrame) -> list[Spec]:
    steps, profiled = series["step"].to_numpy(), series["profiled"].to_numpy(int)
    edges = np.flatnonzero(np.diff(profiled, prepend=0, append=0)).reshape(-1, 2)
    stretches = [(steps[first], steps[end - 1]) for first, end in edges]
    return style.bands(stretches, "profiled", style.PROFILED)
