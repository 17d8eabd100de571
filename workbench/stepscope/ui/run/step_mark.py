"""The line that marks the chosen step in a chart. Moving it costs the chart no redraw."""

import streamlit as st

_mount = st.components.v2.component(
    "step_mark",
    js="""export default function ({ data }) {
      window.markedStep = data.step;
      window.dispatchEvent(new Event("stepmarked"));
    }""",
    isolate_styles=False,
)


def mark_step(step: int | None) -> None:
    """In every chart on the page that was drawn with `marks_step`, whatever its fragment."""
    _mount(key="step-mark", data={"step": step})
