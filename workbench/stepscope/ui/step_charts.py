"""The run's charts on their step axis. Zooming fetches detail, and a click chooses a step."""

import math

import streamlit as st

from stepscope.analysis.step_figure import step_figure
from stepscope.ui.chart import chart, zoomed_range
from stepscope.ui.run_view import RunView
from stepscope.ui.scrubber import show_step

EXPLANATION = """\
- **Capacity**: tokens that the cache can hold. **Allocated**: held by requests.
  **Filled**: of those, really written. **Cached**: kept for reuse, held by no request.
- **Recurrent state**: a slot of fixed size for each running or paused request.
- **Memory**: measured on the GPU; on a CPU, the whole process's.
- **Step time**: wall time of a step. **Prefill** steps read prompt tokens; **decode** steps do not.
"""


def step_charts(view: RunView) -> None:
    key = f"steps-{view.run.id}"
    left, right = zoomed_range(key) or (0, view.steps)
    figure = view.read(step_figure, math.floor(left), min(math.ceil(right) + 1, view.steps))
    if click := chart(figure.spec, key=key, clicks=True, zooms=True, marks_step=True):
        show_step(int(click.x))
        st.session_state["tab"] = "Step"
        st.rerun()
    hint = "Click a step to inspect it. Drag to zoom; double-click to see all."
    if figure.bucket_steps > 1:
        hint += f" Showing the lowest and highest of every {figure.bucket_steps:,} steps."
    st.caption(hint, help=EXPLANATION)
