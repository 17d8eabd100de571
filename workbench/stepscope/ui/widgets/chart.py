"""A Plotly chart that redraws in place: it never blanks, keeps its zoom and follows the theme."""

from importlib.resources import files
from typing import Any, NamedTuple

import plotly
import plotly.graph_objects as go
import plotly.io as pio
import streamlit as st

from stepscope.ui.widgets.static_files import component, static_text
from stepscope_storage.run_file.rows import StepRow

PLOTLY_FILE = str(files(plotly) / "package_data" / "plotly.min.js")
PLOTLY_URL = f"/assets/plotly-{plotly.__version__}.js"  # versioned, so it can be cached for good

# Not isolated: Plotly puts its styles in the document's head, which a shadow root would not see.
_mount = component("chart", "live-chart", static_text("chart.css"))
_mount_loader = st.components.v2.component("plotly", js=static_text("chart.js"))
_mount_step_mark = st.components.v2.component(
    "step_mark",
    js="""export default function ({ data }) {
      window.markedStep = data.step;
      window.dispatchEvent(new Event("stepmarked"));
    }""",
    isolate_styles=False,
)


class Click(NamedTuple):
    x: Any
    y: Any
    trace: int
    data: Any
    """The point's `customdata`, if it has any."""


def chart(
    figure: go.Figure | dict[str, Any],
    *,
    key: str,
    clicks: bool = False,
    zooms: bool = False,
    marks_step: bool = False,
    lazy: bool = False,
    fed: bool = False,
) -> Click | None:
    """Draw `figure`, which must have a height. A new `key` or `layout.uirevision` resets the zoom.

    With `clicks`, a click on a point reruns the script and is returned, once.
    With `zooms`, zooming reruns it too, so that it can draw what `zoomed_range` asks for.
    With `marks_step`, it marks the step given to `mark_step`, by number or by `layout.meta.x`.
    With `lazy`, it is drawn only while it is in view.
    With `fed`, it also draws what a feed sends for its `key`; see `refresh_again`.
    A heatmap's `text` may be `{"values": [...], "codes": rows of indices into that list}`.
    """
    events = _mount(
        key=key,
        data={
            "figure": figure_json(figure),
            "height": figure["layout"]["height"],
            "clicks": clicks,
            "zooms": zooms,
            "marks_step": marks_step,
            "lazy": lazy,
            "fed_as": key if fed else None,
            "plotly_url": PLOTLY_URL,
        },
        on_click_change=lambda: None,
        on_zoom_change=lambda: None,
    )
    return Click(**events.click) if events.click else None


def preload_plotly() -> None:
    """Have the browser load Plotly's 5 MB before a chart is waiting for them."""
    _mount_loader(key="plotly", data={"plotly_url": PLOTLY_URL})


def mark_step(row: StepRow | None) -> None:
    """Mark a step with a line in every chart that has `marks_step`, without redrawing any."""
    _mount_step_mark(
        key="step-mark", data={"step": row and {"step": row.step, "time_s": row.time_s}}
    )


def figure_json(figure: go.Figure | dict[str, Any]) -> str:
    return str(pio.to_json(figure, validate=False))


def zoomed_range(key: str) -> tuple[float, float] | None:
    """The x range that the user has zoomed in on, if any."""
    zoom = st.session_state.get(key, {}).get("zoom")
    return (zoom[0], zoom[1]) if zoom else None
