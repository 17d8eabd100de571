"""The rows of a run's charts: requests, memory, KV cache, recurrent state and step time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stepscope.analysis.memory.account import MemoryAccount, account_series
from stepscope.charts import style
from stepscope.charts.run.memory import CATEGORIES, account_sizes
from stepscope.charts.run.stack import Row, area, whole_ticks
from stepscope.charts.style import Spec
from stepscope.formatting import byte_unit, format_bytes
from stepscope_storage.run_file.rows import RunSetup

MAX_MARKERS = 200
MIN_USE_TO_DRAW_CAPACITY = 0.1
MEASURES = (
    *("kv_capacity_tokens", "kv_allocated_tokens", "kv_filled_tokens", "kv_cached_tokens"),
    *("state_slots_used", "memory_bytes", "recomputed_tokens", "profiled"),
    *("step_ms", "prefill_step_ms", "decode_step_ms"),
)
QUEUES = {"running": style.DECODE, "waiting": style.PREFILL, "paused": style.YELLOW}
NO_TOOLTIP: Spec = {"hoverinfo": "skip", "hovertemplate": ""}
_LIMIT: Spec = {"line": {"color": style.GREY, "width": 1.5, "dash": "dot"}}
# Those that never change go at the bottom of the stack, and give the others a level base.
_STEADY = ("Weights", "Drafter", "Everything else")


@dataclass(frozen=True)
class Points:
    """A run's series, and the axis along which it is drawn."""

    series: pd.DataFrame
    by_time: bool

    @property
    def shape(self) -> str:
        """A step is drawn around its number, or up to its time."""
        return "vh" if self.by_time else "hvh"

    def trace(self, y: ArrayLike, name: str, colour: str, tooltip: str, **options: Any) -> Spec:
        values = np.asarray(y, float)
        known = ~np.isnan(values)
        x = self.series["time_s" if self.by_time else "step"].to_numpy()
        return {
            "name": name,
            "x": x[known].round(6).tolist(),
            "y": values[known].round(4).tolist(),
            "hovertemplate": tooltip,
            # One point makes no line.
            "mode": "lines" if len(x) > 1 else "markers",
            "line": {"color": colour, "width": 2, "shape": self.shape},
        } | options


def requests(points: Points, preemptions: pd.DataFrame) -> Row:
    series = points.series
    traces = [
        points.trace(series[name], name, colour, "%{y:,}", **area(colour, 0.15))
        for name, colour in QUEUES.items()
        if name != "paused" or series[name].any()
    ]
    if len(preemptions):
        marker = {"color": style.RED, "size": 8, "symbol": "x"}
        marks = Points(preemptions, points.by_time)
        options = {"mode": "markers", "marker": marker, "cliponaxis": False, **NO_TOOLTIP}
        traces.append(marks.trace(preemptions["running"], "preemption", style.RED, "", **options))
    return Row("<b>Requests</b>", 105, traces, whole_ticks(series[list(QUEUES)].max(axis=None)))


def memory(points: Points, setup: RunSetup) -> Row:
    measured = points.series["memory_bytes"]
    unit, size = byte_unit(np.max(measured.to_numpy(), initial=0))
    tooltip = f"%{{y:.4~r}} {unit}"
    account = account_series(setup, points.series).clip(lower=0)
    layers = dict(zip(CATEGORIES, (account[name] for name in account), strict=True))
    present = [name for name, most in account_sizes(MemoryAccount(*account.max())).items() if most]
    traces = [
        points.trace(layers[name] / size, name[0].lower() + name[1:], style.GREY, tooltip)
        | {"stackgroup": "account", "fillcolor": CATEGORIES[name][0]}
        | {"line": {"width": 0, "shape": points.shape}}
        for name in sorted(present, key=lambda name: name not in _STEADY)
    ]
    total = points.trace(measured / size, "measured", style.GREY, tooltip, showlegend=False)
    total["line"]["width"] = 0.5  # a thicker one would hide a small cache
    summed = ", all ranks" if setup.rank_devices else ""
    return Row(f"<b>Memory</b>, {unit}{summed}", 105, [*traces, total])


def cache(points: Points, setup: RunSetup) -> Row | None:
    if not setup.kv_bytes_per_token:
        return None
    filled, allocated, cached, capacity = (
        points.series[f"kv_{name}_tokens"] for name in ("filled", "allocated", "cached", "capacity")
    )
    empty = area(style.ALLOCATED, 0.3, down_to="tonexty")
    if len(filled) > MAX_MARKERS:  # a dense line's own strokes would pass for waste
        empty = area(style.ALLOCATED, 0.6, down_to="tonexty")
        empty["line"] = {"width": 0, "shape": points.shape}
    unit = "tokens" if setup.tables == 1 else "token equivalents"
    tooltip, limit = f"%{{y:,}} {unit}", _capacity(capacity, allocated + cached)
    traces = [
        points.trace(filled, "filled", style.FILLED, tooltip, **area(style.FILLED, 0.35)),
        points.trace(allocated, "allocated", style.ALLOCATED, tooltip, **empty),
        points.trace(cached, "cached", style.CACHED, tooltip, visible=bool(cached.any())),
        points.trace(capacity, "capacity", style.GREY, tooltip) | limit,
    ]
    return Row(
        f"<b>KV cache</b>, {unit} ({format_bytes(setup.kv_bytes_per_token)} each)", 105, traces
    )


def state(points: Points, setup: RunSetup) -> Row | None:
    if not setup.state_bytes_per_slot:
        return None
    held, tooltip = points.series["state_slots_used"], "%{y:,} slots"
    slots = pd.Series(setup.max_batch, held.index)
    traces = [
        points.trace(held, "held", style.STATE, tooltip, **area(style.STATE, 0.3)),
        points.trace(slots, "capacity", style.GREY, tooltip) | _capacity(slots, held),
    ]
    title = f"<b>Recurrent state</b>, slots ({format_bytes(setup.state_bytes_per_slot)} each)"
    return Row(title, 60, traces, whole_ticks(setup.max_batch))


def step_time(points: Points) -> Row:
    series = points.series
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
    hidden: Spec = {"mode": "none", "showlegend": False, "customdata": series["step"].tolist()}
    # A bucket's rows carry the number of its slowest step, and not all of them its time.
    names_step = points.by_time and series["bucket_steps"].eq(1).all()
    tooltip = "%{y:.3~r} ms (step %{customdata:,})" if names_step else "%{y:.3~r} ms"
    traces = [
        points.trace(series["decode_step_ms"], "decode", style.DECODE, "") | decode | NO_TOOLTIP,
        points.trace(series["prefill_step_ms"], prefill_name, style.PREFILL, "")
        | prefill
        | NO_TOOLTIP,
        points.trace(series["step_ms"], "step time", style.DECODE, tooltip, **hidden),
    ]
    return Row("<b>Step time</b>, ms", 105, traces)


def _capacity(capacity: "pd.Series[Any]", used: "pd.Series[Any]") -> Spec:
    """A capacity that would flatten the use is only named, until its legend entry is clicked."""
    if used.max() < MIN_USE_TO_DRAW_CAPACITY * capacity.max():
        return _LIMIT | {"name": f"capacity: {capacity.max():,.0f}", "visible": "legendonly"}
    return _LIMIT
