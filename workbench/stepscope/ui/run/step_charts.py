"""The run's charts on their step axis. Zooming fetches detail, and a click chooses a step."""

import streamlit as st

from stepscope.charts.steps import step_figure
from stepscope.charts.style import Spec
from stepscope.ui.run.scrubber import show_step
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.chart import chart, zoomed_range

ABOUT_CHARTS = """\
- **Capacity**: tokens that the cache can hold. **Allocated**: held by requests.
  **Filled**: of those, really written. **Cached**: kept for reuse, held by no request.
- **Recurrent state**: a slot of fixed size for each running or paused request.
- **Memory**: measured on the GPU; on a CPU, the whole process's.
- **Step time**: wall time of a step. **Prefill** steps read prompt tokens; **decode** steps do not.
"""


def step_charts(view: RunView) -> None:
    key = charts_key(view)
    figure = zoomed_step_figure(view, zoomed_range(key))
    if click := chart(figure, key=key, clicks=True, zooms=True, marks_step=True, fed=view.live):
        show_step(int(click.x))
        st.session_state["tab"] = "Step"
        st.rerun()
    hint = "Click a step to inspect it. Drag to zoom; double-click to see all."
    st.caption(hint, help=ABOUT_CHARTS)


def charts_key(view: RunView) -> str:
    return f"steps-{view.run.id}"


def zoomed_step_figure(view: RunView, zoom: tuple[int, int] | None) -> Spec:
    first, last = zoom or (0, view.steps)
    return view.read(step_figure, first, min(last + 1, view.steps))
