"""The run's charts, by step or by time. Zooming fetches detail, and a click chooses a step."""

import math

import streamlit as st

from stepscope.analysis.series import step_at
from stepscope.charts.steps import step_figure
from stepscope.charts.style import Spec
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.address import choose
from stepscope.ui.widgets.bindings import axis_switch
from stepscope.ui.widgets.chart import chart, zoomed_range

ABOUT_CHARTS = """\
- **Requests**: **running** in the batch, **waiting** in the queue, or **paused** for a block.
  A **preemption** takes a request's blocks, and sends it back to the queue.
- **Memory**: measured on the GPU; on a CPU, the whole process's. The Memory tab has each part.
- **Capacity**: tokens that the cache can hold. **Allocated**: held by requests.
  **Filled**: of those, really written. **Cached**: kept for reuse, held by no request.
  Where layers keep unlike caches, a **token equivalent** is the bytes of one token in all of them.
- **Recurrent state**: a slot of fixed size for each running or paused request.
- **Step time**: wall time of a step. **Prefill** steps read prompt tokens; **decode** steps do not.
"""


def step_charts(view: RunView) -> bool:
    """Returns whether they are by time."""
    with st.container(horizontal=True, vertical_alignment="center", key="chart-controls"):
        hint = "Click a step to inspect it. Drag to zoom; double-click to see all."
        st.caption(hint, help=ABOUT_CHARTS)
        by_time = axis_switch("steps" if view.one_prompt else "time")
    key = charts_key(view, by_time)
    figure = zoomed_step_figure(view, by_time, zoomed_range(key))
    click = chart(figure, key=key, clicks=True, zooms=True, marks_step=True, fed=view.live)
    if click and click.data is not None:
        choose("step", int(click.data))
        st.rerun()
    return by_time


def charts_key(view: RunView, by_time: bool) -> str:
    return f"{'time' if by_time else 'steps'}-{view.run.id}"


def zoomed_step_figure(view: RunView, by_time: bool, zoom: tuple[float, float] | None) -> Spec:
    first, last = 0, view.steps
    if zoom and by_time:
        first, last = step_at(view.reader, zoom[0]) - 1, step_at(view.reader, zoom[1])
    elif zoom:
        first, last = math.floor(zoom[0]), math.ceil(zoom[1])
    return view.read(step_figure, first, min(last + 1, view.steps), by_time, not view.one_prompt)
